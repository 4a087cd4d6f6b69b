//! Loops over the elements of host memory: casts, quantising, and finding and writing changes.
//!
//! They know nothing of tensors, and are a crate so that a debug build can optimise them alone. Each
//! gives the same bits as the GPU's kernel for that job, in `gpu-objects/src/cuda/kernels`.

pub mod checksum;
mod copy;
pub mod delta;
pub mod floats;
pub mod fp8;
mod processor;
mod threads;

pub use copy::{copy, fill, fill_in_blocks};
pub use processor::{copy_past_cache, prefetch};
pub use threads::{cores, in_parallel};
