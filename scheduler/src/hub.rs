//! The shell around the head's roll: its connections, its timers and its store. A driver's own
//! head has the same, with its members [in the process](crate::embedded).
//!
//! Whichever task has news takes the lock and carries out what follows. Nothing here waits for the
//! disk, which a thread of its own writes, so a slow one delays letters and never a heartbeat.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, UNIX_EPOCH};

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use stayput_gpu_objects::{ProcessId, log};
use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_util::sync::CancellationToken;

use crate::membership::{Action, Changes, Dismissal, Down, Frame, Roll};
use crate::output::note_loss;
use crate::{DeathCause, FromHead};

/// How much output may wait for a driver. Past it lines are dropped, though not from the log.
const BACKLOG_LIMIT_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub(crate) struct Hub {
    state: Arc<Mutex<State>>,
    timers: Handle,
    /// Cancelled once every node is being told to stop.
    pub stopping: CancellationToken,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Serving,
    Stopping { keeps_store: bool },
    Closed { keeps_store: bool },
}

impl Stage {
    pub fn is_store_doomed(self) -> bool {
        matches!(self, Self::Stopping { keeps_store: false } | Self::Closed { keeps_store: false })
    }
}

struct State {
    roll: Roll,
    stage: Stage,
    connections: FxHashMap<ProcessId, Outlet>,
    saver: Option<mpsc::Sender<Changes>>,
}

/// The way into a member's connection.
struct Outlet {
    frames: UnboundedSender<Frame<Down>>,
    backlog_bytes: Arc<AtomicUsize>,
    /// The latest line that there was no room for, and how many came before it.
    held: Option<(Frame<Down>, u64)>,
}

impl Outlet {
    /// A line that is held goes ahead of the next frame, and tells of those that were dropped.
    fn send(&mut self, frame: Frame<Down>) {
        let is_full = self.backlog_bytes.load(Ordering::Relaxed) >= BACKLOG_LIMIT_BYTES;
        if is_full && weight_bytes(&frame) > 0 {
            self.held = Some((frame, self.held.take().map_or(0, |(_, lost)| lost + 1)));
            return;
        }
        let held = self.held.take().map(|(mut line, lost)| {
            if let Frame::OutputLine(_, Down::Client(FromHead::Output(.., text))) = &mut line {
                note_loss(text, lost);
            }
            line
        });
        for frame in held.into_iter().chain([frame]) {
            self.backlog_bytes.fetch_add(weight_bytes(&frame), Ordering::Relaxed);
            let _ = self.frames.send(frame);
        }
    }
}

/// A member's connection. It counts until the member makes another.
pub(crate) struct Connection {
    hub: Hub,
    member: ProcessId,
    backlog_bytes: Arc<AtomicUsize>,
}

fn weight_bytes(frame: &Frame<Down>) -> usize {
    match frame {
        Frame::OutputLine(_, Down::Client(FromHead::Output(name, _, line))) => {
            name.len() + line.len() + size_of_val(frame)
        }
        _ => 0,
    }
}

pub(crate) fn take_exit(roll: &mut Roll, member: ProcessId, cause: DeathCause) {
    roll.node_name(member).into_iter().for_each(|name| log!(INFO, "node {name:?} has left"));
    roll.handle_exit(member, cause);
}

impl Hub {
    pub fn new(roll: Roll, timers: Handle) -> Self {
        let state =
            State { roll, stage: Stage::Serving, connections: FxHashMap::default(), saver: None };
        let stopping = CancellationToken::new();
        Self { state: Arc::new(Mutex::new(state)), timers, stopping }
    }

    /// Sends every save there from now on.
    pub fn save_by(&self, saver: mpsc::Sender<Changes>) {
        self.state.lock().saver = Some(saver);
    }

    pub fn stage(&self) -> Stage {
        self.state.lock().stage
    }

    /// A member is known to be gone.
    pub fn take_exit(&self, member: ProcessId, cause: DeathCause) {
        self.with(|roll| take_exit(roll, member, cause));
    }

    pub fn with<R>(&self, handle: impl FnOnce(&mut Roll) -> R) -> R {
        let mut state = self.lock_now();
        let result = handle(&mut state.roll);
        self.act(&mut state);
        result
    }

    /// The frames that follow from `greet` are the new connection's first.
    pub fn connect<R, E>(
        &self,
        member: ProcessId,
        greet: impl FnOnce(&mut Roll, Stage) -> Result<R, E>,
    ) -> Result<(R, Connection, UnboundedReceiver<Frame<Down>>), E> {
        let mut state = self.lock_now();
        let stage = state.stage;
        let greeted = greet(&mut state.roll, stage)?;
        let ((sender, frames), backlog_bytes) = (unbounded_channel(), Arc::default());
        state.connections.insert(
            member,
            Outlet { frames: sender, backlog_bytes: Arc::clone(&backlog_bytes), held: None },
        );
        self.act(&mut state);
        Ok((greeted, Connection { hub: self.clone(), member, backlog_bytes }, frames))
    }

    /// Ends every connection, and then the saving.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.connections.clear();
        state.stage = Stage::Closed { keeps_store: !state.stage.is_store_doomed() };
        state.saver = None;
    }

    /// The state, which has been told the time.
    fn lock_now(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        state.roll.set_time(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        state
    }

    fn act(&self, state: &mut State) {
        while let Some(changes) = state.roll.poll_save() {
            let saver = state.saver.as_ref().filter(|_| !changes.0.is_empty());
            if saver.is_none_or(|saver| saver.send(changes).is_err()) {
                state.roll.handle_saved();
            }
        }
        while let Some(action) = state.roll.poll_action() {
            match action {
                Action::Send(member, frame) => {
                    if let Some(outlet) = state.connections.get_mut(&member) {
                        outlet.send(frame);
                    }
                }
                Action::Timer(delay, timer) => self.later(delay, |roll| roll.handle_timer(timer)),
                Action::Lost(name, Dismissal::Silent) => {
                    log!(WARN, "node {name:?} has left: it is silent")
                }
                Action::Lost(name, Dismissal::Stopped) => {
                    log!(WARN, "node {name:?} has not said that it has stopped")
                }
                Action::Lost(name, _) => log!(WARN, "node {name:?} has left: it is out of step"),
                Action::Stop { keeps_store } if state.stage == Stage::Serving => {
                    state.stage = Stage::Stopping { keeps_store };
                    self.stopping.cancel();
                }
                Action::Stop { .. } => {}
            }
        }
    }

    fn later(&self, delay: Duration, handle: impl FnOnce(&mut Roll) + Send + 'static) {
        let hub = self.clone();
        self.timers.spawn(async move {
            tokio::time::sleep(delay).await;
            hub.with(handle);
        });
    }
}

impl Connection {
    /// Does nothing once the connection has been replaced.
    pub fn with(&self, handle: impl FnOnce(&mut Roll)) {
        let mut state = self.hub.lock_now();
        if self.is_current(&state) {
            handle(&mut state.roll);
            self.hub.act(&mut state);
        }
    }

    pub fn note_written(&self, frame: &Frame<Down>) {
        self.backlog_bytes.fetch_sub(weight_bytes(frame), Ordering::Relaxed);
    }

    fn is_current(&self, state: &State) -> bool {
        let current = state.connections.get(&self.member);
        current.is_some_and(|it| Arc::ptr_eq(&it.backlog_bytes, &self.backlog_bytes))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut state = self.hub.state.lock();
        if self.is_current(&state) {
            state.connections.remove(&self.member);
        }
    }
}
