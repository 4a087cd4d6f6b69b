//! What can go wrong with a version.

use serde::{Deserialize, Serialize};
use stayput_actor_core::Error;
use stayput_gpu_objects::TensorError;

use crate::agreement::VersionId;
use crate::reshard::ReshardError;

pub(super) type Result<T, E = VersionError> = std::result::Result<T, E>;

/// Why a version could not be published, read or applied.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum VersionError {
    /// The last publisher has died or been dropped. Asking again waits for another.
    #[error("the publisher of {name:?} is gone; ask again to wait for another")]
    #[non_exhaustive]
    PublisherGone {
        /// The weights' name.
        name: String,
    },
    /// Another rank of the generator has gone, is silent, or could not get the version.
    #[error("rank {rank} of generator {generator:?} {cause}; no rank has moved, so fetch again")]
    #[non_exhaustive]
    OtherRank {
        /// The generator's name.
        generator: String,
        /// The other's rank.
        rank: usize,
        /// What has become of it.
        cause: String,
    },
    /// The ranks, the pieces, the plan and the buffers do not fit together.
    #[error("cannot sync weights: {reason}")]
    #[non_exhaustive]
    Mismatch {
        /// What does not fit.
        reason: String,
    },
    /// A version cannot be kept beside the one that is served. Nothing has been written.
    #[error(
        "no room to stage {version}, which can take {needed_bytes} bytes beside the buffers; make \
         room, or call suspend() to stop serving and have it land in place: {cause}"
    )]
    #[non_exhaustive]
    NoRoom {
        /// The version.
        version: VersionId,
        /// The most that it takes.
        needed_bytes: u64,
        /// The allocation that failed.
        cause: String,
    },
    /// A replica lacks the version that it is to apply, or has none to serve. It is as it was.
    #[error(
        "this replica has {}; have every rank of its generator fetch, then apply",
        wanted.map_or("no version to serve".into(), |it| format!("not fetched {it}"))
    )]
    #[non_exhaustive]
    NotFetched {
        /// What it was to apply.
        wanted: Option<VersionId>,
    },
    /// A buffer cannot be written where it lies. Nothing that is served has been written.
    #[error(
        "buffer {buffer:?} cannot be written in place; it must be contiguous, with memory of its \
         own, and every clone and view of it must be dropped first"
    )]
    #[non_exhaustive]
    InUse {
        /// Its name.
        buffer: String,
    },
    /// A call or a fetch failed.
    #[error(transparent)]
    Runtime(#[from] Error),
}

impl From<ReshardError> for VersionError {
    fn from(error: ReshardError) -> Self {
        match error {
            ReshardError::Mismatch { reason } => Self::Mismatch { reason },
            ReshardError::Runtime(error) => Self::Runtime(error),
        }
    }
}

impl From<TensorError> for VersionError {
    fn from(error: TensorError) -> Self {
        Self::Runtime(error.into())
    }
}
