//! Lines of output between the head and a member. Unlike letters they are never stored.
//!
//! Invariant: a line is delivered at most once, in order. It outlasts its connection, unless too many
//! have come behind it, or the head that it was sent to has ended.

use stayput_transports::link::Window;

use super::Frame;

/// How much may wait to be acknowledged. Past it the oldest lines are dropped.
const LIMIT_BYTES: usize = 16 << 20;

pub(super) struct OutputLines<T> {
    /// Each with its weight.
    lines: Window<(T, usize)>,
    len_bytes: usize,
    /// The number after that of the last line that has come.
    pub received: u64,
}

impl<T: Clone> OutputLines<T> {
    pub fn new() -> Self {
        Self { lines: Window::default(), len_bytes: 0, received: 0 }
    }

    pub fn push(&mut self, line: T, text_bytes: usize) {
        let weight = text_bytes + size_of::<T>();
        self.lines.push((line, weight));
        self.len_bytes += weight;
        while self.len_bytes > LIMIT_BYTES {
            self.handle_ack(self.lines.position().acked + 1);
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
        self.lines
            .poll_transmit(u64::MAX)
            .map(|(number, (line, _))| Frame::OutputLine(number, line.clone()))
    }
}
