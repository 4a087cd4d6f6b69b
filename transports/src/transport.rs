//! The trait that moves tensors' bytes between two processes, and its link-time registry.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{BoxError, Hold, ProcessId, Region, RegionMut};

use crate::group::Groups;
use crate::link::Secret;
use crate::trust::Guard;
use crate::{Network, TransportError};

/// A way to move bytes from a producer to a consumer.
///
/// Each process starts its own instance on first use. One transfer goes like this:
///
/// 1. The consumer calls [`probe`](Self::probe), once for each producer.
/// 2. The producer calls [`describe`](Self::describe), and the result travels over the link.
/// 3. The consumer calls [`receive`](Self::receive). If the transport is two-sided, the producer
///    calls [`send`](Self::send) at the same time.
/// 4. The producer calls [`release`](Self::release), however the transfer ended.
///
/// The async methods run on tokio threads of their own, many at once. The runtime drops their
/// futures when the fetch is dropped, the peer dies or the transfer stalls. An error or a panic
/// sends the fetch to the next best transport. The other methods run on any thread, an actor's
/// too, and must not block.
#[async_trait]
pub trait Transport: Send + Sync + 'static {
    /// What a peer needs to reach this end. It travels encrypted, once for each pair.
    fn contact(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Checks that this end can receive from `producer`. The error says why not.
    async fn probe(&self, producer: &Remote) -> Result<(), BoxError>;

    /// Tells the consumer how to get `sources`, none of which is empty. They stay allocated and
    /// unchanged until the transfer is released. The description may have at most 64 MiB, and
    /// should not hold the bytes themselves.
    fn describe(&self, transfer: &Transfer, sources: &[Region]) -> Result<Vec<u8>, BoxError>;

    /// Whether the consumer cannot use `description`, and must have the producer `prepare` another.
    #[doc(hidden)]
    fn must_prepare(&self, transfer: &Transfer, description: &[u8]) -> bool {
        let _ = (transfer, description);
        false
    }

    /// Describes the sources again, after the work that would have blocked `describe`.
    #[doc(hidden)]
    async fn prepare(&self, transfer: &Transfer, sources: &[Region]) -> Result<Vec<u8>, BoxError> {
        self.describe(transfer, sources)
    }

    /// The producer's half of a two-sided transfer.
    async fn send(&self, transfer: &Transfer, sources: &[Region]) -> Result<(), BoxError> {
        let _ = (transfer, sources);
        Err("a one-sided transport cannot send".into())
    }

    /// Fills each target with the source at the same position, which has the same size.
    async fn receive(
        &self,
        transfer: &Transfer,
        description: &[u8],
        targets: &mut [RegionMut],
    ) -> Result<(), BoxError>;

    /// Frees whatever [`describe`](Self::describe) set up, also if that failed.
    fn release(&self, transfer: &Transfer) {
        let _ = transfer;
    }

    /// Frees whatever is kept about a process that has died.
    fn forget(&self, process: ProcessId) {
        let _ = process;
    }
}

/// A transport that can show the producer's memory to the consumer instead of copying it.
#[async_trait]
pub trait Mapper: Transport {
    /// Views the sources. Each comes with its size, and the hold that keeps it unchanged.
    ///
    /// The first poll may be on any thread, and the future is then dropped unless it is ready. So
    /// it must yield before it blocks.
    async fn map(
        &self,
        transfer: &Transfer,
        description: &[u8],
        sources: Vec<(usize, Hold)>,
    ) -> Result<Vec<Region>, BoxError>;
}

/// What a transport is told when it starts.
#[derive(Clone)]
pub struct Setup {
    pub(crate) process: ProcessId,
    pub(crate) network: Network,
    pub(crate) secret: Secret,
    pub(crate) stall_timeout: Duration,
    pub(crate) groups: Arc<Groups>,
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Setup({} on {})", self.process, self.network.host)
    }
}

impl Setup {
    /// This process.
    pub fn process(&self) -> ProcessId {
        self.process
    }

    /// The address that listeners should bind to.
    pub fn host(&self) -> IpAddr {
        self.network.host
    }

    /// The address at which other processes reach those listeners.
    pub fn advertised(&self) -> IpAddr {
        self.network.advertised
    }
}

/// The other end of a transport.
pub struct Remote {
    pub(crate) process: ProcessId,
    pub(crate) contact: Vec<u8>,
    pub(crate) progress: AtomicU64,
}

impl Remote {
    pub(crate) fn new(process: ProcessId, contact: Vec<u8>) -> Arc<Self> {
        Arc::new(Self { process, contact, progress: AtomicU64::new(0) })
    }

    /// The other process.
    pub fn process(&self) -> ProcessId {
        self.process
    }

    /// What its [`Transport::contact`] returned.
    pub fn contact(&self) -> &[u8] {
        &self.contact
    }
}

/// The contact is left out, since it may hold a secret.
impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Remote({})", self.process)
    }
}

/// Names a transfer among those between two processes in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TransferId(pub(crate) u64);

/// One movement of bytes, as one of its ends sees it.
#[derive(Clone, Debug)]
pub struct Transfer {
    pub(crate) id: TransferId,
    pub(crate) remote: Arc<Remote>,
}

impl Transfer {
    /// The same at both ends, and never repeated by one consumer.
    pub fn id(&self) -> TransferId {
        self.id
    }

    /// The other end.
    pub fn remote(&self) -> &Remote {
        &self.remote
    }

    /// Says that bytes have arrived. A receive counts as stalled, and is dropped, when no transfer
    /// from its producer has said so for the stall timeout.
    pub fn report_progress(&self) {
        self.remote.progress.fetch_add(1, Ordering::Relaxed);
    }
}

type Start = fn(&Setup) -> Result<Arc<dyn Transport>, BoxError>;
type Reaches = fn(&Setup, ProcessId) -> Result<(), TransportError>;
type StartMapper = fn(&Setup) -> Result<Arc<dyn Mapper>, BoxError>;

#[derive(Clone, Copy)]
pub(crate) enum Starter {
    Copying(Start),
    Mapping(StartMapper),
}

/// A transport's entry in the registry. Pass one to `stayput::register_transport!`.
#[derive(Clone, Copy)]
#[must_use = "a transport is known once it is registered"]
pub struct TransportSpec {
    pub(crate) name: &'static str,
    pub(crate) two_sided: bool,
    pub(crate) remote_memory: bool,
    pub(crate) rank: i32,
    /// Its rank for an object that other members of a group want too, if that is another.
    pub(crate) rank_for_many: Option<i32>,
    /// Why it cannot reach a producer now, whatever its probe found. It is asked for every fetch.
    pub(crate) reaches: Reaches,
    /// For one whose start opens the process to the network.
    pub(crate) guard: Option<Guard>,
    pub(crate) carries: fn(&str, &str) -> bool,
    pub(crate) starter: Starter,
}

impl TransportSpec {
    /// A transport whose consumer reads while the producer does nothing.
    ///
    /// `start` runs on first use, on a thread that may block, inside a tokio runtime. Its error
    /// says why this process cannot use the transport.
    pub const fn one_sided(name: &'static str, start: Start) -> Self {
        Self::new(name, false, Starter::Copying(start))
    }

    /// A transport whose producer sends while the consumer receives.
    pub const fn two_sided(name: &'static str, start: Start) -> Self {
        Self::new(name, true, Starter::Copying(start))
    }

    pub(crate) const fn mapping(name: &'static str, start: StartMapper) -> Self {
        Self::new(name, false, Starter::Mapping(start))
    }

    const fn new(name: &'static str, two_sided: bool, starter: Starter) -> Self {
        Self {
            name,
            two_sided,
            remote_memory: false,
            rank: 50,
            rank_for_many: None,
            reaches: |_, _| Ok(()),
            guard: None,
            carries: |_, _| true,
            starter,
        }
    }

    /// Marks a transport that reads by address. Once the producer is dead, another process may be
    /// at that address, so the bytes count only if the producer outlives the read.
    pub const fn remote_memory(mut self) -> Self {
        self.remote_memory = true;
        self
    }

    /// Among the transports that work, the highest rank is picked. `shm` has 100 and `stream` 0;
    /// the default is 50.
    pub const fn rank(mut self, rank: i32) -> Self {
        self.rank = rank;
        self
    }

    /// Limits the transport to some kinds of device. `test` gets the source's kind, then the
    /// target's; host memory is `"cpu"`. The default is all.
    pub const fn carries(mut self, test: fn(&str, &str) -> bool) -> Self {
        self.carries = test;
        self
    }
}

impl fmt::Debug for TransportSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TransportSpec({})", self.name)
    }
}

/// The transports that programs have registered.
#[linkme::distributed_slice]
pub static STAYPUT_TRANSPORTS: [TransportSpec];

/// A built-in transport's description: its name, then one entry for each source.
pub(crate) fn encode_description<T: Serialize>(
    name: &str,
    entries: &[T],
) -> Result<Vec<u8>, BoxError> {
    Ok(postcard::to_stdvec(&(name, entries))?)
}

pub(crate) fn decode_description<T: DeserializeOwned>(
    name: &str,
    description: &[u8],
    count: usize,
) -> Result<Vec<T>, BoxError> {
    match postcard::from_bytes::<(&str, Vec<T>)>(description) {
        Ok((author, entries)) if author == name && entries.len() == count => Ok(entries),
        _ => Err(format!("the description is not that of {count} sources by {name}").into()),
    }
}
