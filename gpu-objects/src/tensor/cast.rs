//! Casts between float types.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::Tensor;
use crate::{DType, Device, TensorError, cuda};

const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];

impl Tensor {
    /// This tensor if it has the type. Otherwise a contiguous cast, on the same device, between any
    /// two of `f16`, `bf16`, `f32` and `f64`.
    ///
    /// It goes by way of `f32` and rounds to the nearest even, with the same bits on every device.
    /// On a GPU it is a kernel on the device's stream.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self, TensorError> {
        if dtype == self.dtype {
            return Ok(self.clone());
        }
        if !FLOATS.contains(&self.dtype) || !FLOATS.contains(&dtype) {
            return Err(TensorError::DType { actual: self.dtype, asked: dtype });
        }
        if self.device().kind() == cuda::KIND {
            return cuda::cast(self, dtype);
        }
        let source = self.to_device(Device::CPU)?.contiguous()?;
        from_f32(to_f32(source)?, dtype)?.to_device(self.device())
    }
}

fn to_f32(source: Tensor) -> Result<Tensor, TensorError> {
    if source.dtype == DType::F32 {
        return Ok(source);
    }
    let mut target = Tensor::allocate(Device::CPU, DType::F32, source.shape())?;
    let to = target.make_mut()?;
    match source.dtype {
        DType::F16 => source.as_slice::<f16>()?.convert_to_f32_slice(to),
        DType::BF16 => source.as_slice::<bf16>()?.convert_to_f32_slice(to),
        _ => to.iter_mut().zip(source.as_slice::<f64>()?).for_each(|(to, x)| *to = *x as f32),
    }
    Ok(target)
}

fn from_f32(source: Tensor, dtype: DType) -> Result<Tensor, TensorError> {
    if dtype == DType::F32 {
        return Ok(source);
    }
    let (from, mut target) =
        (source.as_slice::<f32>()?, Tensor::allocate(Device::CPU, dtype, source.shape())?);
    match dtype {
        DType::F16 => target.make_mut::<f16>()?.convert_from_f32_slice(from),
        DType::BF16 => target.make_mut::<bf16>()?.convert_from_f32_slice(from),
        _ => target.make_mut::<f64>()?.iter_mut().zip(from).for_each(|(to, x)| *to = (*x).into()),
    }
    Ok(target)
}
