//! The runtime's streams and tensors in cudarc's types. Nothing else here depends on that crate.

#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DeviceRepr, result};

use super::KIND;
use super::gpu::Gpu;
use crate::{Device, Element, Tensor, TensorError};

/// The stream on which the runtime expects all work on a GPU's tensors.
///
/// Launch kernels on it, or make it wait for the stream that you did use before you return or drop
/// a tensor. Its context is the device's primary one.
pub fn stream(device: Device) -> Result<Arc<CudaStream>, TensorError> {
    let gpu = device.context::<Gpu>()?;
    if let Some(stream) = gpu.in_cudarc.get() {
        return Ok(stream.clone());
    }
    let context = CudaContext::new(device.index() as usize);
    let context = context.map_err(|cause| device.error(cause.into()))?;
    // SAFETY: the stream is of this context, and lasts as long as the process.
    let stream = unsafe { context.wrap_borrowed_stream(gpu.stream.raw() as _) };
    Ok(gpu.in_cudarc.get_or_init(|| stream).clone())
}

/// Makes a one-dimensional tensor of a slice, after the work queued on the slice's stream.
///
/// cudarc allocates from memory that cannot safely be shared with another process, so the elements
/// are copied into an arena, on the GPU and with no waiting. [`Tensor::allocate`] avoids the copy.
impl<T: Element + DeviceRepr> TryFrom<CudaSlice<T>> for Tensor {
    type Error = TensorError;

    fn try_from(slice: CudaSlice<T>) -> Result<Self, TensorError> {
        let device: Device = format!("{KIND}:{}", slice.ordinal()).parse()?;
        let mut tensor = Tensor::allocate(device, T::DTYPE, &[slice.len()])?;
        let (target, ours, theirs) =
            (tensor.device_address_mut()?, stream(device)?, slice.stream());
        let copy = || {
            let (source, _read) = slice.device_ptr(theirs);
            ours.join(theirs)?;
            // SAFETY: both ranges have this size. The tensor is freed after our stream's work, and
            // the slice after its own stream's, which is made to wait for the copy.
            unsafe {
                result::memcpy_dtod_async(target, source, slice.num_bytes(), ours.cu_stream())
            }?;
            theirs.join(&ours)
        };
        if !slice.is_empty() {
            copy().map_err(|cause| device.error(cause.into()))?;
        }
        Ok(tensor)
    }
}
