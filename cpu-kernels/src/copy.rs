//! Copying many bytes.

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
