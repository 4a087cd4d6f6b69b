//! Workers' output, shown at the driver after each worker's name.

mod lines;

use std::io::{self, Write};
use std::panic::catch_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub(crate) use lines::Lines;
pub use lines::plain;
use stayput_gpu_objects::name_limit;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::Channel;

/// How much may wait for the terminal.
const QUEUE_BYTES: usize = 8 << 20;
/// What a line takes besides its text.
const LINE_BYTES: usize = 64;
/// While lines go on being lost, that is said this often.
const LOSS_PERIOD: Duration = Duration::from_secs(1);

/// Has a line tell of those before it that a queue had no room for.
pub(crate) fn note_loss(line: &mut String, lost: u64) {
    if lost > 0 {
        *line = format!("[stayput: {}] {line}", loss(lost));
    }
}

fn loss(lines: u64) -> String {
    format!("{lines} lines of output were lost, since they came faster than they were read")
}

/// One thread prints, behind a bounded queue.
#[derive(Clone)]
pub(crate) struct Printer {
    lines: mpsc::UnboundedSender<(Channel, String, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
    /// How many have been dropped, and not yet told of.
    lost: Arc<AtomicU64>,
}

impl Printer {
    /// Starts the thread, which ends with the last clone. With `capturable` it prints as `print!`
    /// does, which is the only way that a test harness captures.
    pub fn start(capturable: bool) -> io::Result<(Self, JoinHandle<()>)> {
        let (lines, mut queued) = mpsc::unbounded_channel::<(Channel, String, _)>();
        // A closed pipe loses the line and nothing else.
        let write = move |channel, line: &str| match (channel, capturable) {
            (Channel::Stdout, true) => drop(catch_unwind(|| print!("{line}"))),
            (Channel::Stderr, true) => drop(catch_unwind(|| eprint!("{line}"))),
            (Channel::Stdout, false) => drop(io::stdout().write_all(line.as_bytes())),
            (Channel::Stderr, false) => drop(io::stderr().write_all(line.as_bytes())),
        };
        let lost = Arc::<AtomicU64>::default();
        let (untold, mut told) = (lost.clone(), Instant::now());
        let print = move || {
            while let Some((channel, line, _room)) = queued.blocking_recv() {
                write(channel, &line);
                if (queued.is_empty() || told.elapsed() > LOSS_PERIOD)
                    && let lines @ 1.. = untold.swap(0, Ordering::Relaxed)
                {
                    write(Channel::Stderr, &shown("stayput", &loss(lines)).0);
                    told = Instant::now();
                }
            }
        };
        let thread = thread::Builder::new()
            .name("stayput-output".into())
            .spawn(print)
            .map_err(name_limit)?;
        Ok((Self { lines, room: Arc::new(Semaphore::new(QUEUE_BYTES)), lost }, thread))
    }

    /// Waits for room.
    pub async fn print(&self, name: &str, channel: Channel, line: &str) {
        let (shown, weight) = shown(name, line);
        if let Ok(room) = self.room.clone().acquire_many_owned(weight).await {
            let _ = self.lines.send((channel, shown, room));
        }
    }

    /// Drops the line if there is no room, and says so later.
    pub fn offer(&self, name: &str, channel: Channel, line: &str) {
        let (shown, weight) = shown(name, line);
        match self.room.clone().try_acquire_many_owned(weight) {
            Ok(room) => drop(self.lines.send((channel, shown, room))),
            Err(_) => drop(self.lost.fetch_add(1, Ordering::Relaxed)),
        }
    }
}

fn shown(name: &str, line: &str) -> (String, u32) {
    let shown = format!("({name}) {}\n", plain(line));
    let weight = (shown.len() + LINE_BYTES).min(QUEUE_BYTES);
    (shown, weight as u32)
}
