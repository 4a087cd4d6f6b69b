//! What the system lane asks of whatever runs the actors. None of it waits, or runs user code.

use std::sync::Arc;
use std::time::{Duration, Instant};

use stayput_gpu_objects::ObjectId;
use stayput_scheduler::DeathCause;
use stayput_transports::link::Peer;

use super::calls::Source;
use super::slot::Slot;
use super::stack::ThreadId;
use crate::proto::actors::Identity;
use crate::proto::inspection::Waiting;
use crate::proto::message::{ActorOptions, Lineage};
use crate::proto::spec::{ActorSpec, Method};

/// Whom to tell of a call's end.
pub struct Caller {
    pub peer: Arc<Peer>,
    /// Whether it asks for a stored result if it wants it.
    pub will_ask: bool,
    /// The only transport for the call's arguments and its result.
    pub transport: Option<Arc<str>>,
}

/// A call that has arrived. Its host answers it with one `Command::Finish`.
pub struct Admitted {
    pub object: ObjectId,
    pub caller: Caller,
    pub method: Method,
    pub lineage: Option<Lineage>,
    pub time_left: Option<Duration>,
    pub arguments: Vec<Source>,
    /// Whether it goes ahead of its caller's other calls.
    pub overtakes: bool,
}

/// A worker's main thread.
pub trait Hosting: Send {
    /// The program's actor type with this key.
    fn find(&self, key: &str) -> Option<&'static ActorSpec>;
    /// For an actor of a type that has been found.
    fn start(&self, identity: Arc<Identity>, options: &ActorOptions) -> Arc<dyn Hosted>;
    fn end(self: Box<Self>);
}

/// One actor.
pub trait Hosted: Send + Sync {
    fn admit(self: Arc<Self>, call: Admitted);
    /// Its token, which it must keep while it has unfinished calls; or else that it has none.
    fn hold_token(&self, token: Option<Arc<Slot>>);
    /// A call that waits never starts, and one that runs ends at its next `.await`.
    fn cancel(self: Arc<Self>, call: ObjectId, upstream: bool);
    /// Cancels the calls that run, which it returns, and fails the others.
    fn cancel_all(self: Arc<Self>) -> Vec<ObjectId>;
    /// Nothing more starts, and the calls that have not fail.
    fn fail_waiting(&self, cause: &DeathCause);
    fn runs_a_call(&self) -> bool;
    fn close(&self);
    /// Whether it has crashed, or has been closed.
    fn is_closing(&self) -> bool;
    /// Drops the actor, which has no calls left and gets none.
    fn stop(self: Arc<Self>, in_good_order: bool);
    /// Its running calls, each with when it began and where.
    fn running(&self) -> Vec<(ObjectId, Instant, ThreadId)>;
    /// What an unfinished call waits for.
    fn explain(&self, call: ObjectId) -> Waiting;
}
