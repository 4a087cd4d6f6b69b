//! The chunks of a large object that this process has, for others to fetch.
//!
//! A chunk is a run of the object's regions laid end to end, as one `u8` tensor for each that it touches.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use parking_lot::Mutex;
use stayput_gpu_objects::{DType, Envelope, Manifest, Region, Tensor};
use tokio::sync::Notify;

/// Each hop of a chain is a few of these behind the one before.
pub const CHUNK_BYTES: usize = 2 << 20;

enum Contents {
    Chunks { chunks: Vec<Option<Vec<Tensor>>>, is_open: bool },
    Whole(Vec<Region>),
}

pub struct Relay {
    chunk_bytes: usize,
    /// Where each region ends.
    ends: Vec<usize>,
    contents: Mutex<Contents>,
    changed: Notify,
}

impl Relay {
    fn new(
        manifest: &Manifest,
        chunk_bytes: usize,
        contents: impl FnOnce(usize) -> Contents,
    ) -> Arc<Self> {
        let add = |end: &mut usize, len| Some(*end + len).inspect(|sum| *end = *sum);
        let ends: Vec<_> = manifest.lens_bytes().scan(0, add).collect();
        let contents = Mutex::new(contents(ends.last().map_or(0, |end| end.div_ceil(chunk_bytes))));
        Arc::new(Self { chunk_bytes, ends, contents, changed: Notify::new() })
    }

    pub(super) fn empty(manifest: &Manifest, chunk_bytes: usize) -> Arc<Self> {
        Self::new(manifest, chunk_bytes, |count| Contents::Chunks {
            chunks: vec![None; count],
            is_open: true,
        })
    }

    /// Of a value that is here whole.
    pub fn of(envelope: &Envelope, chunk_bytes: usize) -> Arc<Self> {
        let (manifest, regions) = Manifest::of(envelope);
        Self::new(&manifest, chunk_bytes, |_| Contents::Whole(regions))
    }

    /// The chunks that have not come.
    pub(super) fn missing(&self) -> Vec<usize> {
        match &*self.contents.lock() {
            Contents::Chunks { chunks, .. } => {
                (0..chunks.len()).filter(|&it| chunks[it].is_none()).collect()
            }
            Contents::Whole(_) => Vec::new(),
        }
    }

    /// The regions that a chunk touches, each with its share.
    pub(super) fn pieces(&self, index: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let from = index.saturating_mul(self.chunk_bytes);
        let to = from.saturating_add(self.chunk_bytes);
        let first = self.ends.partition_point(|&end| end <= from);
        let starts = (first..self.ends.len())
            .map(|at| (at, at.checked_sub(1).map_or(0, |it| self.ends[it])));
        starts
            .take_while(move |&(_, start)| start < to)
            .map(move |(at, start)| (at, from.max(start) - start..to.min(self.ends[at]) - start))
            .filter(|(_, range)| !range.is_empty())
    }

    pub(super) fn add(&self, index: usize, pieces: Vec<Tensor>) {
        if let Contents::Chunks { chunks, .. } = &mut *self.contents.lock() {
            chunks[index] = Some(pieces);
        }
        self.changed.notify_waiters();
    }

    /// The fetch has its value, whose memory now serves in place of the chunks'.
    pub(super) fn complete(&self, envelope: &Envelope) {
        if envelope.published_on.is_none() {
            *self.contents.lock() = Contents::Whole(Manifest::of(envelope).1);
        }
    }

    /// No more chunks will come.
    pub(super) fn close(&self) {
        if let Contents::Chunks { is_open, .. } = &mut *self.contents.lock() {
            *is_open = false;
        }
        self.changed.notify_waiters();
    }

    /// Waits for a chunk, unless it will never come.
    pub async fn chunk(&self, index: usize) -> Option<Vec<Tensor>> {
        loop {
            let mut changed = pin!(self.changed.notified());
            changed.as_mut().enable();
            match &*self.contents.lock() {
                Contents::Chunks { chunks, is_open: true } if chunks.get(index)?.is_none() => {}
                Contents::Chunks { chunks, .. } => return chunks.get(index)?.clone(),
                Contents::Whole(regions) => {
                    let piece = |(at, range): (usize, Range<usize>)| {
                        let len = range.len();
                        Tensor::from_contiguous(
                            regions.get(at)?.slice(range).ok()?,
                            DType::U8,
                            &[len],
                        )
                        .ok()
                    };
                    return self.pieces(index).map(piece).collect();
                }
            }
            changed.await;
        }
    }
}
