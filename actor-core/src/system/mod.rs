//! The system lane: the shell around the link, the ledger and the store.
//!
//! User code never runs in it, and nothing in it waits, so a process serves and frees its objects
//! whatever its actor is doing. One [`System`] owns all the state, and the files beside this one each
//! add one group of its handlers. `turn.rs` says which threads run them.

mod actors;
mod batch;
mod broadcast;
mod calls;
mod chores;
mod command;
mod control;
mod crowd;
mod dispatch;
mod endings;
mod errands;
mod following;
mod groups;
mod hearing;
mod holds;
mod incarnation;
mod linger;
mod mourners;
mod outbox;
mod peers;
mod pressure;
mod readers;
mod report;
mod requests;
mod salvage;
mod serve;
mod silence;
mod spin;
mod start;
mod tree;
mod turn;

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Weak};

pub(crate) use command::{Answer, Ask, Command};
pub(crate) use groups::LinkPost;
pub(crate) use linger::Executor;
use rustc_hash::FxHashMap;
pub(crate) use start::{Startup, start};
use stayput_gpu_objects::ledger::Ledger;
use stayput_gpu_objects::{ObjectId, ProcessId, Store};
use stayput_scheduler::{Control, DeathCause, FromHead, QueryId, Reply, ToHead};
use stayput_transports::Path;
use stayput_transports::link::{Inbox, Mesh, Peer, Urgency};
use tokio::sync::oneshot;
use tokio::time::Instant;
pub(crate) use turn::Turns;

use crate::errand::ERRANDS_LIMIT;
use crate::protocol::Message;
use crate::query::Queried;
use crate::request::RequestId;
use crate::runtime::Runtime;
use crate::slot::{Promise, Slot};
use crate::{Error, Result};

struct System {
    /// First, so that it is dropped before the store is.
    end: End,
    runtime: Runtime,
    mesh: Mesh<Message>,
    head: Control<ToHead, FromHead>,
    /// Messages and commands that have been taken and not yet handled.
    inbox: Inbox<Message>,
    commands: VecDeque<Command>,
    /// Messages to this process itself.
    loopback: VecDeque<Message>,
    peers: peers::Peers,
    outbox: outbox::Outbox,
    departed: readers::Departed,
    ledger: Ledger,
    store: Store<Error>,
    /// The slots of the objects whose refs have crossed the link, and so may come again.
    slots: FxHashMap<ObjectId, Weak<Slot>>,
    /// Outcomes that other processes owe to this one.
    promises: FxHashMap<ObjectId, Promise>,
    asked: Requests,
    /// Those that outlast a peer's silence.
    mourning: Requests,
    silences: silence::Silences,
    searches: salvage::Searches,
    endings: endings::Endings,
    following: following::Following,
    incarnate: Option<incarnation::Incarnate>,
    pressure: pressure::Pressure,
    broadcasts: FxHashMap<ObjectId, broadcast::Broadcast>,
    /// Who wants to hear that an object is finished: a subscriber, or a fetch.
    waiters: BTreeSet<(ObjectId, ProcessId, Option<RequestId>)>,
    fetches: FxHashMap<(ProcessId, RequestId), serve::Served>,
    splits: FxHashMap<ObjectId, Vec<calls::Split>>,
    /// How each consumer that has mapped this process's host memory did so.
    mapped_by: FxHashMap<ProcessId, Path>,
    /// The objects whose end releases something else.
    tokens: FxHashMap<ObjectId, Token>,
    /// What made the objects that were not simply put.
    origins: FxHashMap<ObjectId, report::Origin>,
    actors: actors::Actors,
    chores: chores::Chores,
    queries: FxHashMap<QueryId, oneshot::Sender<Result<Reply, String>>>,
    /// How many things this worker's task waits for.
    waits: usize,
    /// Why the process is about to end, and since when.
    retiring: Option<(DeathCause, Instant)>,
    /// Whether the releases of this turn may follow from a peer's.
    is_unwinding: bool,
    shut_down: bool,
    /// Whether a handler has panicked.
    is_broken: bool,
}

type Requests = FxHashMap<RequestId, (Arc<Peer>, oneshot::Sender<Result<Answer>>)>;

enum Token {
    Group,
    Query { _open: Queried<Vec<String>> },
    Relay(Arc<crate::fetch::Relay>),
}

/// Ends a worker's process when the lane ends, even by a panic. Were the store freed first, a
/// method that is still running could write to memory of which other processes have views.
struct End {
    on_end: fn(DeathCause),
    cause: DeathCause,
}

impl Drop for End {
    fn drop(&mut self) {
        (self.on_end)(self.cause.clone());
    }
}

impl System {
    /// Handles what the last event caused inside this process.
    fn settle(&mut self) {
        loop {
            if let Some(message) = self.loopback.pop_front() {
                self.handle_message(&self.runtime.me.clone(), message);
            } else if let Some(action) = self.ledger.poll_action() {
                self.handle_ledger_action(action);
            } else {
                return;
            }
        }
    }

    /// Whether nothing is lost if the process ends. A group can do without its token's keeper, and
    /// the actors are over.
    fn is_unneeded(&self) -> bool {
        let is_dispensable = |object| {
            matches!(self.tokens.get(&object), Some(Token::Group))
                || self.actors.all.contains_key(&object)
        };
        self.runtime.errand_turns.available_permits() == ERRANDS_LIMIT
            && self.ledger.is_unneeded(is_dispensable)
    }

    fn retire(&mut self, cause: DeathCause) {
        if cause == DeathCause::Stopped {
            // The process may stay for long, for the sake of its objects.
            self.runtime.courier.groups().leave_all();
            self.head.send(ToHead::Idle);
        }
        self.retiring.get_or_insert((cause, Instant::now()));
    }

    /// Nothing is sent to a process that is known to be dead.
    fn send(&mut self, to: &Arc<Peer>, message: Message, urgency: Urgency) {
        if to.id == self.runtime.me.id {
            self.loopback.push_back(message);
        } else if self.meet(to).is_ok() {
            self.post(to, message, urgency);
        }
    }

    /// Fails if `peer` is dead or has been given up.
    fn reach(&mut self, peer: &Arc<Peer>, may_have_run: bool) -> Result<()> {
        self.meet(peer).map_err(|death| peers::died(peer, death, may_have_run))?;
        self.check_heard(peer, may_have_run)
    }

    fn ask(&mut self, Ask { to, id, request, refs, is_patient, reply }: Ask) {
        match self.reach(&to, true) {
            Err(Error::Unreachable { .. }) if is_patient => {}
            Err(error) => return drop(reply.send(Err(error))),
            Ok(()) => {}
        }
        if let Some(request) = request {
            let refs = self.lend(&to, refs.into_iter().map(holds::Outgoing::Lent).collect());
            self.send(&to, Message::Request(id, request, refs), Urgency::Now);
        }
        (if is_patient { &mut self.mourning } else { &mut self.asked }).insert(id, (to, reply));
    }

    fn answer(&mut self, id: RequestId, answer: Result<Answer>) {
        if let Some((_, reply)) = self.asked.remove(&id).or_else(|| self.mourning.remove(&id)) {
            let _ = reply.send(answer);
        }
    }
}
