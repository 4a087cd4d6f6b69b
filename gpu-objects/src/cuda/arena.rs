//! One allocation of the driver's virtual-memory API, mapped for one GPU of this process.
//!
//! It is writable in the process that made it and read-only in all others, and its memory stays
//! until the last of them has dropped it or died.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::driver::{Address, DriverError, Grant, Location, OUT_OF_MEMORY, Properties, call};
use super::gpu::Gpu;
use super::handles::Attribute;
use crate::host::ArenaId;
use crate::{BoxError, Device, Wanted, random_bytes};

// Values of `cuda.h`.
const DESCRIPTOR: u32 = 1;
const ON_DEVICE: u32 = 1;
const PINNED: u32 = 1;
const RECOMMENDED: u32 = 1;
const READ: u32 = 1;
const READ_WRITE: u32 = 3;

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

struct Handle(u64);

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is live and released once. Nothing can be done about a failure.
        let _ = unsafe { call!(cuMemRelease(self.0)) };
    }
}

struct Mapping {
    address: Address,
    len_bytes: usize,
    is_mapped: bool,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole range that was reserved. Memory is dropped only after the work
        // queued on it, so nothing uses the range.
        unsafe {
            if !self.is_mapped || call!(cuMemUnmap(self.address, self.len_bytes)).is_ok() {
                let _ = call!(cuMemAddressFree(self.address, self.len_bytes));
            }
        }
    }
}

impl Mapping {
    fn grant(&self, to: Gpu, access: u32) -> Result<(), DriverError> {
        let grant = Grant { location: location(to), access };
        // SAFETY: the driver checks that the range is mapped, and the pointer is to one live grant.
        unsafe { call!(cuMemSetAccess(self.address, self.len_bytes, &grant, 1)) }
    }
}

fn location(gpu: Gpu) -> Location {
    Location { kind: ON_DEVICE, ordinal: gpu.context.device }
}

fn properties(gpu: Gpu) -> Result<Properties, DriverError> {
    Ok(Properties {
        kind: PINNED,
        handle_types: if gpu.context.has(Attribute::ExportsDescriptors)? { DESCRIPTOR } else { 0 },
        location: location(gpu),
        windows_metadata: 0,
        compression: 0,
        // NCCL and UCX can only give the memory to a network card with this flag.
        is_rdma_capable: gpu.context.has(Attribute::RdmaWithVirtualMemory)?.into(),
        unused: [0; _],
    })
}

impl CudaArena {
    /// Allocates at least `len_bytes`; `None` if the GPU is full.
    pub(super) fn create(gpu: Gpu, len_bytes: usize) -> Result<Option<Self>, BoxError> {
        gpu.bind()?;
        let properties = properties(gpu)?;
        let (mut granule, mut handle) = (0, 0);
        // SAFETY: both pointers are to live values of the right types.
        unsafe { call!(cuMemGetAllocationGranularity(&mut granule, &properties, RECOMMENDED)) }?;
        let len_bytes = len_bytes.next_multiple_of(granule.max(1));
        // SAFETY: likewise.
        match unsafe { call!(cuMemCreate(&mut handle, len_bytes, &properties, 0)) } {
            Err(DriverError { code: OUT_OF_MEMORY, .. }) => return Ok(None),
            created => created?,
        }
        let info = ArenaInfo { id: ArenaId::from_bytes(random_bytes()), len_bytes, gpu: gpu.uuid };
        Self::map(gpu, info, Handle(handle), READ_WRITE).map(Some)
    }

    /// Maps another process's arena read-only for `device`. It fails if the memory is on another
    /// GPU to which `device` has no peer access.
    pub fn import(device: Device, info: ArenaInfo, file: OwnedFd) -> Result<Self, BoxError> {
        let gpu = *device.context::<Gpu>()?;
        gpu.bind()?;
        let (mut handle, raw) = (0, file.as_raw_fd() as usize);
        // SAFETY: the driver takes a descriptor in place of the pointer, and this one is open.
        unsafe { call!(cuMemImportFromShareableHandle(&mut handle, raw, DESCRIPTOR)) }?;
        let arena = Self::map(gpu, info, Handle(handle), READ)?;
        // Kept in order to forward views, since an imported handle may not export again.
        arena.file.get_or_init(|| file);
        Ok(arena)
    }

    fn map(gpu: Gpu, info: ArenaInfo, handle: Handle, access: u32) -> Result<Self, BoxError> {
        let (mut address, len_bytes) = (0, info.len_bytes);
        // SAFETY: the pointer is to a live integer, and the driver picks unused addresses.
        unsafe { call!(cuMemAddressReserve(&mut address, len_bytes, 0, 0, 0)) }?;
        let mut mapping = Mapping { address, len_bytes, is_mapped: false };
        // SAFETY: the range was just reserved, and the driver checks the size against the handle's.
        unsafe { call!(cuMemMap(address, len_bytes, 0, handle.0, 0)) }?;
        mapping.is_mapped = true;
        mapping.grant(gpu, access)?;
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
        Ok(self.mapping.grant(reader, READ)?)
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
        unsafe { call!(cuMemExportToShareableHandle(&mut raw, self.handle.0, DESCRIPTOR, 0)) }?;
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
