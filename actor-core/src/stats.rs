//! What a process's store holds, and what it has moved.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::DeviceUsage;
use stayput_transports::link::Peer;
use stayput_transports::{Moved, PathChoice};

use crate::request::Stats;
use crate::runtime::Runtime;
use crate::{ActorHandle, Result};

/// A snapshot of one process's store.
///
/// Releases travel in batches, so a ref dropped in another process shows a few milliseconds later.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StoreStats {
    /// The process's name.
    pub name: String,
    /// Its node's name. A driver that has joined a running cluster has none.
    pub node: Option<String>,
    /// Its process id on its host.
    pub pid: u32,
    /// How many incarnations of its actor there were before.
    pub incarnation: u32,
    /// The [injected faults](crate::chaos::Process::fail_at) whose points it has yet to reach.
    pub faults_pending: usize,
    /// The objects that it keeps, finished or not.
    pub objects: usize,
    /// The views of its memory that other processes have.
    pub views: usize,
    /// The tensor memory that those objects and views pin, each allocation counted once.
    pub pinned_bytes: u64,
    /// The bytes of its objects that have been spilled, to the host or to disk.
    pub spilled_bytes: u64,
    /// For each process by name, how many of those objects and views it holds.
    pub holders: BTreeMap<String, usize>,
    /// The fetches from it that are waiting or under way.
    pub fetches: usize,
    /// The collective groups that it is in.
    pub groups: usize,
    /// The tensor bytes moved, by transport.
    pub moved: BTreeMap<String, Moved>,
    /// How it last fetched from each live producer, and why.
    pub paths: Vec<PathChoice>,
    /// The bytes that its link has sent, headers included.
    pub link_sent_bytes: u64,
    /// The bytes that its link has received, likewise.
    pub link_received_bytes: u64,
    /// How many of those two went over QUIC, and not through shared memory.
    #[doc(hidden)]
    pub link_quic_bytes: u64,
    /// The host memory in its live tensors, published or not.
    pub host_used_bytes: u64,
    /// That, and the memory kept warm for new tensors.
    pub host_committed_bytes: u64,
    /// Its memory on each accelerator that it has used.
    pub devices: Vec<DeviceUsage>,
    /// How many writes had to copy their tensor because something else held it.
    pub copies_on_write: u64,
}

/// The state of an actor's store. The system lane answers, so the actor may be busy. Cancel safe.
pub async fn store_stats(actor: &impl ActorHandle) -> Result<StoreStats> {
    let slot = &actor.__raw().slot;
    ask(&slot.runtime, &slot.process().await?).await
}

/// The state of this process's store. Cancel safe.
pub async fn local_store_stats() -> Result<StoreStats> {
    let runtime = Runtime::current()?;
    ask(&runtime, &runtime.me).await
}

async fn ask(runtime: &Runtime, process: &Arc<Peer>) -> Result<StoreStats> {
    Ok(*runtime.ask(process, Stats {}).reply().await?)
}
