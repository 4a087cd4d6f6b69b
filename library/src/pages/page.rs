//! One page of a pool.

use stayput_gpu_objects::{Element, Tensor};

use super::PageError;
use super::error::Result;

/// A hold on one page. Cloning shares the page, as requests with one prefix do.
///
/// Only a [unique](Self::is_unique) page can be written. Unlike a tensor it is never copied
/// unasked, which would take it out of its pool; see [`unshare`](super::PagePool::unshare).
#[derive(Clone, Debug)]
pub struct Page {
    index: usize,
    tensor: Tensor,
}

impl Page {
    pub(super) fn new(index: usize, tensor: Tensor) -> Self {
        Self { index, tensor }
    }

    pub(super) fn into_parts(self) -> (usize, Tensor) {
        (self.index, self.tensor)
    }

    /// Its position in the pool's buffer.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Its contents. A clone or a view of this holds the page too.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// Whether nothing else, in any process, holds it.
    pub fn is_unique(&self) -> bool {
        self.tensor.is_unique()
    }

    /// The elements of a host page, for writing.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        Ok(self.writable()?.make_mut()?)
    }

    /// Overwrites some of its bytes, on any device, after the work queued there.
    pub fn write_bytes(&mut self, offset_bytes: usize, bytes: &[u8]) -> Result<()> {
        Ok(self.writable()?.write_bytes(offset_bytes, bytes)?)
    }

    /// Overwrites it with a tensor of its type and shape, from any device.
    pub fn copy_from(&mut self, source: &Tensor) -> Result<()> {
        Ok(self.writable()?.copy_from(source)?)
    }

    /// Overwrites the block that starts at `offsets`, as [`Tensor::write_block`] does.
    pub fn write_block(&mut self, offsets: &[usize], source: &Tensor) -> Result<()> {
        Ok(self.writable()?.write_block(offsets, source)?)
    }

    /// The address of a GPU page, for a kernel that writes. Queue the writes before the page is
    /// next cloned or published.
    pub fn device_address_mut(&mut self) -> Result<u64> {
        Ok(self.writable()?.device_address_mut()?)
    }

    fn writable(&mut self) -> Result<&mut Tensor> {
        match self.is_unique() {
            true => Ok(&mut self.tensor),
            false => Err(PageError::Shared { index: self.index }),
        }
    }
}
