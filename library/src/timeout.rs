//! Timeouts that work under any executor.

use std::time::Duration;

use futures_timer::Delay;

/// A timer cannot count further than this, and nobody waits that long.
const FOREVER: Duration = Duration::from_secs(1 << 32);

/// `None` if the time is up first. The work is tried once even with no time at all.
pub(crate) async fn within<F: Future>(timeout: Option<Duration>, work: F) -> Option<F::Output> {
    let Some(timeout) = timeout.filter(|timeout| *timeout < FOREVER) else {
        return Some(work.await);
    };
    tokio::select! {
        biased;
        output = work => Some(output),
        () = async { Delay::new(timeout).await } => None,
    }
}
