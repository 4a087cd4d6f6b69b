//! What can go wrong with a tensor.

use serde::{Deserialize, Serialize};

use crate::{DType, Device, memory_owner};

/// An error from making, viewing, writing, loading or saving a tensor.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum TensorError {
    /// A shape is too large, or does not fit the data or the operation.
    #[error("bad shape {shape:?}: {reason}")]
    #[non_exhaustive]
    Shape {
        /// The shape at fault.
        shape: Vec<usize>,
        /// What is wrong with it.
        reason: String,
    },
    /// A tensor was used as another element type than its own.
    #[error("the tensor holds {actual}, not {asked}")]
    #[non_exhaustive]
    DType {
        /// The tensor's own type.
        actual: DType,
        /// The type asked for.
        asked: DType,
    },
    /// A `bool` tensor holds a byte other than 0 and 1.
    #[error("the bool tensor holds a byte other than 0 and 1; read it with as_bytes()")]
    NotBool,
    /// A slice was asked of a strided view.
    #[error("the tensor is a strided view; call contiguous() or to_vec() to read it in order")]
    NotContiguous,
    /// A slice was asked of memory that the host cannot address.
    #[error("the tensor is on {device}; call to_vec() or to_device(Device::CPU) to read it here")]
    #[non_exhaustive]
    NotOnHost {
        /// Where the tensor is.
        device: String,
    },
    /// The tensor was the target of a fetch that failed.
    #[error("a failed fetch left this tensor half written; fetch into it again or overwrite it")]
    Invalid,
    /// The memory limit, or a device's memory, does not allow an allocation.
    #[error(
        "out of memory on {device}: cannot allocate {asked_bytes} bytes: {cause}; this process's \
         tensors take {used_bytes} bytes, {}",
        if holders.is_empty() { "none of them published".into() } else { format!("of which {}", holders.join(", ")) }
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The device's name.
        device: String,
        /// The size of the allocation.
        asked_bytes: u64,
        /// What this process's tensors already take.
        used_bytes: u64,
        /// Who holds the published ones, and how much, largest first.
        holders: Vec<String>,
        /// Which limit was met.
        cause: String,
    },
    /// Others still held a tensor when [`Tensor::unique`](crate::Tensor::unique) gave up.
    #[error(
        "the tensor is still held by {}; drop those holds, or call make_mut() to write to a copy",
        holders.join(", ")
    )]
    #[non_exhaustive]
    StillHeld {
        /// Who holds it.
        holders: Vec<String>,
    },
    /// The buffers given to a fetch do not match the object. Nothing was written to them.
    #[error("the buffers do not fit the object: {reason}")]
    #[non_exhaustive]
    Buffers {
        /// The first mismatch.
        reason: String,
    },
    /// A device does not exist, or its backend failed.
    #[error("device {device}: {cause}")]
    #[non_exhaustive]
    Device {
        /// The device's name.
        device: String,
        /// What happened.
        cause: String,
    },
    /// A safetensors file, or the spill file, could not be read or written.
    #[error("{path}: {cause}")]
    #[non_exhaustive]
    File {
        /// The file.
        path: String,
        /// What is wrong with it.
        cause: String,
    },
}

impl TensorError {
    pub(crate) fn out_of_memory(
        device: Device,
        asked_bytes: usize,
        used_bytes: u64,
        cause: String,
    ) -> Self {
        let (holders, asked_bytes) = (memory_owner::holders_on(device), asked_bytes as u64);
        Self::OutOfMemory { device: device.to_string(), asked_bytes, used_bytes, holders, cause }
    }

    pub(crate) fn shape(shape: &[usize], reason: impl Into<String>) -> Self {
        Self::Shape { shape: shape.to_vec(), reason: reason.into() }
    }
}
