//! Why a pipeline's operation failed.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use stayput_actor_core::Error;
use stayput_gpu_objects::TensorError;
use stayput_transports::group::GroupError;

/// Why a pipeline could not form, or a send or a receive failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum PipelineError {
    /// A send or a receive names a rank that the pipeline does not have.
    #[error("there is no rank {rank}; the pipeline's are 0 to {}", size - 1)]
    #[non_exhaustive]
    UnknownRank {
        /// The rank that was named.
        rank: usize,
        /// How many there are.
        size: usize,
    },
    /// A send that may not wait found no room. Nothing was sent.
    #[error(
        "rank {to} has yet to receive {capacity} messages of this stage's in queue {queue:?}; \
         await the send, or raise the pipeline's capacity"
    )]
    #[non_exhaustive]
    Full {
        /// The destination.
        to: usize,
        /// The queue's name.
        queue: String,
        /// How many messages it takes from each stage.
        capacity: usize,
    },
    /// The operation's own timeout passed. Nothing was sent or taken.
    #[error("gave up on {what} after {timeout:?}")]
    #[non_exhaustive]
    Timeout {
        /// What was waited for.
        what: String,
        /// The timeout that was set.
        timeout: Duration,
    },
    /// A message's tensors do not have the types and shapes of the buffers, or it came with no
    /// header and no buffers were given.
    #[error("message {tag} from rank {from} in queue {queue:?} {reason}")]
    #[non_exhaustive]
    Shapes {
        /// Its source.
        from: usize,
        /// Its queue.
        queue: String,
        /// Its tag.
        tag: u64,
        /// What differs.
        reason: String,
    },
    /// A stage is gone, which ends the pipeline.
    #[error("stage {rank}, {actor}, is gone: {cause}")]
    #[non_exhaustive]
    Died {
        /// Its rank.
        rank: usize,
        /// Its name.
        actor: String,
        /// What ended it.
        cause: String,
    },
    /// The pipeline was closed.
    #[error("the pipeline has been closed; form a new one")]
    Closed,
    /// The call cannot work.
    #[error("{reason}")]
    #[non_exhaustive]
    Usage {
        /// What is wrong, and what to do instead.
        reason: String,
    },
    /// A transfer, an allocation or the runtime failed.
    #[error(transparent)]
    Runtime(#[from] Error),
}

impl PipelineError {
    pub(super) fn usage(reason: impl Into<String>) -> Self {
        Self::Usage { reason: reason.into() }
    }
}

impl From<GroupError> for PipelineError {
    fn from(error: GroupError) -> Self {
        match error {
            GroupError::Died { rank, actor, cause, .. } => Self::Died { rank, actor, cause },
            GroupError::Destroyed => Self::Closed,
            GroupError::NotMember { process, .. } => Self::usage(format!(
                "{process} is no stage of the pipeline; pass it to its stages, and use it there"
            )),
            other => Self::Runtime(other.into()),
        }
    }
}

impl From<TensorError> for PipelineError {
    fn from(error: TensorError) -> Self {
        Self::Runtime(error.into())
    }
}

pub(super) type Result<T, E = PipelineError> = std::result::Result<T, E>;
