//! The `cuda-ipc` transport: the consumer maps the producer's GPU arenas read-only.
//!
//! On one GPU that is all, and the consumer has views. Between two, it copies from the mapping,
//! which needs peer access; without it the mapping fails, and the next transport is used.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::cuda::{self, ArenaInfo, CudaArena};
use stayput_gpu_objects::{BoxError, Device, Hold, ProcessId, Region, RegionMut};
use tokio::sync::watch;
use tokio::task::{block_in_place, yield_now};

use crate::descriptors::{Exchange, Shareable};
use crate::transport::{Mapper, decode_description, encode_description};
use crate::{Remote, Setup, Transfer, Transport, TransportSpec};

const NAME: &str = "cuda-ipc";

pub(crate) const SPEC: TransportSpec = TransportSpec::mapping(NAME, CudaIpc::start)
    .rank(100)
    .carries(|source, target| source == cuda::KIND && target == source);

struct CudaIpc(Exchange<CudaArena>);

#[derive(Serialize, Deserialize)]
struct Place {
    arena: ArenaInfo,
    offset_bytes: usize,
    /// Whether the arena is the producer's own, not one that it forwards a view of.
    owned: bool,
    /// Whether other GPUs view it too, instead of copying it.
    is_resident: bool,
}

impl Shareable for CudaArena {
    fn file(&self) -> Result<BorrowedFd<'_>, BoxError> {
        self.file()
    }

    fn watch(&self) -> Option<watch::Receiver<()>> {
        Some(self.watch())
    }
}

impl CudaIpc {
    fn start(_: &Setup) -> Result<Arc<dyn Mapper>, BoxError> {
        // A process that was given no GPU may still have made tensors on one.
        Device::discover(cuda::KIND)?;
        Ok(Arc::new(Self(Exchange::start()?)))
    }

    /// Each view, and whether it is kept: it is on this process's GPU, or resident on its own. Only
    /// such a view keeps its hold.
    async fn views(
        &self,
        transfer: &Transfer,
        description: &[u8],
        sources: Vec<(usize, Option<Hold>)>,
    ) -> Result<Vec<(Region, bool)>, BoxError> {
        let places: Vec<Place> = decode_description(NAME, description, sources.len())?;
        let (device, mut views) = (Device::current(), Vec::with_capacity(places.len()));
        for (place, (len_bytes, hold)) in places.into_iter().zip(sources) {
            let open = |file| block_in_place(|| CudaArena::import(device, place.arena, file));
            let arena =
                self.0.arena(transfer.remote(), place.arena.id(), place.owned, open).await?;
            let (range, is_local) = (
                place.offset_bytes..place.offset_bytes.saturating_add(len_bytes),
                arena.is_local() || place.is_resident,
            );
            views.push((cuda::view(device, arena, range, hold.filter(|_| is_local))?, is_local));
        }
        Ok(views)
    }
}

#[async_trait]
impl Transport for CudaIpc {
    fn contact(&self) -> Vec<u8> {
        self.0.contact()
    }

    async fn probe(&self, producer: &Remote) -> Result<(), BoxError> {
        self.0.probe(producer).await
    }

    fn describe(&self, _: &Transfer, sources: &[Region]) -> Result<Vec<u8>, BoxError> {
        let place = |source: &Region| {
            let (arena, offset_bytes) =
                cuda::place(source).ok_or("a source is not in a GPU arena")?;
            self.0.offer(arena.info().id(), arena);
            let (owned, is_resident) = (source.borrowed().is_none(), source.is_resident());
            Ok(Place { arena: arena.info(), offset_bytes, owned, is_resident })
        };
        encode_description(NAME, &sources.iter().map(place).collect::<Result<Vec<_>, BoxError>>()?)
    }

    async fn receive(
        &self,
        transfer: &Transfer,
        description: &[u8],
        targets: &mut [RegionMut],
    ) -> Result<(), BoxError> {
        let sources = targets.iter().map(|target| (target.len_bytes(), None)).collect();
        let views = self.views(transfer, description, sources).await?;
        let views: Vec<_> = views.into_iter().map(|(view, _)| view).collect();
        block_in_place(|| cuda::copy_all(&views, targets))?;
        transfer.report_progress();
        Ok(())
    }

    fn forget(&self, process: ProcessId) {
        self.0.forget(process);
    }
}

#[async_trait]
impl Mapper for CudaIpc {
    async fn map(
        &self,
        transfer: &Transfer,
        description: &[u8],
        sources: Vec<(usize, Hold)>,
    ) -> Result<Vec<Region>, BoxError> {
        let sources =
            sources.into_iter().map(|(len_bytes, hold)| (len_bytes, Some(hold))).collect();
        let views = self.views(transfer, description, sources).await?;
        let on_peers: Vec<_> =
            views.iter().filter(|(_, is_local)| !is_local).map(|(view, _)| view.clone()).collect();
        let mut copies = Vec::new().into_iter();
        if !on_peers.is_empty() {
            yield_now().await;
            copies = block_in_place(|| cuda::own_copies(&on_peers))?.into_iter();
        }
        Ok(views
            .into_iter()
            .filter_map(|(view, is_local)| if is_local { Some(view) } else { copies.next() })
            .collect())
    }
}
