//! What the processor offers beyond the instructions that every build has.

#![allow(unsafe_code)]

const LINE_BYTES: usize = 64;
/// With more, the processor would no longer read for the next block while it writes the last.
pub(crate) const BLOCK_BYTES: usize = 256;

/// Runs `work` with 256-bit vectors if there are any. That holds for what is inlined into it.
#[inline(always)]
pub(crate) fn with_vectors<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi1") {
        #[target_feature(enable = "avx2,bmi1")]
        fn run<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: this processor has those instructions.
        return unsafe { run(work) };
    }
    work()
}

/// Starts loading every cache line of `bytes`.
#[inline(always)]
pub fn prefetch(bytes: &[u8]) {
    let range = bytes.as_ptr_range();
    let mut line = range.start.map_addr(|address| address & !(LINE_BYTES - 1));
    while line < range.end {
        prefetch_line(line);
        line = line.wrapping_add(LINE_BYTES);
    }
}

/// Any address will do. On other processors than these it does nothing.
#[inline(always)]
pub(crate) fn prefetch_line(line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch neither reads nor faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(line.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch neither reads nor faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
    }
}

/// Copies to memory that is not read soon, without first loading it into the cache.
pub fn copy_past_cache(from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    #[cfg(target_arch = "x86_64")]
    if to.len() >= 16 * LINE_BYTES {
        use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        let start = to.as_ptr().addr().next_multiple_of(LINE_BYTES) - to.as_ptr().addr();
        let end = start + (to.len() - start) / LINE_BYTES * LINE_BYTES;
        to[..start].copy_from_slice(&from[..start]);
        to[end..].copy_from_slice(&from[end..]);
        let (from, to) =
            (from[start..end].as_chunks::<16>().0, to[start..end].as_chunks_mut::<16>().0);
        // SAFETY: every x86-64 processor has SSE2. Each chunk has 16 bytes, and the targets are
        // aligned. The fence comes before anything else can touch them.
        unsafe {
            for (from, to) in from.iter().zip(to) {
                _mm_stream_si128(
                    to.as_mut_ptr().cast(),
                    _mm_loadu_si128(from.as_ptr().cast::<__m128i>()),
                );
            }
            _mm_sfence();
        }
        return;
    }
    to.copy_from_slice(from);
}

/// Likewise for bytes that `fill` makes, a block at a time. It is given their offset, from `start`.
#[inline(always)]
pub(crate) fn fill_past_cache(to: &mut [u8], start: usize, fill: &impl Fn(usize, &mut [u8])) {
    #[cfg(target_arch = "x86_64")]
    if to.as_ptr().addr().is_multiple_of(LINE_BYTES) {
        use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        #[repr(align(64))]
        struct Block([u8; BLOCK_BYTES]);
        /// Also if `fill` panics.
        struct Fence;
        impl Drop for Fence {
            fn drop(&mut self) {
                // SAFETY: every x86-64 processor has SSE.
                unsafe { _mm_sfence() }
            }
        }
        let (mut block, _fence) = (Block([0; _]), Fence);
        let (blocks, rest) = to.as_chunks_mut::<BLOCK_BYTES>();
        fill(start + blocks.len() * BLOCK_BYTES, rest);
        for (index, to) in blocks.iter_mut().enumerate() {
            fill(start + index * BLOCK_BYTES, &mut block.0);
            for (from, to) in block.0.as_chunks::<16>().0.iter().zip(to.as_chunks_mut::<16>().0) {
                // SAFETY: as in `copy_past_cache`. `fill` cannot reach the targets.
                unsafe {
                    let from = _mm_loadu_si128(from.as_ptr().cast::<__m128i>());
                    _mm_stream_si128(to.as_mut_ptr().cast(), from);
                }
            }
        }
        return;
    }
    fill(start, to);
}
