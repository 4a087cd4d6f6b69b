//! A thread that makes or ends many calls in a row lets them share turns, and so frames.
//!
//! Invariant: it puts a turn off only if it takes one before it waits, and only while the control
//! thread naps. So a call waits for no longer than two naps, whatever the thread does next.

use std::cell::Cell;

use crate::shell::runtime::Runtime;

/// How many calls in a row have a turn each.
const BATCH_AFTER: u64 = 4;
/// How many share one after those.
const BATCH_CALLS: u64 = 32;

thread_local! {
    /// While this thread is [batching]: for which runtime, and how many calls it
    /// has made or ended since it last waited.
    static RUN: Cell<Option<(usize, u64)>> = const { Cell::new(None) };
}

/// Counts a call that has been submitted. False if it needs a turn of its own.
pub(super) fn join(runtime: &Runtime) -> bool {
    let Some((of, calls)) = RUN.get().filter(|run| run.0 == runtime.address()) else {
        return false;
    };
    RUN.set(Some((of, calls + 1)));
    if calls < BATCH_AFTER || !runtime.turns.is_napping() {
        return false;
    }
    match calls % BATCH_CALLS {
        0 => _ = runtime.try_to_help(),
        _ => runtime.turns.note_help(),
    }
    true
}

/// Takes any turn that this thread has put off, since it is about to wait.
pub fn end_batch(runtime: &Runtime) {
    if let Some((of, calls @ 1..)) = RUN.get().filter(|run| run.0 == runtime.address())
        && Runtime::is_off_duty()
    {
        RUN.set(Some((of, 0)));
        if calls > BATCH_AFTER {
            runtime.help();
        }
    }
}

/// Lets the calls in `poll` share turns.
pub(super) fn batching<R>(runtime: &Runtime, poll: impl FnOnce() -> R) -> R {
    struct End<'a>(&'a Runtime, Option<(usize, u64)>);
    impl Drop for End<'_> {
        fn drop(&mut self) {
            end_batch(self.0);
            RUN.set(self.1);
        }
    }
    let _end = End(runtime, RUN.replace(Some((runtime.address(), 0))));
    poll()
}
