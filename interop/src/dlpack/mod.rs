//! Tensors to and from any library that speaks DLPack 1, such as NumPy and PyTorch.
//!
//! The tensors are [`dlpark`]'s, whose `pyo3` feature makes Python capsules of them.

mod export;
mod import;

#[doc(no_inline)]
pub use dlpark;
use dlpark::ffi::{DLDataType, DLDataTypeCode as Code};
pub use dlpark::versioned::Dlpack;
pub use export::{into_dlpack, into_dlpack_on, to_dlpack, to_dlpack_on};
pub use import::{from_dlpack, from_dlpack_on};
use stayput_gpu_objects::cuda::Stream;
use stayput_gpu_objects::{DType, Device};

use crate::InteropError;

fn failed(cause: impl ToString) -> InteropError {
    InteropError::of("DLPack", cause)
}

fn check_stream(stream: Option<&Stream>, device: Device) -> Result<(), InteropError> {
    match stream.map(Stream::device) {
        Some(other) if other != device => {
            Err(failed(format!("the tensor is on {device}, and the stream on {other}")))
        }
        _ => Ok(()),
    }
}

/// `None` for a type of under eight bits, whose packing differs between libraries.
fn describe(dtype: DType) -> Option<DLDataType> {
    let code = match dtype {
        DType::Bool => Code::BOOL,
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => Code::UINT,
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => Code::INT,
        DType::F16 | DType::F32 | DType::F64 => Code::FLOAT,
        DType::BF16 => Code::BFLOAT,
        DType::C64 => Code::COMPLEX,
        DType::F8E5M2 => Code::FLOAT8_E5M2,
        DType::F8E4M3 => Code::FLOAT8_E4M3FN,
        DType::F8E8M0 => Code::FLOAT8_E8M0FNU,
        DType::F8E4M3Fnuz => Code::FLOAT8_E4M3FNUZ,
        DType::F8E5M2Fnuz => Code::FLOAT8_E5M2FNUZ,
        _ => return None,
    };
    Some(DLDataType { code, bits: dtype.bits() as u8, lanes: 1 })
}
