//! One end of the letters between the head and a member, and of the output that goes beside them.

use std::fmt;

use serde::{Deserialize, Serialize};
use stayput_transports::link::Window;

use super::output_lines::{Output, OutputLines};

/// What a connection carries. An `ack` is how many letters its sender has taken.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Frame<T> {
    Beat {
        ack: u64,
        /// The same, for lines of output.
        output_lines: u64,
    },
    Letter {
        number: u64,
        ack: u64,
        message: T,
    },
    /// A line of output, and its number.
    OutputLine(u64, T),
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

pub(super) struct Line<T> {
    pub letters: Window<T>,
    pub output_lines: OutputLines<T>,
}

impl<T: Output> Line<T> {
    pub fn new(letters: Window<T>) -> Self {
        Self { letters, output_lines: OutputLines::new() }
    }

    pub fn handle_new_connection(&mut self) {
        self.letters.handle_new_connection();
        self.output_lines.handle_new_connection();
    }

    pub fn beat(&self, ack: u64) -> Frame<T> {
        Frame::Beat { ack, output_lines: self.output_lines.received }
    }

    /// The frame's message, unless it has come before.
    pub fn handle_frame<In>(&mut self, frame: Frame<In>) -> Result<Option<In>, Dismissal> {
        let (ack, (number, letter)) = match frame {
            Frame::Beat { ack, output_lines } => {
                self.output_lines.handle_ack(output_lines);
                (ack, (None, None))
            }
            Frame::Letter { number, ack, message } => (ack, (Some(number), Some(message))),
            Frame::OutputLine(number, line) => {
                return Ok(self.output_lines.handle_line(number).then_some(line));
            }
            Frame::Store(_) => return Ok(None),
            Frame::Dismissed(why) => return Err(why),
        };
        let is_new = self.letters.handle_frame(ack, number).map_err(|_| Dismissal::OutOfStep)?;
        Ok(letter.filter(|_| is_new))
    }

    /// The next of the first `limit` letters. Output comes first, since none counts after an exit.
    pub fn poll_transmit(&mut self, limit: u64, ack: u64) -> Option<Frame<T>> {
        self.output_lines.poll_transmit().or_else(|| {
            let (number, message) = self.letters.poll_transmit(limit)?;
            Some(Frame::Letter { number, ack, message: message.clone() })
        })
    }
}
