//! A fetch into the caller's own tensors.

use std::sync::Arc;

use stayput_gpu_objects::{Buffers, Envelope, Fences, Landing};
use tokio::sync::oneshot;
use tokio::task::block_in_place;

use super::incoming::{Incoming, Opened};
use super::sources::is_loss;
use super::{value, without_fetch};
use crate::shell::slot::Slot;
use crate::{Error, Result};

/// The value, made of the buffers; or else the error, with the buffers unless they are gone.
pub async fn into_buffers(
    slot: Arc<Slot>,
    transport: Option<String>,
    taken: Buffers,
    timed_out: impl Future<Output = Error> + Send + 'static,
) -> (Result<Envelope>, Option<Buffers>) {
    let runtime = slot.runtime.clone();
    let threads = runtime.transports.threads().map_err(Error::usage);
    let (threads, fences) = match threads.and_then(|threads| Ok((threads, taken.fences()?))) {
        Ok(ready) => ready,
        Err(error) => return (Err(error), Some(taken)),
    };
    let run = async move {
        let (mut buffers, mut landing) = (Some(taken), None);
        let result = tokio::select! {
            biased;
            result = fill(&slot, transport, fences, &mut buffers, &mut landing) => result,
            error = timed_out => Err(error),
        };
        (result, buffers.or_else(|| landing?.abandon()))
    };
    runtime.start(threads, run).await.unwrap_or((Err(Error::Shutdown), None))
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
