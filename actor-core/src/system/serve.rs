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
use stayput_scheduler::DeathCause;
use stayput_transports::link::{Peer, Urgency};
use stayput_transports::{Path, TransferId};
use tokio_util::task::AbortOnDropHandle;

use super::holds::Outgoing;
use super::{Answer, Command, System};
use crate::Result;
use crate::chaos::Point;
use crate::error::bounded;
use crate::protocol::{Message, Offer, Request, RequestId, Response, Route};
use crate::slot::Slot;
use crate::stream::Receipt;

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
    pub(super) fn serve(
        &mut self,
        from: &Arc<Peer>,
        id: RequestId,
        request: Request,
        mut refs: Vec<Arc<Slot>>,
    ) {
        match request {
            Request::Fetch { object, routes } => {
                let served = Served { object, routes, regions: Vec::new(), transfers: Vec::new() };
                self.fetches.insert((from.id, id), served);
                self.await_object(object, from.id, Some(id));
            }
            Request::Describe { fetch, route } => {
                let mut outgoing = Vec::new();
                let offer = self.offer(from.id, fetch, route, &mut outgoing);
                self.respond(from, id, Ok(Response::Described(offer)), outgoing);
            }
            Request::Prepare { fetch, transfer } => {
                self.start_work(from, id, fetch, transfer, move |described| async move {
                    described.path.prepare(transfer, &described.sources).await
                })
            }
            Request::Send { fetch, transfer } => {
                self.start_work(from, id, fetch, transfer, move |described| async move {
                    described.path.send(transfer, &described.sources).await.map(|()| Vec::new())
                })
            }
            Request::Probe { transport, is_asked, contact } => {
                let (runtime, consumer) = (self.runtime.clone(), from.id);
                let probe = async move {
                    runtime.courier.answer_probe(consumer, &transport, is_asked, contact).await
                };
                self.respond_later(from, id, probe).map(AbortOnDropHandle::detach);
            }
            Request::Check(transport) => {
                let runtime = self.runtime.clone();
                let check =
                    async move { runtime.courier.check(&transport).await.map(|()| Vec::new()) };
                self.respond_later(from, id, check).map(AbortOnDropHandle::detach);
            }
            Request::Derive { object, .. } if !self.ledger.keeps(object) => {
                let error = self.lost(object, "its last holder has gone");
                self.respond_with_ref(from, id, Err(error));
            }
            Request::Derive { object, service } => {
                let (object, runtime, to) =
                    (self.hold_own(object), self.runtime.clone(), from.clone());
                let Some(service) = service else {
                    return self.respond_with_ref(from, id, Ok(object));
                };
                tokio::spawn(async move {
                    let result = crate::service::run(object, service).await;
                    runtime.submit(Command::Derived { to, id, result });
                });
            }
            Request::Form(formation) => self.form_group(from, id, *formation),
            Request::Leave(group) => {
                self.runtime.courier.groups().destroy(group);
                self.respond(from, id, Ok(Response::Pong), Vec::new());
            }
            Request::Attach { actor, interface } => self.attach(from, id, actor, &interface),
            Request::Detach(actor) => {
                self.detach(actor);
                self.respond(from, id, Ok(Response::Pong), Vec::new());
            }
            Request::Kill(actor) => {
                self.end_packed(actor, DeathCause::Killed);
                self.respond(from, id, Ok(Response::Pong), Vec::new());
            }
            Request::Stop(actor) => self.stop_on_request(from, id, actor),
            Request::Outlive(actor) => {
                let token = self.token_of(actor);
                self.report_end(from, id, token);
            }
            Request::Group => {
                let group = self.runtime.courier.groups().default_group();
                let response =
                    group.map_or(Response::Ended, |group| Response::Formed(group.0, group.1));
                self.respond(from, id, Ok(response), Vec::new());
            }
            Request::Pin { object, guardian } => {
                let _ = self.meet(&guardian);
                self.ledger.handle_pin(object, guardian.id);
                self.respond(from, id, Ok(Response::Pong), Vec::new());
            }
            Request::Replicate => {
                let (object, runtime, to) = (refs.remove(0), self.runtime.clone(), from.clone());
                tokio::spawn(async move {
                    let value = crate::fetch::value(&object, None).await;
                    let result = value.map(|value| Slot::publish_shared(&runtime, Ok(value)));
                    runtime.submit(Command::Derived { to, id, result });
                });
            }
            Request::Join { fetch, node, failed } => self.join(from, id, fetch, node, failed),
            Request::Company(fetch) => self.await_company(from, id, fetch),
            Request::Relay(object) => self.give_relay(from, id, object),
            Request::Chunk { relay, index } => self.give_chunk(from, id, relay, index),
            Request::Yield { stream, inline } => {
                let receipt = Receipt { to: from.clone(), id };
                self.runtime.take_item(stream, refs.remove(0), inline, receipt);
            }
            Request::Copy(object) => self.give_copy(from, id, object),
            Request::Rebuild { object, lost } => self.rebuild(from, id, object, lost),
            Request::Trap(point, effect) => {
                self.runtime.traps.set(point, effect);
                self.respond(from, id, Ok(Response::Pong), Vec::new());
            }
            Request::Impair { from: sender, impairment, duration } => {
                self.mesh.impair(sender, impairment, duration);
                self.respond(from, id, Ok(Response::Pong), Vec::new());
            }
            Request::Inspect(wanted) => {
                let inspection = Box::new(self.inspect(&wanted));
                self.respond(from, id, Ok(Response::Inspection(inspection)), Vec::new());
            }
            Request::Ping => self.respond(from, id, Ok(Response::Pong), Vec::new()),
            Request::ForcedTransport => {
                let name = self.runtime.forced_transport.clone();
                self.respond(from, id, Ok(Response::ForcedTransport(name)), Vec::new())
            }
            Request::Stats => {
                self.respond(from, id, Ok(Response::Stats(Box::new(self.stats()))), Vec::new())
            }
        }
    }

    pub(super) fn respond(
        &mut self,
        to: &Arc<Peer>,
        id: RequestId,
        response: Result<Response>,
        outgoing: Vec<Outgoing>,
    ) {
        if self.meet(to).is_ok() {
            let refs = self.lend(to, outgoing);
            self.send(to, Message::Response(id, Box::new(response), refs), Urgency::Now);
        }
    }

    pub(super) fn respond_with_ref(
        &mut self,
        to: &Arc<Peer>,
        id: RequestId,
        result: Result<Arc<Slot>>,
    ) {
        let outgoing = result.iter().cloned().map(Outgoing::Lent).collect();
        self.respond(to, id, result.map(|_| Response::Pong), outgoing);
    }

    /// Runs a transport's work on the courier's threads, and responds with its result.
    fn respond_later(
        &mut self,
        to: &Arc<Peer>,
        id: RequestId,
        work: impl Future<Output = Result<Vec<u8>, String>> + Send + 'static,
    ) -> Option<AbortOnDropHandle<()>> {
        let (runtime, to) = (self.runtime.clone(), to.clone());
        let respond = move |result: Result<_, String>| {
            runtime.submit(Command::Respond { to, id, result: result.map_err(bounded) });
        };
        match self.runtime.courier.threads() {
            Ok(threads) => {
                Some(AbortOnDropHandle::new(threads.spawn(async { respond(work.await) })))
            }
            Err(cause) => {
                respond(Err(cause));
                None
            }
        }
    }

    /// Answers a fetch whose object is finished.
    pub(super) fn lease(&mut self, to: &Arc<Peer>, fetch: RequestId, value: Result<Arc<Envelope>>) {
        let envelope = match value {
            Ok(envelope) if envelope.as_moved().is_some() => {
                return self.respond(to, fetch, Ok(Response::Moved), self.refs_in(&envelope));
            }
            Ok(envelope) if to.id == self.runtime.me.id => {
                return self.answer(fetch, Ok(Answer::Here(envelope)));
            }
            Ok(envelope) => envelope,
            Err(error) => return self.respond(to, fetch, Err(error), Vec::new()),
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
        let response = Response::Fetched { manifest, refs, offers, for_many, published_on };
        self.respond(to, fetch, Ok(response), outgoing);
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
    fn start_work<F: Future<Output = Result<Vec<u8>, String>> + Send + 'static>(
        &mut self,
        to: &Arc<Peer>,
        id: RequestId,
        fetch: RequestId,
        transfer: TransferId,
        work: impl FnOnce(Arc<Described>) -> F,
    ) {
        let Some(mut served) = self.fetches.remove(&(to.id, fetch)) else { return };
        if let Some((_, described, working)) =
            served.transfers.iter_mut().find(|each| each.1.id == transfer)
        {
            *working = self.respond_later(to, id, work(described.clone()));
        }
        self.fetches.insert((to.id, fetch), served);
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
