//! Copies that run beside the user's stream, so that a long kernel delays no transfer.
//!
//! Host memory is staged through two pinned buffers: one is filled or emptied while the GPU copies
//! the other. Every function here returns only when the GPU is done with what it was given.

#![allow(unsafe_code)]

use std::{ptr, slice};

use parking_lot::Mutex;

use super::driver::{DriverError, call};
use super::handles::{Context, Event, OwnedStream, RawStream};
use super::kernels::{Kernels, Range, RangeCopier};
use crate::BoxError;

const CHUNK_BYTES: usize = 1 << 20;
/// Fewer ranges than this are not worth a kernel.
const FEWEST_RANGES: usize = 4;

/// As many copiers as have been needed at once.
pub(super) struct Copiers {
    context: Context,
    /// `None` if the driver cannot compile it, as in some containers.
    ranges: Option<RangeCopier>,
    idle: Mutex<Vec<Copier>>,
}

struct Copier {
    context: Context,
    stream: OwnedStream,
    staging: Option<Staging>,
}

/// Two pinned chunks, each with the event of its last copy. It is never freed: a copier is only
/// dropped after an error, when the GPU may still be using it.
struct Staging {
    base: *mut u8,
    copied: [Event; 2],
}

// SAFETY: the pinned memory belongs to no thread, and only its one owner touches it.
unsafe impl Send for Staging {}

impl Copier {
    fn staging(&mut self) -> Result<(&RawStream, &Staging), DriverError> {
        if self.staging.is_none() {
            let copied = [self.context.new_event()?, self.context.new_event()?];
            let mut base = ptr::null_mut::<u8>();
            // SAFETY: the context is current. The memory is zeroed before any slice is made of it.
            unsafe {
                call!(cuMemHostAlloc(&mut base, 2 * CHUNK_BYTES, 0))?;
                base.write_bytes(0, 2 * CHUNK_BYTES);
            }
            self.staging = Some(Staging { base, copied });
        }
        Ok((&self.stream, self.staging.as_ref().expect("it was just made")))
    }
}

impl Staging {
    /// Lends the first `len_bytes` of one chunk to `access`, once the GPU is done with it.
    fn with_chunk<R>(
        &self,
        turn: usize,
        len_bytes: usize,
        access: impl FnOnce(&mut [u8]) -> R,
    ) -> Result<R, DriverError> {
        assert!(len_bytes <= CHUNK_BYTES);
        self.copied[turn % 2].synchronize()?;
        // SAFETY: the range is in the allocation, its last copy has ended, and calls do not nest.
        Ok(access(unsafe {
            slice::from_raw_parts_mut(self.base.add(turn % 2 * CHUNK_BYTES), len_bytes)
        }))
    }
}

impl Copiers {
    /// The first is made now, since pinning memory or loading a kernel later may wait for a running kernel.
    pub fn new(context: Context, kernels: &Kernels) -> Result<Self, BoxError> {
        let ranges = RangeCopier::load(kernels, context).ok();
        let copiers = Self { context, ranges, idle: Mutex::default() };
        copiers.with(|copier| copier.staging().map(drop))?;
        Ok(copiers)
    }

    fn with(
        &self,
        copy: impl FnOnce(&mut Copier) -> Result<(), DriverError>,
    ) -> Result<(), BoxError> {
        let run = || {
            let context = self.context;
            context.bind()?;
            let idle = self.idle.lock().pop();
            let new = || Ok(Copier { context, stream: context.new_stream()?, staging: None });
            let mut copier = idle.map_or_else(new, Ok)?;
            let queued = copy(&mut copier);
            // Also after an error, since the caller may free the memory next.
            copier.stream.synchronize()?;
            self.idle.lock().push(copier);
            queued
        };
        Ok(run()?)
    }

    /// # Safety
    ///
    /// The device range must be mapped for this GPU.
    pub unsafe fn download(&self, address: u64, target: &mut [u8]) -> Result<(), BoxError> {
        self.with(|copier| {
            let (stream, staging) = copier.staging()?;
            let total = target.len();
            let start = |turn: usize| {
                let offset = turn * CHUNK_BYTES;
                staging.with_chunk(turn, CHUNK_BYTES.min(total - offset), |chunk| {
                    let (to, from) = (chunk.as_mut_ptr(), address + offset as u64);
                    // SAFETY: the source is the caller's promise, and the chunk is next touched
                    // after the event below, or after the stream has been awaited.
                    unsafe { call!(cuMemcpyDtoHAsync_v2(to, from, chunk.len(), stream.raw())) }
                })??;
                stream.record(&staging.copied[turn % 2])
            };
            let turns = total.div_ceil(CHUNK_BYTES);
            (0..turns.min(2)).try_for_each(start)?;
            for (turn, part) in target.chunks_mut(CHUNK_BYTES).enumerate() {
                staging.with_chunk(turn, part.len(), |chunk| part.copy_from_slice(chunk))?;
                if turn + 2 < turns {
                    start(turn + 2)?;
                }
            }
            Ok(())
        })
    }

    /// # Safety
    ///
    /// The device range must be mapped for this GPU, and nothing else may use it.
    pub unsafe fn upload(&self, address: u64, source: &[u8]) -> Result<(), BoxError> {
        self.with(|copier| {
            let (stream, staging) = copier.staging()?;
            for (turn, part) in source.chunks(CHUNK_BYTES).enumerate() {
                staging.with_chunk(turn, part.len(), |chunk| {
                    chunk.copy_from_slice(part);
                    let (to, from) = (address + (turn * CHUNK_BYTES) as u64, chunk.as_ptr());
                    // SAFETY: as in `download`.
                    unsafe { call!(cuMemcpyHtoDAsync_v2(to, from, chunk.len(), stream.raw())) }
                })??;
                stream.record(&staging.copied[turn % 2])?;
            }
            Ok(())
        })
    }

    /// Copies each range. Unless `are_local`, a source may be on a peer GPU.
    ///
    /// # Safety
    ///
    /// Every range must be mapped for this GPU, and nothing else may use a target.
    pub unsafe fn copy_all(&self, copies: &[Range], are_local: bool) -> Result<(), BoxError> {
        let kernel = self.ranges.filter(|_| are_local && copies.len() >= FEWEST_RANGES);
        let (together, apart): (Vec<_>, Vec<_>) =
            copies.iter().partition(|range| kernel.is_some() && RangeCopier::takes(range));
        // SAFETY: the caller's promise lasts until the stream has been awaited.
        self.with(|Copier { stream, .. }| unsafe {
            for (target, source, len_bytes) in apart {
                call!(cuMemcpyDtoDAsync_v2(target, source, len_bytes, stream.raw()))?;
            }
            kernel.map_or(Ok(()), |kernel| kernel.queue(stream, &together))
        })
    }
}
