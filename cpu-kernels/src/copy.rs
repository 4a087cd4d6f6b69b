//! Writing many bytes.

use crate::{copy_past_cache, in_parallel};

/// Less than this may still be in the cache when it is read.
const LARGE_BYTES: usize = 16 << 20;
const JOB_BYTES: usize = 2 << 20;
/// A block stays in the first cache.
const BLOCK_BYTES: usize = 16 << 10;

/// Like `copy_from_slice`, but a large copy takes the cores that there are, and passes the cache by.
pub fn copy(from: &[u8], to: &mut [u8]) {
    if from.len() < LARGE_BYTES {
        return to.copy_from_slice(from);
    }
    assert_eq!(from.len(), to.len());
    let jobs = from.chunks(JOB_BYTES).zip(to.chunks_mut(JOB_BYTES));
    in_parallel(jobs, from.len(), |(from, to)| copy_past_cache(from, to));
}

/// Has `fill` make the bytes of `to`, given the offset of each block. A large target takes the cores
/// that there are, and passes the cache by. Blocks are aligned for any number, if `to` is.
pub fn fill_in_blocks(to: &mut [u8], fill: impl Fn(usize, &mut [u8]) + Sync) {
    #[repr(align(64))]
    struct Block([u8; BLOCK_BYTES]);

    let len_bytes = to.len();
    if len_bytes < LARGE_BYTES / 2 {
        return fill(0, to);
    }
    in_parallel(to.chunks_mut(JOB_BYTES).enumerate(), len_bytes, |(job, to)| {
        let mut block = Block([0; _]);
        for (offset, to) in (job * JOB_BYTES..).step_by(BLOCK_BYTES).zip(to.chunks_mut(BLOCK_BYTES))
        {
            let block = &mut block.0[..to.len()];
            fill(offset, block);
            copy_past_cache(block, to);
        }
    });
}
