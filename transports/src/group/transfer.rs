//! The `nccl` transport: objects move between the members of a group, by its library.
//!
//! The producer gathers the consumers that want the same tensors, tells them to go, and all take a
//! turn in their sequencers. If those are all the other members, it is one broadcast.
//!
//! Invariants:
//! 1. Every described transfer ends in one word from the producer: go, or withdrawn.
//! 2. After "go" each end does its part in a task of its own, which owns the memory. So a dropped
//!    fetch leaves the communicator in step.
//! 3. A part that fails or stalls aborts the communicator for objects at every member. The group's
//!    own operations go on, and its objects take other paths.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::{
    BoxError, Device, ObjectId, Operation, ProcessId, Region, RegionMut, cuda,
};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::library::{Channel, Launch};
use super::membership::{Membership, Wait};
use super::note::{Key, Word};
use super::{Backend, Groups};
use crate::transport::{decode_description, encode_description};
use crate::{Remote, Setup, Transfer, TransferId, Transport, TransportError, TransportSpec};

const NAME: &str = "nccl";
/// Its rank for an object that several members want, where a broadcast beats their separate reads.
const BROADCAST_RANK: i32 = 90;

/// How long the producer waits for a consumer that has asked for the same tensors to be ready.
const STRAGGLER_WINDOW: Duration = Duration::from_millis(250);
/// For consumers that have not asked yet, it waits about as long as a fast link takes to send.
const GATHER_BYTES_PER_SECOND: f64 = 50e9;
/// The library reports no progress, so a transfer is stalled when it is slower than this.
const SLOWEST_BYTES_PER_SECOND: f64 = 50e6;

pub(crate) const SPEC: TransportSpec = TransportSpec {
    rank_for_many: Some(BROADCAST_RANK),
    reaches: |setup, producer| setup.groups.shared_with(producer).map(drop),
    ..TransportSpec::two_sided(NAME, Nccl::start)
        .rank(60)
        .carries(|source, target| source == cuda::KIND && target == source)
};

struct Nccl {
    groups: Arc<Groups>,
    stall_timeout: Duration,
    offers: Mutex<FxHashMap<(ProcessId, TransferId), Offer>>,
    offers_made: AtomicU64,
    changed: Notify,
}

/// A described transfer that has not been sent.
struct Offer {
    group: Arc<Membership>,
    consumer: usize,
    number: u64,
    /// Each source's address and size. Equal lists are the same bytes, while both are leased.
    ranges: Arc<[(u64, usize)]>,
    is_ready: bool,
}

impl Groups {
    /// The largest group whose library can move objects to `peer`, and the peer's rank in it.
    fn shared_with(&self, peer: ProcessId) -> Result<(Arc<Membership>, usize), TransportError> {
        let mut reason = "the two are in no group with that backend".to_owned();
        let usable = |group: Arc<Membership>| {
            let (backend, rank) = (group.backend.get()?, group.roster.rank_of(peer)?);
            let Some(library) = group.library.get().filter(|library| library.name == NAME) else {
                let Backend { name, reason: why } = backend;
                reason = format!("the two are in no group with that backend, but on {name}: {why}");
                return None;
            };
            if let Some(cause) = library.transfers.cause() {
                reason =
                    format!("their group's communicator was aborted, so form it again: {cause}");
                return None;
            }
            Some((group, rank))
        };
        let groups = self.0.get().into_iter().flat_map(|engine| engine.live());
        let largest =
            groups.filter_map(usable).max_by_key(|(group, _)| (group.size(), group.roster.id));
        largest.ok_or(reason.into())
    }

    /// Whether `consumer` and another of `holders` could get an object from here by one broadcast.
    pub fn could_broadcast(&self, consumer: ProcessId, holders: &[ProcessId]) -> bool {
        self.shared_with(consumer).is_ok_and(|(group, rank)| {
            let ranks = holders.iter().filter_map(|&holder| group.roster.rank_of(holder));
            ranks.into_iter().any(|other| other != rank && other != group.rank)
        })
    }
}

impl Nccl {
    fn start(setup: &Setup) -> Result<Arc<dyn Transport>, BoxError> {
        let device = Device::current();
        let backend = device.backend().filter(|_| device.kind() == cuda::KIND);
        backend
            .and_then(|cuda| cuda.collective_backend())
            .ok_or("it was given no GPU")?
            .version()?;
        Ok(Arc::new(Self {
            groups: setup.groups.clone(),
            stall_timeout: setup.stall_timeout,
            offers: Mutex::default(),
            offers_made: AtomicU64::new(0),
            changed: Notify::new(),
        }))
    }

    fn timeout(&self, len_bytes: usize) -> Duration {
        self.stall_timeout + Duration::from_secs_f64(len_bytes as f64 / SLOWEST_BYTES_PER_SECOND)
    }

    /// Waits for others who want the same tensors, and takes the offers that are ready, one for
    /// each consumer. There are none if another send has taken this one along.
    async fn gather(&self, key: (ProcessId, TransferId), len_bytes: usize) -> Vec<Offer> {
        self.offers.lock().entry(key).and_modify(|offer| offer.is_ready = true);
        self.changed.notify_waiters();
        let window = Duration::from_secs_f64(len_bytes as f64 / GATHER_BYTES_PER_SECOND);
        let start = Instant::now();
        loop {
            let mut changed = pin!(self.changed.notified());
            changed.as_mut().enable();
            let deadline = {
                let mut offers = self.offers.lock();
                let Some(own) = offers.get(&key) else { return Vec::new() };
                let is_alike = |offer: &Offer| {
                    Arc::ptr_eq(&offer.group, &own.group) && offer.ranges == own.ranges
                };
                let alike = || offers.iter().filter(|(_, offer)| is_alike(offer));
                let mut ready: FxHashMap<_, _> = alike()
                    .filter(|(_, offer)| offer.is_ready)
                    .map(|(k, o)| (o.consumer, *k))
                    .collect();
                ready.insert(own.consumer, key);
                let has_straggler = alike().any(|(_, offer)| !ready.contains_key(&offer.consumer));
                let wait =
                    if has_straggler { STRAGGLER_WINDOW } else { window.min(STRAGGLER_WINDOW) };
                // A timer takes a millisecond at least.
                let is_short = wait < Duration::from_micros(100);
                if ready.len() + 1 == own.group.size() || is_short || start.elapsed() >= wait {
                    let taken = ready.values().filter_map(|key| offers.remove(key)).collect();
                    self.changed.notify_waiters();
                    return taken;
                }
                start + wait
            };
            let _ = timeout_at(deadline, changed).await;
        }
    }
}

fn key(transfer: &Transfer) -> (ProcessId, TransferId) {
    (transfer.remote().process(), transfer.id())
}

fn channel(group: &Membership) -> &Arc<Channel> {
    &group.library.get().expect("only a group with a library makes offers").transfers
}

/// One end's part in a transfer among `ranks` (invariant 3).
async fn take_part(
    group: &Membership,
    ranks: &[usize],
    key: Key,
    operations: Vec<Operation>,
    timeout: Duration,
) -> Result<Vec<RegionMut>, TransportError> {
    let others: Vec<_> = ranks.iter().copied().filter(|&rank| rank != group.rank).collect();
    let launch = Launch {
        channel: channel(group),
        ranks: &others,
        keys: (key, key),
        batch: None,
        operations,
    };
    let wait = Wait::new(&"an object's transfer", timeout);
    let ended = tokio::select! {
        biased;
        cause = channel(group).aborted() => Err(cause.clone()),
        ended = launch.run(group, &wait) => ended.map_err(|cause| cause.to_string()),
    };
    Ok(ended.inspect_err(|cause| group.fail_transfers(cause.clone()))?)
}

#[async_trait]
impl Transport for Nccl {
    /// A group's forming was the probe, and the transport set asks for one each time.
    async fn probe(&self, _: &Remote) -> Result<(), BoxError> {
        Ok(())
    }

    fn describe(&self, transfer: &Transfer, sources: &[Region]) -> Result<Vec<u8>, BoxError> {
        let (group, consumer) = self.groups.shared_with(transfer.remote().process())?;
        let range = |source: &Region| match source.device_memory() {
            Some((memory, offset_bytes)) if source.device() == Device::current() => {
                Ok((memory.address() + offset_bytes as u64, source.len_bytes()))
            }
            _ => Err("a source is not on the GPU that the group uses"),
        };
        let ranges = sources.iter().map(range).collect::<Result<_, _>>()?;
        let number = self.offers_made.fetch_add(1, Ordering::Relaxed);
        let description = encode_description(NAME, &[(group.roster.id, group.rank, number)]);
        let offer = Offer { group, consumer, number, ranges, is_ready: false };
        self.offers.lock().insert(key(transfer), offer);
        description
    }

    async fn send(&self, transfer: &Transfer, sources: &[Region]) -> Result<(), BoxError> {
        let len_bytes = sources.iter().map(Region::len_bytes).sum();
        let offers = self.gather(key(transfer), len_bytes).await;
        let Some(Offer { group, number, .. }) = offers.first() else { return Ok(()) };
        let (group, number) = (group.clone(), *number);
        let ranks: Vec<_> = offers.iter().map(|offer| offer.consumer).chain([group.rank]).collect();
        let mut operations = Vec::new();
        for source in sources.iter().cloned() {
            if is_broadcast(&group, &ranks) {
                operations.push(Operation::Broadcast { source });
            } else {
                let send =
                    |offer: &Offer| Operation::Send { to: offer.consumer, source: source.clone() };
                operations.extend(offers.iter().map(send));
            }
        }
        for offer in &offers {
            group.say(&[offer.consumer], Key::Offer(offer.number), Word::Go(number, ranks.clone()));
        }
        let (key, timeout) = (Key::Transfer(group.rank, number), self.timeout(len_bytes));
        tokio::spawn(async move { take_part(&group, &ranks, key, operations, timeout).await });
        Ok(())
    }

    async fn receive(
        &self,
        transfer: &Transfer,
        description: &[u8],
        targets: &mut [RegionMut],
    ) -> Result<(), BoxError> {
        let (id, root, number) =
            decode_description::<(ObjectId, usize, u64)>(NAME, description, 1)?.remove(0);
        let group = self.groups.engine().find(id)?;
        group.expect(root, Key::Offer(number));
        let timeout = self.timeout(targets.iter().map(RegionMut::len_bytes).sum());
        let taken: Vec<_> = targets.iter_mut().map(RegionMut::take).collect();
        let has_begun = Arc::new(AtomicBool::new(false));
        let begun = has_begun.clone();
        let part = async move {
            let wait = Wait::new(&"an object's transfer", Duration::MAX);
            let roots = [root];
            let heard = tokio::select! {
                biased;
                cause = channel(&group).aborted() => return Err(cause.clone()),
                heard = group.hear(&roots, Key::Offer(number), &wait) => heard,
            };
            let Word::Go(number, ranks) = heard.map_err(|e| e.to_string())?.remove(0).word else {
                return Err("the producer withdrew it".to_owned());
            };
            begun.store(true, Ordering::Relaxed);
            let receive = |target| match is_broadcast(&group, &ranks) {
                true => Operation::BroadcastFrom { root, target },
                false => Operation::Receive { from: root, target },
            };
            let operations = taken.into_iter().map(receive).collect();
            Ok(take_part(&group, &ranks, Key::Transfer(root, number), operations, timeout).await?)
        };
        let mut part = tokio::spawn(part);
        let filled = loop {
            // Once it has begun, the part has a deadline of its own, which grows with its size.
            match tokio::time::timeout(self.stall_timeout / 2, &mut part).await {
                Ok(ended) => break ended??,
                Err(_) if has_begun.load(Ordering::Relaxed) => transfer.report_progress(),
                Err(_) => {}
            }
        };
        targets.iter_mut().zip(filled).for_each(|(target, filled)| *target = filled);
        Ok(())
    }

    fn release(&self, transfer: &Transfer) {
        let unsent = self.offers.lock().remove(&key(transfer));
        if let Some(Offer { group, consumer, number, .. }) = unsent {
            group.say(&[consumer], Key::Offer(number), Word::Withdrawn);
            self.changed.notify_waiters();
        }
    }
}

fn is_broadcast(group: &Membership, ranks: &[usize]) -> bool {
    ranks.len() > 2 && ranks.len() == group.size()
}
