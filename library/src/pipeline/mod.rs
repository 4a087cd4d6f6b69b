//! Messages between the stages of a pipeline: named queues, tags, arguments and tensors.
//!
//! Each stage's process has a *station*, an actor packed beside the stage, which keeps its queues.
//! The stages also form a group of their own, which gives them their ranks and tells of deaths.

mod cargo;
mod error;
mod form;
mod message;
mod queues;
mod receive;
mod send;
mod station;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use error::PipelineError;
use error::Result;
pub use form::FormPipeline;
pub use message::{Header, Message, Received};
pub use receive::{Incoming, Receiving};
pub use send::{Sending, Sent};
use serde::{Deserialize, Serialize};
use station::{Endpoint, Frame, StationHandle};
use stayput_actor_core::internal::member_of;
use stayput_actor_core::{ActorHandle, Group, kill};

/// What carries a pipeline's messages. Both behave the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Backend {
    /// A header is an actor call, and its tensors are fetched by ref, over any transport.
    #[default]
    Calls,
    /// Tensors go by a group's sends and receives, so by NCCL where each stage has its own GPU.
    Group,
}

/// Bounded queues between actors, each of which has a rank from 0.
///
/// Form one anywhere with [`Pipeline::of`], and pass it to its stages like any value. It keeps them
/// alive until its last clone is dropped or it is [closed](Self::close). The death of a stage ends
/// it: what has arrived can still be received, and all else fails with [`PipelineError::Died`].
#[derive(Clone, Serialize, Deserialize)]
#[must_use = "a pipeline ends when its last clone is dropped"]
pub struct Pipeline(Arc<Shared>);

#[derive(Serialize, Deserialize)]
struct Shared {
    id: PipelineId,
    backend: Backend,
    group: Group,
    stations: Vec<StationHandle>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct PipelineId([u8; 16]);

impl Pipeline {
    /// Forms a pipeline whose ranks are the actors' positions.
    pub fn of<'a, H: ActorHandle>(stages: impl IntoIterator<Item = &'a H>) -> FormPipeline {
        FormPipeline::new(stages)
    }

    /// How many stages it has.
    pub fn size(&self) -> usize {
        self.0.stations.len()
    }

    /// The calling stage's rank.
    pub fn rank(&self) -> Result<usize> {
        Ok(self.0.group.rank()?)
    }

    /// Sends a message to rank `to`. Await the result, which waits for room in the queue.
    pub fn send(&self, to: usize, message: Message) -> Sending<'_> {
        Sending::new(self, to, message)
    }

    /// Receives the oldest message in a queue, from any stage. Narrow that down, then await it.
    pub fn recv<'a>(&'a self, queue: &'a str) -> Receiving<'a> {
        Receiving::new(self, queue)
    }

    /// Ends the pipeline at every stage, and lets go of the stages. What waits on it fails.
    ///
    /// If the wait is dropped the pipeline may have ended and kept its stages, so close it again.
    pub async fn close(&self) {
        self.0.group.destroy().await;
        futures::future::join_all(self.0.stations.iter().map(kill)).await;
    }

    fn endpoint(&self) -> Result<Arc<Endpoint>> {
        Endpoint::find(self.0.id).ok_or_else(|| self.rank().err().unwrap_or(PipelineError::Closed))
    }

    fn check_rank(&self, rank: usize) -> Result<()> {
        if rank < self.size() {
            return Ok(());
        }
        Err(PipelineError::UnknownRank { rank, size: self.size() })
    }

    /// Messages to one stage arrive in order. One to a dead stage is lost, as the pipeline ends.
    fn post(&self, from: usize, to: usize, frame: Frame) -> Result<()> {
        match (self.0.backend, &frame) {
            (Backend::Calls, Frame::Message { .. }) => {
                drop(stayput_actor_core::without_deadline(|| {
                    self.0.stations[to].deliver(from, frame)
                }))
            }
            // A receipt needs no order, and as a letter it wakes no lane and gets no reply.
            _ => {
                let letter = postcard::to_stdvec(&frame).expect("such a frame has no ref");
                member_of(&self.0.group)?.mail(to, letter.into());
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pipeline({:?}, {:?})", self.0.backend, self.0.group)
    }
}

fn timed_out(what: String, timeout: Option<Duration>) -> PipelineError {
    PipelineError::Timeout { what, timeout: timeout.unwrap_or_default() }
}
