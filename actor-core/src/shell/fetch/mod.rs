//! Getting an object's value into this process.
//!
//! A fetch is a plain future, so dropping it cancels it. Whoever awaits it drives it as far as
//! mapping memory, which takes no time; copies run on the transfer threads.

mod chunks;
mod incoming;
mod into_buffers;
mod relay;
mod sources;

use std::sync::Arc;

use futures::FutureExt;
pub use into_buffers::into_buffers;
pub use relay::{CHUNK_BYTES, Relay};
pub use sources::{is_loss, own_value};
use stayput_gpu_objects::Envelope;

use super::slot::Slot;
use crate::Result;

/// The value or the error, if it comes with no fetch.
async fn without_fetch(slot: &Arc<Slot>) -> Option<Result<Arc<Envelope>>> {
    // A small value rides in the reply that is on its way anyway.
    if slot.is_subscribed() {
        slot.finished().await;
    }
    slot.known()
}

/// The object's value, by a fetch that all who wait for it share. A failed one is not remembered.
pub async fn value(slot: &Arc<Slot>, transport: Option<&str>) -> Result<Arc<Envelope>> {
    if let Some(known) = without_fetch(slot).await {
        return known;
    }
    let (own, transport) = (slot.clone(), transport.map(str::to_owned));
    let fetch = async move { sources::obtain(&own, transport.as_deref()).await };
    slot.share_fetch(fetch.boxed()).await
}
