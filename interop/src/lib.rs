//! Tensors to and from candle, ndarray and DLPack, each behind a feature of its name.
//!
//! Programs use this crate through `stayput`.

#[cfg(feature = "candle")]
pub mod candle;
#[cfg(feature = "dlpack")]
pub mod dlpack;
mod error;
#[cfg(feature = "ndarray")]
pub mod ndarray;

pub use error::InteropError;
