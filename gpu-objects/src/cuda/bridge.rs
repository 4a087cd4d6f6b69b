//! The runtime's streams and tensors in cudarc's types. Nothing else here depends on that crate.

#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DeviceRepr};

use super::gpu::Gpu;
use super::{KIND, Stream};
use crate::{Device, Element, Tensor, TensorError};

/// The runtime's stream on a GPU, to launch kernels on.
///
/// It is [`Stream::of`] the device, and its context is the device's primary one.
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

/// It keeps the stream alive. It fails for a stream of a context other than a GPU's primary one.
impl TryFrom<&Arc<CudaStream>> for Stream {
    type Error = TensorError;

    fn try_from(theirs: &Arc<CudaStream>) -> Result<Self, TensorError> {
        let device: Device = format!("{KIND}:{}", theirs.context().ordinal()).parse()?;
        if theirs.context().cu_ctx() != stream(device)?.context().cu_ctx() {
            let cause = "the stream is not of its primary context; use CudaContext::new";
            return Err(device.error(cause.into()));
        }
        // SAFETY: the context has been checked, and the stream lives while its clone does.
        unsafe { Self::from_raw(device, theirs.cu_stream() as usize, theirs.clone()) }
    }
}

/// Makes a one-dimensional tensor of a slice, after the work queued on the slice's stream.
///
/// cudarc allocates from memory that cannot safely be shared with another process, so the elements
/// are copied into an arena, on the GPU and with no waiting. [`Tensor::allocate`] avoids the copy.
impl<T: Element + DeviceRepr> TryFrom<CudaSlice<T>> for Tensor {
    type Error = TensorError;

    fn try_from(slice: CudaSlice<T>) -> Result<Self, TensorError> {
        let (stream, (address, _read)) =
            (Stream::try_from(slice.stream())?, slice.device_ptr(slice.stream()));
        // SAFETY: the slice is ours, and is freed after the work on its stream.
        unsafe { stream.copy_in(address, T::DTYPE, &[slice.len()], &[1]) }
    }
}
