//! Cutting a worker's output into lines of plain text.
//!
//! A *bar* is a line that is drawn again and again, each *frame* after a carriage return. Its latest
//! frame becomes a line of its own every so often, since many workers share one terminal.

use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::time::{Instant, timeout_at};

/// A longer line is shown in pieces.
const LINE_LIMIT_BYTES: usize = 64 << 10;
const FRAME_PERIOD: Duration = Duration::from_millis(500);

/// The lines of a pipe, as [plain] text.
pub(crate) struct Lines<R> {
    pipe: BufReader<R>,
    line: Vec<u8>,
    /// If the line is a bar, when its latest frame is to be shown.
    due: Option<Instant>,
    /// The frame of this line that was shown last.
    shown: Option<String>,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(pipe: R) -> Self {
        Self { pipe: BufReader::new(pipe), line: Vec::new(), due: None, shown: None }
    }

    pub async fn next(&mut self) -> Option<String> {
        loop {
            let len_bytes = match self.due {
                Some(due) if due <= Instant::now() => None,
                Some(due) => timeout_at(due, self.read()).await.ok(),
                None => Some(self.read().await),
            };
            let text = match len_bytes {
                None => self.frame(),
                Some(0) if self.line.is_empty() => return None,
                Some(0) => self.end_line(),
                Some(_) if self.line.ends_with(b"\n") => self.end_line(),
                Some(_) if self.line.len() == LINE_LIMIT_BYTES => self.make_room(),
                Some(_) => None,
            };
            if text.is_some() {
                return text;
            }
        }
    }

    /// Adds to the line, and says how many bytes. Cancel safe.
    async fn read(&mut self) -> usize {
        let read = self.pipe.fill_buf().await.unwrap_or_default();
        let read = &read[..read.len().min(LINE_LIMIT_BYTES - self.line.len())];
        let read = read.split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
        self.line.extend(read);
        if self.line.starts_with(b"\r") || read.contains(&b'\r') {
            self.due.get_or_insert_with(|| Instant::now() + FRAME_PERIOD);
        }
        let len_bytes = read.len();
        self.pipe.consume(len_bytes);
        len_bytes
    }

    /// Where the latest frame's carriage return is.
    fn frame_start(&self) -> usize {
        let end = self.line.iter().rposition(|byte| !b"\r\n".contains(byte)).unwrap_or(0);
        self.line[..end].iter().rposition(|&byte| byte == b'\r').unwrap_or(0)
    }

    /// The latest frame, unless it has been shown.
    fn frame(&mut self) -> Option<String> {
        self.line.drain(..self.frame_start());
        self.due = None;
        let text = plain(String::from_utf8_lossy(&self.line).trim_start_matches('\r'));
        let is_new = !text.trim().is_empty() && self.shown.as_ref() != Some(&text);
        is_new.then(|| self.shown.insert(text).clone())
    }

    fn end_line(&mut self) -> Option<String> {
        // One carriage return amid a line that comes whole is no bar, and hides nothing.
        let start = self.frame_start();
        let is_bar = self.shown.is_some()
            || (start > 0 && self.line[..start].contains(&b'\r'))
            || (self.line.starts_with(b"\r") && !self.line.trim_ascii().is_empty());
        let text = match is_bar {
            true => self.frame(),
            false => Some(plain(&String::from_utf8_lossy(&self.line))),
        };
        self.line.clear();
        (self.due, self.shown) = (None, None);
        text
    }

    fn make_room(&mut self) -> Option<String> {
        if let start @ 1.. = self.frame_start() {
            self.line.drain(..start);
            return None;
        }
        // A character that the limit has cut in two goes with the next piece.
        let end = self.line.len() - self.line.utf8_chunks().last()?.invalid().len();
        let text = plain(&String::from_utf8_lossy(&self.line[..end]));
        self.line.drain(..end);
        Some(text)
    }
}

/// A line as text alone: colours are dropped, and other control codes are spelled out so that they
/// cannot move the cursor over the worker's name.
pub fn plain(line: &str) -> String {
    let mut text = String::with_capacity(line.len());
    let mut rest = line.trim_end_matches(['\n', '\r']);
    while let Some(next) = rest.chars().next() {
        let parameters = rest.strip_prefix("\x1b[");
        let after =
            parameters.map(|p| p.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';'));
        if let Some(after_colour) = after.and_then(|after| after.strip_prefix('m')) {
            rest = after_colour;
            continue;
        }
        if next.is_control() && next != '\t' {
            text.extend(next.escape_default());
        } else {
            text.push(next);
        }
        rest = &rest[next.len_utf8()..];
    }
    text
}
