//! Waiting for some of many refs.

use std::future::pending;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use futures_timer::Delay;

use crate::ObjectRef;
use crate::host::note_wait;
use crate::shell::blocked::note_blocked;

/// Waits until `count` of `refs` are finished, or until `timeout` has passed.
///
/// It returns the refs that are finished, of which there may be more than `count`, and the rest,
/// both in the order given. A ref that failed is finished. No tensor moves. Cancel safe.
pub async fn wait<T>(
    refs: impl IntoIterator<Item = ObjectRef<T>>,
    count: usize,
    timeout: impl Into<Option<Duration>>,
) -> (Vec<ObjectRef<T>>, Vec<ObjectRef<T>>) {
    let refs: Vec<_> = refs.into_iter().collect();
    // Unless it needs them all, the wait may end without any one of them.
    let needed = if count >= refs.len() { &refs[..] } else { &[] };
    let _waits: Vec<_> = needed.iter().filter_map(|object| note_wait(&object.slot)).collect();
    let _blocked = refs.first().and_then(|object| note_blocked(&object.slot.runtime));
    let finishing: FuturesUnordered<_> = refs.iter().map(|object| object.slot.finished()).collect();
    tokio::select! {
        biased;
        _ = finishing.take(count).count() => {}
        () = expiry(timeout.into()) => {}
    }
    refs.into_iter().partition(|object| object.slot.outcome().is_some())
}

/// Ends after `timeout`, under any executor.
pub async fn expiry(timeout: Option<Duration>) {
    // A timer cannot count further than this, and nobody waits that long.
    const FOREVER: Duration = Duration::from_secs(1 << 32);
    match timeout {
        Some(timeout) if timeout < FOREVER => Delay::new(timeout).await,
        _ => pending().await,
    }
}
