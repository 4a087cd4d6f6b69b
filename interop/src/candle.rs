//! Tensors to and from [candle](candle_core).
//!
//! candle keeps its elements in vectors of its own, which any clone may write. So they can be
//! neither shown to another process nor borrowed from one, and each crossing is one copy.

#[doc(no_inline)]
pub use candle_core;
use candle_core::{CpuStorage, DType as CandleType, Storage};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};
use stayput_gpu_objects::{DType, Device, Element, Tensor};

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

/// A contiguous host copy of a candle tensor.
pub fn from_candle(tensor: &candle_core::Tensor) -> Result<Tensor, InteropError> {
    let on_host = tensor.to_device(&candle_core::Device::Cpu).map_err(failed)?;
    let packed = on_host.contiguous().map_err(failed)?;
    let (storage, layout) = packed.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { unreachable!("it was moved to the host") };
    fn copy<T: Element>(all: &[T], layout: &candle_core::Layout) -> Result<Tensor, InteropError> {
        let elements = all.get(layout.start_offset()..).unwrap_or(&[]);
        Ok(Tensor::from_slice(layout.dims(), &elements[..layout.shape().elem_count()])?)
    }
    match storage {
        CpuStorage::U8(all) => copy(all, layout),
        CpuStorage::U32(all) => copy(all, layout),
        CpuStorage::I16(all) => copy(all, layout),
        CpuStorage::I32(all) => copy(all, layout),
        CpuStorage::I64(all) => copy(all, layout),
        CpuStorage::BF16(all) => copy(all, layout),
        CpuStorage::F16(all) => copy(all, layout),
        CpuStorage::F32(all) => copy(all, layout),
        CpuStorage::F64(all) => copy(all, layout),
        CpuStorage::F8E4M3(all) => {
            let elements = all.iter().skip(layout.start_offset()).take(packed.elem_count());
            let bytes: Vec<_> = elements.map(|element| element.to_bits()).collect();
            Ok(Tensor::from_bytes(DType::F8E4M3, layout.dims(), &bytes)?)
        }
        _ => Err(failed(format!("its {:?} is only a placeholder for raw bytes", packed.dtype()))),
    }
}

/// A copy in candle, on `device`, of a tensor of any layout. One on a GPU passes through the host.
pub fn to_candle(
    tensor: &Tensor,
    device: &candle_core::Device,
) -> Result<candle_core::Tensor, InteropError> {
    let dtype = match tensor.dtype() {
        DType::U8 => CandleType::U8,
        DType::U32 => CandleType::U32,
        DType::I16 => CandleType::I16,
        DType::I32 => CandleType::I32,
        DType::I64 => CandleType::I64,
        DType::BF16 => CandleType::BF16,
        DType::F16 => CandleType::F16,
        DType::F32 => CandleType::F32,
        DType::F64 => CandleType::F64,
        DType::F8E4M3 => CandleType::F8E4M3,
        other => return Err(failed(format!("it cannot compute with {other}; convert it first"))),
    };
    let packed = tensor.to_device(Device::CPU)?.contiguous()?;
    match packed.numel() {
        0 => candle_core::Tensor::zeros(packed.shape(), dtype, device),
        _ => {
            candle_core::Tensor::from_raw_buffer(packed.as_bytes()?, dtype, packed.shape(), device)
        }
    }
    .map_err(failed)
}
