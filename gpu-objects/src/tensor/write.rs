//! Writing to a tensor, which needs its storage to itself.

use std::mem;
use std::pin::pin;
use std::time::Duration;

use futures::future::select;
use futures_timer::Delay;

use super::queued_copy::{Elements, is_queued, queue_copy};
use super::{Tensor, copy_elements};
use crate::device::OtherStreams;
use crate::storage::{Storage, count_copy_on_write};
use crate::{Device, Element, Region, RegionMut, TensorError, cuda, memory_owner};

/// From elsewhere, a block of shorter runs than this goes to a GPU whole, and is unpacked there.
const LONG_RUN_BYTES: usize = 1 << 20;

impl Tensor {
    /// Whether a write would happen in place: the tensor is contiguous, and nothing else in any
    /// process holds its memory. A forked child that still runs does not count, and yet the first
    /// write after its fork moves a host tensor to a copy.
    pub fn is_unique(&self) -> bool {
        self.storage.is_writable() && self.is_contiguous()
    }

    /// The elements of a host tensor, for writing. It never waits: unless the tensor
    /// [is unique](Self::is_unique), it becomes a copy first, and readers keep what they had.
    pub fn make_mut<T: Element>(&mut self) -> Result<&mut [T], TensorError> {
        self.check_dtype(T::DTYPE)?;
        T::cast_mut(self.make_mut_bytes()?).ok_or(TensorError::NotBool)
    }

    /// Like [`make_mut`](Self::make_mut), for any element type.
    pub fn make_mut_bytes(&mut self) -> Result<&mut [u8], TensorError> {
        self.check_valid()?;
        if !self.device().is_cpu() {
            return Err(self.not_on_host());
        }
        self.copy_unless_unique()?;
        Ok(self.storage.host_mut(self.span()).expect("it is on the host"))
    }

    /// Overwrites some of the bytes of a tensor on any device, after the work queued there. Unless
    /// the tensor [is unique](Self::is_unique) it becomes a copy first.
    pub fn write_bytes(&mut self, offset_bytes: usize, bytes: &[u8]) -> Result<(), TensorError> {
        self.check_valid()?;
        if offset_bytes.checked_add(bytes.len()).is_none_or(|end| end > self.len_bytes()) {
            let reason = format!("{} bytes at offset {offset_bytes} lie outside it", bytes.len());
            return Err(TensorError::shape(self.shape(), reason));
        }
        self.copy_unless_unique()?;
        self.storage.wait_for_stream()?;
        self.storage.write(self.offset_bytes + offset_bytes, bytes)
    }

    /// Like [`device_address`](Self::device_address), for a kernel that writes. Unless the tensor
    /// [is unique](Self::is_unique) it becomes a copy first, and readers keep what they had.
    ///
    /// Queue the writes before the tensor is next cloned or published.
    pub fn device_address_mut(&mut self) -> Result<u64, TensorError> {
        self.device_address()?;
        self.copy_unless_unique()?;
        self.device_address()
    }

    /// Waits until every reader has let go, so that the next write needs no copy. After `timeout`
    /// the error names the holders.
    ///
    /// A strided view, or a view of another process's memory, can never be written in place, so it
    /// is copied at once. Cancel safe.
    pub async fn unique(&mut self, timeout: Duration) -> Result<(), TensorError> {
        if self.is_unique() || self.storage.borrowed().is_some() || !self.is_contiguous() {
            return self.copy_unless_unique();
        }
        select(pin!(self.storage.until_alone()), Delay::new(timeout)).await;
        if self.is_unique() {
            return Ok(());
        }
        let mut holders = memory_owner::holders_of(self.storage.id()).await;
        if holders.is_empty() {
            holders.push("a clone or view of it in this process".to_owned());
        }
        Err(TensorError::StillHeld { holders })
    }

    /// Replaces the values with those of `source`, which has the same type and shape, on any
    /// device. This is in place if the tensor [is unique](Self::is_unique).
    pub fn copy_from(&mut self, source: &Tensor) -> Result<(), TensorError> {
        self.check_dtype(source.dtype)?;
        if self.shape() != source.shape() {
            let reason = format!("the source has shape {:?}", source.shape());
            return Err(TensorError::shape(self.shape(), reason));
        }
        if !self.is_unique() {
            return self.become_copy(source.copy_to(self.device())?);
        }
        source.check_valid()?;
        if !is_queued(source.device(), &source.layout, self.dtype, self.device()) {
            self.storage.wait_for_stream()?;
        }
        // The storage is lent to a region, so that it still has one owner.
        let storage = mem::replace(&mut self.storage, Storage::allocate(Device::CPU, 0)?);
        let mut target =
            RegionMut::claim(Region { storage, range: self.span() }).expect("it is unique");
        let copied =
            copy_elements(&source.clone().into_region(), self.dtype, &source.layout, &mut target);
        self.storage = target.freeze().storage;
        copied?;
        // Any bytes outside this tensor are out of everyone's reach, since the storage is its alone.
        self.storage.set_valid(true);
        Ok(())
    }

    /// Overwrites the block that starts at `offsets` with `source`, which has the same type and is
    /// on any device. Unless the tensor [is unique](Self::is_unique) it becomes a copy first.
    pub fn write_block(&mut self, offsets: &[usize], source: &Tensor) -> Result<(), TensorError> {
        self.check_dtype(source.dtype)?;
        self.check_valid()?;
        if [offsets.len(), source.shape().len()] != [self.shape().len(); 2] {
            let reason = format!("it has no block {:?} at {offsets:?}", source.shape());
            return Err(TensorError::shape(self.shape(), reason));
        }
        self.copy_unless_unique()?;
        let mut dims = offsets.iter().zip(source.shape()).enumerate();
        let Self { offset_bytes, layout, storage, .. } = dims
            .try_fold(self.clone(), |block, (dim, (&start, &len))| {
                block.slice(dim, start..start.saturating_add(len))
            })?;
        drop(storage);

        source.check_valid()?;
        let (device, mut runs) = (self.device(), layout.runs(self.dtype).peekable());
        let is_gpu = device.kind() == cuda::KIND;
        let is_fine = runs.len() > 1 && runs.peek().is_some_and(|run| run.len() < LONG_RUN_BYTES);
        if (is_gpu && is_fine) || is_queued(source.device(), &layout, self.dtype, device) {
            let source = source.to_device(device)?;
            let source = if is_gpu { source } else { source.contiguous()? };
            let from = Elements(&source.storage, source.offset_bytes, &source.layout);
            return queue_copy(
                Elements(&mut self.storage, offset_bytes, &layout),
                from,
                self.dtype,
            );
        }
        let source = source.to_device(Device::CPU)?.contiguous()?;
        let mut rest = source.as_bytes()?;
        self.storage.wait_for_stream()?;
        for run in runs.filter(|run| !run.is_empty()) {
            let (part, later) = rest.split_at(run.len());
            self.storage.write(offset_bytes + run.start, part)?;
            rest = later;
        }
        Ok(())
    }

    /// Unless it [is unique](Self::is_unique) it becomes a copy, which is as valid as it was.
    #[doc(hidden)]
    pub fn make_unique(&mut self) -> Result<(), TensorError> {
        if self.is_unique() {
            return Ok(());
        }
        let mut copy = self.copy_unchecked(self.device())?;
        copy.storage.set_valid(self.is_valid());
        self.become_copy(copy)
    }

    /// Says whether a unique tensor may be read.
    #[doc(hidden)]
    pub fn set_valid(&mut self, is_valid: bool) {
        self.storage.set_valid(is_valid);
    }

    fn copy_unless_unique(&mut self) -> Result<(), TensorError> {
        if self.is_unique() { Ok(()) } else { self.become_copy(self.copy()?) }
    }

    /// The streams that used this tensor go on to use the copy.
    fn become_copy(&mut self, copy: Tensor) -> Result<(), TensorError> {
        let others = OtherStreams::of([&self.storage]);
        others.go_next()?;
        copy.storage.track(&others);
        *self = copy;
        count_copy_on_write();
        Ok(())
    }
}
