//! One GPU's pool of arenas. It grows by whole arenas, and gives back those that stay empty.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::CudaArena;
use super::gpu::Gpu;
use crate::BoxError;
use crate::free_list::FreeList;

/// What `cuMemAlloc` gives, and so what kernels may expect.
const ALIGNMENT_BYTES: usize = 256;
/// A new arena is a quarter of the pool, within these bounds, unless a tensor needs more.
const ARENA_BYTES: Range<usize> = 64 << 20..1 << 30;

const UNMAP_GRACE: Duration = Duration::from_secs(1);

/// Its lock is never held across a call to the driver.
#[derive(Default)]
pub(super) struct DevicePool(Mutex<State>);

#[derive(Default)]
struct State {
    arenas: FxHashMap<usize, Pooled>,
    arenas_made: usize,
    free: FreeList,
    /// When an arena was last given back.
    last_trim: Option<Instant>,
}

struct Pooled {
    arena: Arc<CudaArena>,
    blocks: usize,
    last_used: Instant,
}

/// A range of an arena, given back to the pool on drop.
pub(super) struct Block {
    pub arena: Arc<CudaArena>,
    key: usize,
    pub range: Range<usize>,
}

impl State {
    fn take(&mut self, len_bytes: usize) -> Option<Block> {
        let (key, offset) = self.free.take(len_bytes)?;
        let pooled = self.arenas.get_mut(&key).expect("a free range is in an arena");
        pooled.blocks += 1;
        Some(Block { arena: pooled.arena.clone(), key, range: offset..offset + len_bytes })
    }
}

impl DevicePool {
    /// `None` if the GPU is full.
    pub fn allocate(&self, gpu: Gpu, len_bytes: usize) -> Result<Option<Block>, BoxError> {
        let len_bytes = len_bytes.next_multiple_of(ALIGNMENT_BYTES);
        if let Some(block) = self.0.lock().take(len_bytes) {
            return Ok(Some(block));
        }
        let roomy = (self.reserved_bytes() as usize / 4).clamp(ARENA_BYTES.start, ARENA_BYTES.end);
        let mut arena = CudaArena::create(gpu, roomy.max(len_bytes))?;
        if arena.is_none() {
            self.trim(Duration::ZERO);
            arena = CudaArena::create(gpu, len_bytes)?;
        }
        // An arena's memory is free only once its consumers have heard, and unmapped it too.
        while arena.is_none()
            && self.0.lock().last_trim.is_some_and(|at| at.elapsed() < UNMAP_GRACE)
        {
            std::thread::sleep(UNMAP_GRACE / 100);
            arena = CudaArena::create(gpu, len_bytes)?;
        }
        let Some(arena) = arena else { return Ok(None) };
        let mut state = self.0.lock();
        let key = state.arenas_made;
        state.arenas_made += 1;
        state.free.give((key, 0), arena.len_bytes());
        state
            .arenas
            .insert(key, Pooled { arena: Arc::new(arena), blocks: 0, last_used: Instant::now() });
        Ok(state.take(len_bytes))
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.0.lock().arenas.values().map(|pooled| pooled.arena.len_bytes() as u64).sum()
    }

    /// Drops the arenas that have been empty for `idle`. True if other empty ones remain.
    pub fn trim(&self, idle: Duration) -> bool {
        let mut state = self.0.lock();
        let is_idle = |_: &usize, pooled: &mut Pooled| {
            pooled.blocks == 0 && pooled.last_used.elapsed() >= idle
        };
        let dropped: Vec<_> = state.arenas.extract_if(is_idle).collect();
        for (key, pooled) in &dropped {
            state.free.remove((*key, 0), pooled.arena.len_bytes());
            state.last_trim = Some(Instant::now());
        }
        let more = state.arenas.values().any(|pooled| pooled.blocks == 0);
        drop(state);
        dropped.iter().for_each(|(_, pooled)| pooled.arena.retire());
        more
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut state = self.arena.gpu.pool.0.lock();
        state.free.give((self.key, self.range.start), self.range.len());
        let pooled = state.arenas.get_mut(&self.key).expect("an arena with a block stays");
        pooled.blocks -= 1;
        pooled.last_used = Instant::now();
    }
}
