//! Lines of output between the head and a member. Unlike letters they are never stored.
//!
//! Invariant: a line is delivered at most once, in order. It outlasts its connection, unless too many
//! have come behind it, or the head that it was sent to has ended. The next line that is sent says
//! how many were dropped unsent.

use stayput_transports::link::Window;

use super::{Down, Frame, FromNode, Up};
use crate::FromHead;
use crate::output::note_loss;

/// How much may wait to be acknowledged. Past it the oldest lines are dropped.
const LIMIT_BYTES: usize = 16 << 20;

/// A message that may be a line of output.
pub(super) trait Output: Clone {
    fn text(&mut self) -> Option<&mut String>;
}

impl Output for Up {
    fn text(&mut self) -> Option<&mut String> {
        if let Self::Node(FromNode::Output(.., text)) = self { Some(text) } else { None }
    }
}

impl Output for Down {
    fn text(&mut self) -> Option<&mut String> {
        if let Self::Client(FromHead::Output(.., text)) = self { Some(text) } else { None }
    }
}

pub(super) struct OutputLines<T> {
    /// Each with its weight.
    lines: Window<(T, usize)>,
    len_bytes: usize,
    lost: u64,
    /// The number after that of the last line that has come.
    pub received: u64,
}

impl<T: Output> OutputLines<T> {
    pub fn new() -> Self {
        Self { lines: Window::default(), len_bytes: 0, lost: 0, received: 0 }
    }

    pub fn push(&mut self, line: T, text_bytes: usize) {
        let weight = text_bytes + size_of::<T>();
        self.lines.push((line, weight));
        self.len_bytes += weight;
        while self.len_bytes > LIMIT_BYTES {
            let oldest = self.lines.position().acked;
            self.lost += u64::from(oldest >= self.lines.posted());
            self.handle_ack(oldest + 1);
        }
    }

    pub fn handle_ack(&mut self, ack: u64) {
        while self.lines.position().acked < ack
            && let Some((_, weight)) = self.lines.pop()
        {
            self.len_bytes -= weight;
        }
    }

    pub fn handle_new_connection(&mut self) {
        self.lines.handle_new_connection();
    }

    /// The other end has forgotten what it has had, and numbers its own lines anew.
    pub fn handle_new_peer(&mut self) {
        self.handle_ack(self.lines.posted());
        self.received = 0;
    }

    /// Whether the line with this number is new.
    pub fn handle_line(&mut self, number: u64) -> bool {
        let is_new = number >= self.received;
        self.received = self.received.max(number.saturating_add(1));
        is_new
    }

    pub fn poll_transmit(&mut self) -> Option<Frame<T>> {
        let (number, (line, _)) = self.lines.poll_transmit(u64::MAX)?;
        let mut line = line.clone();
        line.text().into_iter().for_each(|text| note_loss(text, std::mem::take(&mut self.lost)));
        Some(Frame::OutputLine(number, line))
    }
}
