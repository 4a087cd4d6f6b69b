//! Keeps spans of the pool's arenas committed while a library has them registered.
//!
//! A network card goes on using the pages that it was given. Were one punched out of its file and
//! committed again, the card and the processor would see different bytes at one address.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::{CHUNK_BYTES, HostPool, POOL, bytes_of, chunks_of};
use crate::Wanted;
use crate::host::{Arena, SPAN_BYTES};

const SPAN_CHUNKS: usize = SPAN_BYTES / CHUNK_BYTES;

/// One arena's pins, by span and then by age.
#[derive(Default)]
pub(super) struct Pins {
    wanted: BTreeMap<(usize, u64), Wanted>,
    made: u64,
}

impl Pins {
    fn over(&self, chunks: Range<usize>) -> impl Iterator<Item = &Wanted> {
        let spans = (chunks.start / SPAN_CHUNKS, 0)..(chunks.end.div_ceil(SPAN_CHUNKS), 0);
        self.wanted.range(spans).map(|(_, wanted)| wanted)
    }

    pub fn covers(&self, chunk: usize) -> bool {
        self.over(chunk..chunk + 1).next().is_some()
    }
}

/// Unpins its span on drop.
pub(crate) struct SpanPin {
    index: usize,
    key: (usize, u64),
}

impl SpanPin {
    pub fn new(arena: &Arc<Arena>, span: usize, wanted: Wanted) -> Result<Self, String> {
        let chunks = chunks_of(&arena.span(span));
        let mut pool = POOL.lock();
        let index = pool.arenas.iter().position(|pooled| Arc::ptr_eq(&pooled.arena, arena));
        let index = index.ok_or("the arena is another process's")?;
        let pins = &mut pool.arenas[index].pins;
        pins.made += 1;
        let key = (span, pins.made);
        pins.wanted.insert(key, wanted);
        let warmed = pool.warm(index, chunks.clone());
        pool.start_sweeper();
        drop(pool);

        let pin = Self { index, key };
        if warmed? {
            let committed = arena.commit(bytes_of(&chunks));
            committed.map_err(|cause| format!("the system refused the memory: {cause}"))?;
        }
        Ok(pin)
    }
}

impl Drop for SpanPin {
    fn drop(&mut self) {
        POOL.lock().arenas[self.index].pins.wanted.remove(&self.key);
    }
}

impl HostPool {
    /// Asks for the pins that keep free chunks committed. True if there is one.
    pub(super) fn ask_for_pinned(&self) -> bool {
        let mut asked = false;
        for (index, range) in self.free.at_least(CHUNK_BYTES) {
            let free = range.start.div_ceil(CHUNK_BYTES)..range.end / CHUNK_BYTES;
            for wanted in self.arenas[index].pins.over(free.clone()).filter(|_| !free.is_empty()) {
                wanted(self.idle());
                asked = true;
            }
        }
        asked
    }
}
