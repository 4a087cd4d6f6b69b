//! Tensors to and from [candle](candle_core).
//!
//! Any clone of a candle tensor may write to its memory, and that memory cannot be shown to another
//! process. So a crossing is one copy, unless a GPU tensor that nothing else holds is given away
//! with [`into_candle`], or comes back from there with [`into_tensor`].
//!
//! With the feature `cuda`, a GPU tensor stays on its GPU, in order with candle's stream, and no
//! thread waits. Without it, one on any of candle's GPUs passes through the host.

#[cfg(feature = "cuda")]
mod gpu;
mod host;
mod types;

#[doc(no_inline)]
pub use candle_core;
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};
use stayput_gpu_objects::Tensor;

use crate::InteropError;

/// A candle tensor as an argument, a result, or a field of either.
///
/// It is copied once when it is sent, and once more when the receiver asks for it in candle. So one
/// that is only passed on, or is read [as a `Tensor`](Self::to_tensor), is not copied again. It
/// leaves its gradient's history behind.
#[derive(Clone, Debug)]
pub struct Candle(Form);

#[derive(Clone, Debug)]
enum Form {
    Candle(candle_core::Tensor),
    Shared(Tensor),
}

impl Candle {
    /// The tensor in candle, on `device`.
    pub fn to_candle(
        &self,
        device: &candle_core::Device,
    ) -> Result<candle_core::Tensor, InteropError> {
        match &self.0 {
            Form::Candle(tensor) => tensor.to_device(device).map_err(failed),
            Form::Shared(tensor) => to_candle(tensor, device),
        }
    }

    /// Likewise, with no copy if [`into_candle`] needs none.
    pub fn into_candle(
        self,
        device: &candle_core::Device,
    ) -> Result<candle_core::Tensor, InteropError> {
        match self.0 {
            Form::Candle(tensor) => tensor.to_device(device).map_err(failed),
            Form::Shared(tensor) => into_candle(tensor, device),
        }
    }

    /// The tensor as Stayput's own. For one that was received, that is no copy.
    pub fn to_tensor(&self) -> Result<Tensor, InteropError> {
        match &self.0 {
            Form::Candle(tensor) => from_candle(tensor),
            Form::Shared(tensor) => Ok(tensor.clone()),
        }
    }
}

impl From<candle_core::Tensor> for Candle {
    fn from(tensor: candle_core::Tensor) -> Self {
        Self(Form::Candle(tensor))
    }
}

impl From<Tensor> for Candle {
    fn from(tensor: Tensor) -> Self {
        Self(Form::Shared(tensor))
    }
}

impl Serialize for Candle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_tensor().map_err(ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Candle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Tensor::deserialize(deserializer).map(Self::from)
    }
}

fn failed(cause: impl ToString) -> InteropError {
    InteropError::of("candle", cause)
}

/// A contiguous copy of a candle tensor: on its GPU with the feature `cuda`, or else on the host.
pub fn from_candle(tensor: &candle_core::Tensor) -> Result<Tensor, InteropError> {
    #[cfg(feature = "cuda")]
    if let (storage, layout) = tensor.storage_and_layout()
        && let candle_core::Storage::Cuda(storage) = &*storage
    {
        return gpu::from_candle(storage, layout);
    }
    host::from_candle(tensor)
}

/// Like [`from_candle`]. It is no copy if the tensor is contiguous, lies in memory that
/// [`into_candle`] gave away, and is the last of candle's to hold any of that.
pub fn into_tensor(tensor: candle_core::Tensor) -> Result<Tensor, InteropError> {
    #[cfg(feature = "cuda")]
    let tensor = match gpu::take_back(tensor)? {
        Ok(ours) => return Ok(ours),
        Err(theirs) => theirs,
    };
    from_candle(&tensor)
}

/// A copy in candle, on `device`, of a tensor of any layout.
pub fn to_candle(
    tensor: &Tensor,
    device: &candle_core::Device,
) -> Result<candle_core::Tensor, InteropError> {
    match device {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(gpu) if is_for_a_gpu(tensor) => gpu::to_candle(tensor, gpu),
        _ => host::to_candle(tensor, device),
    }
}

/// Like [`to_candle`]. It is no copy if the tensor [is unique](Tensor::is_unique) and on that GPU.
///
/// Its memory counts as this process's until candle has dropped its last view of it, and the work
/// on candle's stream has ended.
pub fn into_candle(
    tensor: Tensor,
    device: &candle_core::Device,
) -> Result<candle_core::Tensor, InteropError> {
    match device {
        #[cfg(feature = "cuda")]
        candle_core::Device::Cuda(gpu) if is_for_a_gpu(&tensor) => gpu::lend(tensor, gpu),
        _ => host::to_candle(&tensor, device),
    }
}

#[cfg(feature = "cuda")]
fn is_for_a_gpu(tensor: &Tensor) -> bool {
    !tensor.device().is_cpu() && tensor.numel() > 0
}
