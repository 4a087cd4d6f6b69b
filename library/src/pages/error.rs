//! Why pages could not be had, written or fetched.

use serde::{Deserialize, Serialize};
use stayput_actor_core::Error;
use stayput_gpu_objects::TensorError;

/// An error of a [`PagePool`](super::PagePool), or of one of its pages.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum PageError {
    /// Too few pages are free, or others wait for them. None was taken.
    #[error(
        "cannot take {asked} pages: {free} of the pool's {pages} are free; drop pages and lists, \
         or make the pool larger"
    )]
    #[non_exhaustive]
    Exhausted {
        /// How many were asked for.
        asked: usize,
        /// How many nothing holds.
        free: usize,
        /// How many the pool has.
        pages: usize,
    },
    /// A page was to be written while something else held it.
    #[error("page {index} is held by a clone or a list; drop those, or unshare() it first")]
    #[non_exhaustive]
    Shared {
        /// Its position in the pool.
        index: usize,
    },
    /// Pages are of another type or shape than the pool's.
    #[error("the pages are {theirs}, and this pool's are {ours}")]
    #[non_exhaustive]
    Layout {
        /// Their type and shape.
        theirs: String,
        /// The pool's.
        ours: String,
    },
    /// An allocation or a transfer failed, or the pages' producer is gone.
    #[error(transparent)]
    Runtime(#[from] Error),
}

impl From<TensorError> for PageError {
    fn from(error: TensorError) -> Self {
        Self::Runtime(error.into())
    }
}

pub(super) type Result<T, E = PageError> = std::result::Result<T, E>;
