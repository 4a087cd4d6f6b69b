//! The CUDA backend. The driver is loaded at run time; without one there are no GPUs.
//!
//! Memory comes from the driver's virtual-memory API, not from `cuMemAlloc`. Such memory is shared
//! by descriptor and lives while anyone maps it, whereas a legacy IPC view is undefined once its
//! exporter has freed it or died.

mod arena;
#[cfg(feature = "cudarc")]
mod bridge;
mod copy;
mod discovery;
mod driver;
mod gpu;
mod handles;
mod kernels;
mod loans;
mod memory;
mod nccl;
mod pool;
mod reach;
mod streams;

pub use arena::{ArenaInfo, CudaArena};
#[cfg(feature = "cudarc")]
pub use bridge::stream;
pub(crate) use discovery::Cuda;
pub use driver::driver_version;
pub use kernels::reduce;
pub(crate) use kernels::{
    Comparison, Strided, cast, checksum, gather, maxima, quantize, queue_copy, write_changes,
};
pub use loans::{Lent, Sweep, keep_sweeping};
pub(crate) use memory::page;
pub use memory::{copy_all, own_copies, part, place, view};
pub(crate) use reach::Reach;
pub use streams::Stream;

/// The name of this kind of device.
pub const KIND: &str = "cuda";
