//! A copy between any two layouts on one GPU, as one operation on its stream.

#![allow(unsafe_code)]

use super::module::{BLOCK_THREADS, Module, argument};
use super::walk::{self, Method};
use crate::cuda::driver::call;
use crate::cuda::gpu::Gpu;
use crate::{DType, Device, TensorError};

/// Where some elements lie on a GPU.
#[derive(Clone, Copy)]
pub(crate) struct Strided<'a> {
    /// Of the first element.
    pub address: u64,
    /// In elements. They wrap around, so they may be negative.
    pub strides: &'a [usize],
}

/// Queues the copy on the device's stream. `shape` is that of a tensor of `dtype`, and a packed
/// type is contiguous on both sides.
///
/// # Safety
///
/// The elements of both sides must be mapped for the device until the copy has ended, and the
/// target's must be distinct and for the caller to write.
pub(crate) unsafe fn queue_copy(
    device: Device,
    to: Strided<'_>,
    from: Strided<'_>,
    dtype: DType,
    shape: &[usize],
) -> Result<(), TensorError> {
    let (gpu, numel) = (device.context::<Gpu>()?, shape.iter().product::<usize>());
    if numel == 0 {
        return Ok(());
    }
    let (element_bytes, dims) = match dtype.is_packed() {
        true => (numel * dtype.bits() / 8, 0),
        false => (dtype.size_bytes(), shape.len()),
    };
    let dim = |d: usize| (shape[d] as u64, [to.strides[d] as u64, from.strides[d] as u64]);
    let (to, from) = (to.address, from.address);
    let (method, walk) = walk::plan([to, from], element_bytes as u64, (0..dims).map(dim));
    let queue = || {
        let (name, count, blocks) = match method {
            Method::Whole(len_bytes) => {
                gpu.context.bind()?;
                let (len_bytes, stream) = (len_bytes as usize, gpu.stream.raw());
                // SAFETY: the caller's promise.
                return unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, len_bytes, stream)) };
            }
            Method::Units { unit_bytes, units } => {
                (format!("copy_{unit_bytes}"), units, units.div_ceil(BLOCK_THREADS))
            }
            Method::Tiles { unit_bytes, tiles } => {
                (format!("transpose_{unit_bytes}"), tiles, tiles)
            }
        };
        let kernel = gpu.kernels.get(gpu.context, Module::Copy, &name)?;
        let arguments = [argument(&to), argument(&from), argument(&walk), argument(&count)];
        // SAFETY: these are the kernel's arguments, and the walk reaches the caller's elements.
        unsafe { kernel.launch(&gpu.stream, blocks, &arguments) }
    };
    queue().map_err(|cause| device.error(cause.into()))
}
