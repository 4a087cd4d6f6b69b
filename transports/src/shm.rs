//! The `shm` transport: the consumer maps the producer's host arenas read-only, and copies nothing.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::host::{Arena, ArenaId, View};
use stayput_gpu_objects::{BoxError, Device, Hold, ProcessId, Region, RegionMut};

use crate::descriptors::{Exchange, Shareable};
use crate::transport::{Mapper, decode_description, encode_description};
use crate::{Remote, Transfer, Transport, TransportSpec};

const NAME: &str = "shm";
/// How much is copied before other transfers get a turn.
const TURN_BYTES: usize = 16 << 20;

pub(crate) const SPEC: TransportSpec =
    TransportSpec::mapping(NAME, |_| Ok(Arc::new(Shm(Exchange::start()?))))
        .rank(100)
        .carries(|source, target| source == Device::CPU.kind() && target == source);

struct Shm(Exchange<Arena>);

#[derive(Serialize, Deserialize)]
struct Place {
    arena: ArenaId,
    offset_bytes: usize,
    /// Whether the arena is the producer's own, not one that it forwards a view of.
    owned: bool,
}

impl Shareable for Arena {
    fn file(&self) -> Result<BorrowedFd<'_>, BoxError> {
        Ok(self.file_for_readers()?)
    }

    fn watch(&self) -> Option<tokio::sync::watch::Receiver<()>> {
        None
    }

    fn let_go(self: Arc<Self>) {
        self.expect_owners_end();
    }
}

impl Shm {
    async fn arena(&self, transfer: &Transfer, place: &Place) -> Result<Arc<Arena>, BoxError> {
        let open = |file| Ok(Arena::open(place.arena, file)?);
        self.0.arena(transfer.remote(), place.arena, place.owned, open).await
    }
}

#[allow(unsafe_code)]
fn view(
    arena: Arc<Arena>,
    place: &Place,
    len_bytes: usize,
    hold: Option<Hold>,
) -> Result<Region, BoxError> {
    // SAFETY: the owner writes to storage only when nothing else holds it. A view that outlives the
    // transfer has a hold in the owner's ledger; one that does not is covered by the transfer.
    // If the owner is told that this process is dead, it keeps both until the kernel agrees.
    let view = unsafe { View::new(arena.clone(), place.offset_bytes, len_bytes, hold)? };
    // A forwarder's own view has kept its bytes. Nothing has kept the owner's.
    if place.owned && arena.is_orphan() {
        return Err("the producer has ended".into());
    }
    Ok(Region::from_view(view))
}

#[async_trait]
impl Transport for Shm {
    fn contact(&self) -> Vec<u8> {
        self.0.contact()
    }

    async fn probe(&self, producer: &Remote) -> Result<(), BoxError> {
        self.0.probe(producer).await
    }

    fn describe(&self, _: &Transfer, sources: &[Region]) -> Result<Vec<u8>, BoxError> {
        let place = |source: &Region| {
            let (arena, offset_bytes) = source.place().ok_or("a source is not in a host arena")?;
            self.0.offer(arena.id(), arena);
            Ok(Place { arena: arena.id(), offset_bytes, owned: source.borrowed().is_none() })
        };
        encode_description(NAME, &sources.iter().map(place).collect::<Result<Vec<_>, BoxError>>()?)
    }

    async fn receive(
        &self,
        transfer: &Transfer,
        description: &[u8],
        targets: &mut [RegionMut],
    ) -> Result<(), BoxError> {
        let places: Vec<Place> = decode_description(NAME, description, targets.len())?;
        for (place, target) in places.iter().zip(targets) {
            let source = view(self.arena(transfer, place).await?, place, target.len_bytes(), None)?;
            let bytes = source.as_host().expect("a view is host memory");
            for (turn, chunk) in bytes.chunks(TURN_BYTES).enumerate() {
                target.write(turn * TURN_BYTES, chunk)?;
                transfer.report_progress();
                tokio::task::yield_now().await;
            }
        }
        Ok(())
    }

    fn forget(&self, process: ProcessId) {
        self.0.forget(process);
        // The owner of an arena that was only forwarded here has no connection to hang up.
        self.0.mapped().iter().for_each(Arena::check_owner);
    }
}

#[async_trait]
impl Mapper for Shm {
    async fn map(
        &self,
        transfer: &Transfer,
        description: &[u8],
        sources: Vec<(usize, Hold)>,
    ) -> Result<Vec<Region>, BoxError> {
        let places: Vec<Place> = decode_description(NAME, description, sources.len())?;
        let mut views = Vec::with_capacity(places.len());
        for (place, (len_bytes, hold)) in places.iter().zip(sources) {
            views.push(view(self.arena(transfer, place).await?, place, len_bytes, Some(hold))?);
        }
        Ok(views)
    }
}
