//! Casts between float types.

use stayput_cpu_kernels::floats;

use super::Tensor;
use crate::{DType, Device, TensorError, cuda};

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
        let from = self.dtype.as_float(dtype)?;
        let to = dtype
            .as_float(dtype)
            .or(Err(TensorError::DType { actual: self.dtype, asked: dtype }))?;
        if self.device().kind() == cuda::KIND {
            return cuda::cast(self, dtype);
        }
        let source = self.to_device(Device::CPU)?.contiguous()?;
        let fill = |target: &mut [u8]| {
            floats::cast((from, source.as_bytes()?), (to, target));
            Ok(())
        };
        Self::on_host(dtype, self.shape(), fill)?.to_device(self.device())
    }
}
