//! Why a tensor could not pass between libraries.

use stayput_gpu_objects::TensorError;

/// Why a tensor could not pass to or from another library.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InteropError {
    /// One side has no such type, device or layout, or the other library failed.
    #[error("{library}: {reason}")]
    #[non_exhaustive]
    Library {
        /// The other library's name.
        library: &'static str,
        /// What is wrong.
        reason: String,
    },
    /// The tensor could not be allocated or read.
    #[error(transparent)]
    Tensor(#[from] TensorError),
}

impl InteropError {
    #[allow(dead_code, reason = "with no feature nothing fails")]
    pub(crate) fn of(library: &'static str, reason: impl ToString) -> Self {
        Self::Library { library, reason: reason.to_string() }
    }
}
