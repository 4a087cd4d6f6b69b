//! Many contiguous copies within one GPU, in few launches. A call to the driver for each would take
//! longer than the bytes do.

#![allow(unsafe_code)]

use super::module::{Kernel, Kernels, Module, argument};
use crate::cuda::driver::DriverError;
use crate::cuda::handles::{Context, RawStream};

/// As many as fit in a kernel's arguments.
const RANGES_LIMIT: usize = 160;
const CHUNK_BYTES: usize = 16 << 10;
/// A longer range is worth a call of its own.
const LONGEST_BYTES: usize = 32 << 20;

/// A target, a source, and their size.
pub(crate) type Range = (u64, u64, usize);

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Entry {
    to: u64,
    from: u64,
    len_bytes: u32,
    first_chunk: u32,
}

#[repr(C)]
struct Entries {
    count: u32,
    chunks: u32,
    at: [Entry; RANGES_LIMIT],
}

#[derive(Clone, Copy)]
pub(crate) struct RangeCopier(Kernel);

impl RangeCopier {
    pub(in crate::cuda) fn load(kernels: &Kernels, context: Context) -> Result<Self, DriverError> {
        kernels.get(context, Module::Ranges, "copy_ranges").map(Self)
    }

    pub fn takes(&(to, from, len_bytes): &Range) -> bool {
        (to | from).is_multiple_of(16) && (1..=LONGEST_BYTES).contains(&len_bytes)
    }

    /// # Safety
    ///
    /// It must [take](Self::takes) each range. They must stay mapped until the stream's work has
    /// ended, and nothing else may use a target. The stream's context must be current.
    pub(in crate::cuda) unsafe fn queue(
        self,
        stream: &RawStream,
        ranges: &[Range],
    ) -> Result<(), DriverError> {
        for batch in ranges.chunks(RANGES_LIMIT) {
            let mut list =
                Entries { count: batch.len() as u32, chunks: 0, at: [Entry::default(); _] };
            for (entry, &(to, from, len_bytes)) in list.at.iter_mut().zip(batch) {
                *entry = Entry { to, from, len_bytes: len_bytes as u32, first_chunk: list.chunks };
                list.chunks += len_bytes.div_ceil(CHUNK_BYTES) as u32;
            }
            // SAFETY: that is the kernel's argument, and the rest is the caller's promise.
            unsafe { self.0.launch(stream, list.chunks.into(), &[argument(&list)]) }?;
        }
        Ok(())
    }
}
