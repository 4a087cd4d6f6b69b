//! Waiting for some of many refs.

use std::future::pending;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use futures_timer::Delay;

use crate::host::{note_call_blocked, note_wait};
use crate::{ObjectRef, Result};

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
    let is_finished = |object: &ObjectRef<T>| object.slot.is_finished();
    // The others' keepers must have been asked, or a loop of such waits would never hear from them.
    if refs.iter().all(|object| object.slot.is_subscribed() || is_finished(object))
        && refs.iter().filter(|object| is_finished(object)).take(count).count() == count
    {
        return refs.into_iter().partition(is_finished);
    }
    // Unless it needs them all, the wait may end without any one of them.
    let needed = if count >= refs.len() { &refs[..] } else { &[] };
    let _waits: Vec<_> = needed.iter().filter_map(|object| note_wait(&object.slot)).collect();
    let _blocked = refs.first().and_then(|object| note_call_blocked(&object.slot.runtime));
    let finishing: FuturesUnordered<_> = refs.iter().map(|object| object.slot.finished()).collect();
    tokio::select! {
        biased;
        _ = finishing.take(count).count() => {}
        () = expiry(timeout.into()) => {}
    }
    refs.into_iter().partition(is_finished)
}

/// The values of refs, in their order, or the first error. Cancel safe.
pub fn try_join_all<T, R, I>(refs: I) -> impl Future<Output = Result<Vec<T>>> + use<T, R, I>
where
    I: IntoIterator<Item = R>,
    R: IntoFuture<Output = Result<T>>,
{
    // The one of `futures` would keep an error of a long list until the values before it have come.
    let numbered = |(at, each): (usize, R)| each.into_future().map_ok(move |value| (at, value));
    let all: FuturesUnordered<_> = refs.into_iter().enumerate().map(numbered).collect();
    all.try_collect().map_ok(|mut values: Vec<_>| {
        values.sort_unstable_by_key(|(at, _)| *at);
        values.into_iter().map(|(_, value)| value).collect()
    })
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
