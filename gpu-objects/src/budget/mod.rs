//! Limits on a process's memory, and what an allocation does when it meets one.
//!
//! The thread that allocates does the work: it has cached copies dropped, spills cold objects, waits
//! for holders to let go, and only then fails. Bringing a spilled object back does not fail then, but
//! *overdraws*: it passes the limit, for as long as that object is being read.

mod file;
mod parked;

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

pub use parked::{Freeable, Parked};

use crate::{Device, TensorError, device, host, memory_owner};

const POLL: Duration = Duration::from_millis(5);
/// Relief frees at least this share of what is in use, so that small allocations seldom need it.
const RELIEF_SHARE: u64 = 16;

static BUDGET: OnceLock<Budget> = OnceLock::new();

/// What this thread's allocations may do about a limit.
#[derive(Clone, Copy, PartialEq)]
enum Credit {
    None,
    Granted,
    /// The allocation under way ignores it.
    InUse,
    /// As `Granted`, and one has.
    Used,
}

thread_local! {
    static CREDIT: Cell<Credit> = const { Cell::new(Credit::None) };
}

/// A process's settings.
#[derive(Default)]
pub struct Budget {
    /// For its tensors in host memory.
    pub host_limit_bytes: Option<u64>,
    /// For its tensors on each accelerator.
    pub device_limit_bytes: Option<u64>,
    /// Where objects spill to. With none they do not.
    pub spill_dir: Option<PathBuf>,
    /// How long an allocation waits for others to let go of memory.
    pub wait: Duration,
}

/// Sets the process's budget. Only the first call counts.
pub fn configure(budget: Budget) {
    let _ = BUDGET.set(budget);
}

fn spill_dir() -> Option<&'static PathBuf> {
    BUDGET.get()?.spill_dir.as_ref()
}

pub(crate) fn limit_bytes(device: Device) -> Option<u64> {
    let budget = BUDGET.get().filter(|_| CREDIT.get() != Credit::InUse)?;
    if device.is_cpu() { budget.host_limit_bytes } else { budget.device_limit_bytes }
}

fn used_bytes(device: Device) -> u64 {
    match device.is_cpu() {
        true => host::usage().used_bytes,
        false => device::open(device).map_or(0, |opened| opened.used_bytes()),
    }
}

/// Whether so much more fits under the limit.
pub fn has_room(device: Device, len_bytes: u64) -> bool {
    limit_bytes(device).is_none_or(|limit| used_bytes(device).saturating_add(len_bytes) <= limit)
}

/// Whether readers must copy instead of keeping views, which could not be spilled.
pub fn is_tight(device: Device) -> bool {
    spill_dir().is_some() && limit_bytes(device).is_some_and(|limit| used_bytes(device) > limit / 2)
}

/// Moves every object that can be off the accelerators, and gives their pools back. It blocks.
pub fn vacate_devices() -> Result<(), TensorError> {
    for device in device::in_use() {
        while memory_owner::relieve(device, u64::MAX, true)? {}
    }
    device::trim_all();
    Ok(())
}

/// Runs `restore`, whose allocations overdraw if no room can be made. True if one did: what it has
/// brought back must then be let go of once it has been read.
pub fn on_credit<T>(restore: impl FnOnce() -> T) -> (T, bool) {
    struct Grant;
    impl Drop for Grant {
        fn drop(&mut self) {
            CREDIT.set(Credit::None);
        }
    }
    CREDIT.set(Credit::Granted);
    let _grant = Grant;
    (restore(), CREDIT.get() == Credit::Used)
}

pub(crate) fn make_room<T>(
    device: Device,
    len_bytes: usize,
    allocate: impl Fn() -> Result<T, TensorError>,
) -> Result<T, TensorError> {
    // What is spilled to make the room has no credit.
    let mut credit = CREDIT.replace(Credit::None);
    let mut result = within_limit(device, len_bytes, &allocate);
    if credit != Credit::None && matches!(result, Err(TensorError::OutOfMemory { .. })) {
        // Readers that keep pace leave one object at a time past the limit.
        let (since, is_first) = (Instant::now(), credit == Credit::Granted);
        while is_first && !has_room(device, 0) && since.elapsed() < wait() {
            std::thread::sleep(POLL);
        }
        CREDIT.set(Credit::InUse);
        (result, credit) = (allocate(), Credit::Used);
    }
    CREDIT.set(credit);
    result
}

fn wait() -> Duration {
    BUDGET.get().map_or(Duration::ZERO, |budget| budget.wait)
}

fn within_limit<T>(
    device: Device,
    len_bytes: usize,
    allocate: impl Fn() -> Result<T, TensorError>,
) -> Result<T, TensorError> {
    let mut waiting_since = None;
    loop {
        let mut result = allocate();
        let Err(TensorError::OutOfMemory { used_bytes, holders, cause, .. }) = &mut result else {
            return result;
        };
        let len_bytes = len_bytes as u64;
        if limit_bytes(device).is_some_and(|limit| len_bytes > limit) {
            return result;
        }
        let wanted_bytes = len_bytes.max(*used_bytes / RELIEF_SHARE);
        match memory_owner::relieve(device, wanted_bytes, spill_dir().is_some()) {
            Ok(true) => continue,
            Ok(false) => {}
            Err(error) => {
                *cause += &format!("; and spilling failed: {error}");
                // Some may have been spilled before that.
                return allocate().or(result);
            }
        }
        // The holders may have let go since the attempt.
        if holders.is_empty() || waiting_since.get_or_insert_with(Instant::now).elapsed() >= wait()
        {
            return allocate();
        }
        std::thread::sleep(POLL);
    }
}
