//! A fetch into the caller's own tensors.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use stayput_gpu_objects::{Buffers, Envelope, Fences, Landing};
use tokio::sync::oneshot;
use tokio::task::block_in_place;
use tokio_util::task::AbortOnDropHandle;

use super::incoming::{Incoming, Opened};
use super::sources::is_loss;
use super::{Fetch, decode, value, without_fetch};
use crate::host::note_wait;
use crate::slot::Slot;
use crate::{Error, Result};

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
        let threads = self.slot.runtime.courier.threads().cloned().map_err(Error::usage);
        let threads = match self.check_transport().and(threads) {
            Ok(threads) => threads,
            Err(error) => return Err(failed(error, Some(buffers))),
        };
        let stream = self.stream.clone();
        if let Some(Err(error)) = stream.as_ref().map(|stream| stream.track(&buffers)) {
            return Err(failed(error.into(), Some(buffers)));
        }
        let taken = Buffers::take(buffers)
            .map_err(|(buffers, error)| failed(error.into(), Some(buffers)))?;

        let fences = match taken.fences() {
            Ok(fences) => fences,
            Err(error) => return Err(failed(error.into(), Some(taken.give_back()))),
        };

        let _wait = note_wait(&self.slot);
        let run = async move {
            let (mut buffers, mut landing) = (Some(taken), None);
            let result = tokio::select! {
                biased;
                result = fill(&self.slot, self.transport.clone(), fences, &mut buffers, &mut landing) => result,
                error = self.timed_out() => Err(error),
            };
            (result, buffers.or_else(|| landing?.abandon()))
        };
        let ended = AbortOnDropHandle::new(threads.spawn(run)).await;
        let (result, buffers) = ended.unwrap_or((Err(Error::Shutdown), None));
        let value = result.and_then(|envelope| decode(&envelope, stream.as_ref()));
        value.map_err(|error| failed(error, buffers.map(Buffers::give_back)))
    }
}

/// The buffers are in `buffers` or in `landing` whenever this future is dropped.
async fn fill(
    slot: &Arc<Slot>,
    transport: Option<String>,
    fences: Fences,
    buffers: &mut Option<Buffers>,
    landing: &mut Option<Landing>,
) -> Result<Envelope> {
    // A kernel may still be using the buffers.
    let (reply, ended) = oneshot::channel();
    slot.runtime.after(fences, |ended| drop(reply.send(ended)));
    ended.await.map_err(|_| Error::Shutdown)??;

    if without_fetch(slot).await.is_none() {
        match fill_directly(slot, transport.clone(), buffers, landing).await {
            Err(error) if is_loss(&error) => {
                *buffers = buffers.take().or_else(|| landing.take()?.abandon());
                buffers.as_ref().ok_or(error)?;
            }
            other => return other,
        }
    }
    // Any other source lands in memory of its own first.
    fill_from(&*value(slot, transport.as_deref()).await?, buffers, landing)
}

async fn fill_directly(
    slot: &Arc<Slot>,
    transport: Option<String>,
    buffers: &mut Option<Buffers>,
    landing: &mut Option<Landing>,
) -> Result<Envelope> {
    let mut slot = slot.clone();
    loop {
        match Incoming::open(&slot, transport.clone(), false).await? {
            Opened::Moved(target) => slot = target,
            Opened::Here(envelope) => return fill_from(&envelope, buffers, landing),
            Opened::Remote(mut incoming, fresh) => {
                let landing = landing.insert(*fresh);
                landing.redirect(buffers)?;
                incoming.land(landing).await?;
                return block_in_place(|| incoming.finish(landing));
            }
        }
    }
}

fn fill_from(
    envelope: &Envelope,
    buffers: &mut Option<Buffers>,
    landing: &mut Option<Landing>,
) -> Result<Envelope> {
    let landing = landing.insert(Landing::from_envelope(envelope));
    landing.redirect(buffers)?;
    Ok(block_in_place(|| landing.finish(envelope.holds().to_vec()))?)
}
