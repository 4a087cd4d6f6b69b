//! The producer's side of fetches: the transports' work around each [lease](crate::proto::leases).

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::{Device, Envelope, Manifest, ObjectId, ProcessId, Region, budget};
use stayput_transports::{Path, TransferId, TransportError};
use tokio::sync::oneshot;

use super::command::{Command, Timer};
use super::exchange::{Exchange, Outgoing};
use super::runtime::Runtime;
use super::slot::Slot;
use crate::Result;
use crate::proto::error::bounded;
use crate::proto::faults::Point;
use crate::proto::leases::{Action, FetchId, Leases, Transfer};
use crate::proto::message::Pushed;
use crate::proto::objects::Value;
use crate::proto::request::{Asker, Fetch, Fetched, Offer, Request, Route};

#[derive(Default)]
pub struct Producer {
    pub leases: Leases<Work>,
    /// How each consumer that has mapped this process's host memory did so.
    mapped_by: FxHashMap<ProcessId, Path>,
}

pub struct Work {
    described: Arc<Described>,
    /// Dropping it stops the producer's part, which keeps `described` until then.
    running: Option<oneshot::Receiver<()>>,
}

pub struct Described {
    pub path: Path,
    pub id: TransferId,
    pub sources: Vec<Region>,
}

impl Drop for Described {
    fn drop(&mut self) {
        self.path.release(self.id);
    }
}

/// Runs a transport's work on the transfer threads, and replies with its result. Dropping what
/// this gives stops that.
fn start_reply<T, R: Request<Reply = Result<T, TransportError>>>(
    runtime: &Runtime,
    to: Asker<R>,
    work: impl Future<Output = Result<T, TransportError>> + Send + 'static,
) -> Option<oneshot::Receiver<()>> {
    let replier = runtime.clone();
    let reply = move |result: R::Reply| replier.reply(to, Ok(result.map_err(bounded)), Vec::new());
    match runtime.transports.threads() {
        Ok(threads) => Some(runtime.start(threads, async { reply(work.await) })),
        Err(cause) => {
            reply(Err(cause));
            None
        }
    }
}

/// Likewise, for work that no fetch can stop.
pub fn reply_later<T, R: Request<Reply = Result<T, TransportError>>>(
    runtime: &Runtime,
    to: Asker<R>,
    work: impl Future<Output = Result<T, TransportError>> + Send + 'static,
) {
    if let Some(running) = start_reply(runtime, to, work) {
        runtime.spawn(async { drop(running.await) });
    }
}

impl Producer {
    /// Answers a fetch whose object is finished.
    pub fn lease(&mut self, exchange: &mut Exchange, fetch @ (to, id): FetchId, value: Value) {
        let Some(peer) = exchange.peers.live(to).cloned() else { return };
        let asker = Asker::<Fetch>::new(peer, id);
        let envelope = match value {
            Ok(envelope) if envelope.as_moved().is_some() => {
                return exchange.reply_with(asker, Fetched::Moved, exchange.refs_in(&envelope));
            }
            Ok(envelope) if to == exchange.runtime.me.id => {
                let here = Fetch::wrap(Fetched::Here(envelope));
                return exchange.take_answer(id, Ok((here, Vec::new())));
            }
            Ok(envelope) => envelope,
            Err(error) => return exchange.refuse(asker, error),
        };
        exchange.runtime.traps.pass(Point::Lease);
        let (manifest, regions) = Manifest::of(&envelope);
        let (object, routes) = self.leases.handle_value(fetch, regions);
        let holders = exchange.objects.ledger().holders(object);
        let for_many = manifest.kinds().any(|kind| kind != Device::CPU.kind())
            && exchange.runtime.transports.groups().could_broadcast(to, holders);

        let mut outgoing = exchange.refs_in(&envelope);
        let refs = outgoing.len();
        let offer = |route: Route| {
            let wanted = manifest.kinds().any(|kind| kind == route.kind);
            wanted.then(|| self.offer(exchange, fetch, route, &mut outgoing))
        };
        let offers = routes.into_iter().map(offer).collect();
        let published_on = envelope.published_on.clone();
        let leased = Fetched::Leased { manifest, refs, offers, for_many, published_on };
        exchange.reply_with(asker, leased, outgoing);
    }

    /// Describes one kind of a leased object's tensors, and adds a hold for each if they are mapped.
    pub fn offer(
        &mut self,
        exchange: &mut Exchange,
        fetch: FetchId,
        route: Route,
        outgoing: &mut Vec<Outgoing>,
    ) -> Offer {
        let (before, map, mut forwarded) = (outgoing.len(), route.map, false);
        let description =
            self.describe(&exchange.runtime, fetch, route).map(|(it, description)| {
                if map && !it.sources.first().is_some_and(|first| budget::is_tight(first.device()))
                {
                    outgoing.extend(it.sources.iter().map(|it| hold_view(exchange, fetch.0, it)));
                }
                forwarded = it.sources.iter().any(|source| source.borrowed().is_some());
                description
            });
        if exchange.runtime.traps.is_armed() {
            exchange.after(Duration::ZERO, Timer::Pass(Point::Serve));
        }
        Offer {
            description: description.map_err(bounded),
            refs: outgoing.len() - before,
            forwarded,
        }
    }

    fn describe(
        &mut self,
        runtime: &Runtime,
        fetch: FetchId,
        Route { kind, transport, transfer, .. }: Route,
    ) -> Result<(Arc<Described>, Vec<u8>), TransportError> {
        let sources = self.leases.handle_route(fetch, &kind).ok_or("the fetch is closed")?;
        let is_foreign = |hold| Slot::of(hold, runtime).err();
        if let Some(error) = sources.iter().filter_map(Region::borrowed).find_map(is_foreign) {
            return Err(error.to_string().into());
        }
        let path = runtime.transports.path_to(fetch.0, &transport)?;
        // Made first, so that a description that fails halfway, or is too long, is released too.
        let described = Arc::new(Described { path, id: transfer, sources });
        runtime.traps.check(Point::Describe)?;
        let description = described.path.describe(transfer, &described.sources)?;
        let (is_mapped, work) =
            (described.path.can_map(), Work { described: described.clone(), running: None });
        self.leases.handle_transfer(fetch, Transfer { kind, is_mapped, work });
        Ok((described, description))
    }

    /// Starts the producer's part of a described transfer. Closing the fetch stops it.
    pub fn start_work<T, F: Future<Output = Result<T, TransportError>> + Send + 'static>(
        &mut self,
        runtime: &Runtime,
        (fetch, transfer): (FetchId, TransferId),
        asker: Asker<impl Request<Reply = Result<T, TransportError>>>,
        part: impl FnOnce(Arc<Described>) -> F,
    ) {
        if let Some(work) = self.leases.transfers(fetch).find(|it| it.described.id == transfer) {
            work.running = start_reply(runtime, asker, part(work.described.clone()));
        }
    }

    /// It gives the fetch's object, unless that was closed before.
    pub fn close(&mut self, runtime: &Runtime, fetch: FetchId, landed: bool) -> Option<ObjectId> {
        let (object, transfers) = self.leases.handle_close(fetch)?;
        runtime.traps.pass(Point::Close);
        for Transfer { kind, is_mapped, work } in transfers.iter().filter(|_| landed) {
            let Described { path, sources, .. } = &*work.described;
            if kind == Device::CPU.kind() && *is_mapped {
                self.mapped_by.entry(fetch.0).or_insert_with(|| path.clone());
            }
            runtime.transports.count(path, sources.iter().map(|it| it.len_bytes() as u64).sum(), 0);
        }
        Some(object)
    }

    /// Where a group's tensor lies, if its receiver is known to map this process's memory.
    pub fn push(&self, runtime: &Runtime, to: ProcessId, envelope: &Envelope) -> Option<Pushed> {
        let path = self.mapped_by.get(&to)?;
        let (manifest, regions) = Manifest::of(envelope);
        let [source] = &Manifest::sources(&regions, Device::CPU.kind())[..] else { return None };
        // A third process's memory can be trusted only after the checks of a fetch.
        if source.borrowed().is_some() {
            return None;
        }
        let transfer = runtime.transports.next_transfer();
        let description = path.describe(transfer, std::slice::from_ref(source));
        path.release(transfer);
        runtime.transports.count(path, source.len_bytes() as u64, 0);
        Some(Pushed::Place {
            manifest: Box::new(manifest),
            transport: path.name().into(),
            description: description.ok()?,
        })
    }

    /// Keeps what `reader` may have mapped for as long as it runs. This must come before the ledger
    /// lets go of its holds.
    pub fn quarantine(&mut self, exchange: &Exchange, reader: ProcessId) {
        self.mapped_by.remove(&reader);
        let (name, viewed) = (exchange.peers.name(reader), exchange.objects.viewed_by(reader));
        self.leases.handle_death(reader, name, viewed);
        while let Some(Action::AwaitEnd(reader)) = self.leases.poll_action() {
            let runtime = exchange.runtime.clone();
            match runtime.end_of(reader) {
                None => self.leases.handle_end(reader),
                Some(end) => exchange.runtime.spawn(async move {
                    end.await;
                    runtime.submit(Command::ReaderEnded(reader));
                }),
            }
        }
    }

    /// The lane is ending, and this process may run on. What others may map is never freed.
    pub fn leave_to_readers(&mut self, exchange: &mut Exchange) {
        if exchange.runtime.local.is_none() {
            exchange.objects.leak();
            return std::mem::forget(std::mem::take(&mut self.leases));
        }
        // Its own cluster's workers are gone, but a child of one may not be.
        let others = exchange.peers.all_live().filter(|peer| peer.id != exchange.runtime.me.id);
        others.for_each(|reader| self.quarantine(exchange, reader.id));
        self.leases.quarantined().for_each(|(_, regions)| std::mem::forget(regions.clone()));
    }
}

/// A view of a third process's memory needs a hold in that process's ledger.
fn hold_view(exchange: &mut Exchange, consumer: ProcessId, source: &Region) -> Outgoing {
    if let Some(hold) = source.borrowed() {
        return Outgoing::Lent(exchange.slot_of(hold));
    }
    let view = exchange.runtime.own_object_id();
    exchange.objects.handle_view(view, consumer, source.clone());
    Outgoing::Granted(view)
}
