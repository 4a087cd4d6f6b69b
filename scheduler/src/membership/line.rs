//! One end of the letters between the head and a member.
//!
//! Invariants:
//! 1. Every letter is delivered once, in order, however often the connection is replaced.
//! 2. A connection starts at the oldest letter that is not acknowledged, so a gap is a peer's fault.

use std::collections::VecDeque;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::asides::Asides;

/// What a connection carries. An `ack` is how many letters its sender has taken.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Frame<T> {
    Beat {
        ack: u64,
        /// The same, for lines of output.
        asides: u64,
    },
    Letter {
        number: u64,
        ack: u64,
        message: T,
    },
    /// A line of output, and its number.
    Aside(u64, T),
    /// From the head: it takes nothing more from this member.
    Dismissed(Dismissal),
    /// From the head: why it cannot write its store, or else that it can again.
    Store(Option<String>),
}

/// Why the head has ended a membership.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dismissal {
    Silent,
    Unknown,
    OutOfStep,
    Stopped,
}

impl fmt::Display for Dismissal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Silent => "it has heard nothing from here for its `detection_ms`",
            Self::Unknown => "it has started anew, without the store that it had",
            Self::OutOfStep => "it disagrees on what was said; its store may be an old copy",
            Self::Stopped => "it has stopped",
        })
    }
}

/// How far one end has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// How many of its letters the other end has acknowledged.
    pub acked: u64,
    pub received: u64,
}

pub(super) struct Line<T> {
    pub at: Position,
    pub unacked: VecDeque<T>,
    pub asides: Asides<T>,
    /// The number of the next letter for the current connection.
    next: u64,
    /// How many letters may have reached the other end.
    posted: u64,
}

impl<T: Clone> Line<T> {
    pub fn new(at: Position, unacked: VecDeque<T>) -> Self {
        let posted = at.acked + unacked.len() as u64;
        Self { at, next: at.acked, posted, unacked, asides: Asides::new() }
    }

    /// How many letters it has been given.
    pub fn len(&self) -> u64 {
        self.at.acked + self.unacked.len() as u64
    }

    /// Whether the other end can have come to `theirs`.
    pub fn agrees_with(&self, theirs: Position) -> bool {
        theirs.acked <= self.at.received && theirs.received <= self.posted
    }

    /// Invariant 2.
    pub fn handle_new_connection(&mut self) {
        self.next = self.at.acked;
        self.asides.handle_new_connection();
    }

    pub fn beat(&self, ack: u64) -> Frame<T> {
        Frame::Beat { ack, asides: self.asides.received }
    }

    /// The frame's message, unless it has come before.
    pub fn handle_frame<In>(&mut self, frame: Frame<In>) -> Result<Option<In>, Dismissal> {
        let (ack, letter) = match frame {
            Frame::Beat { ack, asides } => {
                self.asides.handle_ack(asides);
                (ack, None)
            }
            Frame::Letter { number, ack, message } => (ack, Some((number, message))),
            Frame::Aside(number, line) => {
                return Ok(self.asides.handle_line(number).then_some(line));
            }
            Frame::Store(_) => return Ok(None),
            Frame::Dismissed(why) => return Err(why),
        };
        if ack > self.posted || letter.as_ref().is_some_and(|it| it.0 > self.at.received) {
            return Err(Dismissal::OutOfStep);
        }
        self.unacked.drain(..ack.saturating_sub(self.at.acked) as usize);
        self.at.acked = self.at.acked.max(ack);
        let new = letter.filter(|(number, _)| *number == self.at.received);
        self.at.received += u64::from(new.is_some());
        Ok(new.map(|(_, message)| message))
    }

    /// The next of the first `limit` letters. Output comes first, since none counts after an exit.
    pub fn poll_transmit(&mut self, limit: u64, ack: u64) -> Option<Frame<T>> {
        if let Some(line) = self.asides.poll_transmit() {
            return Some(line);
        }
        let number = Some(self.next.max(self.at.acked)).filter(|&number| number < limit)?;
        let message = self.unacked.get((number - self.at.acked) as usize)?.clone();
        (self.next, self.posted) = (number + 1, self.posted.max(number + 1));
        Some(Frame::Letter { number, ack, message })
    }
}
