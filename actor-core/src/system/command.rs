//! What other threads ask of the system lane.

use std::sync::Arc;

use stayput_gpu_objects::{Envelope, ObjectId, ProcessId, Subject, Testimony};
use stayput_scheduler::{DeathCause, Query, QueryId, Reply, SpawnSpec, ToHead};
use stayput_transports::group::{Backend, Note, Roster};
use stayput_transports::link::Peer;
use tokio::sync::oneshot;

use crate::Result;
use crate::argument::Source;
use crate::host::{Caller, MainThread};
use crate::protocol::{ActorOptions, CallHeader, Request, RequestId, Response};
use crate::query::Queried;
use crate::slot::{Promise, Slot};
use crate::task::Progress;

pub(crate) enum Command {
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
    /// A task's result is born, to be `Published` later.
    Task {
        object: ObjectId,
        progress: Arc<Progress>,
    },
    Publish {
        object: ObjectId,
        value: Result<Arc<Envelope>>,
    },
    /// A task, or the device work before a publication, has ended.
    Published {
        object: ObjectId,
        value: Result<Arc<Envelope>>,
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
    /// With no request, the only answer is the peer's death.
    Ask {
        to: Arc<Peer>,
        id: RequestId,
        request: Option<Request>,
        reply: oneshot::Sender<Result<Answer>>,
    },
    Withdraw {
        id: RequestId,
        leases_from: Option<Arc<Peer>>,
        landed: bool,
    },
    /// A transport has done what a peer asked for.
    Respond {
        to: Arc<Peer>,
        id: RequestId,
        result: Result<Vec<u8>, String>,
    },
    /// A service has ended.
    Derived {
        to: Arc<Peer>,
        id: RequestId,
        result: Result<Arc<Slot>>,
    },
    Note {
        to: Arc<Peer>,
        note: Box<Note>,
        parcel: Option<Arc<Envelope>>,
    },
    /// Report the deaths of a group's members to it.
    Watch(Vec<Arc<Peer>>),
    Formed {
        to: Arc<Peer>,
        id: RequestId,
        formed: Result<Box<(Arc<Roster>, Backend)>>,
        token: Arc<Slot>,
    },
    Holders {
        subject: Subject,
        answer: Testimony,
    },
    Spawn {
        id: ProcessId,
        spec: Box<SpawnSpec>,
        reply: oneshot::Sender<Result<Arc<Peer>, DeathCause>>,
    },
    Head(ToHead),
    Query {
        id: QueryId,
        query: Box<Query>,
        reply: oneshot::Sender<Result<Reply, String>>,
    },
    EndQuery(QueryId),
    /// Keep a query open until an object of this process's is freed.
    Tie {
        token: ObjectId,
        query: Queried,
    },
    /// One more, or one fewer, wait of this process's task.
    Blocked(bool),
    /// The worker can take actors: first the one that `spawner` will make, or else tasks.
    Ready {
        spawner: Option<ProcessId>,
        main: MainThread,
    },
    /// A call to the actor with this token has ended.
    Finish {
        actor: ObjectId,
        object: ObjectId,
        caller: Caller,
        value: Result<Envelope>,
    },
    /// A packed actor has crashed.
    EndPacked(ObjectId, DeathCause),
    /// An actor has been dropped.
    Stopped,
    /// The actors are over. The process ends when that harms no other.
    Retire(DeathCause),
    /// The driver is over.
    Shutdown,
}

impl Command {
    /// Whether nobody is waiting for this, so that it is not worth waking a thread for.
    pub fn can_wait(&self) -> bool {
        matches!(self, Self::Dropped { chained: None, .. } | Self::Withdraw { .. })
    }
}

/// What came of a request.
pub(crate) enum Answer {
    /// With the refs that it carried.
    Response(Response, Vec<Arc<Slot>>),
    /// The value, when a process fetches from itself.
    Here(Arc<Envelope>),
}

impl Answer {
    pub fn into_response(self) -> (Response, Vec<Arc<Slot>>) {
        match self {
            Self::Response(response, slots) => (response, slots),
            Self::Here(_) => unreachable!("only a fetch is answered with a value"),
        }
    }
}
