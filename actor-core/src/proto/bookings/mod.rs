//! The workers that this process has booked for its tasks, and the tasks that wait for one.
//!
//! Tasks with equal claims wait in one *line*. The head is asked only for its front, and a worker
//! whose task has ended goes to the next in line, or waits a moment for one. So a run of short tasks
//! costs the head little, and never waits for it or for its disk.
//!
//! Invariants:
//! 1. A line's tasks are answered in the order in which they came.
//! 2. While a task waits, the head has a query for its line. It never has more than there are tasks.
//! 3. A booking has one task at a time. It is kept idle, or takes a new task once it is `SLICE` old,
//!    only after a short task and with the head's leave. So what else waits gets its turn.
//! 4. Every query is ended, once.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use stayput_scheduler::{Claim, Place, Query, QueryId, Refusal, ToHead};

use super::timers::Time;

const SLICE: Duration = Duration::from_millis(20);
/// A line asks for this many workers more than it has, so it can double at each round.
const ASKED_AHEAD: usize = 16;
/// How often the head is told how many tasks it has not been asked for, while there are any.
const REPORT_INTERVAL: Duration = Duration::from_millis(200);

pub enum Action<W, P> {
    Tell(ToHead),
    Answer(W, Result<P, Refusal>),
    /// Give this, with an id for its query, to [`Bookings::handle_asked`].
    Ask(Question),
    /// Give this to [`Bookings::handle_timer`] after so long.
    Later(Duration, Timer),
}

pub enum Question {
    Worker(Key),
    Leave,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Report,
    Idle,
}

/// What a task asks of its worker.
pub struct Want {
    pub claim: Claim,
    /// Whether the worker may have like tasks that wait.
    pub may_share: bool,
}

/// A line's want, as bytes.
type Key = Arc<[u8]>;

/// Names one task's want of a worker. They rise.
pub type Ticket = QueryId;

struct Line<W> {
    want: Want,
    waiting: BTreeMap<Ticket, W>,
    /// The queries that have no reply yet.
    asked: BTreeSet<QueryId>,
    booked: usize,
}

struct Booking {
    query: QueryId,
    since: Time,
    /// When its last task began, or ended if it is idle.
    changed: Time,
}

/// Whether the head lets this process keep its bookings. It does so until it has answered.
#[derive(Clone, Copy)]
enum Leave {
    Asked(QueryId),
    Answered { is_given: bool, until: Time },
}

/// With `W` what a waiting task is answered through, and `P` a worker. Its actions must be drained
/// after each event.
pub struct Bookings<W, P> {
    lines: FxHashMap<Key, Line<W>>,
    tickets: FxHashMap<Ticket, Key>,
    running: FxHashMap<Ticket, Booking>,
    /// The one that has been idle for the shortest time comes last.
    idle: Vec<(Key, Booking, P)>,
    asked: FxHashMap<QueryId, Key>,
    leave: Option<Leave>,
    timers: BTreeSet<Timer>,
    actions: VecDeque<Action<W, P>>,
}

impl<W, P> Default for Bookings<W, P> {
    fn default() -> Self {
        let (lines, tickets, running, idle, asked, leave, timers, actions) = Default::default();
        Self { lines, tickets, running, idle, asked, leave, timers, actions }
    }
}

impl<W, P> Bookings<W, P> {
    pub fn poll_action(&mut self) -> Option<Action<W, P>> {
        self.actions.pop_front()
    }

    pub fn has_asked(&self, query: QueryId) -> bool {
        self.asked.contains_key(&query)
    }

    pub fn has_asked_leave(&self, query: QueryId) -> bool {
        matches!(self.leave, Some(Leave::Asked(asked)) if asked == query)
    }

    /// A query under which the head says why a task waits.
    pub fn query_for(&self, ticket: Ticket) -> Option<QueryId> {
        self.lines[self.tickets.get(&ticket)?].asked.last().copied()
    }

    pub fn handle_want(&mut self, ticket: Ticket, want: Want, waiter: W, now: Time) {
        // Tasks that are to be spread are placed one by one.
        let alone = want.is_alone().then_some(ticket);
        let key = postcard::to_stdvec(&(&want.claim, want.may_share, alone));
        let new = || Line { want, waiting: BTreeMap::new(), asked: BTreeSet::new(), booked: 0 };
        let entry = self.lines.entry(key.expect("it is plain data").into());
        let key = entry.key().clone();
        entry.or_insert_with(new).waiting.insert(ticket, waiter);
        self.tickets.insert(ticket, key.clone());
        match self.idle.iter().rposition(|idle| idle.0 == key) {
            Some(at) => {
                let (_, booking, worker) = self.idle.remove(at);
                self.give(&key, booking, worker, now);
            }
            None => self.handle_other_need(),
        }
        self.balance(key);
    }

    /// `query` is an id that has not been used.
    pub fn handle_asked(&mut self, question: Question, query: QueryId) {
        let Question::Worker(key) = question else {
            self.leave = Some(Leave::Asked(query));
            return self
                .tell(ToHead::Ask(query, Query::KeepBookings(self.asked.len() as u32).into()));
        };
        let line = self.lines.get_mut(&key).expect("it has just asked");
        line.asked.insert(query);
        let ask = if line.want.may_share { Query::SharedBooking } else { Query::Booking };
        let ask = ToHead::Ask(query, ask(line.want.claim.clone()).into());
        self.tell(ask);
        self.asked.insert(query, key.clone());
        self.balance(key);
    }

    /// The query is one that this [has asked](Self::has_asked).
    pub fn handle_reply(&mut self, query: QueryId, reply: Result<P, Refusal>, now: Time) {
        let key = self.asked.remove(&query).expect("it was asked");
        let line = self.lines.get_mut(&key).expect("a query has its line");
        line.asked.remove(&query);
        match reply {
            Ok(worker) => self.give(&key, Booking { query, since: now, changed: now }, worker, now),
            Err(refusal) => {
                let (ticket, waiter) = line.waiting.pop_first().expect("invariant 2");
                self.tickets.remove(&ticket);
                self.tell(ToHead::End(query));
                self.actions.push_back(Action::Answer(waiter, Err(refusal)));
            }
        }
        self.balance(key);
    }

    /// The head has answered the query with which this [has asked leave](Self::has_asked_leave).
    pub fn handle_leave(&mut self, query: QueryId, is_given: bool, now: Time) {
        self.leave = Some(Leave::Answered { is_given, until: now + SLICE });
        self.tell(ToHead::End(query));
        if !is_given {
            self.handle_other_need();
        }
    }

    /// A task wants no worker any more. It gives back the one that it had, if that is fit for another.
    pub fn handle_end(&mut self, ticket: Ticket, fit: Option<P>, now: Time) {
        let Some(key) = self.tickets.remove(&ticket) else { return };
        let line = self.lines.get_mut(&key).expect("a ticket has its line");
        line.waiting.remove(&ticket);
        if let Some(booking) = self.running.remove(&ticket) {
            line.booked -= 1;
            let has_next = !line.waiting.is_empty();
            let may_ask = now < booking.changed + SLICE
                && line.asked.len() == self.asked.len()
                && !line.want.is_alone();
            let is_young = has_next && now < booking.since + SLICE;
            match fit.filter(|_| is_young || (may_ask && self.has_leave(now))) {
                Some(worker) if has_next => self.give(&key, booking, worker, now),
                Some(worker) => {
                    self.idle.push((key.clone(), Booking { changed: now, ..booking }, worker));
                    self.later(SLICE, Timer::Idle);
                }
                None => self.tell(ToHead::End(booking.query)),
            }
        }
        self.balance(key);
    }

    /// What idle bookings hold may be needed for something else, or be gone.
    pub fn handle_other_need(&mut self) {
        self.end_idle(self.idle.len());
    }

    pub fn handle_timer(&mut self, timer: Timer, now: Time) {
        self.timers.remove(&timer);
        match timer {
            Timer::Report => self.report(),
            Timer::Idle => {
                self.end_idle(self.idle.partition_point(|idle| idle.1.changed + SLICE <= now));
                if let Some((_, oldest, _)) = self.idle.first() {
                    self.later(oldest.changed + SLICE - now, Timer::Idle);
                }
            }
        }
    }

    fn report(&mut self) {
        let behind = |line: &Line<W>| {
            let count = line.waiting.len() - line.asked.len();
            Some((*line.asked.last()?, count as u32)).filter(|_| count > 0)
        };
        let backlog: Vec<_> = self.lines.values().filter_map(behind).collect();
        if !backlog.is_empty() {
            self.later(REPORT_INTERVAL, Timer::Report);
        }
        self.tell(ToHead::Backlog(backlog));
    }

    fn end_idle(&mut self, count: usize) {
        let ends = self.idle.drain(..count).map(|idle| Action::Tell(ToHead::End(idle.1.query)));
        self.actions.extend(ends);
    }

    fn has_leave(&mut self, now: Time) -> bool {
        match self.leave {
            Some(Leave::Asked(_)) => true,
            Some(Leave::Answered { is_given, until }) if now < until => is_given,
            _ => {
                self.actions.push_back(Action::Ask(Question::Leave));
                true
            }
        }
    }

    fn give(&mut self, key: &Key, booking: Booking, worker: P, now: Time) {
        let line = self.lines.get_mut(key).expect("a booking has its line");
        let (ticket, waiter) = line.waiting.pop_first().expect("invariant 2");
        line.booked += 1;
        self.actions.push_back(Action::Answer(waiter, Ok(worker)));
        self.running.insert(ticket, Booking { changed: now, ..booking });
    }

    /// Keeps invariant 2, after an event that has changed a line by one.
    fn balance(&mut self, key: Key) {
        let line = self.lines.get_mut(&key).expect("it has just changed");
        let (waiting, asked, booked) = (line.waiting.len(), line.asked.len(), line.booked);
        if asked < waiting.min(ASKED_AHEAD + booked) {
            return self.actions.push_back(Action::Ask(Question::Worker(key)));
        }
        if asked > waiting {
            let newest = line.asked.pop_last().expect("they were counted");
            self.asked.remove(&newest);
            self.tell(ToHead::End(newest));
        } else if asked < waiting {
            self.later(REPORT_INTERVAL, Timer::Report);
        }
        if waiting + booked == 0 {
            self.lines.remove(&key);
        }
    }

    fn later(&mut self, delay: Duration, timer: Timer) {
        self.actions.extend(self.timers.insert(timer).then_some(Action::Later(delay, timer)));
    }

    fn tell(&mut self, message: ToHead) {
        self.actions.push_back(Action::Tell(message));
    }
}

impl Want {
    fn is_alone(&self) -> bool {
        matches!(self.claim.place, Place::Spread)
    }
}
