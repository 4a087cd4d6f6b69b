//! Copying another library's tensor into an arena, where other processes can be shown it.

#![allow(unsafe_code)]

use std::ptr;

use dlpark::ffi::{DLDataType, DLDeviceType};
use dlpark::versioned::Dlpack;
use stayput_gpu_objects::{DType, Device, Tensor, cuda};

use super::{describe, failed};
use crate::InteropError;

/// A contiguous copy, on the same device, of a host tensor of any strides or a compact CUDA one.
///
/// # Safety
///
/// The tensor's elements must be readable where it says that they are, and nothing may write to
/// them meanwhile. On a GPU, the work that fills them must have ended.
pub unsafe fn from_dlpack(source: &Dlpack) -> Result<Tensor, InteropError> {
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
    let mut tensor = Tensor::allocate(device, dtype, &shape)?;
    if tensor.numel() == 0 {
        return Ok(tensor);
    }
    if source.data_ptr().is_null() {
        return Err(failed("the tensor has elements and no data"));
    }
    let first = source.data_ptr().cast::<u8>().wrapping_add(source.byte_offset() as usize);
    let is_compact = source.is_compact().map_err(failed)?;
    if !device.is_cpu() {
        if !is_compact {
            return Err(failed("a CUDA tensor must be compact; call contiguous() on it first"));
        }
        // SAFETY: the caller vouches for that many bytes there.
        unsafe { cuda::copy_from_address(&mut tensor, first.addr() as u64) }?;
        return Ok(tensor);
    }

    let (strides, size) = (source.strides_or_compact().map_err(failed)?, dtype.bits() / 8);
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
