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
mod gather;
mod gpu;
mod handles;
mod memory;
mod module;
mod nccl;
mod pool;
mod reach;

pub use arena::{ArenaInfo, CudaArena};
#[cfg(feature = "cudarc")]
pub use bridge::stream;
pub(crate) use discovery::Cuda;
pub use driver::driver_version;
pub(crate) use gather::gather;
pub(crate) use memory::page;
pub use memory::{copy_all, copy_from_address, own_copies, place, view};
pub(crate) use reach::Reach;

/// The name of this kind of device.
pub const KIND: &str = "cuda";
