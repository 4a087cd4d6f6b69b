//! The writable shared mappings that a child gets as private ones.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

/// A list with no lock, since a child could find that taken. Its entries are never freed.
static NEWEST: AtomicPtr<Mapping> = AtomicPtr::new(ptr::null_mut());

struct Mapping {
    base: *mut c_void,
    len_bytes: usize,
    file: RawFd,
    older: *mut Mapping,
}

/// A child's writes to this mapping will go to copies of its pages.
///
/// # Safety
///
/// The range must map `file` from its start. It must never be unmapped, nor `file` closed.
pub(crate) unsafe fn make_private_in_children(
    base: *mut c_void,
    len_bytes: usize,
    file: BorrowedFd<'_>,
) {
    super::install_handlers();
    let mapping = Mapping { base, len_bytes, file: file.as_raw_fd(), older: ptr::null_mut() };
    let mapping = Box::into_raw(Box::new(mapping));
    let _ = NEWEST.fetch_update(Ordering::AcqRel, Ordering::Acquire, |older| {
        // SAFETY: no other thread has the entry until the update has succeeded.
        unsafe { (*mapping).older = older };
        Some(mapping)
    });
}

pub(super) fn make_private() {
    let mut next = NEWEST.swap(ptr::null_mut(), Ordering::AcqRel);
    // SAFETY: each pointer is null, or to an entry that is never freed.
    while let Some(&Mapping { base, len_bytes, file, older }) = unsafe { next.as_ref() } {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the same file takes the range's place, so its contents stay, and this is the
        // process's only thread.
        unsafe {
            let file = BorrowedFd::borrow_raw(file);
            if mm::mmap(base, len_bytes, ProtFlags::READ, flags, file, 0).is_err() {
                libc::abort();
            }
            // A system that does not overcommit may refuse this. Only a slice that was taken for
            // writing before the fork needs it.
            let _ = mm::mprotect(base, len_bytes, MprotectFlags::READ | MprotectFlags::WRITE);
            let _ = mm::madvise(base, len_bytes, Advice::LinuxDontDump);
        }
        next = older;
    }
}
