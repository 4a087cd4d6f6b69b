//! All of the system lane's state. `inputs.rs` hands each event to its part, and `actions.rs` carries
//! out what the machines then ask for.

mod actions;
mod inputs;
mod report;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_scheduler::{DeathCause, FromHead, QueryId, Refusal, Reply, ToHead};
use stayput_transports::link::{Inbox, Peer};
use tokio::sync::oneshot;

use super::blocked::Waits;
use super::command::{Command, Timer};
use super::copy_search::Searches;
use super::exchange::Exchange;
use super::io::Wires;
use super::producer::Producer;
use super::proxy_call::PROXY_CALLS_LIMIT;
use super::proxy_call::task::Worker;
use super::query::Queried;
use super::relays::Relays;
use super::residents::Residents;
use super::runtime::Runtime;
use super::spill::Pressure;
use super::supervision::Follower;
use crate::Error;
use crate::proto::bookings::Bookings;
use crate::proto::following::Following;
use crate::proto::message::Message;
use crate::proto::timers::Time;

/// How many messages, and how many commands, one turn handles at most.
pub(super) const TURN_LIMIT: usize = 256;
/// How long a crashed actor's process stays to deliver its last replies.
const CRASH_GRACE: Duration = Duration::from_secs(1);

pub struct System {
    /// First, so that it is dropped before the store is.
    end: End,
    exchange: Exchange,
    producer: Producer,
    residents: Residents,
    relays: Relays,
    searches: Searches,
    pressure: Pressure,
    following: Following<Arc<Follower>>,
    head: HeadWaits,
    /// The objects whose end releases something else.
    tokens: FxHashMap<ObjectId, Token>,
    /// Messages and commands that have been taken and not yet handled.
    inbox: Inbox<Message>,
    commands: VecDeque<Command>,
    /// Why the process is about to end.
    retiring: Option<DeathCause>,
    state: State,
}

type Replier<T> = oneshot::Sender<Result<T, Refusal>>;

#[derive(Default)]
struct HeadWaits {
    spawns: FxHashMap<ProcessId, oneshot::Sender<Result<Arc<Peer>, DeathCause>>>,
    queries: FxHashMap<QueryId, Replier<Reply>>,
    bookings: Bookings<Replier<Worker>, Worker>,
    /// The processes that are to be killed once the refs which they sent here need no cover.
    kills: Vec<ProcessId>,
    blocked: Waits,
}

enum Token {
    Group,
    Query { _open: Queried<Vec<String>> },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Running,
    ShutDown,
    /// A handler has panicked.
    Broken,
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

/// What wakes the lane, besides messages and commands.
pub enum Cue {
    News(FromHead),
    /// The time that it [asked for](System::set_alarm) has come.
    Alarm,
}

impl System {
    /// `on_end` runs when this is dropped, before its store is freed.
    pub fn new(runtime: Runtime, wires: Box<dyn Wires>, on_end: fn(DeathCause)) -> Box<Self> {
        let (producer, relays, searches, pressure, following, head, tokens, inbox, commands) =
            Default::default();
        Box::new(Self {
            end: End { on_end, cause: DeathCause::Unknown },
            residents: Residents::new(runtime.me.clone()),
            exchange: Exchange::new(runtime, wires),
            producer,
            relays,
            searches,
            pressure,
            following,
            head,
            tokens,
            inbox,
            commands,
            retiring: None,
            state: State::Running,
        })
    }

    /// One turn. It says how many messages and how many commands it has handled.
    pub(super) fn run_turn(&mut self, cue: Option<Cue>) -> (usize, usize) {
        if self.inbox.len() < TURN_LIMIT {
            self.exchange.wires.receive(&mut self.inbox);
        }
        let messages = self.handle_messages(TURN_LIMIT);
        match cue {
            Some(Cue::News(news)) => {
                // A message that has arrived counts for more than the news of its sender's death.
                if let FromHead::Died(process, _) = news {
                    self.exchange.wires.read_rings_of(process);
                }
                self.exchange.wires.receive(&mut self.inbox);
                self.handle_messages(usize::MAX);
                self.handle_news(news);
                self.settle();
            }
            Some(Cue::Alarm) => self.exchange.fire_timers(),
            None => {}
        }
        let mut commands = 0;
        while commands < TURN_LIMIT {
            if self.commands.is_empty() {
                self.exchange.runtime.take_commands(&mut self.commands);
            }
            let Some(command) = self.commands.pop_front() else { break };
            self.handle_command(command);
            self.settle();
            commands += 1;
        }
        let (Exchange { objects, wires, .. }, kills) = (&mut self.exchange, &mut self.head.kills);
        let due = kills.extract_if(.., |process| !objects.ledger().owes(*process));
        due.for_each(|process| wires.tell_head(ToHead::Kill(process)));
        if messages.max(commands) < TURN_LIMIT {
            objects.handle_rest();
        }
        self.exchange.keep_ticking();
        self.exchange.wires.transmit();
        (messages, commands)
    }

    /// Says how many there were.
    fn handle_messages(&mut self, limit: usize) -> usize {
        let count = self.inbox.len().min(limit);
        for _ in 0..count {
            let (from, message) = self.inbox.pop_front().expect("they were counted");
            match self.exchange.meet(&from) {
                true => self.handle_message(&from, message),
                false => self.exchange.wires.forget(from.id),
            }
            self.settle();
        }
        count
    }

    /// When the next timer is due.
    pub fn set_alarm(&mut self) -> Option<Time> {
        self.exchange.set_alarm()
    }

    pub(super) fn note_panic(&mut self) {
        self.state = State::Broken;
    }

    /// Whether the lane is to end at once.
    pub fn is_over(&self) -> bool {
        self.state != State::Running
    }

    pub(super) fn is_ending(&self) -> bool {
        self.is_over() || self.retiring.is_some()
    }

    /// Whether the process is to end once its peers have all that it has sent.
    pub fn may_end(&self) -> bool {
        match &self.retiring {
            None => false,
            Some(DeathCause::Stopped) => self.is_unneeded(),
            Some(_) => self.exchange.holds_nothing_back(),
        }
    }

    /// Whether nothing is lost if the process ends. A group can do without its token's keeper, and
    /// the actors are over.
    fn is_unneeded(&self) -> bool {
        let is_dispensable = |object| {
            matches!(self.tokens.get(&object), Some(Token::Group))
                || self.residents.actors.get(object).is_some()
        };
        self.exchange.runtime.proxy_call_turns.available_permits() == PROXY_CALLS_LIMIT
            && self.exchange.objects.ledger().is_unneeded(is_dispensable)
    }

    fn retire(&mut self, cause: DeathCause) {
        self.end_idle_bookings();
        if cause == DeathCause::Stopped {
            // The process may stay for long, for the sake of its objects.
            self.exchange.runtime.transports.groups().leave_all();
            self.exchange.wires.tell_head(ToHead::Idle);
        } else if self.retiring.is_none() {
            self.exchange.after(CRASH_GRACE, Timer::GraceOver);
        }
        self.retiring.get_or_insert(cause);
    }

    /// The lane's last step. The head has been told when what it gives has ended.
    pub(super) fn close(&mut self) -> Option<LocalBoxFuture<'static, ()>> {
        self.producer.leave_to_readers(&mut self.exchange);
        let Exchange { runtime, wires, .. } = &mut self.exchange;
        runtime.close();
        if self.state == State::Broken {
            return None;
        }
        runtime.transports.shut_down();
        self.end.cause = self.retiring.clone().unwrap_or(DeathCause::Killed);
        super::journal::last_words(runtime).into_iter().for_each(|words| wires.tell_head(words));
        wires.tell_head(ToHead::Exiting(self.end.cause.clone()));
        Some(wires.close())
    }
}

/// Fails what still waits for a restart.
impl Drop for System {
    fn drop(&mut self) {
        self.following
            .followers()
            .for_each(|follower| follower.fail_waiting(Error::Shutdown, true));
    }
}
