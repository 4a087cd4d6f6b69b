//! The producer's side of fetches: leases, descriptions and sends.
//!
//! Invariants:
//! 1. A lease pins its object's memory until the consumer closes it or is dead.
//! 2. Memory that a consumer maps is pinned by a hold of its own, one for each region, so keeping
//!    one tensor pins one tensor.
//! 3. Every described transfer is released once, after its send has stopped.

use std::sync::Arc;
use std::time::Duration;

use stayput_gpu_objects::{
    Device, Envelope, Manifest, ObjectId, ProcessId, Region, Stored, budget,
};
use stayput_transports::link::Peer;
use stayput_transports::{Path, TransferId};
use tokio_util::task::AbortOnDropHandle;

use super::holds::Outgoing;
use super::{Command, System};
use crate::Result;
use crate::chaos::Point;
use crate::error::bounded;
use crate::request::{
    Asker, Describe, Fetch, Fetched, Offer, Prepare, Request, RequestId, Route, Transmit,
};
use crate::slot::Slot;

/// One consumer's fetch.
pub(super) struct Served {
    pub object: ObjectId,
    /// The consumer's guesses, until the object is finished.
    routes: Vec<Route>,
    pub regions: Vec<Region>,
    /// The latest transfer for each kind of device.
    transfers: Vec<(String, Arc<Described>, Option<AbortOnDropHandle<()>>)>,
}

struct Described {
    path: Path,
    id: TransferId,
    sources: Vec<Region>,
}

impl Drop for Described {
    fn drop(&mut self) {
        self.path.release(self.id);
    }
}

impl Served {
    /// Whether the consumer reads the memory through a mapping of its own.
    pub fn is_mapped(&self) -> bool {
        self.transfers.iter().any(|(_, described, _)| described.path.can_map())
    }
}

impl System {
    pub(super) fn open_fetch(&mut self, Fetch { object, routes }: Fetch, asker: Asker<Fetch>) {
        let served = Served { object, routes, regions: Vec::new(), transfers: Vec::new() };
        self.fetches.insert((asker.peer.id, asker.id), served);
        self.await_object(object, asker.peer.id, Some(asker.id));
    }

    pub(super) fn describe_again(&mut self, request: Describe, asker: Asker<Describe>) {
        let mut outgoing = Vec::new();
        let offer = self.offer(asker.peer.id, request.fetch, request.route, &mut outgoing);
        self.reply_with(asker, offer, outgoing);
    }

    pub(super) fn prepare(&mut self, Prepare { fetch, transfer }: Prepare, asker: Asker<Prepare>) {
        self.start_work(asker, fetch, transfer, move |described| async move {
            described.path.prepare(transfer, &described.sources).await
        })
    }

    pub(super) fn transmit(&mut self, request: Transmit, asker: Asker<Transmit>) {
        let Transmit { fetch, transfer } = request;
        self.start_work(asker, fetch, transfer, move |described| async move {
            described.path.send(transfer, &described.sources).await
        })
    }

    /// Answers a fetch whose object is finished.
    pub(super) fn lease(&mut self, to: &Arc<Peer>, fetch: RequestId, value: Result<Arc<Envelope>>) {
        let asker = Asker::<Fetch>::new(to.clone(), fetch);
        let envelope = match value {
            Ok(envelope) if envelope.as_moved().is_some() => {
                return self.reply_with(asker, Fetched::Moved, self.refs_in(&envelope));
            }
            Ok(envelope) if to.id == self.runtime.me.id => {
                return self.answer(fetch, Ok((Fetch::wrap(Fetched::Here(envelope)), Vec::new())));
            }
            Ok(envelope) => envelope,
            Err(error) => return self.refuse(asker, error),
        };
        self.runtime.traps.pass(Point::Lease);
        let (manifest, regions) = Manifest::of(&envelope);
        let served = self.fetches.get_mut(&(to.id, fetch)).expect("a closed fetch does not wait");
        served.regions = regions;
        let routes = std::mem::take(&mut served.routes);
        let for_many = manifest.kinds().any(|kind| kind != Device::CPU.kind())
            && self
                .runtime
                .courier
                .groups()
                .could_broadcast(to.id, self.ledger.holders(served.object));

        let mut outgoing = self.refs_in(&envelope);
        let refs = outgoing.len();
        let offer = |route: Route| {
            let wanted = manifest.kinds().any(|kind| kind == route.kind);
            wanted.then(|| self.offer(to.id, fetch, route, &mut outgoing))
        };
        let offers = routes.into_iter().map(offer).collect();
        let published_on = envelope.published_on.clone();
        let leased = Fetched::Leased { manifest, refs, offers, for_many, published_on };
        self.reply_with(asker, leased, outgoing);
    }

    /// Describes one kind of a leased object's tensors, and adds a hold for each if they are mapped.
    fn offer(
        &mut self,
        consumer: ProcessId,
        fetch: RequestId,
        route: Route,
        outgoing: &mut Vec<Outgoing>,
    ) -> Offer {
        let before = outgoing.len();
        let map = route.map;
        let described =
            self.describe(consumer, fetch, route).and_then(|(described, description)| {
                if map && !described.sources.first().is_some_and(|it| budget::is_tight(it.device()))
                {
                    outgoing.extend(self.hold_views(consumer, &described.sources)?);
                }
                Ok((
                    description,
                    described.sources.iter().any(|source| source.borrowed().is_some()),
                ))
            });
        let forwarded = matches!(described, Ok((_, true)));
        let description = described.map(|(description, _)| description).map_err(bounded);
        if self.runtime.traps.is_armed() {
            self.later(Duration::ZERO, Command::Pass(Point::Serve));
        }
        Offer { description, refs: outgoing.len() - before, forwarded }
    }

    fn describe(
        &mut self,
        consumer: ProcessId,
        fetch: RequestId,
        route: Route,
    ) -> Result<(Arc<Described>, Vec<u8>), String> {
        let served = self.fetches.get_mut(&(consumer, fetch)).ok_or("the fetch is closed")?;
        served.transfers.retain(|(kind, ..)| *kind != route.kind);
        let path = self.runtime.courier.path_to(consumer, &route.transport)?;
        let sources = Manifest::sources(&served.regions, &route.kind);
        // Made first, so that a description that fails halfway, or is too long, is released too.
        let described = Arc::new(Described { path, id: route.transfer, sources });
        self.runtime.traps.check(Point::Describe)?;
        let description = described.path.describe(route.transfer, &described.sources)?;
        served.transfers.push((route.kind, described.clone(), None));
        Ok((described, description))
    }

    /// Invariant 2. A view of a third process's memory needs a hold in that process's ledger.
    fn hold_views(
        &mut self,
        consumer: ProcessId,
        sources: &[Region],
    ) -> Result<Vec<Outgoing>, String> {
        let borrowed = |source: &Region| {
            source.borrowed().map(|hold| Slot::of(hold, &self.runtime)).transpose()
        };
        let borrowed: Vec<_> =
            sources.iter().map(borrowed).collect::<Result<_>>().map_err(|e| e.to_string())?;
        let hold = |(source, borrowed): (&Region, Option<Arc<Slot>>)| {
            borrowed.map(Outgoing::Lent).unwrap_or_else(|| {
                let view = self.runtime.own_object_id();
                self.ledger.handle_birth(view, consumer);
                self.store.insert(view, Stored::View(source.clone()));
                Outgoing::Granted(view)
            })
        };
        Ok(sources.iter().zip(borrowed).map(hold).collect())
    }

    /// Starts the producer's part of a described transfer. Closing the fetch stops it.
    fn start_work<T, F: Future<Output = Result<T, String>> + Send + 'static>(
        &mut self,
        asker: Asker<impl Request<Reply = Result<T, String>>>,
        fetch: RequestId,
        transfer: TransferId,
        work: impl FnOnce(Arc<Described>) -> F,
    ) {
        let key = (asker.peer.id, fetch);
        let Some(mut served) = self.fetches.remove(&key) else { return };
        if let Some((_, described, working)) =
            served.transfers.iter_mut().find(|each| each.1.id == transfer)
        {
            *working = self.reply_later(asker, work(described.clone()));
        }
        self.fetches.insert(key, served);
    }

    pub(super) fn close_fetch(&mut self, consumer: ProcessId, fetch: RequestId, landed: bool) {
        let Some(served) = self.fetches.remove(&(consumer, fetch)) else { return };
        self.runtime.traps.pass(Point::Close);
        self.waiters.remove(&(served.object, consumer, Some(fetch)));
        self.leave_broadcast(served.object, consumer);
        for (kind, described, _) in served.transfers.iter().filter(|_| landed) {
            if kind == Device::CPU.kind() && described.path.can_map() {
                self.mapped_by.entry(consumer).or_insert_with(|| described.path.clone());
            }
            let len_bytes = described.sources.iter().map(|source| source.len_bytes() as u64).sum();
            self.runtime.courier.count(&described.path, len_bytes, 0);
        }
    }
}
