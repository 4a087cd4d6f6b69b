//! Making tensors, and copying them.

use super::{Tensor, copy_elements};
use crate::layout::Layout;
use crate::{DType, Device, Element, RegionMut, TensorError};

impl Tensor {
    /// A tensor on any device whose bytes are whatever its memory held before.
    pub fn allocate(device: Device, dtype: DType, shape: &[usize]) -> Result<Self, TensorError> {
        Self::build(device, dtype, shape, |_| Ok(()))
    }

    /// A host tensor whose bytes are all zero.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self, TensorError> {
        Self::on_host(dtype, shape, |bytes| {
            stayput_cpu_kernels::fill(bytes, &[0]);
            Ok(())
        })
    }

    /// A host tensor with every element set to `value`.
    pub fn full<T: Element>(shape: &[usize], value: T) -> Result<Self, TensorError> {
        Self::on_host(T::DTYPE, shape, |bytes| {
            stayput_cpu_kernels::fill(bytes, bytemuck::bytes_of(&value));
            Ok(())
        })
    }

    /// A host tensor whose element at row-major position `i` is `element(i)`.
    pub fn from_fn<T: Element>(
        shape: &[usize],
        mut element: impl FnMut(usize) -> T,
    ) -> Result<Self, TensorError> {
        Self::on_host(T::DTYPE, shape, |bytes| {
            if T::DTYPE == DType::Bool {
                // Reused memory holds bytes that are no bools.
                bytes.fill(0);
            }
            let elements = T::cast_mut(bytes).ok_or(TensorError::NotBool)?;
            elements.iter_mut().enumerate().for_each(|(i, slot)| *slot = element(i));
            Ok(())
        })
    }

    /// A host tensor with a copy of `elements`, which are in row-major order.
    pub fn from_slice<T: Element>(shape: &[usize], elements: &[T]) -> Result<Self, TensorError> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(elements))
    }

    /// A host tensor with a copy of `bytes`, which need no alignment.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self, TensorError> {
        let needed = Layout::contiguous(shape)?.len_bytes(dtype)?;
        if needed != bytes.len() {
            let reason =
                format!("as {dtype} it takes {needed} bytes, but {} were given", bytes.len());
            return Err(TensorError::shape(shape, reason));
        }
        Self::on_host(dtype, shape, |target| {
            stayput_cpu_kernels::copy(bytes, target);
            Ok(())
        })
    }

    /// A contiguous copy with memory of its own, on the same device.
    ///
    /// A received tensor may be a view of its producer's memory. Keeping a copy instead lets the
    /// producer reuse that memory.
    pub fn copy(&self) -> Result<Self, TensorError> {
        self.copy_to(self.device())
    }

    /// This tensor if it is contiguous, or else a copy that is.
    pub fn contiguous(&self) -> Result<Self, TensorError> {
        if self.is_contiguous() { Ok(self.clone()) } else { self.copy() }
    }

    /// This tensor if it is on `device`, or else a contiguous copy there.
    pub fn to_device(&self, device: Device) -> Result<Self, TensorError> {
        if self.device() == device { Ok(self.clone()) } else { self.copy_to(device) }
    }

    pub(super) fn copy_to(&self, device: Device) -> Result<Self, TensorError> {
        self.check_valid()?;
        self.copy_unchecked(device)
    }

    pub(super) fn copy_unchecked(&self, device: Device) -> Result<Self, TensorError> {
        Self::build(device, self.dtype, self.shape(), |target| {
            copy_elements(&self.clone().into_region(), self.dtype, &self.layout, target)
        })
    }

    pub(crate) fn on_host(
        dtype: DType,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]) -> Result<(), TensorError>,
    ) -> Result<Self, TensorError> {
        Self::build(Device::CPU, dtype, shape, |target| {
            fill(target.as_host_mut().expect("it was allocated on the host"))
        })
    }

    fn build(
        device: Device,
        dtype: DType,
        shape: &[usize],
        fill: impl FnOnce(&mut RegionMut) -> Result<(), TensorError>,
    ) -> Result<Self, TensorError> {
        let layout = Layout::contiguous(shape)?;
        let mut target = RegionMut::allocate(device, layout.len_bytes(dtype)?)?;
        fill(&mut target)?;
        Self::from_region(target.freeze(), dtype, layout)
    }
}
