//! The system lane's control thread: the tokio shell around the link, the ledger and the store.
//!
//! User code never runs here, and nothing here waits, so a process serves and frees its objects
//! whatever its actor is doing. One [`System`] owns all the state; the files beside this one each
//! add one group of its handlers.

mod actors;
mod calls;
mod command;
mod groups;
mod holds;
mod peers;
mod report;
mod serve;
mod start;

use std::collections::{BTreeSet, VecDeque};
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub(crate) use command::{Answer, Command};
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

use crate::protocol::{Message, RequestId};
use crate::query::Queried;
use crate::runtime::Runtime;
use crate::slot::{Promise, Slot};
use crate::spin::Spinner;
use crate::task::TASKS_LIMIT;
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
    asked: FxHashMap<RequestId, (Arc<Peer>, oneshot::Sender<Result<Answer>>)>,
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

enum Token {
    Group,
    Query { _open: Queried },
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
            if busy {
                spinner.note_work();
            }
        }
        if runtime.local.is_none() {
            // Other jobs' actors may have views of this memory, and this process may run on.
            std::mem::forget((std::mem::take(&mut self.store), std::mem::take(&mut self.fetches)));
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
            MeshEvent::Refused(peer, reason) => {
                self.handle_death(peer.id, DeathCause::Crashed(reason))
            }
        }
    }

    fn handle_message(&mut self, from: &Arc<Peer>, message: Message) {
        match message {
            Message::Construct { sequence, options, arguments, refs } => {
                let (token, arguments) = self.take_arguments(from, sequence, arguments, refs);
                self.take_construct(from, token, *options, arguments);
            }
            Message::Call { sequence, header, will_ask, arguments, refs } => {
                let (object, arguments) = self.take_arguments(from, sequence, arguments, refs);
                self.take_call(from, object, header, will_ask, arguments);
            }
            Message::Split { tuple, sequence, parts } => {
                self.take_split(tuple, ObjectId::new(from.id, sequence), parts)
            }
            Message::Subscribe(object) => self.await_object(object, from.id, None),
            Message::Finished { object, outcome, refs } => {
                self.take_outcome(from, object, outcome, refs)
            }
            Message::Ledger(note) => self.ledger.handle_note(from.id, note),
            Message::Request(id, request) => self.serve(from, id, request),
            Message::Response(id, response, refs) => {
                let slots = self.adopt(from, refs);
                self.answer(id, response.map(|response| Answer::Response(response, slots)));
            }
            Message::Close { fetch, landed } => self.close_fetch(from.id, fetch, landed),
            Message::Note { note, pushed, refs } => self.take_note(from, *note, pushed, refs),
        }
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Construct { object, options, arguments, promise } => {
                let sequence = object.sequence();
                let message =
                    |arguments, refs| Message::Construct { sequence, options, arguments, refs };
                self.send_call(object, arguments, promise, message);
            }
            Command::Call { object, header, arguments, promise } => {
                let (sequence, will_ask) = (object.sequence(), promise.will_ask());
                let message =
                    |arguments, refs| Message::Call { sequence, header, will_ask, arguments, refs };
                self.send_call(object, arguments, promise, message);
            }
            Command::Task { object, progress } => {
                self.ledger.handle_first_hold(object, self.runtime.me.id);
                self.ledger.handle_birth(object, self.runtime.me.id);
                self.origins.insert(object, report::Origin::Task(progress));
            }
            Command::Publish { object, value } => self.publish(object, value),
            Command::Published { object, value } => self.complete(object, value),
            Command::Split { keeper, tuple, first, parts } => {
                (0..parts)
                    .for_each(|part| self.ledger.handle_first_hold(first.after(part), keeper.id));
                self.send(
                    &keeper,
                    Message::Split { tuple, sequence: first.sequence(), parts },
                    Urgency::Now,
                );
            }
            Command::Subscribe { object, promise } => self.subscribe(object, promise),
            Command::Dropped { object, .. } => self.drop_slot(object),
            Command::Ask { to, id, request, reply } => match self.meet(&to) {
                Err(cause) => drop(reply.send(Err(peers::died(&to, cause, true)))),
                Ok(()) => {
                    if let Some(request) = request {
                        self.send(&to, Message::Request(id, request), Urgency::Now);
                    }
                    self.asked.insert(id, (to, reply));
                }
            },
            Command::Withdraw { id, leases_from, landed } => {
                self.asked.remove(&id);
                if let Some(producer) = leases_from {
                    self.send(&producer, Message::Close { fetch: id, landed }, Urgency::Lazy);
                }
            }
            Command::Respond { to, id, result } => {
                self.respond(&to, id, Ok(crate::protocol::Response::Transport(result)), Vec::new());
            }
            Command::Derived { to, id, result } => self.respond_with_ref(&to, id, result),
            Command::Note { to, note, parcel } => self.send_note(&to, note, parcel),
            Command::Watch(members) => self.watch_members(&members),
            Command::Formed { to, id, formed, token } => self.report_formed(&to, id, formed, token),
            Command::Holders { subject, answer } => answer(self.holders(subject)),
            Command::Spawn { id, spec, reply } => {
                self.peers.starting.insert(id, reply);
                self.head.send(ToHead::Spawn(id, spec));
            }
            Command::Head(message) => self.head.send(message),
            Command::Query { id, query, reply } => {
                self.queries.insert(id, reply);
                self.head.send(ToHead::Ask(id, query));
            }
            Command::EndQuery(id) => {
                self.queries.remove(&id);
                self.head.send(ToHead::End(id));
            }
            Command::Tie { token, query } => {
                drop(self.tokens.insert(token, Token::Query { _open: query }))
            }
            Command::Blocked(is_blocked) => {
                self.waits = if is_blocked { self.waits + 1 } else { self.waits - 1 };
                if self.waits == usize::from(is_blocked) {
                    self.head.send(ToHead::Blocked(is_blocked));
                }
            }
            Command::Ready { spawner, main } => self.open_for_actors(spawner, main),
            Command::Finish { actor, object, caller, value } => {
                self.finish_call(actor, object, &caller, value)
            }
            Command::EndPacked(actor, cause) => self.end_packed(actor, cause),
            Command::Stopped => self.note_stopped(),
            Command::Retire(cause) => self.retire(cause),
            Command::Shutdown => self.shut_down = true,
        }
    }

    /// Whether nothing is lost if the process ends. A group can do without its token's keeper.
    fn is_unneeded(&self) -> bool {
        let is_dispensable = |object| matches!(self.tokens.get(&object), Some(Token::Group));
        self.runtime.task_turns.available_permits() == TASKS_LIMIT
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

    fn answer(&mut self, id: RequestId, answer: Result<Answer>) {
        if let Some((_, reply)) = self.asked.remove(&id) {
            let _ = reply.send(answer);
        }
    }
}
