//! Mapped host memory, which holds the bytes behind every pointer that the double gives out.
//!
//! Streams and other processes may race on these bytes, as they do on a GPU. So they are only
//! ever copied through raw pointers, and no reference to them is formed.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::mm::{
    Advice, MapFlags, MprotectFlags, ProtFlags, madvise, mmap, mmap_anonymous, mprotect, munmap,
};

use crate::error::Result;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const LAZY: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);
const SLAB_BYTES: usize = 64 << 30;
/// The gap after each range, so that an overrun meets no neighbour.
const GUARD_BYTES: usize = 4096;

/// Hands out address ranges that the host cannot touch, and never the same one twice.
#[derive(Default)]
pub struct Addresses {
    slabs: Vec<std::ops::Range<usize>>,
    next: usize,
}

impl Addresses {
    pub fn take(&mut self, len: usize, alignment: usize) -> Result<usize> {
        let needed = len.saturating_add(alignment).saturating_add(GUARD_BYTES);
        if self.slabs.last().is_none_or(|slab| slab.end - self.next < needed) {
            let slab_bytes = needed.max(SLAB_BYTES);
            // SAFETY: the kernel picks an unused range.
            let slab =
                unsafe { mmap_anonymous(ptr::null_mut(), slab_bytes, ProtFlags::empty(), LAZY) }?;
            self.next = slab as usize;
            self.slabs.push(self.next..self.next + slab_bytes);
        }
        let start = self.next.next_multiple_of(alignment);
        self.next = start + len + GUARD_BYTES;
        Ok(start)
    }

    /// Takes a range and opens it to the host until the region is dropped.
    pub fn take_for_host(&mut self, len: usize) -> Result<Region> {
        let page_bytes = rustix::param::page_size();
        let start = self.take(len.saturating_add(page_bytes), page_bytes)? as *mut u8;
        // SAFETY: the pages are part of a slab, and no other range shares them.
        unsafe { mprotect(start.cast(), len, MprotectFlags::READ | MprotectFlags::WRITE) }?;
        Ok(Region { start, len, origin: Origin::Slab })
    }

    pub fn contains(&self, address: usize) -> bool {
        self.slabs.iter().any(|slab| slab.contains(&address))
    }
}

pub struct Region {
    start: *mut u8,
    len: usize,
    origin: Origin,
}

enum Origin {
    Mapped,
    Slab,
    Borrowed,
}

// SAFETY: the bytes belong to no thread.
unsafe impl Send for Region {}
// SAFETY: the bytes are only copied, and a race on them is the modelled program's own.
unsafe impl Sync for Region {}

impl Region {
    /// Memory that no other process has, and that this one can map twice.
    pub fn private(len: usize) -> Result<Self> {
        let flags = MapFlags::SHARED | MapFlags::NORESERVE;
        // SAFETY: the kernel picks an unused range.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) }?;
        Ok(Self { start: start.cast(), len, origin: Origin::Mapped })
    }

    pub fn shared(file: BorrowedFd<'_>, len: usize) -> Result<Self> {
        // SAFETY: the kernel picks an unused range.
        let start = unsafe { mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, 0) }?;
        Ok(Self { start: start.cast(), len, origin: Origin::Mapped })
    }

    /// # Safety
    ///
    /// The bytes must be valid for each use of the region.
    pub unsafe fn borrowed(start: *mut u8, len: usize) -> Self {
        Self { start, len, origin: Origin::Borrowed }
    }

    pub fn address(&self) -> usize {
        self.start as usize
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the pages could be pinned for writing.
    pub fn is_writable(&self) -> bool {
        let skipped = self.address() % rustix::param::page_size();
        let first = self.start.wrapping_sub(skipped).cast();
        // SAFETY: this advice faults the pages in, and changes no byte.
        unsafe { madvise(first, skipped + self.len, Advice::LinuxPopulateWrite) }.is_ok()
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "range outside the region");
        self.start.wrapping_add(offset)
    }

    pub fn fill(&self, offset: usize, len: usize, byte: u8) {
        // SAFETY: `at` checks the range.
        unsafe { self.at(offset, len).write_bytes(byte, len) }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the range.
        unsafe { ptr::copy(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len()) }
    }

    pub fn copy_from(&self, offset: usize, source: &Region, source_offset: usize, len: usize) {
        // SAFETY: `at` checks both ranges.
        unsafe { ptr::copy(source.at(source_offset, len), self.at(offset, len), len) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let (start, len) = (self.start.cast(), self.len);
        let _ = match self.origin {
            // SAFETY: the region owns the mapping.
            Origin::Mapped => unsafe { munmap(start, len) },
            // SAFETY: the region owns these pages of the slab.
            Origin::Slab => unsafe {
                mmap_anonymous(start, len, ProtFlags::empty(), LAZY | MapFlags::FIXED).map(drop)
            },
            Origin::Borrowed => Ok(()),
        };
    }
}
