//! The system lane's control thread: the tokio shell around the link, the ledger and the store.
//!
//! User code never runs here, and nothing here waits, so a process serves and frees its objects
//! whatever its actor is doing. One [`System`] owns all the state; the files beside this one each
//! add one group of its handlers.

mod actors;
mod broadcast;
mod calls;
mod command;
mod dispatch;
mod endings;
mod errands;
mod following;
mod groups;
mod hearing;
mod holds;
mod incarnation;
mod peers;
mod pressure;
mod report;
mod salvage;
mod serve;
mod silence;
mod start;
mod tree;

use std::collections::{BTreeSet, VecDeque};
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub(crate) use command::{Answer, Ask, Command};
pub(crate) use groups::LinkPost;
use rustc_hash::FxHashMap;
pub(crate) use start::{Startup, start};
use stayput_gpu_objects::ledger::Ledger;
use stayput_gpu_objects::{ObjectId, ProcessId, Store};
use stayput_scheduler::{Control, DeathCause, FromHead, QueryId, Reply, ToHead};
use stayput_transports::Path;
use stayput_transports::link::{Mesh, MeshEvent, Peer, Urgency};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use crate::errand::ERRANDS_LIMIT;
use crate::protocol::{Message, RequestId};
use crate::query::Queried;
use crate::runtime::Runtime;
use crate::slot::{Promise, Slot};
use crate::spin::Spinner;
use crate::{Error, Result};

/// How long a crashed actor's process stays to deliver its last replies.
const CRASH_GRACE: Duration = Duration::from_secs(1);

/// After any work the lane looks at its queue again this soon, so a dropped ref need not wake it.
const LOOK_DELAY: Duration = Duration::from_millis(1);

struct System {
    /// First, so that it is dropped before the store is.
    end: End,
    runtime: Runtime,
    mesh: Mesh<Message>,
    head: Control<ToHead, FromHead>,
    /// Messages to this process itself.
    loopback: VecDeque<Message>,
    peers: peers::Peers,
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
    queries: FxHashMap<QueryId, oneshot::Sender<Result<Reply, String>>>,
    /// How many things this worker's task waits for.
    waits: usize,
    /// Why the process is about to end, and since when.
    retiring: Option<(DeathCause, Instant)>,
    shut_down: bool,
}

type Requests = FxHashMap<RequestId, (Arc<Peer>, oneshot::Sender<Result<Answer>>)>;

enum Token {
    Group,
    Query { _open: Queried },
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
    /// Runs until the process is to end.
    async fn run(mut self, mut events: mpsc::UnboundedReceiver<MeshEvent<Message>>) {
        let runtime = self.runtime.clone();
        let spinner = Spinner::start();
        let mut commands = Vec::new();
        let (mut next_look, mut will_look) = (pin!(sleep_until(Instant::now())), true);
        while !self.shut_down {
            let crashed_at = self
                .retiring
                .as_ref()
                .filter(|(cause, _)| *cause != DeathCause::Stopped)
                .map(|r| r.1);
            let may_end = crashed_at.is_some() || (self.retiring.is_some() && self.is_unneeded());
            let mut busy = true;
            tokio::select! {
                // A reply that has arrived counts for more than the news of its sender's death.
                biased;
                Some(event) = events.recv() => self.handle_event(event),
                news = self.head.receive() => match news {
                    Some(news) => self.handle_news(news),
                    None => break,
                },
                () = runtime.submitted() => {}
                () = &mut next_look, if will_look => (will_look, busy) = (false, false),
                () = self.mesh.flushed(), if may_end => break,
                () = async { sleep_until(crashed_at.expect("it has crashed") + CRASH_GRACE).await },
                    if crashed_at.is_some() => break,
            }
            self.settle();
            // Commands are taken on every turn, so that a flood of messages cannot starve them.
            if busy && !will_look {
                will_look = true;
                next_look.as_mut().reset(Instant::now() + LOOK_DELAY);
            }
            runtime.take_commands(&mut commands, will_look);
            for command in commands.drain(..) {
                self.handle_command(command);
                self.settle();
                // Nor may a flood of commands starve the link, whose tasks share this thread.
                tokio::task::consume_budget().await;
            }
            self.keep_ticking();
            if busy {
                spinner.note_work();
            }
        }
        if runtime.local.is_none() {
            // Other jobs' actors may have views of this memory, and this process may run on.
            std::mem::forget((std::mem::take(&mut self.store), std::mem::take(&mut self.fetches)));
            std::mem::forget(std::mem::take(&mut self.peers.quarantine));
        }
        runtime.close();
        runtime.courier.shut_down();
        self.end.cause = self.retiring.map_or(DeathCause::Killed, |(cause, _)| cause);
        self.runtime.last_words().into_iter().for_each(|words| self.head.send(words));
        self.head.send(ToHead::Exiting(self.end.cause.clone()));
        self.head.close().await;
    }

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

    fn handle_event(&mut self, event: MeshEvent<Message>) {
        match event {
            MeshEvent::Messages(from, _) if self.meet(&from).is_err() => self.mesh.forget(from.id),
            MeshEvent::Messages(from, messages) => {
                for message in messages {
                    self.handle_message(&from, message);
                    self.settle();
                }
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
            self.mesh.send(to, &message, urgency);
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
