//! Getting an object's value into this process.
//!
//! A fetch is a plain future, so dropping it cancels it. Whoever awaits it drives it as far as
//! mapping memory, which takes no time; copies run on the courier's threads.

mod chunks;
mod incoming;
mod into_buffers;
mod relay;
mod sources;

use std::fmt;
use std::future::IntoFuture;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
pub use into_buffers::FetchIntoError;
pub(crate) use relay::Relay;
use serde::de::DeserializeOwned;
pub(crate) use sources::{is_loss, own_value};
use stayput_gpu_objects::Envelope;
use stayput_gpu_objects::cuda::Stream;

use crate::host::note_wait;
use crate::slot::Slot;
use crate::wait::expiry;
use crate::{Error, Result};

/// A fetch with options, made by [`ObjectRef::fetch`](crate::ObjectRef::fetch). Await it, or give
/// it buffers.
#[must_use = "nothing is fetched until this is awaited"]
pub struct Fetch<T> {
    slot: Arc<Slot>,
    timeout: Option<Duration>,
    transport: Option<String>,
    stream: Option<Stream>,
    value: PhantomData<fn() -> T>,
}

impl<T> Fetch<T> {
    pub(crate) fn new(slot: Arc<Slot>) -> Self {
        Self { slot, timeout: None, transport: None, stream: None, value: PhantomData }
    }

    /// Gives up with [`Error::Timeout`] if the value has not arrived by then.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Moves the tensors with this transport alone, unless this process has them, or is fetching
    /// them, already.
    pub fn transport(mut self, name: impl Into<String>) -> Self {
        self.transport = Some(name.into());
        self
    }

    /// Says that the value's GPU tensors, and any buffers, are used on this stream. It is
    /// [tracked](Stream::track) for them.
    pub fn stream(mut self, stream: &Stream) -> Self {
        self.stream = Some(stream.clone());
        self
    }

    fn check_transport(&self) -> Result<()> {
        let check = |name| self.slot.runtime.courier.check_name(name).map_err(Error::usage);
        self.transport.as_deref().map_or(Ok(()), check)
    }

    /// Ends with the timeout's error, if one is set.
    async fn timed_out(&self) -> Error {
        expiry(self.timeout).await;
        Error::Timeout { object: self.slot.object, timeout: self.timeout.unwrap_or_default() }
    }
}

impl<T> fmt::Debug for Fetch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetch")
            .field("object", &self.slot.object)
            .field("timeout", &self.timeout)
            .field("transport", &self.transport)
            .field("stream", &self.stream)
            .finish()
    }
}

impl<T: DeserializeOwned + 'static> IntoFuture for Fetch<T> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'static, Result<T>>;

    fn into_future(self) -> Self::IntoFuture {
        // Most results of a batch of calls are here by now, and need none of the large future below.
        if let Some(known) = self.slot.known().filter(|_| self.transport.is_none()) {
            let stream = self.stream;
            return Box::pin(async move { decode(&*known?, stream.as_ref()) });
        }
        Box::pin(async move {
            self.check_transport()?;
            let _wait = note_wait(&self.slot);
            let envelope = tokio::select! {
                biased;
                envelope = value(&self.slot, self.transport.as_deref()) => envelope?,
                error = self.timed_out() => return Err(error),
            };
            decode(&envelope, self.stream.as_ref())
        })
    }
}

fn decode<T: DeserializeOwned>(envelope: &Envelope, stream: Option<&Stream>) -> Result<T> {
    if let Some(stream) = stream {
        stream.track_tensors(envelope.value_tensors())?;
    }
    Ok(envelope.decode()?)
}

/// The value or the error, if it comes with no fetch.
async fn without_fetch(slot: &Arc<Slot>) -> Option<Result<Arc<Envelope>>> {
    // A small value rides in the reply that is on its way anyway.
    if slot.is_subscribed() {
        slot.finished().await;
    }
    slot.known()
}

/// The object's value, by a fetch that all who wait for it share. A failed one is not remembered.
pub(crate) async fn value(slot: &Arc<Slot>, transport: Option<&str>) -> Result<Arc<Envelope>> {
    if let Some(known) = without_fetch(slot).await {
        return known;
    }
    let shared = {
        let mut fetching = slot.fetching.lock();
        if let Some(known) = slot.known() {
            return known;
        }
        let under_way = fetching.as_ref().and_then(|weak| weak.upgrade());
        under_way.filter(|shared| shared.peek().is_none()).unwrap_or_else(|| {
            let (slot, transport) = (slot.clone(), transport.map(str::to_owned));
            let fetch = async move { sources::obtain(&slot, transport.as_deref()).await };
            let shared = fetch.boxed().shared();
            *fetching = shared.downgrade();
            shared
        })
    };
    shared.await
}
