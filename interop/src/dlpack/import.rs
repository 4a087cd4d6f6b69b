//! Copying another library's tensor into an arena, where other processes can be shown it.

#![allow(unsafe_code)]

use std::ptr;

use dlpark::ffi::{DLDataType, DLDeviceType};
use dlpark::versioned::Dlpack;
use stayput_gpu_objects::cuda::{self, Stream};
use stayput_gpu_objects::{DType, Device, Fences, Tensor};

use super::{check_stream, describe, failed};
use crate::InteropError;

/// A contiguous copy, on the same device, of a host or CUDA tensor of any strides. It is done when
/// this returns.
///
/// # Safety
///
/// The tensor's elements must be readable where it says that they are, and nothing may write to
/// them meanwhile. On a GPU, the work that fills them must have ended.
pub unsafe fn from_dlpack(source: &Dlpack) -> Result<Tensor, InteropError> {
    // SAFETY: the caller's promise lasts until the wait has ended.
    let tensor = unsafe { import(source, None) }?;
    Fences::record([&tensor])?.wait()?;
    Ok(tensor)
}

/// Like [`from_dlpack`], for a CUDA tensor that is filled on `stream`. No thread waits: the copy
/// runs after the work that is queued there, and before what is queued there next.
///
/// # Safety
///
/// The tensor's elements must be readable where it says that they are. Until the copy has run, only
/// work on that stream may write to them or free them.
pub unsafe fn from_dlpack_on(source: &Dlpack, stream: &Stream) -> Result<Tensor, InteropError> {
    // SAFETY: the caller's promise.
    unsafe { import(source, Some(stream)) }
}

/// # Safety
///
/// As for [`from_dlpack_on`]. With no stream, the copy is queued on the runtime's own.
unsafe fn import(source: &Dlpack, stream: Option<&Stream>) -> Result<Tensor, InteropError> {
    let source = source.validate().map_err(failed)?;
    let key = |dtype: DLDataType| (dtype.code.0, dtype.bits, dtype.lanes);
    let (code, bits, lanes) = key(source.dtype());
    let is_it = |dtype: &DType| describe(*dtype).map(key) == Some((code, bits, lanes));
    let dtype = DType::ALL.iter().copied().find(is_it).ok_or_else(|| {
        failed(format!("Stayput has no type with code {code}, {bits} bits and {lanes} lanes"))
    })?;
    let shape: Vec<_> = source.shape().iter().map(|&len| len as usize).collect();
    let device = match source.device().device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => Device::CPU,
        DLDeviceType::CUDA => format!("{}:{}", cuda::KIND, source.device().device_id).parse()?,
        DLDeviceType(other) => {
            return Err(failed(format!("Stayput has no device of type {other}")));
        }
    };
    check_stream(stream, device)?;
    if shape.contains(&0) {
        return Ok(Tensor::allocate(device, dtype, &shape)?);
    }
    if source.data_ptr().is_null() {
        return Err(failed("the tensor has elements and no data"));
    }
    let first = source.data_ptr().cast::<u8>().wrapping_add(source.byte_offset() as usize);
    let (strides, size) = (source.strides_or_compact().map_err(failed)?, dtype.bits() / 8);
    if !device.is_cpu() {
        let stream = stream.cloned().map_or_else(|| Stream::of(device), Ok)?;
        let strides = Vec::from_iter(strides.iter().map(|&stride| stride as usize));
        // SAFETY: the caller vouches for the elements there.
        return Ok(unsafe { stream.copy_in(first.addr() as u64, dtype, &shape, &strides) }?);
    }

    let mut tensor = Tensor::allocate(device, dtype, &shape)?;
    let is_compact = source.is_compact().map_err(failed)?;
    // Runs of neighbouring elements: the whole tensor, its innermost rows, or each element alone.
    let outer = match strides.last() {
        _ if is_compact => 0,
        Some(1) => shape.len() - 1,
        _ => shape.len(),
    };
    let run_bytes = shape[outer..].iter().product::<usize>() * size;
    for (mut run, target) in tensor.make_mut_bytes()?.chunks_exact_mut(run_bytes).enumerate() {
        let mut start = first;
        for (&len, &stride) in shape[..outer].iter().zip(&strides[..outer]).rev() {
            let step_bytes = (stride as isize).wrapping_mul((run % len * size) as isize);
            (start, run) = (start.wrapping_offset(step_bytes), run / len);
        }
        // SAFETY: these are the source's elements, for which the caller vouches, and the target
        // was just allocated.
        unsafe { ptr::copy_nonoverlapping(start, target.as_mut_ptr(), run_bytes) };
    }
    Ok(tensor)
}
