//! Asking the processor for memory that will be read soon.

#![allow(unsafe_code)]

const LINE_BYTES: usize = 64;

/// Starts loading every cache line of `bytes`. On other processors than these it does nothing.
#[inline(always)]
pub(super) fn prefetch(bytes: &[u8]) {
    let range = bytes.as_ptr_range();
    let mut line = range.start.map_addr(|address| address & !(LINE_BYTES - 1));
    while line < range.end {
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
        line = line.wrapping_add(LINE_BYTES);
    }
}
