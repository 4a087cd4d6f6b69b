//! The parts that are built on actors and refs, and the bridges to other tensor libraries.

#[cfg(any(feature = "candle", feature = "dlpack", feature = "ndarray"))]
pub use stayput_interop::InteropError;
#[cfg(feature = "candle")]
pub use stayput_interop::candle;
#[cfg(feature = "dlpack")]
pub use stayput_interop::dlpack;
#[cfg(feature = "ndarray")]
pub use stayput_interop::ndarray;
pub use stayput_library::unified::UnifiedTensor;
pub use stayput_library::{pages, pipeline, reshard, unified, versions};

/// Actors that are written in Python. The manual's page on Python has an example.
pub mod python {
    pub use stayput_library::python::spawn;
}
