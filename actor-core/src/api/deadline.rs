//! Deadlines that pass from a call to the calls that it makes.

use std::time::{Duration, Instant};

use crate::host::{DEADLINE, deadline};

/// Gives every call and task that is made in `calls` a [deadline](crate::ObjectRef::deadline) of
/// `within` from now, and so the calls that those make in turn, however deep.
///
/// `calls` runs at once, and gives a ref or a future to await: `with_deadline(d, || front.ask(q))`.
/// A call that is made past the deadline never runs. An earlier deadline still holds. One does not
/// reach into `tokio::spawn` or another thread, and it ends only calls, not other waits.
pub fn with_deadline<F: IntoFuture>(
    within: Duration,
    calls: impl FnOnce() -> F,
) -> impl Future<Output = F::Output> {
    let deadline = deadline().into_iter().chain(Instant::now().checked_add(within)).min();
    DEADLINE.scope(deadline, DEADLINE.sync_scope(deadline, || calls().into_future()))
}

/// Makes calls that are to run whatever becomes of the [deadline](with_deadline) that holds here,
/// such as one that gives a resource back.
pub fn without_deadline<T>(calls: impl FnOnce() -> T) -> T {
    DEADLINE.sync_scope(None, calls)
}

/// How long it is until the [deadline](with_deadline) that holds here, if one does.
pub fn time_left() -> Option<Duration> {
    deadline().map(|deadline| deadline.saturating_duration_since(Instant::now()))
}
