//! Why a table could not be built, opened or read.

use serde::{Deserialize, Serialize};
use stayput_actor_core::Error;
use stayput_gpu_objects::TensorError;

/// An error of a [`UnifiedTensor`](super::UnifiedTensor).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum TableError {
    /// An id is negative or past the end. It is the first such among those given.
    #[error("id {id} is out of range: the table has {rows} rows, numbered from 0")]
    #[non_exhaustive]
    Id {
        /// The id.
        id: i128,
        /// How many rows there are.
        rows: usize,
    },
    /// The parts of a table do not agree.
    #[error("{reason}")]
    #[non_exhaustive]
    Mismatch {
        /// What differs.
        reason: String,
    },
    /// A handle was opened after its table had been freed.
    #[error("the handle's table is gone, since a handle does not keep it alive: {cause}")]
    #[non_exhaustive]
    Gone {
        /// What its keeper said, or what ended that.
        cause: Box<Error>,
    },
    /// The call cannot work.
    #[error("{reason}")]
    #[non_exhaustive]
    Usage {
        /// What is wrong, and what to do instead.
        reason: String,
    },
    /// A shard's keeper, a transfer or an allocation failed.
    #[error(transparent)]
    Runtime(#[from] Error),
}

impl TableError {
    pub(super) fn mismatch(reason: String) -> Self {
        Self::Mismatch { reason }
    }

    pub(super) fn usage(reason: impl Into<String>) -> Self {
        Self::Usage { reason: reason.into() }
    }
}

impl From<TensorError> for TableError {
    fn from(error: TensorError) -> Self {
        Self::Runtime(error.into())
    }
}

pub(super) type Result<T, E = TableError> = std::result::Result<T, E>;
