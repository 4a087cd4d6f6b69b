//! A reduction of several tensors on one GPU, as one launch.

#![allow(unsafe_code)]

use super::module::{BLOCK_THREADS, Module, argument};
use crate::cuda::gpu::Gpu;
use crate::device::OtherStreams;
use crate::{ReduceOp, Tensor, TensorError};

/// Queues on the device's stream the reduction of contiguous tensors of one GPU, type and shape.
/// It fails for a type that `reduce.cu` lacks.
pub fn reduce(op: ReduceOp, parts: &[Tensor]) -> Result<Tensor, TensorError> {
    let is_like = |part: &Tensor, first: &Tensor| {
        (part.device(), part.dtype(), part.shape())
            == (first.device(), first.dtype(), first.shape())
            && part.is_contiguous()
    };
    let first = parts.first().filter(|first| parts.iter().all(|part| is_like(part, first)));
    let first = first.ok_or_else(|| TensorError::shape(&[], "a reduction's parts differ"))?;
    let (device, count) = (first.device(), first.numel() as u64);
    let gpu = device.context::<Gpu>()?;
    let mut target = Tensor::allocate(device, first.dtype(), first.shape())?;
    if count == 0 {
        return Ok(target);
    }
    let addresses = parts.iter().map(Tensor::device_address).collect::<Result<Vec<_>, _>>()?;
    let addresses = Tensor::from_slice(&[parts.len()], &addresses)?.to_device(device)?;
    let op = match op {
        ReduceOp::Sum => 0,
        ReduceOp::Product => 1,
        ReduceOp::Min => 2,
        ReduceOp::Max => 3,
        ReduceOp::Mean => 4,
    };
    let arguments =
        [target.device_address_mut()?, addresses.device_address()?, parts.len() as u64, op, count];
    let launch = || {
        let name = format!("reduce_{}", first.dtype());
        let kernel = gpu.kernels.get(gpu.context, Module::Reduce, &name)?;
        let (blocks, arguments) =
            (count.div_ceil(BLOCK_THREADS), arguments.each_ref().map(argument));
        // SAFETY: these are the kernel's arguments. The target and each part have `count` elements
        // of its type, and all are freed only after the work on this stream.
        unsafe { kernel.launch(&gpu.stream, blocks, &arguments) }
    };
    let others = OtherStreams::of(parts.iter().map(Tensor::storage));
    others.around(|| launch().map_err(|cause| device.error(cause.into())))?;
    Ok(target)
}
