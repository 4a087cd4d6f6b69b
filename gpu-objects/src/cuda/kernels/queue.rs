//! Queueing one kernel that works on tensors.

#![allow(unsafe_code)]

use std::ffi::c_void;

use super::module::Module;
use crate::cuda::gpu::Gpu;
use crate::device::OtherStreams;
use crate::{Tensor, TensorError};

/// Queues a kernel on the stream of the tensors' GPU, in order with the other streams that use them.
///
/// # Safety
///
/// The arguments must be live and of the kernel's types, and it must touch only those tensors.
pub(super) unsafe fn queue(
    module: Module,
    name: &str,
    blocks: u64,
    arguments: &[*const c_void],
    tensors: &[&Tensor],
) -> Result<(), TensorError> {
    let device = tensors[0].device();
    let gpu = device.context::<Gpu>()?;
    let launch = || {
        let kernel = gpu.kernels.get(gpu.context, module, name)?;
        // SAFETY: the caller's promise. A tensor is freed only after the work on this stream.
        unsafe { kernel.launch(&gpu.stream, blocks, arguments) }
    };
    OtherStreams::of(tensors.iter().map(|tensor| tensor.storage()))
        .around(|| launch().map_err(|cause| device.error(cause.into())))
}
