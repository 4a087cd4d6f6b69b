//! Writing many bytes.

use crate::processor::{BLOCK_BYTES, fill_past_cache, with_vectors};
use crate::{copy_past_cache, in_parallel};

/// Less than this may still be in the cache when it is read.
const LARGE_BYTES: usize = 16 << 20;
const JOB_BYTES: usize = 2 << 20;

/// Like `copy_from_slice`, but a large copy takes the cores that there are, and passes the cache by.
pub fn copy(from: &[u8], to: &mut [u8]) {
    if from.len() < LARGE_BYTES {
        return to.copy_from_slice(from);
    }
    assert_eq!(from.len(), to.len());
    let jobs = from.chunks(JOB_BYTES).zip(to.chunks_mut(JOB_BYTES));
    in_parallel(jobs, from.len(), |(from, to)| copy_past_cache(from, to));
}

/// Fills `to` with copies of an element, whose size is a power of two.
pub fn fill(to: &mut [u8], element: &[u8]) {
    let mut pattern = [0; BLOCK_BYTES];
    let used = &mut pattern[..to.len().min(BLOCK_BYTES)];
    used.iter_mut().enumerate().for_each(|(at, byte)| *byte = element[at & (element.len() - 1)]);
    fill_in_blocks(
        to,
        #[inline(always)]
        |_, to| {
            let (blocks, rest) = to.as_chunks_mut();
            blocks.fill(pattern);
            rest.copy_from_slice(&pattern[..rest.len()]);
        },
    );
}

/// Has `fill` make the bytes of `to`, given the offset of each block. A large target takes the cores
/// that there are, and passes the cache by. Blocks are aligned for any number, if `to` is, and `fill`
/// gets wide vectors if it is inlined.
pub fn fill_in_blocks(to: &mut [u8], fill: impl Fn(usize, &mut [u8]) + Sync) {
    let len_bytes = to.len();
    if len_bytes < LARGE_BYTES / 2 {
        return with_vectors(
            #[inline(always)]
            || fill(0, to),
        );
    }
    in_parallel(to.chunks_mut(JOB_BYTES).enumerate(), len_bytes, |(job, to)| {
        with_vectors(
            #[inline(always)]
            || fill_past_cache(to, job * JOB_BYTES, &fill),
        )
    });
}
