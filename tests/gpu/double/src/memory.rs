//! Physical memory: its bytes, its charge against a device, and its sharing between processes.
//!
//! Memory that can be shared is a memfd. Its bytes are followed by a trailer that names its device.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use crate::devices::Device;
use crate::error::{Error, INVALID_HANDLE, INVALID_VALUE, OUT_OF_MEMORY, Result, ensure};
use crate::region::Region;
use crate::settings::SETTINGS;

const MAGIC: [u8; 7] = *b"stayput";
const TRAILER_BYTES: u64 = 8;
/// Garbage stops here, so that a large allocation costs no host memory until it is used.
const GARBAGE_BYTES: usize = 8 << 20;
const GARBAGE: u8 = 0xdb;

static USED_BYTES: [AtomicUsize; 256] = [const { AtomicUsize::new(0) }; 256];

pub fn free_bytes(device: Device) -> usize {
    SETTINGS.memory_bytes - USED_BYTES[usize::from(device.0)].load(SeqCst)
}

struct Charge {
    device: Device,
    bytes: usize,
}

impl Charge {
    fn new(device: Device, bytes: usize) -> Result<Self> {
        let add = |used: usize| used.checked_add(bytes).filter(|sum| *sum <= SETTINGS.memory_bytes);
        let added = USED_BYTES[usize::from(device.0)].fetch_update(SeqCst, SeqCst, add);
        added.map(|_| Self { device, bytes }).map_err(|_| Error::quiet(OUT_OF_MEMORY))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        USED_BYTES[usize::from(self.device.0)].fetch_sub(self.bytes, SeqCst);
    }
}

pub struct Memory {
    pub region: Region,
    /// For pinned memory, the device whose context allocated it.
    pub device: Device,
    file: Option<File>,
    charge: Mutex<Option<Charge>>,
}

impl Memory {
    pub fn allocate(device: Device, len: usize, shareable: bool) -> Result<Self> {
        ensure!(len > 0, INVALID_VALUE, "the size is zero");
        let charge = Mutex::new(Some(Charge::new(device, len)?));
        let (region, file) = if shareable {
            let file = memfd_create("stayput-cuda-double", MemfdFlags::CLOEXEC)?;
            ftruncate(&file, len as u64 + TRAILER_BYTES)?;
            rustix::io::pwrite(&file, &[&MAGIC[..], &[device.0]].concat(), len as u64)?;
            (Region::shared(file.as_fd(), len)?, Some(file.into()))
        } else {
            (Region::private(len)?, None)
        };
        region.fill(0, len.min(GARBAGE_BYTES), GARBAGE);
        Ok(Self { region, device, file, charge })
    }

    pub fn pinned(device: Device, region: Region) -> Self {
        region.fill(0, region.len().min(GARBAGE_BYTES), GARBAGE);
        Self { region, device, file: None, charge: Mutex::default() }
    }

    pub fn registered(device: Device, region: Region) -> Self {
        Self { region, device, file: None, charge: Mutex::default() }
    }

    /// Lets other allocations have the room, ahead of the drop.
    pub fn refund(&self) {
        self.charge.lock().take();
    }

    pub fn is_shareable(&self) -> bool {
        self.file.is_some()
    }

    fn file(&self) -> Result<&File> {
        let reason = "the memory was imported, or made without requestedHandleTypes";
        self.file.as_ref().ok_or_else(|| Error::new(INVALID_VALUE, reason))
    }

    /// A new descriptor, which the caller must close.
    pub fn export(&self) -> Result<RawFd> {
        Ok(rustix::io::fcntl_dupfd_cloexec(self.file()?, 0)?.into_raw_fd())
    }

    /// Maps the memory behind a descriptor, which stays the caller's.
    pub fn import(descriptor: RawFd) -> Result<Self> {
        let memory = open(&format!("/proc/self/fd/{descriptor}")).map(|file| Self::map(&file));
        memory.unwrap_or_else(|| {
            Err(Error::new(INVALID_VALUE, format!("descriptor {descriptor} is not device memory")))
        })
    }

    fn map(file: &File) -> Result<Self> {
        let len = file.metadata().map_or(0, |file| file.len()).saturating_sub(TRAILER_BYTES);
        let mut trailer = [0; TRAILER_BYTES as usize];
        let ours = file.read_exact_at(&mut trailer, len).is_ok() && trailer.starts_with(&MAGIC);
        ensure!(ours, INVALID_VALUE, "the descriptor is not device memory");
        let region = Region::shared(file.as_fd(), len as usize)?;
        Ok(Self { region, device: Device(trailer[7]), file: None, charge: Mutex::default() })
    }
}

/// Opens the file behind a descriptor's link, unless that could block or disturb a device.
fn open(link: &str) -> Option<File> {
    std::fs::metadata(link).ok().filter(|file| file.is_file())?;
    File::options().read(true).write(true).open(link).ok()
}

/// A `CUipcMemHandle`: where the exporter keeps the memory open.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct IpcHandle {
    process: u32,
    descriptor: RawFd,
    inode: u64,
    unused: [u8; 48],
}

impl IpcHandle {
    pub fn new(memory: &Memory) -> Result<Self> {
        let file = memory.file()?;
        let inode = rustix::fs::fstat(file)?.st_ino;
        let (process, descriptor) = (std::process::id(), file.as_raw_fd());
        Ok(Self { process, descriptor, inode, unused: [0; 48] })
    }

    fn link(&self) -> String {
        format!("/proc/{}/fd/{}", self.process, self.descriptor)
    }

    /// Whether the exporter is alive and has not freed the memory.
    pub fn is_live(&self) -> bool {
        std::fs::metadata(self.link()).is_ok_and(|file| file.ino() == self.inode)
    }

    pub fn open(&self) -> Result<Memory> {
        let foreign = self.process != std::process::id();
        ensure!(foreign, INVALID_CONTEXT, "the handle was exported by this process");
        let file = self.is_live().then(|| open(&self.link())).flatten();
        Memory::map(&file.ok_or_else(|| Error::new(INVALID_HANDLE, "the memory is gone"))?)
    }
}
