//! What the members of a group say to each other, and what carries it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{ObjectId, ProcessId, Tensor};

use super::GroupError;
use super::form::{Ability, Terms};
use super::intent::Intent;
use super::order::Timestamp;
use crate::TransportError;
use crate::link::Peer;

/// Who is in a group. A member's rank is its position.
#[derive(Debug, Serialize, Deserialize)]
pub struct Roster {
    /// The group's identity.
    pub id: ObjectId,
    /// Its members.
    pub members: Vec<Arc<Peer>>,
    /// How long an operation may take.
    pub timeout: Duration,
    /// The backend that it must have.
    pub forced_backend: Option<String>,
    /// Whether it becomes its members' default group.
    pub is_default: bool,
}

impl Roster {
    /// The member with a rank, or else which ranks there are.
    pub fn member(&self, rank: usize) -> Result<&Arc<Peer>, TransportError> {
        Ok(self.members.get(rank).ok_or_else(|| {
            format!("there is no rank {rank}; the group's are 0 to {}", self.members.len() - 1)
        })?)
    }

    /// The rank of a process.
    pub fn rank_of(&self, process: ProcessId) -> Option<usize> {
        self.members.iter().position(|member| member.id == process)
    }
}

/// One message between two members. It carries no tensor's bytes.
#[derive(Serialize, Deserialize)]
pub struct Note {
    pub(super) group: ObjectId,
    pub(super) from: usize,
    pub(super) body: Body,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Body {
    Invite(Arc<Roster>),
    Word(Key, Word),
    /// The sender has long awaited the receiver's answer to this key. The list is who waits for
    /// whom, in what, and ends with the sender.
    Stuck(Key, Vec<(usize, String)>),
    /// The sender's actor has stopped, and it has said all that it will.
    Left,
    Ended(GroupError),
    /// The communicator for objects has been aborted. The group goes on.
    TransfersEnded(String),
}

/// What a word is about. No rank says two words to another under one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Key {
    Forming(u8),
    /// The group's collective with this number.
    Collective(u64, Round),
    /// The speaker's send to the hearer with this number.
    Send(u64, Round),
    /// Its receive from the hearer, likewise.
    Receive(u64, Round),
    /// An object that the speaker has described under this number.
    Offer(u64),
    /// The transfer of the offer that this rank made.
    Transfer(usize, u64),
    /// For the hearer's listener, not its inbox. So any number may be said under it.
    Letter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Round {
    First,
    Second,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Word {
    /// Nothing but the key, and perhaps an attachment.
    Done,
    Ability(Ability),
    Terms(Terms),
    Intent(Intent),
    Timestamp(Timestamp),
    /// An offer is sent as this transfer, among these ranks.
    Go(u64, Vec<usize>),
    /// An offer is not sent.
    Withdrawn,
    Letter(bytes::Bytes),
}

/// Carries notes between processes, in order, and tensors by reference.
pub trait Post: Send + Sync {
    /// Runs an operation where the notes are handled. That may begin on this thread, so it must hold
    /// no lock that a [`Listener`](super::Listener) takes.
    fn spawn(&self, operation: BoxFuture<'static, ()>);

    /// Sends a note, which may be to this process. The tensor is contiguous and has no work pending.
    fn send(
        &self,
        to: &Arc<Peer>,
        note: Note,
        tensor: Option<Tensor>,
    ) -> Result<(), TransportError>;

    /// Has these processes' deaths reported.
    fn watch(&self, peers: &[Arc<Peer>]);

    /// Has [`Groups::handle_silence`](super::Groups::handle_silence) called if `peer` cannot be
    /// reached.
    fn probe(&self, peer: &Arc<Peer>, group: ObjectId);

    /// Tells the job's user how it could be faster, unless they have been told.
    fn advise(&self, advice: String);
}

/// A tensor that a member has sent. Its bytes are still with the sender.
#[async_trait]
pub trait Attachment: Send {
    /// The tensor, if it can be viewed with no waiting.
    fn view(&mut self) -> Option<Tensor>;

    /// Fetches it, into `buffer` if there is one, which then fits and is unique.
    async fn fetch(self: Box<Self>, buffer: Option<Tensor>) -> Result<Tensor, TransportError>;
}
