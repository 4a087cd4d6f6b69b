//! Ranges of storage as transports see them: published ones, and ones being filled.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::host::{Arena, View};
use crate::storage::Storage;
use crate::{Device, DeviceMemory, Hold, StorageId, TensorError};

/// Published bytes on some device. They do not change, and stay allocated, while a clone lives.
#[derive(Clone)]
pub struct Region {
    pub(crate) storage: Storage,
    pub(crate) range: Range<usize>,
}

impl Region {
    /// The region's size.
    pub fn len_bytes(&self) -> usize {
        self.range.len()
    }

    /// Where the bytes are.
    pub fn device(&self) -> Device {
        self.storage.device()
    }

    /// The bytes, if they are in host memory.
    pub fn as_host(&self) -> Option<&[u8]> {
        self.storage.host(self.range.clone())
    }

    /// The allocation that has the bytes, and their offset in it, if they are on an accelerator.
    pub fn device_memory(&self) -> Option<(&dyn DeviceMemory, usize)> {
        Some((self.storage.device_memory()?, self.range.start))
    }

    /// Copies the bytes from `offset_bytes` on into `target`, from any device. It blocks meanwhile.
    pub fn read(&self, offset_bytes: usize, target: &mut [u8]) -> Result<(), TensorError> {
        self.storage.read(self.locate(offset_bytes, target.len())?, target)
    }

    fn locate(&self, offset_bytes: usize, len_bytes: usize) -> Result<usize, TensorError> {
        if offset_bytes.checked_add(len_bytes).is_none_or(|end| end > self.len_bytes()) {
            let reason =
                format!("{len_bytes} bytes at offset {offset_bytes} lie outside the region");
            return Err(TensorError::shape(&[self.len_bytes()], reason));
        }
        Ok(self.range.start + offset_bytes)
    }
}

#[doc(hidden)]
impl Region {
    pub fn from_view(view: View) -> Self {
        let storage = Storage::from_view(view);
        Self { range: 0..storage.len_bytes(), storage }
    }

    pub fn slice(&self, range: Range<usize>) -> Result<Self, TensorError> {
        let start = self.locate(range.start, range.len())?;
        Ok(Self { storage: self.storage.clone(), range: start..start + range.len() })
    }

    pub fn storage_id(&self) -> StorageId {
        self.storage.id()
    }

    /// The host arena that has the bytes, and their offset in it.
    pub fn place(&self) -> Option<(&Arc<Arena>, usize)> {
        self.storage.place().map(|(arena, offset)| (arena, offset + self.range.start))
    }

    /// From now on, readers of its storage on other GPUs get a view of it instead of a copy.
    pub fn make_resident(&self) {
        self.storage.resident().store(true, Ordering::Relaxed);
    }

    /// Puts host memory of this process's into huge pages if it can, which speeds up random reads.
    pub fn use_huge_pages(&self) {
        if let Some((arena, start)) = self.place().filter(|_| self.borrowed().is_none()) {
            arena.collapse(start..start + self.len_bytes());
        }
    }

    pub fn is_resident(&self) -> bool {
        self.storage.resident().load(Ordering::Relaxed)
    }

    /// The hold on the owner's memory, if the region is a view of another process's.
    pub fn borrowed(&self) -> Option<&Hold> {
        self.storage.borrowed()
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes on {})", self.len_bytes(), self.device())
    }
}

/// Bytes on some device that nothing else can see, for a transport to fill.
#[derive(Debug)]
pub struct RegionMut(Region);

impl RegionMut {
    /// Fresh memory with unspecified contents.
    #[doc(hidden)]
    pub fn allocate(device: Device, len_bytes: usize) -> Result<Self, TensorError> {
        Ok(Self(Region { storage: Storage::allocate(device, len_bytes)?, range: 0..len_bytes }))
    }

    /// Takes a region over if nothing else shares its storage.
    #[doc(hidden)]
    pub fn claim(mut region: Region) -> Result<Self, Region> {
        if !region.storage.is_writable() {
            return Err(region);
        }
        region.storage.unshare();
        Ok(Self(region))
    }

    #[doc(hidden)]
    pub fn as_region(&self) -> &Region {
        &self.0
    }

    #[doc(hidden)]
    pub fn freeze(self) -> Region {
        self.0
    }

    /// Its storage, and its offset there.
    pub(crate) fn storage_mut(&mut self) -> (&mut Storage, usize) {
        (&mut self.0.storage, self.0.range.start)
    }

    pub(crate) fn set_valid(&mut self, valid: bool) {
        self.0.storage.set_valid(valid);
    }

    /// The region's size.
    pub fn len_bytes(&self) -> usize {
        self.0.len_bytes()
    }

    /// Where the bytes are.
    pub fn device(&self) -> Device {
        self.0.device()
    }

    /// The bytes, if they are in host memory.
    pub fn as_host_mut(&mut self) -> Option<&mut [u8]> {
        self.0.storage.host_mut(self.0.range.clone())
    }

    /// The allocation that has the bytes, and their offset in it, if they are on an accelerator.
    pub fn device_memory_mut(&mut self) -> Option<(&mut dyn DeviceMemory, usize)> {
        Some((self.0.storage.device_memory_mut()?, self.0.range.start))
    }

    /// Moves the memory out, and leaves an empty region.
    ///
    /// It is for a library that may go on writing after a receive is dropped: keep the result until
    /// the library has stopped, and put it back before the receive succeeds. A target that is left
    /// empty is replaced with fresh memory.
    pub fn take(&mut self) -> Self {
        let empty = Self::allocate(self.device(), 0).expect("nothing is allocated");
        std::mem::replace(self, empty)
    }

    /// Copies `source` into the region from `offset_bytes` on, on any device. It blocks meanwhile.
    pub fn write(&mut self, offset_bytes: usize, source: &[u8]) -> Result<(), TensorError> {
        let offset_bytes = self.0.locate(offset_bytes, source.len())?;
        self.0.storage.write(offset_bytes, source)
    }
}
