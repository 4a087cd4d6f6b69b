//! One allocation of the driver's virtual-memory API, mapped for one GPU of this process.
//!
//! It is writable in the process that made it and read-only in all others, and its memory stays
//! until the last of them has dropped it or died.

#![allow(unsafe_code)]

use std::mem;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::time::Duration;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{
    self, CUdevice_attribute as Attribute, CUmemAccess_flags as Access,
    CUmemAllocationHandleType as HandleType, CUresult,
};
use parking_lot::Mutex;
use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::failed;
use super::gpu::Gpu;
use crate::host::ArenaId;
use crate::{BoxError, Device, Wanted, random_bytes};

const DESCRIPTOR: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// What another process must be told, besides the descriptor, to map an arena.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ArenaInfo {
    id: ArenaId,
    len_bytes: usize,
    /// The GPU that has the memory. Indices differ between processes; this does not.
    gpu: [u8; 16],
}

impl ArenaInfo {
    /// The arena's identity.
    pub fn id(&self) -> ArenaId {
        self.id
    }
}

/// Mapped device memory. Its fields are dropped in the order that the driver asks for.
pub struct CudaArena {
    pub(super) gpu: Gpu,
    info: ArenaInfo,
    mapping: Mapping,
    handle: Handle,
    file: OnceLock<OwnedFd>,
    alive: watch::Sender<()>,
    /// Who keeps the arena registered, and so must hear when its pool lets go of it.
    wanted: Mutex<Vec<Wanted>>,
}

struct Handle(sys::CUmemGenericAllocationHandle);

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is live and released once. Nothing can be done about a failure.
        let _ = unsafe { sys::cuMemRelease(self.0) };
    }
}

struct Mapping {
    address: sys::CUdeviceptr,
    len_bytes: usize,
    is_mapped: bool,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole range that was reserved. Memory is dropped only after the work
        // queued on it, so nothing uses the range.
        unsafe {
            if !self.is_mapped
                || sys::cuMemUnmap(self.address, self.len_bytes) == CUresult::CUDA_SUCCESS
            {
                let _ = sys::cuMemAddressFree(self.address, self.len_bytes);
            }
        }
    }
}

fn location(gpu: Gpu) -> sys::CUmemLocation {
    let kind = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32;
    // SAFETY: the struct is a type and an index under every CUDA version. Only the second field's
    // name differs, and a program's other crates may select any version.
    unsafe { mem::transmute([kind, gpu.context.ordinal() as i32]) }
}

fn properties(gpu: Gpu) -> Result<sys::CUmemAllocationProp, BoxError> {
    let has = |attribute| {
        gpu.context.attribute(attribute).map(|n| n != 0).map_err(failed("cuDeviceGetAttribute"))
    };
    let shareable =
        has(Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)?;
    // NCCL and UCX can only give the memory to a network card with this flag.
    let rdma = has(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)?;
    // SAFETY: the struct is integers, a pointer and enums that each have a zero.
    let mut properties: sys::CUmemAllocationProp = unsafe { mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = location(gpu);
    properties.allocFlags.gpuDirectRDMACapable = rdma.into();
    if shareable {
        properties.requestedHandleTypes = DESCRIPTOR;
    }
    Ok(properties)
}

impl CudaArena {
    /// Allocates at least `len_bytes`; `None` if the GPU is full.
    pub(super) fn create(gpu: Gpu, len_bytes: usize) -> Result<Option<Self>, BoxError> {
        gpu.bind()?;
        let properties = properties(gpu)?;
        let (mut granule, mut handle) = (0, 0);
        let recommended =
            sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
        // SAFETY: both pointers are to live values of the right types.
        let asked =
            unsafe { sys::cuMemGetAllocationGranularity(&mut granule, &properties, recommended) };
        asked.result().map_err(failed("cuMemGetAllocationGranularity"))?;
        let len_bytes = len_bytes.next_multiple_of(granule.max(1));
        // SAFETY: likewise.
        match unsafe { sys::cuMemCreate(&mut handle, len_bytes, &properties, 0) }.result() {
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => return Ok(None),
            created => created.map_err(failed("cuMemCreate"))?,
        }
        let info = ArenaInfo { id: ArenaId::from_bytes(random_bytes()), len_bytes, gpu: gpu.uuid };
        Self::map(gpu, info, Handle(handle), Access::CU_MEM_ACCESS_FLAGS_PROT_READWRITE).map(Some)
    }

    /// Maps another process's arena read-only for `device`. It fails if the memory is on another
    /// GPU to which `device` has no peer access.
    pub fn import(device: Device, info: ArenaInfo, file: OwnedFd) -> Result<Self, BoxError> {
        let gpu = *device.context::<Gpu>()?;
        gpu.bind()?;
        let (mut handle, raw) = (0, std::ptr::without_provenance_mut(file.as_raw_fd() as usize));
        // SAFETY: the driver takes a descriptor in place of the pointer, and this one is open.
        let imported = unsafe { sys::cuMemImportFromShareableHandle(&mut handle, raw, DESCRIPTOR) };
        imported.result().map_err(failed("cuMemImportFromShareableHandle"))?;
        let arena = Self::map(gpu, info, Handle(handle), Access::CU_MEM_ACCESS_FLAGS_PROT_READ)?;
        // Kept in order to forward views, since an imported handle may not export again.
        arena.file.get_or_init(|| file);
        Ok(arena)
    }

    fn map(gpu: Gpu, info: ArenaInfo, handle: Handle, flags: Access) -> Result<Self, BoxError> {
        let (mut address, len_bytes) = (0, info.len_bytes);
        // SAFETY: the pointer is to a live integer, and the driver picks unused addresses.
        let reserved = unsafe { sys::cuMemAddressReserve(&mut address, len_bytes, 0, 0, 0) };
        reserved.result().map_err(failed("cuMemAddressReserve"))?;
        let mut mapping = Mapping { address, len_bytes, is_mapped: false };
        // SAFETY: the range was just reserved, and the driver checks the size against the handle's.
        unsafe { sys::cuMemMap(address, len_bytes, 0, handle.0, 0) }
            .result()
            .map_err(failed("cuMemMap"))?;
        mapping.is_mapped = true;
        let access = sys::CUmemAccessDesc { location: location(gpu), flags };
        // SAFETY: the range is mapped, and the pointer is to one live descriptor.
        unsafe { sys::cuMemSetAccess(address, len_bytes, &access, 1) }
            .result()
            .map_err(failed("cuMemSetAccess"))?;
        Ok(Self {
            gpu,
            info,
            mapping,
            handle,
            file: OnceLock::new(),
            alive: watch::Sender::new(()),
            wanted: Mutex::default(),
        })
    }

    /// Lets another GPU of this process's read the arena. It fails if that has no peer access.
    pub(super) fn open_to(&self, reader: Gpu) -> Result<(), BoxError> {
        if reader.uuid == self.gpu.uuid {
            return Ok(());
        }
        self.gpu.bind()?;
        let flags = Access::CU_MEM_ACCESS_FLAGS_PROT_READ;
        let access = sys::CUmemAccessDesc { location: location(reader), flags };
        // SAFETY: the range is mapped, and the pointer is to one live descriptor.
        unsafe { sys::cuMemSetAccess(self.address(), self.len_bytes(), &access, 1) }
            .result()
            .map_err(failed("cuMemSetAccess"))
    }

    /// What to tell a process that wants to map the arena.
    pub fn info(&self) -> ArenaInfo {
        self.info
    }

    /// The descriptor to pass to it.
    pub fn file(&self) -> Result<BorrowedFd<'_>, BoxError> {
        if let Some(file) = self.file.get() {
            return Ok(file.as_fd());
        }
        self.gpu.bind()?;
        let mut raw = -1i32;
        // SAFETY: for this handle type the driver writes one `int`.
        let exported = unsafe {
            sys::cuMemExportToShareableHandle((&raw mut raw).cast(), self.handle.0, DESCRIPTOR, 0)
        };
        exported.result().map_err(failed("cuMemExportToShareableHandle"))?;
        // SAFETY: the driver has just opened this descriptor for the caller.
        let file = unsafe { OwnedFd::from_raw_fd(raw) };
        // A child process that inherited it would keep the memory.
        fcntl_setfd(&file, FdFlags::CLOEXEC)?;
        Ok(self.file.get_or_init(|| file).as_fd())
    }

    /// A receiver that closes when the arena is dropped.
    pub fn watch(&self) -> watch::Receiver<()> {
        self.alive.subscribe()
    }

    /// Whether the memory is on the GPU that it is mapped for.
    pub fn is_local(&self) -> bool {
        self.info.gpu == self.gpu.uuid
    }

    pub(crate) fn bind(&self) -> Result<(), BoxError> {
        self.gpu.bind()
    }

    pub(crate) fn on_retirement(&self, wanted: Wanted) {
        self.wanted.lock().push(wanted);
    }

    /// Asks whoever has the arena registered to drop it now.
    pub(super) fn retire(&self) {
        self.wanted.lock().drain(..).for_each(|wanted| wanted(Duration::ZERO));
    }

    pub(crate) fn address(&self) -> u64 {
        self.mapping.address
    }

    pub(crate) fn len_bytes(&self) -> usize {
        self.info.len_bytes
    }
}
