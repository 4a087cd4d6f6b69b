//! Maps memory that several processes share, as `f32` elements or as a queue.
//!
//! Invariants:
//!
//! 1. A region's size is sealed, so a mapping never outlives its pages.
//! 2. Processes take turns. Each borrows the elements only between reading a
//!    signal and passing it on, and a region's one writer never has its turn
//!    while a reader does. The workloads keep this; the types cannot.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::{ptr, slice};

use anyhow::{Result, ensure};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use crate::signals::Queue;

const HUGE_PAGE_BYTES: usize = 2 << 20;
const MADV_COLLAPSE: i32 = 25;

/// Creates a zeroed region for other processes to map.
pub fn create_region(size_bytes: usize) -> Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let region = File::from(memfd_create("stayput-limit", flags)?);
    region.set_len(size_bytes.try_into()?)?;
    fcntl_add_seals(&region, SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(region)
}

/// A whole region with its pages faulted in, and huge if the kernel allows. It is unmapped on drop.
pub struct Mapping {
    /// The addresses that were set aside, so that `start` could be on a huge page's edge.
    reserved: *mut c_void,
    start: *mut c_void,
    size_bytes: usize,
}

impl Mapping {
    pub fn new(region: &File) -> Result<Self> {
        ensure!(
            fcntl_get_seals(region)?.contains(SealFlags::SHRINK),
            "the region may shrink (invariant 1)"
        );
        let size_bytes: usize = region.metadata()?.len().try_into()?;
        let (room, none) = (size_bytes + HUGE_PAGE_BYTES, ProtFlags::empty());
        // SAFETY: the kernel picks the address, so no memory in use is replaced.
        let reserved = unsafe { mmap_anonymous(ptr::null_mut(), room, none, MapFlags::PRIVATE) }?;
        let start = reserved.map_addr(|address| address.next_multiple_of(HUGE_PAGE_BYTES));
        let mapping = Self { reserved, start, size_bytes };
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::SHARED | MapFlags::POPULATE | MapFlags::FIXED;
        // SAFETY: the range lies in what was just reserved. Collapsing keeps its contents, and
        // if that fails, its pages too.
        unsafe {
            mmap(start, size_bytes, protection, flags, region, 0)?;
            libc::madvise(start, size_bytes - size_bytes % HUGE_PAGE_BYTES, MADV_COLLAPSE);
        }
        Ok(mapping)
    }

    pub fn queue(&self) -> &Queue {
        assert_eq!(self.size_bytes, size_of::<Queue>());
        // SAFETY: the range is page-aligned, of that size, and stays mapped (invariant 1). A queue
        // is all atomics, valid as zeros, and its region is never borrowed as elements.
        unsafe { &*self.start.cast() }
    }

    pub fn elements(&self) -> &[f32] {
        // SAFETY: the range is page-aligned and stays mapped (invariant 1), any
        // bits are a valid `f32`, and nobody writes during our turn (invariant 2).
        unsafe { slice::from_raw_parts(self.start.cast(), self.size_bytes / size_of::<f32>()) }
    }

    pub fn elements_mut(&mut self) -> &mut [f32] {
        // SAFETY: as in `elements`. `&mut self` excludes other borrows in this
        // process, and invariant 2 excludes those of other processes.
        unsafe { slice::from_raw_parts_mut(self.start.cast(), self.size_bytes / size_of::<f32>()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` reserved, and no borrow outlives `self`.
        let unmapped = unsafe { munmap(self.reserved, self.size_bytes + HUGE_PAGE_BYTES) };
        debug_assert!(unmapped.is_ok());
    }
}
