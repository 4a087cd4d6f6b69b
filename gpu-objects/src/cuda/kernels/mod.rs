//! The runtime's own kernels. Each `.rs` file launches those of the `.cu` file of its name.
//!
//! The PTX is built in, so a program needs no toolkit. It is for compute capability 5.0 and
//! CUDA 12.0, which every supported driver compiles for every GPU that it serves.

mod cast;
mod copy;
mod delta;
mod fp8;
mod gather;
mod module;
mod queue;
mod ranges;
mod reduce;
mod walk;

pub(crate) use cast::cast;
pub(crate) use copy::{Strided, queue_copy};
pub(crate) use delta::{Comparison, checksum, write_changes};
pub(crate) use fp8::{maxima, quantize};
pub(crate) use gather::gather;
pub(super) use module::Kernels;
pub(super) use ranges::{Range, RangeCopier};
pub use reduce::reduce;
