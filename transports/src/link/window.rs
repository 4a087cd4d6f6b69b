//! Numbered messages that outlast their connection, with no I/O. The link's frames travel so, and so
//! does all that the head and its members say.
//!
//! Invariants:
//! 1. Every message is delivered once, in order, however often the connection is replaced.
//! 2. A connection starts at the oldest message that is not acknowledged, so a gap is a peer's fault.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// How far one end has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// How many of its messages the other end has acknowledged.
    pub acked: u64,
    /// How many it has taken.
    pub received: u64,
}

/// The other end has skipped a message, or acknowledged one that was never sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a message is missing, or more are acknowledged than were sent")]
pub struct OutOfStep;

/// One end, which sends `T`s.
pub struct Window<T> {
    at: Position,
    unacked: VecDeque<T>,
    /// The number of the next message for the current connection.
    next: u64,
    /// How many messages may have reached the other end.
    posted: u64,
}

impl<T> Default for Window<T> {
    fn default() -> Self {
        Self::resume(Position::default(), VecDeque::new())
    }
}

impl<T> Window<T> {
    /// One that had come this far, and may have sent all of `unacked`.
    pub fn resume(at: Position, unacked: VecDeque<T>) -> Self {
        Self { at, next: at.acked, posted: at.acked + unacked.len() as u64, unacked }
    }

    /// How far it has come.
    pub fn position(&self) -> Position {
        self.at
    }

    /// The messages from the position's `acked` on.
    pub fn unacked(&self) -> &VecDeque<T> {
        &self.unacked
    }

    /// How many messages it has been given.
    pub fn given(&self) -> u64 {
        self.at.acked + self.unacked.len() as u64
    }

    /// How many of those may have reached the other end.
    pub fn posted(&self) -> u64 {
        self.posted
    }

    /// Whether the current connection has had them all.
    pub fn has_sent_all(&self) -> bool {
        self.next == self.given()
    }

    /// Whether the other end can have come to `theirs`.
    pub fn agrees_with(&self, theirs: Position) -> bool {
        theirs.acked <= self.at.received && theirs.received <= self.posted
    }

    /// Queues a message.
    pub fn push(&mut self, message: T) {
        self.unacked.push_back(message);
    }

    /// Gives the oldest message up, as if it had been acknowledged.
    pub fn pop(&mut self) -> Option<T> {
        let oldest = self.unacked.pop_front()?;
        self.at.acked += 1;
        self.next = self.next.max(self.at.acked);
        Some(oldest)
    }

    /// Invariant 2.
    pub fn handle_new_connection(&mut self) {
        self.next = self.at.acked;
    }

    /// The other end has taken `ack` messages, and sends the one with `number`, if any. True if that is
    /// new, and so to be delivered.
    #[inline]
    pub fn handle_frame(&mut self, ack: u64, number: Option<u64>) -> Result<bool, OutOfStep> {
        if ack > self.posted || number > Some(self.at.received) {
            return Err(OutOfStep);
        }
        (self.at.acked..ack).for_each(|_| drop(self.pop()));
        let is_new = number == Some(self.at.received);
        self.at.received += u64::from(is_new);
        Ok(is_new)
    }

    /// The next message for the current connection with its number, if that is below `limit`.
    #[inline]
    pub fn poll_transmit(&mut self, limit: u64) -> Option<(u64, &T)> {
        let number = Some(self.next).filter(|&number| number < limit)?;
        let message = self.unacked.get((number - self.at.acked) as usize)?;
        (self.next, self.posted) = (number + 1, self.posted.max(number + 1));
        Some((number, message))
    }
}
