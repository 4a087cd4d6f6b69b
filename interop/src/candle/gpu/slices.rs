//! candle's GPU storage has a variant for each element type. These macros write code for all.

pub(super) use candle_core::cuda::CudaStorageSlice as Slices;
use candle_core::op::BackpropOp;
use candle_core::{CudaDevice, CudaStorage, Storage};

/// Evaluates `$body` with the `CudaSlice` in any variant.
macro_rules! with_slice {
    ($slices:expr, $slice:ident => $body:expr) => {
        with_slice!($slices, $slice => $body; U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0)
    };
    ($slices:expr, $slice:ident => $body:expr; $($variant:ident)*) => {
        match $slices {
            $(Slices::$variant($slice) => $body,)*
        }
    };
}

/// Makes the variant for one of candle's types from `$make`, which gives a slice of any type.
macro_rules! new_slices {
    ($dtype:expr, $make:expr) => {
        new_slices!($dtype, $make; U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0)
    };
    ($dtype:expr, $make:expr; $($variant:ident)*) => {
        match $dtype {
            $(candle_core::DType::$variant => Ok(Slices::$variant($make)),)*
            other => Err($crate::candle::types::placeholder(other)),
        }
    };
}

pub(super) use {new_slices, with_slice};

pub(super) fn into_tensor(
    slice: Slices,
    device: &CudaDevice,
    shape: &[usize],
) -> candle_core::Tensor {
    let storage = Storage::Cuda(CudaStorage { slice, device: device.clone() });
    candle_core::Tensor::from_storage(storage, shape, BackpropOp::none(), false)
}
