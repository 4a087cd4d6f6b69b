//! The clock, and the events that are due.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// In milliseconds.
pub type Time = u32;

/// An event that has been taken. Those of one time come in the order in which they were added.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Due(Time, u32, u32);

pub struct Schedule<E> {
    pub now: Time,
    due: BinaryHeap<Reverse<Due>>,
    events: Vec<Option<E>>,
    vacant: Vec<u32>,
    added: u32,
}

impl<E> Schedule<E> {
    pub fn new() -> Self {
        let (due, events) = (BinaryHeap::with_capacity(64), Vec::with_capacity(64));
        Self { now: 0, due, events, vacant: Vec::with_capacity(64), added: 0 }
    }

    pub fn after(&mut self, delay: Time, event: E) {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.events.push(None);
            self.events.len() as u32 - 1
        });
        self.events[slot as usize] = Some(event);
        self.added += 1;
        self.due.push(Reverse(Due(self.now + delay, self.added, slot)));
    }

    /// Like `after`, but not before the `last` event of the same stream.
    pub fn in_order(&mut self, delay: Time, last: &mut Time, event: E) {
        *last = (self.now + delay).max(*last);
        self.after(*last - self.now, event);
    }

    /// Advances the clock to the next event. It must be taken or put off.
    pub fn next(&mut self) -> Due {
        let Reverse(due) = self.due.pop().expect("the checker always has an event");
        self.now = due.0;
        due
    }

    pub fn peek(&self, due: Due) -> &E {
        self.events[due.2 as usize].as_ref().expect("it is due")
    }

    pub fn take(&mut self, due: Due) -> E {
        self.vacant.push(due.2);
        self.events[due.2 as usize].take().expect("it is due")
    }

    /// It keeps its place among the events of its stream.
    pub fn put_off(&mut self, due: Due, until: Time) {
        self.due.push(Reverse(Due(until, due.1, due.2)));
    }
}
