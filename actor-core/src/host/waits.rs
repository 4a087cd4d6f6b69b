//! What a running method knows of itself, and tells of what it awaits.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Instant;

use stayput_gpu_objects::ObjectId;

use super::{Host, State};
use crate::proto::message::Lineage;
use crate::shell::blocked::{Blocked, note_blocked};
use crate::shell::circles;
use crate::shell::query::Queried;
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;

tokio::task_local! {
    /// The call whose method is being polled.
    pub(super) static RUNNING: Running;
    /// The deadline of the calls that are made here, in place of that one's.
    pub(crate) static DEADLINE: Option<Instant>;
}

/// The actor that this process was started for, if any.
pub(super) static FIRST: OnceLock<Arc<Host>> = OnceLock::new();

pub(super) struct Running {
    pub host: Arc<Host>,
    pub call: ObjectId,
    /// If it runs for a batch, that one's calls.
    pub batch: Vec<ObjectId>,
    pub trace: ObjectId,
    pub deadline: Option<Instant>,
    /// The checkpoints that it has saved.
    pub saving: RefCell<Vec<Queried>>,
}

impl Running {
    /// The calls that wait for it.
    pub fn calls(&self) -> &[ObjectId] {
        if self.batch.is_empty() { std::slice::from_ref(&self.call) } else { &self.batch }
    }

    pub fn is_cancelled(&self, state: &State) -> bool {
        self.calls().iter().all(|call| state.cancelled.contains(call))
    }
}

/// Holds the running call's result back until a query is answered. With no such call it comes back.
pub(crate) fn finish_after(query: Queried) -> Option<Queried> {
    let mut query = Some(query);
    let _ = RUNNING.try_with(|running| running.saving.borrow_mut().extend(query.take()));
    query
}

pub(crate) fn is_cancelled() -> bool {
    RUNNING.try_with(|running| running.is_cancelled(&running.host.state.lock())).unwrap_or(false)
}

/// The call whose method runs here.
pub fn running_call() -> Option<ObjectId> {
    RUNNING.try_with(|running| running.call).ok()
}

/// [`note_blocked`], for the call whose method runs here.
pub(crate) fn note_call_blocked(runtime: &Runtime) -> Option<Blocked> {
    note_blocked(runtime, running_call())
}

/// In a method that never awaits: has `waker` woken if its call is cancelled.
pub fn wake_on_cancel(waker: Waker) {
    let _ = RUNNING.try_with(|running| {
        let mut state = running.host.state.lock();
        match running.is_cancelled(&state) {
            true => waker.wake(),
            false => drop(state.suspended.insert(running.call, waker)),
        }
    });
}

/// The deadline of a call that is made now.
pub(crate) fn deadline() -> Option<Instant> {
    DEADLINE.try_get().or_else(|_| RUNNING.try_with(|running| running.deadline)).ok().flatten()
}

/// The lineage of a call that is made now.
pub(crate) fn lineage() -> Option<Lineage> {
    RUNNING.try_with(|running| Lineage { trace: running.trace, parent: running.call }).ok()
}

/// The actor whose method runs here; on another thread or task, the process's first.
pub(crate) fn current() -> Option<Arc<Host>> {
    RUNNING.try_with(|running| running.host.clone()).ok().or_else(|| FIRST.get().cloned())
}

/// Tells an actor's mailbox, for as long as it lives, that a method awaits an object.
pub(crate) struct Wait {
    host: Arc<Host>,
    call: ObjectId,
    object: ObjectId,
    /// Whether this process keeps the object, which may then be stuck behind the method.
    is_own: bool,
}

/// To be kept while `slot` is awaited, so that a deadlock is found and the wait can be explained.
pub(crate) fn note_wait(slot: &Arc<Slot>) -> Option<(Option<Wait>, Option<Blocked>)> {
    if slot.outcome().is_some() {
        return None;
    }
    let is_own = slot.keeper.id == slot.runtime.me.id;
    let object = if is_own { slot.call } else { slot.object };
    let wait = RUNNING.try_with(|running| Wait {
        host: running.host.clone(),
        call: running.call,
        object,
        is_own,
    });
    if let Ok(Wait { host, call, .. }) = &wait {
        host.update(|state| {
            state.awaited.entry((*call, object)).or_insert((0, Arc::downgrade(slot))).0 += 1;
            if is_own {
                state.mailbox.handle_wait(*call, object);
            }
            if !std::mem::replace(&mut state.is_watched, true) {
                watch_for_circles(host);
            }
        });
    }
    let blocked = note_blocked(&slot.runtime, wait.as_ref().ok().map(|wait| wait.call));
    Some((wait.ok(), blocked))
}

fn watch_for_circles(host: &Arc<Host>) {
    let (runtime, host) = (&host.runtime, Arc::downgrade(host));
    runtime.spawn(circles::watch(runtime.clone(), move || {
        let Some(host) = host.upgrade() else { return Default::default() };
        let mut state = host.state.lock();
        state.is_watched = !state.awaited.is_empty();
        state.awaited.keys().map(|&(call, _)| call).collect()
    }));
}

impl Drop for Wait {
    fn drop(&mut self) {
        let (mut state, key) = (self.host.state.lock(), (self.call, self.object));
        if let Some((count @ 2.., slot)) = state.awaited.remove(&key) {
            state.awaited.insert(key, (count - 1, slot));
        }
        if self.is_own {
            state.mailbox.handle_wait_end(self.call, self.object);
        }
    }
}
