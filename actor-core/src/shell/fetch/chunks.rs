//! Fetching a large object from another node as one of many: in chunks, from whom its keeper names.
//!
//! Each chunk is an object of its own, so it arrives exact or not at all. It is copied into the
//! landing, and kept in host memory for those who come later.

use std::sync::Arc;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesOrdered;
use stayput_gpu_objects::{Device, Landing, ProcessId, Tensor, budget};
use stayput_transports::link::Peer;
use tokio::task::block_in_place;

use super::incoming::Incoming;
use super::relay::Relay;
use crate::proto::request::{Chunk, Company, GiveRelay, Join, Joined};
use crate::shell::ask::Asked;
use crate::shell::slot::Slot;
use crate::{Error, Result};

/// An object of fewer chunks is over before a chain of nodes would pay.
const BROADCAST_FROM_CHUNKS: u64 = 8;
/// Enough to keep a link busy between one chunk and the next.
const CHUNKS_AT_ONCE: usize = 3;

/// Closes the relay when the fetch ends, however it does.
pub(super) struct Relaying(pub Arc<Relay>);

impl Drop for Relaying {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Incoming {
    /// Lands what has not been mapped. This must run on the transfer threads.
    pub async fn land(&mut self, landing: &mut Landing) -> Result<()> {
        let len_bytes = landing.manifest().lens_bytes().map(|len| len as u64).sum::<u64>();
        let chunk_bytes = self.slot.runtime.chunk_bytes;
        let is_large = len_bytes >= BROADCAST_FROM_CHUNKS * chunk_bytes as u64
            && budget::has_room(Device::CPU, 2 * len_bytes);
        if !is_large || !self.must_copy_all(landing).await? {
            return self.land_directly(landing).await;
        }
        // Before the keeper can send anyone here.
        let (relay, slot) = (Relay::empty(landing.manifest(), chunk_bytes), self.slot.clone());
        slot.set_relay(&relay);
        self.relaying = Some(Relaying(relay.clone()));

        let mut source = match self.join(None).await? {
            Joined::Source(source) => source,
            Joined::Alone => {
                let mut company = slot.runtime.ask(&slot.keeper, Company { fetch: self.lease.id });
                tokio::select! {
                    biased;
                    landed = self.land_directly(landing) => return landed,
                    Ok(()) = company.reply() => slot.keeper.clone(),
                }
            }
            Joined::Apart => return self.land_directly(landing).await,
        };
        let kinds: Vec<_> = landing.manifest().kinds().map(str::to_owned).collect();
        block_in_place(|| kinds.iter().try_for_each(|kind| landing.targets(kind).map(drop)))?;
        self.is_in_chunks = true;
        while let Err(error) = self.land_from(&source, &relay, landing).await {
            if source.id == slot.keeper.id {
                return Err(error);
            }
            source = match self.join(Some(source.id)).await? {
                Joined::Source(source) => source,
                Joined::Alone | Joined::Apart => slot.keeper.clone(),
            };
        }
        Ok(())
    }

    async fn join(&self, failed: Option<ProcessId>) -> Result<Joined> {
        let Slot { runtime, keeper, .. } = &*self.slot;
        let join = Join { fetch: self.lease.id, node: runtime.context.node.clone(), failed };
        runtime.ask(keeper, join).reply().await
    }

    async fn land_from(
        &self,
        source: &Arc<Peer>,
        relay: &Relay,
        landing: &mut Landing,
    ) -> Result<()> {
        let Slot { runtime, object, .. } = &*self.slot;
        let theirs = runtime.ask(source, GiveRelay { object: *object }).one_ref().await?;

        let (mut missing, mut under_way) = (relay.missing().into_iter(), FuturesOrdered::new());
        loop {
            for index in missing.by_ref().take(CHUNKS_AT_ONCE - under_way.len()) {
                let asked = runtime.ask(source, Chunk { relay: theirs.object, index });
                under_way.push_back(fetch_chunk(asked, index, self.forced_transport()));
            }
            let Some((index, pieces)) = under_way.next().await.transpose()? else { return Ok(()) };
            if !pieces.iter().map(Tensor::len_bytes).eq(relay.pieces(index).map(|it| it.1.len())) {
                let cause = "its chunks are of another size".into();
                return Err(Error::Lost { object: *object, keeper: source.name.clone(), cause });
            }
            let keep = |(piece, (region, range)): (&Tensor, (usize, std::ops::Range<usize>))| {
                let piece = piece.to_device(Device::CPU)?;
                landing.write(region, range.start, piece.as_bytes()?).map(|()| piece)
            };
            let kept = block_in_place(|| {
                pieces.iter().zip(relay.pieces(index)).map(keep).collect::<Result<_, _>>()
            });
            relay.add(index, kept?);
        }
    }
}

/// The recursion is boxed here.
fn fetch_chunk(
    asked: Asked<Chunk>,
    index: usize,
    transport: Option<String>,
) -> BoxFuture<'static, Result<(usize, Vec<Tensor>)>> {
    Box::pin(async move {
        let chunk = asked.one_ref().await?;
        Ok((index, super::value(&chunk, transport.as_deref()).await?.decode()?))
    })
}
