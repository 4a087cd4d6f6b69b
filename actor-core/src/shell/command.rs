//! What other threads ask of the system lane.

use std::sync::{Arc, Weak};
use std::time::Duration;

use stayput_gpu_objects::{Device, Envelope, HoldersReply, ObjectId, ProcessId, Subject};
use stayput_scheduler::{DeathCause, Query, QueryId, Refusal, Reply, SpawnSpec, ToHead};
use stayput_transports::group::Note;
use stayput_transports::link::Peer;
use tokio::sync::oneshot;

use super::calls::Source;
use super::hosting::{Caller, Hosting};
use super::proxy_call::ProxyCall;
use super::proxy_call::task::Worker;
use super::query::Queried;
use super::slot::{Promise, Slot};
use super::spill::Relief;
use crate::proto::bookings::{self, Ticket, Want};
use crate::proto::faults::Point;
use crate::proto::message::{ActorOptions, CallHeader, Ending};
use crate::proto::objects::Victim;
use crate::proto::request::{AnyReply, AnyRequest, RequestId};
use crate::{Error, Result};

pub enum Command {
    Construct {
        object: ObjectId,
        options: Box<ActorOptions>,
        arguments: Vec<Source>,
        promise: Promise,
    },
    Call {
        object: ObjectId,
        header: CallHeader,
        arguments: Vec<Source>,
        promise: Promise,
    },
    /// A proxy call's result is born, to be `Published` later.
    ProxyCall {
        object: ObjectId,
        proxy_call: Arc<ProxyCall>,
    },
    /// The proxy call with this result has made another attempt.
    Attempted(ObjectId, Arc<Slot>),
    Publish {
        object: ObjectId,
        value: Result<Arc<Envelope>, Box<Error>>,
    },
    /// A proxy call, or the device work before a publication, has ended.
    Published {
        object: ObjectId,
        value: Result<Arc<Envelope>, Box<Error>>,
    },
    Split {
        keeper: Arc<Peer>,
        tuple: ObjectId,
        first: ObjectId,
        parts: usize,
    },
    Subscribe {
        object: ObjectId,
        promise: Promise,
    },
    /// A slot is gone. `chained` is its value, if dropping that drops more slots.
    Dropped {
        object: ObjectId,
        chained: Option<Arc<Envelope>>,
    },
    /// A slot has a value that it could let go of.
    Cached(ObjectId, Weak<Slot>),
    /// Memory is short on a device.
    Relieve {
        device: Device,
        len_bytes: u64,
        may_spill: bool,
        reply: std::sync::mpsc::Sender<Relief>,
    },
    /// The sender is dropped once the object's memory has been let go of.
    Spilled(Box<Victim>, std::sync::mpsc::Sender<()>),
    Restored {
        object: ObjectId,
        value: Result<Arc<Envelope>, Box<Error>>,
        is_overdrawn: bool,
    },
    /// Count a slot that was made outside the lane.
    Hold(Arc<Slot>),
    End(Arc<Slot>, Ending),
    /// Look for a copy of a dead keeper's object, then drop the sender.
    CopySearch(Arc<Slot>, oneshot::Sender<()>),
    Searched(ObjectId),
    /// A process that had left the cluster with views has ended.
    ReaderEnded(ProcessId),
    After(Duration, Timer),
    Timer(Timer),
    Ask(Ask),
    Withdraw {
        id: RequestId,
        leases_from: Option<Arc<Peer>>,
        landed: bool,
    },
    /// The reply to a peer's request has been made outside the lane.
    Reply {
        to: Arc<Peer>,
        id: RequestId,
        reply: Box<Result<AnyReply>>,
        refs: Vec<Arc<Slot>>,
    },
    Note {
        to: Arc<Peer>,
        note: Box<Note>,
        attachment: Option<Arc<Envelope>>,
    },
    /// Report the deaths of a group's members to it.
    Watch(Vec<Arc<Peer>>),
    Holders {
        subject: Subject,
        answer: HoldersReply,
    },
    Spawn {
        id: ProcessId,
        spec: Box<SpawnSpec>,
        reply: oneshot::Sender<Result<Arc<Peer>, DeathCause>>,
    },
    Head(ToHead),
    /// Have a process killed, once the refs that it has sent here no longer need its cover.
    Kill(ProcessId),
    Query {
        id: QueryId,
        query: Box<Query>,
        reply: oneshot::Sender<Result<Reply, Refusal>>,
    },
    EndQuery(QueryId),
    /// Find a worker for a task.
    Book {
        ticket: Ticket,
        want: Box<Want>,
        reply: oneshot::Sender<Result<Worker, Refusal>>,
    },
    /// The task is done with it. It may be fit for another.
    Unbook {
        ticket: Ticket,
        fit: Option<Worker>,
    },
    /// Keep a query open until an object of this process's is freed.
    Tie {
        token: ObjectId,
        query: Queried<Vec<String>>,
    },
    /// One more, or one fewer, wait of a task of this process's: by this call, if that is known.
    Blocked(Option<ObjectId>, bool),
    /// The worker can take actors: first the one that `spawner` will make, or else tasks.
    Ready {
        spawner: Option<ProcessId>,
        main: Box<dyn Hosting>,
    },
    /// A call to the actor with this token has ended.
    Finish {
        actor: ObjectId,
        object: ObjectId,
        caller: Caller,
        value: Result<Arc<Envelope>, Box<Error>>,
    },
    /// An incarnation that is to retire gets no more calls.
    HandedOver,
    /// A packed actor has crashed.
    EndPacked(ObjectId, DeathCause),
    /// An actor's lane has begun to stop it.
    Stopping,
    /// The actor with this token has been dropped. The cause says how its hook or its drop failed.
    Stopped(ObjectId, Option<DeathCause>),
    /// The actors are over. The process ends when that harms no other.
    Retire(DeathCause),
    /// Poll a task that runs in turns.
    Run(async_task::Runnable),
    /// The driver is over.
    Shutdown,
}

// As for a message.
const _: () = assert!(size_of::<Command>() <= 128);

pub enum Timer {
    Tick,
    /// At the object's keeper.
    Ending(ObjectId, Ending),
    /// A deadline, at the process that set it.
    Overdue(ObjectId, Duration),
    /// A kill has been put off for long enough.
    Kill(ProcessId),
    /// The head has refused this query about a supervisor.
    FollowAgain(QueryId),
    Bookings(bookings::Timer),
    /// A retired incarnation looks whether its calls have ceased.
    Span,
    /// It looks whether the calls that it has are stuck.
    Progress,
    /// A failure point that lies after a message has been written.
    Pass(Point),
    /// Drop this.
    Wake(oneshot::Sender<()>),
    /// A crashed process has stayed for long enough.
    GraceOver,
}

/// With no request, the only answer is the peer's loss.
pub struct Ask {
    pub to: Arc<Peer>,
    pub id: RequestId,
    pub request: Option<Box<AnyRequest>>,
    pub refs: Vec<Arc<Slot>>,
    /// Whether it outlasts the peer's silence.
    pub is_patient: bool,
    pub reply: oneshot::Sender<Result<Answer>>,
}

impl Command {
    /// Whether nobody is waiting for this, so that it is not worth waking a thread for.
    pub fn can_wait(&self) -> bool {
        matches!(
            self,
            Self::Dropped { chained: None, .. } | Self::Withdraw { .. } | Self::Cached(..)
        )
    }
}

/// A reply, with the refs that it carried.
pub type Answer = (AnyReply, Vec<Arc<Slot>>);
