//! The workers that this process has booked for its tasks, and the tasks that wait for one.
//!
//! Tasks with equal claims wait in one *line*. The head is asked only for its front, and a worker
//! whose task has ended goes to the next in line. So a run of short tasks costs the head little.
//!
//! Invariants:
//! 1. A line's tasks are answered in the order in which they came.
//! 2. While a task waits, the head has a query for its line. It never has more than there are tasks.
//! 3. A booking has one task at a time, and takes no new one once it is `SLICE` old. So what else
//!    waits at the head gets its turn.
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
pub const REPORT_INTERVAL: Duration = Duration::from_millis(200);

pub enum Action<W, P> {
    Tell(ToHead),
    Answer(W, Result<P, Refusal>),
    /// Ask the head for a worker, and give the query's id to [`Bookings::handle_asked`].
    Ask(Key),
    /// Call [`Bookings::handle_report`] after the interval.
    ReportLater,
}

/// A line's claim, as bytes.
type Key = Arc<[u8]>;

/// Names one task's want of a worker. They rise.
pub type Ticket = QueryId;

struct Line<W> {
    claim: Claim,
    waiting: BTreeMap<Ticket, W>,
    /// The queries that have no reply yet.
    asked: BTreeSet<QueryId>,
    booked: usize,
}

struct Booking {
    query: QueryId,
    since: Time,
}

/// With `W` what a waiting task is answered through, and `P` a worker. Its actions must be drained
/// after each event.
pub struct Bookings<W, P> {
    lines: FxHashMap<Key, Line<W>>,
    tickets: FxHashMap<Ticket, (Key, Option<Booking>)>,
    asked: FxHashMap<QueryId, Key>,
    is_reporting: bool,
    actions: VecDeque<Action<W, P>>,
}

impl<W, P> Default for Bookings<W, P> {
    fn default() -> Self {
        let (lines, tickets, asked, is_reporting, actions) = Default::default();
        Self { lines, tickets, asked, is_reporting, actions }
    }
}

impl<W, P> Bookings<W, P> {
    pub fn poll_action(&mut self) -> Option<Action<W, P>> {
        self.actions.pop_front()
    }

    pub fn has_asked(&self, query: QueryId) -> bool {
        self.asked.contains_key(&query)
    }

    /// A query under which the head says why a task waits.
    pub fn query_for(&self, ticket: Ticket) -> Option<QueryId> {
        self.lines[&self.tickets.get(&ticket)?.0].asked.last().copied()
    }

    pub fn handle_want(&mut self, ticket: Ticket, claim: Claim, waiter: W) {
        // Tasks that are to be spread are placed one by one.
        let alone = matches!(claim.place, Place::Spread).then_some(ticket);
        let key: Key = postcard::to_stdvec(&(&claim, alone)).expect("it is plain data").into();
        let new = || Line { claim, waiting: BTreeMap::new(), asked: BTreeSet::new(), booked: 0 };
        let entry = self.lines.entry(key);
        let key = entry.key().clone();
        entry.or_insert_with(new).waiting.insert(ticket, waiter);
        self.tickets.insert(ticket, (key.clone(), None));
        self.balance(key);
    }

    /// `query` is an id that has not been used.
    pub fn handle_asked(&mut self, key: Key, query: QueryId) {
        let line = self.lines.get_mut(&key).expect("it has just asked");
        line.asked.insert(query);
        let ask = ToHead::Ask(query, Query::Booking(line.claim.clone()).into());
        self.actions.push_back(Action::Tell(ask));
        self.asked.insert(query, key.clone());
        self.balance(key);
    }

    /// The query is one that this [has asked](Self::has_asked).
    pub fn handle_reply(&mut self, query: QueryId, reply: Result<P, Refusal>, now: Time) {
        let key = self.asked.remove(&query).expect("it was asked");
        let line = self.lines.get_mut(&key).expect("a query has its line");
        line.asked.remove(&query);
        match reply {
            Ok(worker) => self.give(&key, Booking { query, since: now }, worker),
            Err(refusal) => {
                let (ticket, waiter) = line.waiting.pop_first().expect("invariant 2");
                self.tickets.remove(&ticket);
                self.actions.push_back(Action::Tell(ToHead::End(query)));
                self.actions.push_back(Action::Answer(waiter, Err(refusal)));
            }
        }
        self.balance(key);
    }

    /// A task wants no worker any more. It gives back the one that it had, if that is fit for another.
    pub fn handle_end(&mut self, ticket: Ticket, fit: Option<P>, now: Time) {
        let Some((key, booking)) = self.tickets.remove(&ticket) else { return };
        let line = self.lines.get_mut(&key).expect("a ticket has its line");
        line.waiting.remove(&ticket);
        if let Some(booking) = booking {
            line.booked -= 1;
            match fit.filter(|_| now < booking.since + SLICE && !line.waiting.is_empty()) {
                Some(worker) => self.give(&key, booking, worker),
                None => self.actions.push_back(Action::Tell(ToHead::End(booking.query))),
            }
        }
        self.balance(key);
    }

    pub fn handle_report(&mut self) {
        let behind = |line: &Line<W>| {
            let count = line.waiting.len() - line.asked.len();
            Some((*line.asked.last()?, count as u32)).filter(|_| count > 0)
        };
        let backlog: Vec<_> = self.lines.values().filter_map(behind).collect();
        self.is_reporting = !backlog.is_empty();
        self.actions.push_back(Action::Tell(ToHead::Backlog(backlog)));
        self.actions.extend(self.is_reporting.then_some(Action::ReportLater));
    }

    fn give(&mut self, key: &Key, booking: Booking, worker: P) {
        let line = self.lines.get_mut(key).expect("a booking has its line");
        let (ticket, waiter) = line.waiting.pop_first().expect("invariant 2");
        line.booked += 1;
        self.actions.push_back(Action::Answer(waiter, Ok(worker)));
        self.tickets.insert(ticket, (key.clone(), Some(booking)));
    }

    /// Keeps invariant 2, after an event that has changed a line by one.
    fn balance(&mut self, key: Key) {
        let line = self.lines.get_mut(&key).expect("it has just changed");
        let (waiting, asked) = (line.waiting.len(), line.asked.len());
        if asked < waiting.min(ASKED_AHEAD + line.booked) {
            return self.actions.push_back(Action::Ask(key));
        }
        if asked > waiting {
            let newest = line.asked.pop_last().expect("they were counted");
            self.asked.remove(&newest);
            self.actions.push_back(Action::Tell(ToHead::End(newest)));
        } else if asked < waiting && !std::mem::replace(&mut self.is_reporting, true) {
            self.actions.push_back(Action::ReportLater);
        }
        if waiting + line.booked == 0 {
            self.lines.remove(&key);
        }
    }
}
