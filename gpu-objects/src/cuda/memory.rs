//! A tensor's GPU memory: a block of this process's pool, or a view of another's arena.

#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use super::CudaArena;
use super::driver::call;
use super::pool::Block;
use crate::paged::Checkout;
use crate::storage::Storage;
use crate::{BoxError, Device, DeviceMemory, Hold, Region, RegionMut, TensorError, device};

pub(super) struct CudaMemory {
    /// `None` for a view. It is dropped first, so that the pool is the arena's last owner.
    _block: Option<Block>,
    /// In place of the block, for a part of a larger allocation.
    _keeper: Option<Box<dyn Send + Sync>>,
    arena: Arc<CudaArena>,
    range: Range<usize>,
}

impl CudaMemory {
    pub fn from_block(block: Block) -> Self {
        let (arena, range) = (block.arena.clone(), block.range.clone());
        Self { _block: Some(block), _keeper: None, arena, range }
    }

    fn of(memory: &dyn DeviceMemory) -> Option<&Self> {
        (memory as &dyn Any).downcast_ref()
    }

    /// The address of a range, which is checked to be mapped.
    fn locate(&self, offset_bytes: usize, len_bytes: usize) -> Result<u64, BoxError> {
        match offset_bytes.checked_add(len_bytes) {
            Some(end) if end <= self.range.len() => Ok(self.address() + offset_bytes as u64),
            _ => Err("a range lies outside its allocation".into()),
        }
    }
}

impl DeviceMemory for CudaMemory {
    fn address(&self) -> u64 {
        self.arena.address() + self.range.start as u64
    }

    fn read(&self, offset_bytes: usize, target: &mut [u8]) -> Result<(), BoxError> {
        let address = self.locate(offset_bytes, target.len())?;
        // SAFETY: the range was checked, and `self` keeps it mapped.
        unsafe { self.arena.gpu.copiers.download(address, target) }
    }

    fn write(&mut self, offset_bytes: usize, source: &[u8]) -> Result<(), BoxError> {
        let address = self.locate(offset_bytes, source.len())?;
        // SAFETY: likewise, and `self` is borrowed mutably.
        unsafe { self.arena.gpu.copiers.upload(address, source) }
    }

    fn queue_copy(
        &mut self,
        offset_bytes: usize,
        source: &dyn DeviceMemory,
        source_offset_bytes: usize,
        len_bytes: usize,
    ) -> Result<(), BoxError> {
        let source = Self::of(source).ok_or("the source is not CUDA memory")?;
        let (to, from) =
            (self.locate(offset_bytes, len_bytes)?, source.locate(source_offset_bytes, len_bytes)?);
        let gpu = self.arena.gpu;
        gpu.bind()?;
        // SAFETY: both ranges were checked, and stay mapped until the work on this stream has ended.
        Ok(unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, len_bytes, gpu.stream.raw())) }?)
    }
}

/// The arena that has a region's bytes, and their offset in it.
pub fn place(region: &Region) -> Option<(&Arc<CudaArena>, usize)> {
    let (memory, offset_bytes) = region.device_memory()?;
    CudaMemory::of(memory).map(|memory| (&memory.arena, memory.range.start + offset_bytes))
}

/// Views part of an arena that was imported for `device`.
///
/// Unless the owner leaves the range alone, which `hold` tells it to, reads give other bytes.
pub fn view(
    device: Device,
    arena: Arc<CudaArena>,
    range: Range<usize>,
    hold: Option<Hold>,
) -> Result<Region, BoxError> {
    if range.start > range.end || range.end > arena.len_bytes() {
        return Err("a described range lies outside its arena".into());
    }
    let len_bytes = range.len();
    let memory = CudaMemory { _block: None, _keeper: None, arena, range };
    let buffer = device::open(device)?.view(Box::new(memory), hold);
    Ok(Region { storage: Storage::from_device(buffer, len_bytes), range: 0..len_bytes })
}

/// The memory of one page. Its checkout goes back after the work that was queued when it was dropped.
pub(crate) fn page(checkout: Checkout) -> Result<Region, TensorError> {
    part(checkout.whole().slice(checkout.range(0))?, checkout)
}

/// The same GPU memory as a storage of its own, so that its holders are counted apart from those of
/// the rest. `keeper` is dropped once they have gone, and the work that was queued by then has ended.
pub fn part(bytes: Region, keeper: impl Send + Sync + 'static) -> Result<Region, TensorError> {
    let (device, len_bytes) = (bytes.device(), bytes.len_bytes());
    let own = place(&bytes).filter(|_| bytes.borrowed().is_none());
    let (arena, start) =
        own.ok_or_else(|| device.error("it is not this process's GPU memory".into()))?;
    let (arena, range) = (arena.clone(), start..start + len_bytes);
    let memory =
        CudaMemory { _block: None, _keeper: Some(Box::new((bytes, keeper))), arena, range };
    let buffer = device::open(device)?.page(Box::new(memory));
    Ok(Region { storage: Storage::from_device(buffer, len_bytes), range: 0..len_bytes })
}

/// Copies each published source to its target, all on one GPU, and blocks until that is done.
pub fn copy_all(sources: &[Region], targets: &mut [RegionMut]) -> Result<(), BoxError> {
    let (mut gpu, mut are_local) = (None, true);
    let mut locate = |region: &Region, len_bytes| {
        let (arena, offset_bytes) = place(region)
            .filter(|_| region.len_bytes() == len_bytes)
            .ok_or("a region does not fit")?;
        if gpu.get_or_insert(arena.gpu).uuid != arena.gpu.uuid {
            return Err(BoxError::from("the regions are mapped for different GPUs"));
        }
        are_local &= arena.is_local();
        Ok(arena.address() + offset_bytes as u64)
    };
    let copy = |(source, target): (&Region, &mut RegionMut)| {
        let len_bytes = target.len_bytes();
        Ok((locate(target.as_region(), len_bytes)?, locate(source, len_bytes)?, len_bytes))
    };
    let copies = sources.iter().zip(targets).map(copy).collect::<Result<Vec<_>, BoxError>>()?;
    // SAFETY: each range is a live region of this GPU's, and the targets are borrowed mutably.
    gpu.map_or(Ok(()), |gpu| unsafe { gpu.copiers.copy_all(&copies, are_local) })
}

/// Copies views of a peer GPU's memory to the GPU that they are mapped for.
pub fn own_copies(views: &[Region]) -> Result<Vec<Region>, BoxError> {
    let allocate = |view: &Region| RegionMut::allocate(view.device(), view.len_bytes());
    let mut targets = views.iter().map(allocate).collect::<Result<Vec<_>, _>>()?;
    copy_all(views, &mut targets)?;
    Ok(targets.into_iter().map(RegionMut::freeze).collect())
}
