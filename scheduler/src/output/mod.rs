//! Workers' output: cut into lines, and shown at the driver after each worker's name.

use std::io::{self, Write};
use std::panic::catch_unwind;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::Channel;

/// A longer line is shown in pieces.
const LINE_LIMIT_BYTES: u64 = 64 << 10;
/// How much may wait for the terminal.
const QUEUE_BYTES: usize = 8 << 20;
/// What a line takes besides its text.
const LINE_BYTES: usize = 64;

/// One thread prints, behind a bounded queue.
#[derive(Clone)]
pub(crate) struct Printer {
    lines: mpsc::UnboundedSender<(Channel, String, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
}

impl Printer {
    /// Starts the thread, which ends with the last clone. With `capturable` it prints as `print!`
    /// does, which is the only way that a test harness captures.
    pub fn start(capturable: bool) -> io::Result<(Self, JoinHandle<()>)> {
        let (lines, mut queued) = mpsc::unbounded_channel::<(Channel, String, _)>();
        let print = move || {
            while let Some((channel, line, _room)) = queued.blocking_recv() {
                // A closed pipe loses the line and nothing else.
                match (channel, capturable) {
                    (Channel::Stdout, true) => drop(catch_unwind(|| print!("{line}"))),
                    (Channel::Stderr, true) => drop(catch_unwind(|| eprint!("{line}"))),
                    (Channel::Stdout, false) => drop(io::stdout().write_all(line.as_bytes())),
                    (Channel::Stderr, false) => drop(io::stderr().write_all(line.as_bytes())),
                }
            }
        };
        let thread = thread::Builder::new().name("stayput-output".into()).spawn(print)?;
        Ok((Self { lines, room: Arc::new(Semaphore::new(QUEUE_BYTES)) }, thread))
    }

    /// Waits for room.
    pub async fn print(&self, name: &str, channel: Channel, line: &str) {
        let (shown, weight) = shown(name, line);
        if let Ok(room) = self.room.clone().acquire_many_owned(weight).await {
            let _ = self.lines.send((channel, shown, room));
        }
    }

    /// Drops the line if there is no room.
    pub fn offer(&self, name: &str, channel: Channel, line: &str) {
        let (shown, weight) = shown(name, line);
        if let Ok(room) = self.room.clone().try_acquire_many_owned(weight) {
            let _ = self.lines.send((channel, shown, room));
        }
    }
}

fn shown(name: &str, line: &str) -> (String, u32) {
    let shown = format!("({name}) {}\n", plain(line));
    let weight = (shown.len() + LINE_BYTES).min(QUEUE_BYTES);
    (shown, weight as u32)
}

/// The lines of a pipe, as [plain] text.
pub(crate) struct Lines<R> {
    pipe: BufReader<R>,
    line: Vec<u8>,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(pipe: R) -> Self {
        Self { pipe: BufReader::new(pipe), line: Vec::new() }
    }

    pub async fn next(&mut self) -> Option<String> {
        let Self { pipe, line } = self;
        let read = pipe.take(LINE_LIMIT_BYTES).read_until(b'\n', line).await;
        let last = line.utf8_chunks().last()?;
        // A character that the limit has cut in two goes with the next piece.
        let is_cut = read.is_ok_and(|len| len as u64 == LINE_LIMIT_BYTES);
        let end = line.len() - if is_cut { last.invalid().len() } else { 0 };
        let text = plain(&String::from_utf8_lossy(&line[..end]));
        line.drain(..end);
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
