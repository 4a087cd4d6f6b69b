//! What the processor offers beyond the instructions that every build has.

#![allow(unsafe_code)]

const LINE_BYTES: usize = 64;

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
