//! A cast between float types on a GPU, as one launch.

#![allow(unsafe_code)]

use super::module::{BLOCK_THREADS, Module, argument};
use super::queue::queue;
use crate::{DType, Tensor, TensorError};

/// How many elements a thread takes at once, if their address is a multiple of [`ALIGNMENT_BYTES`].
const LANES: u64 = 8;
const ALIGNMENT_BYTES: u64 = 16;

/// Queues the cast on the device's stream. The types differ, and `cast.cu` has both.
pub(crate) fn cast(source: &Tensor, dtype: DType) -> Result<Tensor, TensorError> {
    let (source, device) = (source.contiguous()?, source.device());
    let mut target = Tensor::allocate(device, dtype, source.shape())?;
    let (to, from) = (target.device_address_mut()?, source.device_address()?);
    let count = source.numel() as u64;
    if count == 0 {
        return Ok(target);
    }
    let groups = if (to | from).is_multiple_of(ALIGNMENT_BYTES) { count / LANES } else { 0 };
    let blocks = groups.max(count - groups * LANES).div_ceil(BLOCK_THREADS);
    let name = format!("cast_{}_to_{dtype}", source.dtype());
    let arguments = [to, from, groups, count];
    // SAFETY: these are the kernel's arguments, and both tensors have `count` elements of its types.
    unsafe { queue(Module::Cast, &name, blocks, &arguments.each_ref().map(argument), &[&source]) }?;
    Ok(target)
}
