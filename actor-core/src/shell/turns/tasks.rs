//! Turns that are taken by a task of a threaded tokio runtime, such as a server's handler.
//!
//! tokio keeps the last task that a worker thread wakes to that thread, where it would wait for as
//! long as the waker computes. So after a turn that [may have woken](note_wake) one, the task spawns an
//! empty task, which pushes the other out to where any thread can take it. That costs a thread's
//! wake-up, so the turns of a plain call and its answer do without.
//!
//! A task also polls for a call's answer before it waits, since going through tokio takes several
//! times as long as a call. That holds up its thread's other tasks, so it is brief, and rare after a miss.

use std::cell::Cell;
use std::time::Duration;

use tokio::runtime::{Handle, RuntimeFlavor};

use super::linger::poll_until;
use crate::shell::runtime::Runtime;

const WINDOW: Duration = Duration::from_micros(40);
/// After misses in a row, a thread polls for only one answer in up to this many.
const SKIPS_LIMIT: u32 = 64;

thread_local! {
    static IS_LANE: Cell<bool> = const { Cell::new(false) };
    static MAY_HAVE_WOKEN: Cell<bool> = const { Cell::new(false) };
    /// How many answers this thread is yet to skip, and how many it skipped after its last miss.
    static SKIPS: Cell<(u32, u32)> = const { Cell::new((0, 0)) };
}

/// This thread is no worker of the threaded runtime that its tasks have as theirs.
pub fn note_lane_thread() {
    IS_LANE.set(true);
}

/// What this thread does now may wake a task of the user's.
#[inline]
pub fn note_wake() {
    MAY_HAVE_WOKEN.set(true);
}

/// The threaded runtime of which this is a task, if any.
pub(super) fn own_runtime() -> Option<Handle> {
    tokio::task::try_id().filter(|_| !IS_LANE.get())?;
    Handle::try_current().ok().filter(|it| it.runtime_flavor() == RuntimeFlavor::MultiThread)
}

/// Runs a turn in a task of `own`.
pub(super) fn take_turn<R>(own: &Handle, turn: impl FnOnce() -> R) -> R {
    MAY_HAVE_WOKEN.set(false);
    let result = turn();
    if MAY_HAVE_WOKEN.get() {
        own.spawn(async {});
    }
    result
}

/// In such a task, takes turns until `is_answered`. False if the task must wait after all.
pub fn poll_in_task(runtime: &Runtime, is_answered: impl Fn() -> bool) -> bool {
    let turns = &runtime.turns;
    if turns.polled.get().is_none() || !Runtime::is_off_duty() || own_runtime().is_none() {
        return false;
    }
    let (to_skip, skipped) = SKIPS.get();
    if to_skip > 0 {
        SKIPS.set((to_skip - 1, skipped));
        turns.end_naps();
        return false;
    }
    turns.note_polling_task();
    if !poll_until(runtime, WINDOW, is_answered) {
        // The first miss may be of an actor that was asleep, and is now awake.
        SKIPS.set((skipped, (2 * skipped + 1).min(SKIPS_LIMIT)));
        return false;
    }
    SKIPS.set((0, 0));
    turns.note_help();
    true
}
