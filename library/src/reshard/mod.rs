//! Tensors that are held in pieces by several actors, and read under another layout.
//!
//! Each holder returns its [`Pieces`], and their refs together are a [`Sharded`]. A consumer makes a
//! [`Plan`] of [`Move`]s once, and runs it on every version.

mod block;
mod layout;
mod moves;
mod piece;
mod plan;
mod serve;
mod targets;

use std::collections::BTreeMap;

pub use layout::Layout;
pub use moves::Move;
pub use piece::{Piece, share};
pub use plan::Plan;
use serde::{Deserialize, Serialize};
use stayput_actor_core::{Error, ObjectRef};
use stayput_gpu_objects::TensorError;

type Result<T, E = ReshardError> = std::result::Result<T, E>;

/// One holder's pieces, by the name of the tensor that each is a part of.
pub type Pieces = BTreeMap<String, Piece>;

/// One version of some sharded tensors: a ref to each holder's pieces. Collect it from those refs.
///
/// It travels as refs do, and moves no tensor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sharded(
    #[serde(serialize_with = "stayput_gpu_objects::serialize_as_member")] Vec<ObjectRef<Pieces>>,
);

impl FromIterator<ObjectRef<Pieces>> for Sharded {
    fn from_iter<I: IntoIterator<Item = ObjectRef<Pieces>>>(holders: I) -> Self {
        Self(holders.into_iter().collect())
    }
}

/// Why a plan could not be made or run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReshardError {
    /// The pieces, the moves and the buffers do not fit together.
    #[error("cannot reshard: {reason}")]
    #[non_exhaustive]
    Mismatch {
        /// What does not fit.
        reason: String,
    },
    /// A fetch or an allocation failed.
    #[error(transparent)]
    Runtime(#[from] Error),
}

impl From<TensorError> for ReshardError {
    fn from(error: TensorError) -> Self {
        Self::Runtime(error.into())
    }
}

fn mismatch<T>(reason: String) -> Result<T> {
    Err(ReshardError::Mismatch { reason })
}
