//! Tensors that are held in pieces by several actors, and read under another layout.
//!
//! Each holder returns its [`Pieces`], and their refs together are a [`Sharded`]. A consumer makes a
//! [`Plan`] of [`Move`]s once, and runs it on every version.

mod block;
mod layout;
mod moves;
mod piece;
mod plan;
mod scales;
mod schedule;
mod serve;
mod step;
mod targets;
mod transfer;

use std::collections::BTreeMap;

use futures::future::try_join_all;
pub use layout::Layout;
pub(crate) use layout::fingerprint;
pub use moves::Move;
pub(crate) use piece::{Description, describe};
pub use piece::{Piece, share};
pub(crate) use plan::DEFAULT_SCRATCH_BYTES;
pub use plan::Plan;
pub use scales::Scales;
pub(crate) use schedule::{Limits, Schedule};
use serde::{Deserialize, Serialize};
pub(crate) use serve::{Order, cut};
use stayput_actor_core::{Error, ObjectRef};
use stayput_gpu_objects::{Tensor, TensorError};
pub(crate) use step::Step;
pub(crate) use transfer::{Ends, Request, StepScales, Transfer, Writes};

type Result<T, E = ReshardError> = std::result::Result<T, E>;

pub(crate) type Buffers = BTreeMap<String, Tensor>;

/// One holder's pieces, by the name of the tensor that each is a part of.
pub type Pieces = BTreeMap<String, Piece>;

/// One version of some sharded tensors: a ref to each holder's pieces. Collect it from those refs.
///
/// It travels as refs do, and moves no tensor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sharded(
    #[serde(serialize_with = "stayput_gpu_objects::serialize_as_member")] Vec<ObjectRef<Pieces>>,
);

impl Sharded {
    /// Asks every holder what it has. No tensor moves. Cancel safe.
    pub async fn layout(&self) -> Result<Layout> {
        let described = try_join_all(self.0.iter().map(serve::descriptions)).await?;
        Layout::of(described.iter().map(Vec::as_slice))
    }
}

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

pub(crate) fn mismatch<T>(reason: String) -> Result<T> {
    Err(ReshardError::Mismatch { reason })
}
