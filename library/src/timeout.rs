//! Timeouts that work under any executor.

use std::time::Duration;

use stayput_actor_core::internal::expiry;

/// `None` if the time is up first. The work is tried once even with no time at all.
pub(crate) async fn within<F: Future>(timeout: Option<Duration>, work: F) -> Option<F::Output> {
    tokio::select! {
        biased;
        output = work => Some(output),
        () = expiry(timeout) => None,
    }
}
