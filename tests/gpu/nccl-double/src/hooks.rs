//! What tests can count, break and hold up.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

use crate::api::FUNCTIONS;
use crate::error::{Code, Result, fatal};

pub static LARGEST_GROUP: AtomicU64 = AtomicU64::new(0);
pub static RAS_PORTS: AtomicU64 = AtomicU64::new(0);
pub static RDMA_USERS: AtomicU64 = AtomicU64::new(0);
pub static STALLED: AtomicU64 = AtomicU64::new(0);

static PROBES: Mutex<BTreeMap<&str, Probe>> = Mutex::new(BTreeMap::new());
static STALLS: Mutex<Stalls> = Mutex::new(Stalls { armed: Vec::new(), releases: 0 });

#[derive(Default)]
pub struct Probe {
    pub calls: u64,
    pub code: Code,
    pub after: u32,
    pub times: u32,
}

struct Stalls {
    armed: Vec<String>,
    releases: u64,
}

pub fn with_probe<R>(name: &str, body: impl FnOnce(&mut Probe) -> R) -> R {
    let known = FUNCTIONS.iter().chain(&["kernel"]).find(|known| **known == name);
    let name = known.unwrap_or_else(|| fatal(&format!("there is no function {name:?}")));
    body(PROBES.lock().entry(name).or_default())
}

/// Counts a call, and returns the fault that is due for it.
pub fn enter(name: &str) -> Result {
    with_probe(name, |probe| {
        probe.calls += 1;
        if probe.after > 0 {
            probe.after -= 1;
        } else if probe.times > 0 {
            probe.times -= 1;
            return Err(probe.code);
        }
        Ok(())
    })
}

pub fn stall(point: &str) {
    if !["launch", "kernel", "abort"].contains(&point) {
        fatal(&format!("there is no point {point:?} to stall at"));
    }
    STALLS.lock().armed.push(point.into());
}

pub fn release() {
    let mut stalls = STALLS.lock();
    stalls.armed.clear();
    stalls.releases += 1;
}

/// Waits here, if a test has asked for that.
pub fn pass(point: &str, is_aborted: impl Fn() -> bool) {
    let mut stalls = STALLS.lock();
    let Some(index) = stalls.armed.iter().position(|armed| armed == point) else { return };
    stalls.armed.remove(index);
    let releases = stalls.releases;
    drop(stalls);
    STALLED.fetch_add(1, SeqCst);
    while STALLS.lock().releases == releases && !is_aborted() {
        std::thread::sleep(Duration::from_millis(1));
    }
    STALLED.fetch_sub(1, SeqCst);
}
