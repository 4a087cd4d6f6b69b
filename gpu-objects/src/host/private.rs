//! A host tensor mapped once more, for a library that ignores read-only marks.

#![allow(unsafe_code)]

use std::ptr;

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::{Device, Region, Tensor, TensorError};

/// A tensor's bytes, with no copy. A write goes to a copy of its page, which nobody else sees.
pub struct PrivateMapping {
    base: usize,
    /// The tensor starts so far into the first page.
    before_bytes: usize,
    /// It keeps the pages that have not been written as they are.
    region: Region,
}

impl PrivateMapping {
    /// The tensor must be on the host, and have elements.
    pub fn of(tensor: &Tensor) -> Result<Self, TensorError> {
        tensor.check_valid()?;
        let (region, failed) = (tensor.clone().into_region(), |cause| Device::CPU.error(cause));
        let (arena, offset_bytes) =
            region.place().ok_or_else(|| failed("it has no host memory to map".into()))?;
        let before_bytes = offset_bytes % rustix::param::page_size();
        let (len_bytes, start) =
            (before_bytes + region.len_bytes(), (offset_bytes - before_bytes) as u64);
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: with a null hint the kernel picks unused addresses.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), len_bytes, access, flags, arena.file(), start) };
        let base = base.map_err(|cause| {
            failed(format!("cannot map a tensor: {cause}; see vm.max_map_count").into())
        })?;
        Ok(Self { base: base.expose_provenance(), before_bytes, region })
    }

    /// Where the first element is, for as long as this lives.
    pub fn address(&self) -> usize {
        self.base + self.before_bytes
    }
}

impl Drop for PrivateMapping {
    fn drop(&mut self) {
        let len_bytes = self.before_bytes + self.region.len_bytes();
        // SAFETY: this is the mapping made in `of`, and no reference into it was given out.
        let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.base), len_bytes) };
    }
}
