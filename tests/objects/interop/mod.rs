//! Tensors to and from other libraries. `tests/dlpack` checks DLPack against NumPy.

#[cfg(feature = "candle")]
mod candle;
#[cfg(feature = "dlpack")]
mod dlpack;
#[cfg(feature = "ndarray")]
mod ndarray;
