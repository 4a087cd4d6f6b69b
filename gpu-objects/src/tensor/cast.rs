//! Narrowing floats.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::Tensor;
use crate::{DType, Device, TensorError};

impl Tensor {
    /// This tensor if it has the type. An `f32` one is otherwise rounded to `bf16` or `f16`, to the
    /// nearest even, on the host; the result is on this tensor's device.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self, TensorError> {
        if dtype == self.dtype {
            return Ok(self.clone());
        }
        if self.dtype != DType::F32 || !matches!(dtype, DType::BF16 | DType::F16) {
            return Err(TensorError::DType { actual: self.dtype, asked: dtype });
        }
        let wide = self.to_device(Device::CPU)?.contiguous()?;
        let (wide, mut narrow) =
            (wide.as_slice::<f32>()?, Self::allocate(Device::CPU, dtype, self.shape())?);
        match dtype {
            DType::BF16 => narrow.make_mut::<bf16>()?.convert_from_f32_slice(wide),
            _ => narrow.make_mut::<f16>()?.convert_from_f32_slice(wide),
        }
        narrow.to_device(self.device())
    }
}
