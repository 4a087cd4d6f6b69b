//! A fetch with options.

use std::fmt;
use std::future::IntoFuture;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use stayput_gpu_objects::cuda::Stream;
use stayput_gpu_objects::{Buffers, Envelope, ObjectId};

use super::wait::expiry;
use crate::host::note_wait;
use crate::shell::fetch::{into_buffers, value};
use crate::shell::slot::Slot;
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
        let check = |name| self.slot.runtime.transports.check_name(name).map_err(Error::usage);
        self.transport.as_deref().map_or(Ok(()), check)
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
                error = timed_out(self.slot.object, self.timeout) => return Err(error),
            };
            decode(&envelope, self.stream.as_ref())
        })
    }
}

/// Ends with the timeout's error, if one is set.
async fn timed_out(object: ObjectId, timeout: Option<Duration>) -> Error {
    expiry(timeout).await;
    Error::Timeout { object, timeout: timeout.unwrap_or_default() }
}

fn decode<T: DeserializeOwned>(envelope: &Envelope, stream: Option<&Stream>) -> Result<T> {
    if let Some(stream) = stream {
        stream.track_tensors(envelope.value_tensors())?;
    }
    Ok(envelope.decode()?)
}

/// A failed fetch into buffers, with the buffers.
///
/// Nothing writes to them any more. If the fetch got as far as finding that they fit, they are
/// [invalid](stayput_gpu_objects::Tensor::is_valid); otherwise they are as they were.
pub struct FetchIntoError<B> {
    error: Error,
    buffers: Option<Box<B>>,
}

impl<B> FetchIntoError<B> {
    /// Why the fetch failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The buffers. They are gone only if the runtime shut down under the fetch, or the value
    /// arrived in them and then failed to decode.
    pub fn into_buffers(self) -> Option<B> {
        self.buffers.map(|buffers| *buffers)
    }
}

impl<B> From<FetchIntoError<B>> for Error {
    fn from(failed: FetchIntoError<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for FetchIntoError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> fmt::Display for FetchIntoError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::error::Error for FetchIntoError<B> {}

impl<T: DeserializeOwned + 'static> Fetch<T> {
    /// Fetches the value into the tensors of `buffers`, and returns it made of those tensors.
    ///
    /// `buffers` is any serde value, often the previous version of this one. Its tensors are
    /// matched with the object's by their fields and keys, and those of a list in order. They must
    /// agree in name, type, shape and device. Each must be
    /// [unique](stayput_gpu_objects::Tensor::is_unique).
    ///
    /// If the future is dropped, so are the buffers, once nothing writes to them. Use
    /// [`timeout`](Self::timeout) to give up and keep them.
    pub async fn into_buffers<B>(self, buffers: B) -> Result<T, FetchIntoError<B>>
    where
        B: Serialize + DeserializeOwned,
    {
        let failed =
            |error, buffers: Option<B>| FetchIntoError { error, buffers: buffers.map(Box::new) };
        if let Err(error) = self.check_transport() {
            return Err(failed(error, Some(buffers)));
        }
        let stream = self.stream.clone();
        if let Some(Err(error)) = stream.as_ref().map(|stream| stream.track(&buffers)) {
            return Err(failed(error.into(), Some(buffers)));
        }
        let taken = Buffers::take(buffers)
            .map_err(|(buffers, error)| failed(error.into(), Some(buffers)))?;
        let (_wait, timed_out) = (note_wait(&self.slot), timed_out(self.slot.object, self.timeout));
        let (result, buffers) = into_buffers(self.slot, self.transport, taken, timed_out).await;
        let value = result.and_then(|envelope| decode(&envelope, stream.as_ref()));
        value.map_err(|error| failed(error, buffers.map(Buffers::give_back)))
    }
}
