//! The element types that both libraries compute with.

use candle_core::DType as Theirs;
use stayput_gpu_objects::DType;

use super::failed;
use crate::InteropError;

pub(super) const PAIRS: [(DType, Theirs); 10] = [
    (DType::U8, Theirs::U8),
    (DType::U32, Theirs::U32),
    (DType::I16, Theirs::I16),
    (DType::I32, Theirs::I32),
    (DType::I64, Theirs::I64),
    (DType::BF16, Theirs::BF16),
    (DType::F16, Theirs::F16),
    (DType::F32, Theirs::F32),
    (DType::F64, Theirs::F64),
    (DType::F8E4M3, Theirs::F8E4M3),
];

pub(super) fn theirs(dtype: DType) -> Result<Theirs, InteropError> {
    let pair = PAIRS.iter().find(|pair| pair.0 == dtype);
    Ok(pair.ok_or_else(|| failed(format!("it cannot compute with {dtype}; convert it first")))?.1)
}

/// The error for a type of candle's that is not among the pairs.
pub(super) fn placeholder(dtype: Theirs) -> InteropError {
    failed(format!("its {dtype:?} is only a placeholder for raw bytes"))
}
