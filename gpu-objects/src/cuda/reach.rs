//! Letting one GPU's kernels read memory that lies on a peer or on the host.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use rustix::fs::OFlags;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::driver::call;
use super::gpu::Gpu;
use super::handles::Attribute;
use super::place;
use crate::{BoxError, Device, Region, Tensor, TensorError};

const DEVICE_MAP: u32 = 2;
const READ_ONLY: u32 = 8;

/// An address at which a GPU's kernels can read a tensor.
pub(crate) struct Reach {
    address: u64,
    /// Dropped before the memory that it pins.
    _pinned: Option<Pinned>,
    _region: Region,
}

impl Reach {
    /// The tensor is contiguous and not empty.
    pub fn new(tensor: &Tensor, reader: Device) -> Result<Self, TensorError> {
        let (gpu, region) = (*reader.context::<Gpu>()?, tensor.clone().into_region());
        if tensor.device() != reader {
            region.storage.wait_for_stream()?;
        }
        let reach = || match place(&region) {
            Some((arena, offset_bytes)) => {
                arena.open_to(gpu)?;
                Ok((arena.address() + offset_bytes as u64, None))
            }
            None => Pinned::new(&region, gpu).map(|(address, pinned)| (address, Some(pinned))),
        };
        let (address, pinned) = reach().map_err(|cause| reader.error(cause))?;
        Ok(Self { address, _pinned: pinned, _region: region })
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

/// Host pages, mapped once more and registered with the driver.
///
/// Registered ranges may not overlap, and neighbouring tensors share a page. In a mapping of its
/// own, a tensor overlaps nothing.
struct Pinned {
    gpu: Gpu,
    start: usize,
    len_bytes: usize,
    is_registered: bool,
}

impl Pinned {
    fn new(region: &Region, gpu: Gpu) -> Result<(u64, Self), BoxError> {
        let (arena, offset_bytes) = region.place().ok_or("it is in no host or CUDA arena")?;
        let page_bytes = rustix::param::page_size();
        let skipped = offset_bytes % page_bytes;
        let len_bytes = (skipped + region.len_bytes()).next_multiple_of(page_bytes);
        // Some GPUs can only pin pages for writing. No kernel of the runtime's writes to them.
        let (opened, access, flags) = match gpu.context.has(Attribute::RegistersReadOnly)? {
            true => (OFlags::RDONLY, ProtFlags::READ, DEVICE_MAP | READ_ONLY),
            false => (OFlags::RDWR, ProtFlags::READ | ProtFlags::WRITE, DEVICE_MAP),
        };
        let (file, from) = (arena.reopen(opened)?, (offset_bytes - skipped) as u64);
        // SAFETY: with a null hint the kernel picks unused addresses, so nothing is replaced.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len_bytes, access, MapFlags::SHARED, file, from)? };
        let mut pinned =
            Self { gpu, start: start.expose_provenance(), len_bytes, is_registered: false };

        gpu.bind()?;
        // SAFETY: the range is mapped until it has been unregistered.
        unsafe { call!(cuMemHostRegister_v2(start, len_bytes, flags)) }?;
        pinned.is_registered = true;
        let mut address = 0;
        // SAFETY: the first pointer is to a live integer, and the second was just registered.
        unsafe { call!(cuMemHostGetDevicePointer_v2(&mut address, start, 0)) }?;
        Ok((address + skipped as u64, pinned))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let start = ptr::with_exposed_provenance_mut::<c_void>(self.start);
        // SAFETY: this is the range that `new` mapped and registered. A gather waits for its
        // kernel, so none reads it. If the driver will not let go, the mapping stays.
        unsafe {
            let unregister = || call!(cuMemHostUnregister(start)).is_ok();
            if !self.is_registered || (self.gpu.bind().is_ok() && unregister()) {
                let _ = mm::munmap(start, self.len_bytes);
            }
        }
    }
}
