//! The process's pool of host arenas. Any thread allocates and frees, under one lock.
//!
//! Fresh memory costs tens of times more to fill than warm memory, so freed ranges stay committed
//! for reuse, and a sweeper thread gives them back once they have been idle.
//!
//! Invariants:
//! 1. No two live allocations overlap.
//! 2. Arenas are never unmapped, and each new one at least doubles the total. So there are few, and
//!    a peer maps each once.
//! 3. Only chunks that lie wholly in a free range, and are not pinned, are given back.
//! 4. A range that a forked child has inherited is not free while that runs. The child has a pool of
//!    its own.

mod pins;

use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use pins::Pins;
pub(crate) use pins::SpanPin;
use rustix::process::{Resource, getrlimit};

use super::Arena;
use super::available::available_bytes;
use crate::fork::{self, Moment, PerProcess};
use crate::free_list::FreeList;
use crate::{Device, TensorError};

/// A cache line, which suits every element type.
const ALIGNMENT_BYTES: usize = 64;
/// The unit in which memory is committed and given back.
const CHUNK_BYTES: usize = 256 << 10;
const FIRST_ARENA_BYTES: usize = 64 << 20;
/// How much may be committed between two looks at what the machine has left.
const UNCHECKED_BYTES: usize = 16 << 20;
/// How many chunks the sweeper gives back before it lets others have the lock.
const SWEEP_CHUNKS: usize = 32;
const SWEEPS_PER_IDLE: u32 = 2;

static POOL: PerProcess<Mutex<HostPool>> = PerProcess::unmade();

/// How much host memory this process's tensors take.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// In live tensors.
    pub used_bytes: u64,
    /// In live tensors, or kept warm for new ones.
    pub committed_bytes: u64,
}

/// The pool's current size.
pub fn usage() -> Usage {
    let pool = POOL.lock();
    Usage { used_bytes: pool.used_bytes as u64, committed_bytes: pool.committed_bytes as u64 }
}

/// Sets how long freed memory stays warm.
pub fn configure(idle: Duration) {
    POOL.lock().idle = Some(idle);
}

/// How long freed memory, of any device, stays pooled.
pub(crate) fn idle() -> Duration {
    POOL.lock().idle()
}

#[derive(Default)]
struct HostPool {
    arenas: Vec<Pooled>,
    free: FreeList,
    used_bytes: usize,
    committed_bytes: usize,
    unchecked_bytes: usize,
    /// That of the last allocation which had one.
    limit_bytes: Option<u64>,
    idle: Option<Duration>,
    /// How many sweeps have run.
    sweep: u32,
    sweeper_runs: bool,
}

struct Pooled {
    arena: Arc<Arena>,
    /// For each committed chunk, the sweep during which it was last in use.
    chunks: Vec<Option<u32>>,
    pins: Pins,
}

/// A range of an arena, given back to the pool on drop.
pub(super) struct Allocation {
    arena: Arc<Arena>,
    index: usize,
    range: Range<usize>,
    pub made: Moment,
}

/// One that only forked children still have. It does not count as used.
struct Bequest(usize, Range<usize>);

impl Allocation {
    pub fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }
}

fn chunks_of(range: &Range<usize>) -> Range<usize> {
    range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES)
}

fn bytes_of(chunks: &Range<usize>) -> Range<usize> {
    chunks.start * CHUNK_BYTES..chunks.end * CHUNK_BYTES
}

/// `limit_bytes` is for all live tensors.
pub(super) fn allocate(
    len_bytes: usize,
    limit_bytes: Option<u64>,
) -> Result<Allocation, TensorError> {
    // The error asks who holds the memory, so it is made outside the lock.
    let error =
        |cause| TensorError::out_of_memory(Device::CPU, len_bytes, usage().used_bytes, cause);
    try_allocate(len_bytes, limit_bytes).map_err(error)
}

fn try_allocate(len_bytes: usize, limit_bytes: Option<u64>) -> Result<Allocation, String> {
    let mut pool = POOL.lock();
    let used_bytes = pool.used_bytes as u64;

    let padded = len_bytes.next_multiple_of(ALIGNMENT_BYTES);
    pool.limit_bytes = limit_bytes.or(pool.limit_bytes);
    if let Some(limit) = limit_bytes.filter(|&limit| used_bytes + padded as u64 > limit) {
        return Err(format!(
            "the limit is {limit} bytes; drop tensors and refs, or raise memory_limit_bytes"
        ));
    }
    let (index, offset) = match pool.free.take(padded) {
        Some(place) => place,
        None => pool.grow(padded)?,
    };
    let chunks = chunks_of(&(offset..offset + padded));
    let warmed = pool.warm(index, chunks.clone());
    let was_cold = warmed.inspect_err(|_| pool.free.give((index, offset), padded))?;
    pool.used_bytes += padded;
    let arena = pool.arenas[index].arena.clone();
    drop(pool);

    let allocation =
        Allocation { arena, index, range: offset..offset + len_bytes, made: Moment::now() };
    if was_cold {
        let committed = allocation.arena.commit(bytes_of(&chunks));
        committed.map_err(|cause| format!("the system refused the memory: {cause}"))?;
    }
    Ok(allocation)
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.made.is_inherited() {
            return;
        }
        let is_shared = fork::is_shared(self.made);
        let mut pool = POOL.lock();
        pool.used_bytes -= self.range.len().next_multiple_of(ALIGNMENT_BYTES);
        if is_shared {
            drop(pool);
            fork::keep_while_shared(self.made, Bequest(self.index, self.range()));
        } else {
            pool.take_back(self.index, &self.range);
        }
    }
}

impl Drop for Bequest {
    fn drop(&mut self) {
        POOL.lock().take_back(self.0, &self.1);
    }
}

/// The sweeper's thread. It ends when nothing is left to give back, so an idle pool costs no CPU.
fn sweep() {
    let mut pool = POOL.lock();
    while pool.sweeper_runs {
        let period = pool.idle() / SWEEPS_PER_IDLE;
        MutexGuard::unlocked(&mut pool, || thread::sleep(period));
        pool.sweep = pool.sweep.wrapping_add(1);
        while pool.give_back(SWEEPS_PER_IDLE + 1) {
            MutexGuard::bump(&mut pool);
        }
        pool.sweeper_runs = pool.ask_for_pinned() || pool.find_idle(0).is_some();
    }
}

fn check_available(asked_bytes: usize) -> Result<(), String> {
    match available_bytes() {
        Some(left) if left < (asked_bytes + UNCHECKED_BYTES) as u64 => {
            Err(format!("the machine or its container has only {left} bytes left"))
        }
        _ => Ok(()),
    }
}

impl HostPool {
    fn idle(&self) -> Duration {
        self.idle.unwrap_or(Duration::from_secs(10))
    }

    fn take_back(&mut self, index: usize, range: &Range<usize>) {
        self.free.give((index, range.start), range.len().next_multiple_of(ALIGNMENT_BYTES));
        self.touch(index, chunks_of(range));
        self.start_sweeper();
    }

    fn start_sweeper(&mut self) {
        if !self.sweeper_runs {
            self.sweeper_runs =
                thread::Builder::new().name("stayput-sweep".into()).spawn(sweep).is_ok();
        }
    }

    /// Counts chunks as committed and just used. True if the caller has yet to commit some.
    fn warm(&mut self, index: usize, chunks: Range<usize>) -> Result<bool, String> {
        let cold = self.arenas[index].chunks[chunks.clone()].iter().filter(|c| c.is_none()).count();
        self.make_room(cold * CHUNK_BYTES)?;
        self.committed_bytes += cold * CHUNK_BYTES;
        self.touch(index, chunks);
        Ok(cold > 0)
    }

    /// Adds an arena and takes `len_bytes` from it.
    fn grow(&mut self, len_bytes: usize) -> Result<(usize, usize), String> {
        self.make_room(len_bytes)?;
        let total: usize = self.arenas.iter().map(|pooled| pooled.arena.len_bytes()).sum();
        let size = len_bytes.max(total).max(FIRST_ARENA_BYTES).next_multiple_of(CHUNK_BYTES);
        // An arena is a file, and the kernel kills a process that makes too large a one.
        let limit = getrlimit(Resource::Fsize).current.map_or(usize::MAX, |bytes| bytes as usize);
        let size = size.min(limit - limit % CHUNK_BYTES);
        if size < len_bytes {
            return Err(format!(
                "tensors lie in memory files, and `ulimit -f` limits a file to {limit} bytes; raise it"
            ));
        }
        let arena = Arena::create(size).map_err(|cause| format!("cannot map an arena: {cause}"))?;
        self.free.give((self.arenas.len(), 0), size);
        let chunks = vec![None; size / CHUNK_BYTES];
        self.arenas.push(Pooled { arena, chunks, pins: Pins::default() });
        Ok(self.free.take(len_bytes).expect("the new arena is large enough"))
    }

    /// Checks that `cold_bytes` more can be committed, giving warm memory back first if not.
    fn make_room(&mut self, cold_bytes: usize) -> Result<(), String> {
        if cold_bytes == 0 {
            return Ok(());
        }
        let limit = self.limit_bytes.unwrap_or(u64::MAX);
        while (self.committed_bytes + cold_bytes) as u64 > limit && self.give_back(0) {}
        self.unchecked_bytes += cold_bytes;
        if self.unchecked_bytes < UNCHECKED_BYTES {
            return Ok(());
        }
        self.unchecked_bytes = 0;
        check_available(cold_bytes).or_else(|_| {
            while self.give_back(0) {}
            check_available(cold_bytes)
        })
    }

    fn touch(&mut self, index: usize, chunks: Range<usize>) {
        self.arenas[index].chunks[chunks].fill(Some(self.sweep));
    }

    /// A run of free chunks that have been unused for `age` sweeps (invariant 3).
    fn find_idle(&self, age: u32) -> Option<(usize, Range<usize>)> {
        self.free.at_least(CHUNK_BYTES).find_map(|(index, range)| {
            let Pooled { chunks, pins, .. } = &self.arenas[index];
            let idle = |&chunk: &usize| {
                chunks[chunk].is_some_and(|at| self.sweep.wrapping_sub(at) >= age)
                    && !pins.covers(chunk)
            };
            let end = range.end / CHUNK_BYTES;
            let first = (range.start.div_ceil(CHUNK_BYTES)..end).find(idle)?;
            Some((index, first..first + (first..end).take(SWEEP_CHUNKS).take_while(idle).count()))
        })
    }

    /// Gives one idle run back to the system; false if there is none.
    fn give_back(&mut self, age: u32) -> bool {
        let Some((index, chunks)) = self.find_idle(age) else { return false };
        let pooled = &mut self.arenas[index];
        pooled.arena.decommit(bytes_of(&chunks));
        self.committed_bytes -= bytes_of(&chunks).len();
        pooled.chunks[chunks].fill(None);
        true
    }
}
