//! The consumer's side of one fetch: lease the object, pick a path for each kind of device, land
//! the bytes, and fall back to the next path if one fails.
//!
//! Invariants:
//! 1. The lease lasts as long as this does, so the producer's memory is unchanged throughout.
//! 2. Memory that the producer merely forwards is trusted only once the producer is known to have
//!    outlived the transfer. Had it died, the memory's owner could have reused it. So is memory
//!    that was read by address, which could have been another process's by then.

use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use futures::future::join_all;
use stayput_gpu_objects::{Device, Envelope, Hold, Landing, ObjectId, Region};
use stayput_scheduler::ToHead;
use stayput_transports::link::Peer;
use stayput_transports::{Path, TransferId, TransportError};
use tokio::runtime::Handle;
use tokio::task::block_in_place;

use super::chunks::Relaying;
use crate::proto::faults::Point;
use crate::proto::request::{self, Fetched, Offer, Route};
use crate::shell::ask::Asked;
use crate::shell::blocked::blocked_if_slow;
use crate::shell::command::Command;
use crate::shell::journal::note_transfer;
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;
use crate::{Error, Result};

/// Committing more fresh memory than this takes long enough to hold other transfers up.
const QUICK_ALLOCATION_BYTES: usize = 1 << 20;

pub(super) enum Opened {
    /// This process is the producer.
    Here(Arc<Envelope>),
    /// The object only stands for this one.
    Moved(Arc<Slot>),
    Remote(Box<Incoming>, Box<Landing>),
}

pub(super) struct Incoming {
    ends: Ends,
    pub slot: Arc<Slot>,
    pub lease: Asked<request::Fetch>,
    pub relaying: Option<Relaying>,
    /// Whether the bytes come as chunks, and not by the lease's own transfers.
    pub is_in_chunks: bool,
    holds: Vec<Hold>,
    /// The kind of device that each tensor is to end on, if the producer has it on another.
    published_on: Option<Arc<[String]>>,
    /// The kinds of device that have not landed, each with a transfer if one is described.
    legs: Vec<(String, Option<Attempt>)>,
}

struct Ends {
    runtime: Runtime,
    producer: Arc<Peer>,
    object: ObjectId,
    forced: Option<String>,
    /// Whether the kinds that the forced transport does not carry may go otherwise. They may unless
    /// the object has tensors and it carries none of them.
    may_mix: bool,
    /// Whether other members of a group want the object too.
    for_many: bool,
    /// Whether views will do.
    may_map: bool,
}

struct Attempt {
    path: Path,
    transfer: TransferId,
    offer: Offer,
    /// One for each region, if they are to be mapped.
    views: Vec<Arc<Slot>>,
}

/// An error that ends the fetch, or else the reason to try another path.
type Tried<T> = Result<Result<T, TransportError>>;

fn hold(slot: Arc<Slot>) -> Hold {
    Hold::new(slot)
}

impl Ends {
    fn route(&self, kind: &str, path: &Path) -> Route {
        Route {
            kind: kind.to_owned(),
            transport: path.name().to_owned(),
            transfer: self.runtime.transports.next_transfer(),
            map: self.may_map && path.can_map(),
        }
    }

    fn forced_for(&self, kind: &str) -> Option<&str> {
        let transports = &self.runtime.transports;
        self.forced.as_deref().filter(|name| !self.may_mix || transports.carries(name, kind))
    }

    fn choose(
        &self,
        kind: &str,
        failed: &[(&str, String)],
    ) -> Result<Result<Path, &'static str>, TransportError> {
        let forced = self.forced_for(kind);
        self.runtime.transports.choose(self.producer.id, kind, forced, self.for_many, failed)
    }

    fn count(&self, path: &Path, len_bytes: u64, start: Instant) {
        note_transfer(&self.runtime, path, self.object, self.producer.id, len_bytes, start);
    }

    fn error(&self, cause: TransportError) -> Error {
        let cause = cause.into();
        Error::Transfer { object: self.object, producer: self.producer.name.clone(), cause }
    }

    /// Fails with the producer's death if it has died, which is then the cause of any other fault.
    async fn ping(&self) -> Result<()> {
        ping(&self.runtime, &self.producer).await
    }

    async fn pick(&self, kind: &str, failed: &[(&str, String)]) -> Result<Path> {
        loop {
            match self.choose(kind, failed) {
                Ok(Ok(path)) => return Ok(path),
                Ok(Err(untried)) => self.probe(untried, self.forced_for(kind).is_some()).await?,
                Err(cause) => return self.ping().await.and(Err(self.error(cause))),
            }
        }
    }

    /// The probe is a task of its own, since other fetches may wait for it after this one is gone.
    async fn probe(&self, transport: &'static str, is_asked: bool) -> Result<()> {
        let (runtime, producer) = (self.runtime.clone(), self.producer.clone());
        let (done, probed) = tokio::sync::oneshot::channel();
        let probe = async move {
            let exchange = async |contact| {
                let request = request::Probe { transport: transport.to_owned(), is_asked, contact };
                runtime.ask(&producer, request).reply().await.map_err(|error| error.to_string())?
            };
            let probe = runtime.transports.probe(producer.id, transport, is_asked, exchange);
            if let Some(advice) = probe.await {
                runtime.submit(Command::Head(ToHead::Advise(advice)));
            }
            let _ = done.send(());
        };
        let threads = self.runtime.transports.threads().map_err(|cause| self.error(cause))?;
        self.runtime.platform.spawn(threads, Box::pin(probe));
        tokio::select! {
            biased;
            probed = probed => probed.map_err(|_| Error::Shutdown),
            loss = self.runtime.loss_of(&self.producer) => Err(loss),
        }
    }
}

/// Ends once `peer` has handled all that was sent to it, or has died.
async fn ping(runtime: &Runtime, peer: &Arc<Peer>) -> Result<()> {
    runtime.ask(peer, request::Ping {}).reply().await
}

impl Attempt {
    async fn map(&self, lens_bytes: Vec<usize>) -> Result<Vec<Region>, TransportError> {
        let sources = lens_bytes.into_iter().zip(self.views.iter().cloned().map(hold)).collect();
        self.path
            .map(self.transfer, self.offer.description.as_ref().map_err(Clone::clone)?, sources)
            .await
    }
}

impl Incoming {
    /// Waits for the object to be finished, and leases it.
    pub async fn open(
        slot: &Arc<Slot>,
        transport: Option<String>,
        may_map: bool,
    ) -> Result<Opened> {
        let runtime = slot.runtime.clone();
        let forced = transport.clone().or_else(|| runtime.config.transport.clone());
        let mut ends = Ends {
            runtime,
            producer: slot.keeper.clone(),
            object: slot.object,
            forced,
            may_mix: false,
            for_many: false,
            may_map,
        };

        let kinds = ends.runtime.transports.kinds_seen(ends.producer.id);
        let paths =
            kinds.iter().filter_map(|kind| Some((kind, ends.choose(kind, &[]).ok()?.ok()?)));
        let (routes, guesses): (Vec<_>, Vec<_>) = paths
            .map(|(kind, path)| {
                let route = ends.route(kind, &path);
                let transfer = route.transfer;
                (route, (kind, path, transfer))
            })
            .unzip();
        let request = request::Fetch { object: slot.object, routes };
        let mut lease = ends.runtime.helping(|| ends.runtime.ask(&ends.producer, request));
        let (fetched, mut slots) =
            blocked_if_slow(&ends.runtime, pin!(lease.reply_and_refs())).await?;
        let (manifest, refs, offers, published_on) = match fetched {
            Fetched::Here(envelope) => return Ok(Opened::Here(envelope)),
            Fetched::Moved => return Ok(Opened::Moved(slots.remove(0))),
            Fetched::Leased { manifest, refs, offers, for_many, published_on } => {
                ends.for_many = for_many;
                (manifest, refs, offers, published_on)
            }
        };
        let mut slots = slots.into_iter();

        // The fetch's own word counts first, then the object's, then the process's.
        let is_forced_anew = transport.is_none() && manifest.transport.is_some();
        if is_forced_anew {
            ends.forced.clone_from(&manifest.transport);
        }
        let carries = |name: &String| {
            manifest.kinds().any(|kind| ends.runtime.transports.carries(name, kind))
        };
        ends.may_mix = !manifest.has_tensors() || ends.forced.as_ref().is_some_and(carries);
        let holds = slots.by_ref().take(refs).map(hold).collect();
        let mut legs: Vec<_> = manifest.kinds().map(|kind| (kind.to_owned(), None)).collect();
        for ((kind, path, transfer), offer) in guesses.into_iter().zip(offers) {
            if let Some((leg, offer)) = legs.iter_mut().find(|leg| leg.0 == *kind).zip(offer) {
                let views = slots.by_ref().take(offer.refs).collect();
                let is_still_best = !(is_forced_anew || ends.for_many)
                    || matches!(ends.choose(kind, &[]), Ok(Ok(best)) if best.name() == path.name());
                leg.1 = is_still_best.then_some(Attempt { path, transfer, offer, views });
            }
        }
        Ok(Opened::Remote(
            Box::new(Self {
                ends,
                slot: slot.clone(),
                lease,
                relaying: None,
                is_in_chunks: false,
                holds,
                published_on,
                legs,
            }),
            Box::new(Landing::new(manifest)?),
        ))
    }

    pub fn threads(&self) -> Result<Handle> {
        self.ends.runtime.transports.threads().cloned().map_err(|cause| self.ends.error(cause))
    }

    pub fn has_landed(&self) -> bool {
        self.legs.is_empty() && self.published_on.is_none()
    }

    /// Lands what can be mapped with no waiting, which spares a change of threads.
    pub fn map_at_once(&mut self, landing: &mut Landing) -> Result<()> {
        let has_traps = self.ends.runtime.traps.is_armed();
        if has_traps || self.legs.iter().all(|(_, attempt)| attempt.is_none()) {
            return Ok(());
        }
        let threads = self.threads()?;
        let _context = threads.enter();
        let start = Instant::now();
        self.legs.retain(|(kind, attempt)| {
            let Some(attempt) =
                attempt.as_ref().filter(|a| !a.views.is_empty() && !a.offer.forwarded)
            else {
                return true;
            };
            let Some(Ok(views)) = attempt.map(landing.lens_bytes(kind)).now_or_never() else {
                return true;
            };
            let len_bytes = views.iter().map(|view| view.len_bytes() as u64).sum();
            self.ends.count(&attempt.path, len_bytes, start);
            landing.set_views(kind, views);
            false
        });
        Ok(())
    }

    /// The forced transport, if it carries the host tensors that relays keep.
    pub fn forced_transport(&self) -> Option<String> {
        let transports = &self.ends.runtime.transports;
        self.ends.forced.clone().filter(|name| transports.carries(name, Device::CPU.kind()))
    }

    /// Whether nothing can be mapped, and no group would broadcast the object.
    pub async fn must_copy_all(&self, landing: &Landing) -> Result<bool> {
        let mut must = !self.ends.for_many && self.legs.len() == landing.manifest().kinds().count();
        for (kind, _) in &self.legs {
            must = must && !self.ends.pick(kind, &[]).await?.can_map();
        }
        Ok(must)
    }

    /// Lands the rest by the lease's own transfers.
    pub async fn land_directly(&mut self, landing: &mut Landing) -> Result<()> {
        while let Some((kind, mut described)) = self.legs.pop() {
            let mut failed = Vec::new();
            loop {
                let attempt = match described.take() {
                    Some(attempt) => attempt,
                    None => self.describe(&kind, &failed).await?,
                };
                let Err(reason) = self.try_to_land(&kind, &attempt, landing).await? else { break };
                self.ends.ping().await?;
                let (transport, producer) = (attempt.path.name(), &self.ends.producer.name);
                let transports = &self.ends.runtime.transports;
                if transports.suspect(&attempt.path, &kind, reason.clone().into())
                    && self.ends.forced.is_none()
                {
                    stayput_gpu_objects::log!(
                        WARN,
                        "{transport} from {producer} failed, so another path is tried: {reason}"
                    );
                }
                failed.push((transport, reason.into()));
            }
        }
        Ok(())
    }

    pub fn finish(mut self, landing: &mut Landing) -> Result<Envelope> {
        self.lease.landed = !self.is_in_chunks;
        let displaced = Envelope::kinds_if_displaced(landing.manifest());
        let mut envelope = landing.finish(std::mem::take(&mut self.holds))?;
        envelope.published_on = displaced;
        if let Some(kinds) = self.published_on.take() {
            block_in_place(|| envelope.return_to(kinds))?;
        }
        // The caller's own buffers are about to be written again.
        if let Some(Relaying(relay)) = self.relaying.as_ref().filter(|_| self.ends.may_map) {
            relay.complete(&envelope);
        }
        Ok(envelope)
    }

    async fn describe(&self, kind: &str, failed: &[(&str, String)]) -> Result<Attempt> {
        let path = self.ends.pick(kind, failed).await?;
        let route = self.ends.route(kind, &path);
        let transfer = route.transfer;
        let request = request::Describe { fetch: self.lease.id, route };
        let mut asked = self.ends.runtime.ask(&self.ends.producer, request);
        let (offer, views) = asked.reply_and_refs().await?;
        Ok(Attempt { path, transfer, offer, views })
    }

    async fn try_to_land(&self, kind: &str, attempt: &Attempt, landing: &mut Landing) -> Tried<()> {
        let lens_bytes = landing.lens_bytes(kind);
        let (start, len_bytes) = (Instant::now(), lens_bytes.iter().sum::<usize>());
        let traps = &self.ends.runtime.traps;
        let transfer = async {
            if let Err(reason) = traps.check(Point::Receive) {
                return Ok(Err(reason));
            }
            if attempt.views.is_empty() {
                if len_bytes > QUICK_ALLOCATION_BYTES || !Device::arrival(kind).is_cpu() {
                    block_in_place(|| landing.targets(kind).map(drop))?;
                }
                self.receive(kind, attempt, landing).await
            } else {
                Ok(attempt.map(lens_bytes).await.map(|views| landing.set_views(kind, views)))
            }
        };
        let landed = tokio::select! {
            biased;
            landed = transfer => landed?,
            loss = self.ends.runtime.loss_of(&self.ends.producer) => return Err(loss),
        };
        let mut landed = landed.and_then(|()| traps.check(Point::Land));
        if landed.is_ok() && (attempt.offer.forwarded || attempt.path.needs_live_producer()) {
            landed = self.confirm(&attempt.views).await?;
        }
        if landed.is_ok() {
            self.ends.count(&attempt.path, len_bytes as u64, start);
        }
        Ok(landed)
    }

    async fn receive(&self, kind: &str, attempt: &Attempt, landing: &mut Landing) -> Tried<()> {
        let Attempt { path, transfer, offer, .. } = attempt;
        let prepared;
        let mut description = &offer.description;
        if description.as_ref().is_ok_and(|first| path.must_prepare(*transfer, first)) {
            let request = request::Prepare { fetch: self.lease.id, transfer: *transfer };
            prepared = self.ends.runtime.ask(&self.ends.producer, request).reply().await?;
            description = &prepared;
        }
        let description = match description {
            Ok(description) => description,
            Err(reason) => return Ok(Err(format!("at the producer: {reason}").into())),
        };
        let receive = path.receive(*transfer, description, landing.targets(kind)?);
        if !path.is_two_sided() {
            return Ok(receive.await);
        }
        let request = request::Transmit { fetch: self.lease.id, transfer: *transfer };
        let mut send = self.ends.runtime.ask(&self.ends.producer, request);
        tokio::select! {
            biased;
            received = receive => Ok(received),
            Ok(Err(reason)) = send.reply() => Ok(Err(format!("at the producer: {reason}").into())),
        }
    }

    /// Invariant 2. Once each owner has answered or has ended, it has either recorded this
    /// process's holds or will never write again. The producer's own holds covered the time before.
    /// A producer that has given this process up, and its lease with it, never answers.
    async fn confirm(&self, views: &[Arc<Slot>]) -> Tried<()> {
        let mut owners: Vec<_> = views.iter().map(|view| &view.keeper).collect();
        owners.sort_by_key(|owner| owner.id);
        owners.dedup_by_key(|owner| owner.id);
        let runtime = &self.ends.runtime;
        let answers = join_all(owners.iter().map(|owner| ping(runtime, owner))).await;
        self.ends.ping().await?;
        let doubt = owners.iter().zip(answers).find_map(|(owner, answer)| {
            answer.err().filter(|_| runtime.end_of(owner.id).is_some())
        });
        Ok(doubt.map_or(Ok(()), |error| {
            Err(format!("the memory's owner may reuse it: {error}").into())
        }))
    }
}
