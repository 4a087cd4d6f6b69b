//! The CUDA backend, on cudarc. The driver is loaded at run time; without one there are no GPUs.
//!
//! Memory comes from the driver's virtual-memory API, not from `cuMemAlloc`. Such memory is shared
//! by descriptor and lives while anyone maps it, whereas a legacy IPC view is undefined once its
//! exporter has freed it or died.

mod arena;
mod copy;
mod discovery;
mod gather;
mod gpu;
mod memory;
mod nccl;
mod pool;
mod reach;

use std::sync::Arc;

pub use arena::{ArenaInfo, CudaArena};
use cudarc::driver::{CudaStream, DriverError};
pub(crate) use discovery::Cuda;
pub use discovery::driver_version;
pub(crate) use gather::gather;
use gpu::Gpu;
pub(crate) use memory::page;
pub use memory::{copy_all, copy_from_address, own_copies, place, view};
pub(crate) use reach::Reach;

use crate::{BoxError, Device, TensorError};

/// The name of this kind of device.
pub const KIND: &str = "cuda";

/// The stream on which the runtime expects all work on a GPU's tensors.
///
/// Launch kernels on it, or make it wait for the stream that you did use before you return or drop
/// a tensor. Its context is the device's primary one.
pub fn stream(device: Device) -> Result<Arc<CudaStream>, TensorError> {
    Ok(device.context::<Gpu>()?.stream.clone())
}

/// Names the driver's error, and the call that gave it.
fn failed(call: &'static str) -> impl Fn(DriverError) -> BoxError {
    move |DriverError(code)| format!("{code:?} in {call}").into()
}
