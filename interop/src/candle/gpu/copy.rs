//! One copy on the GPU, between candle's memory and ours. No thread waits for it.

#![allow(unsafe_code)]

use candle_core::cuda::cudarc::driver::{DevicePtr, DevicePtrMut};
use candle_core::{CudaDevice, CudaStorage, Layout};
use stayput_gpu_objects::Tensor;
use stayput_gpu_objects::cuda::Stream;

use super::slices::{Slices, into_tensor, new_slices, with_slice};
use crate::InteropError;
use crate::candle::{failed, types};

pub fn from_candle(storage: &CudaStorage, layout: &Layout) -> Result<Tensor, InteropError> {
    let kind = candle_core::backend::BackendStorage::dtype(storage);
    let pair = types::PAIRS.iter().find(|pair| pair.1 == kind);
    let dtype = pair.ok_or_else(|| types::placeholder(kind))?.0;
    let (theirs, shape, strides) = (storage.device.cuda_stream(), layout.dims(), layout.stride());
    let stream = Stream::try_from(&theirs)?;
    let reach = |(len, stride): (&usize, &usize)| len.saturating_sub(1).saturating_mul(*stride);
    let last =
        shape.iter().zip(strides).map(reach).fold(layout.start_offset(), usize::saturating_add);
    let (len, (start, _read)) =
        with_slice!(&storage.slice, it => (it.len(), it.device_ptr(&theirs)));
    if last >= len && !shape.contains(&0) {
        return Err(failed("the tensor's shape does not fit its storage"));
    }
    let first = start + (layout.start_offset() * kind.size_in_bytes()) as u64;
    // SAFETY: the elements are in the slice, which candle writes and frees in its stream's order.
    Ok(unsafe { stream.copy_in(first, dtype, shape, strides) }?)
}

/// The tensor is not empty.
pub fn to_candle(
    tensor: &Tensor,
    device: &CudaDevice,
) -> Result<candle_core::Tensor, InteropError> {
    let (theirs, dtype) = (device.cuda_stream(), types::theirs(tensor.dtype())?);
    let stream = Stream::try_from(&theirs)?;
    let tensor = tensor.to_device(stream.device())?;
    // SAFETY: any bits are values of candle's types, and the copy below fills it.
    let mut slices = new_slices!(dtype, unsafe { device.alloc(tensor.numel()) }.map_err(failed)?)?;
    let (address, written) = with_slice!(&mut slices, it => it.device_ptr_mut(&theirs));
    // SAFETY: the slice is new and has that size. candle uses and frees it in its stream's order.
    unsafe { stream.copy_out(&tensor, address) }?;
    drop(written);
    Ok(into_tensor(slices, device, tensor.shape()))
}
