//! What a process tells about itself, for the commands and the dashboard.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{DeviceUsage, ObjectId, ProcessId};
use stayput_scheduler::QueryId;
use stayput_transports::link::Peer;
use stayput_transports::{Moved, PathChoice};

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

/// Which parts of an [`Inspection`] to fill, besides those that cost nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Wanted {
    /// At most this many of its actors, oldest first.
    pub actors: usize,
    /// At most this many of its objects, largest first.
    pub objects: usize,
    /// This object, if it keeps it, with what it waits for.
    pub object: Option<ObjectId>,
    /// At most this many of its running calls, oldest first, with what they wait for.
    pub running: usize,
    /// Its latest calls and transfers.
    pub records: bool,
}

/// One process, at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inspection {
    /// Its store.
    pub stats: StoreStats,
    /// All the host memory that it has in RAM, with what it maps of other processes'.
    pub resident_bytes: u64,
    /// How many actors it hosts, packed ones included.
    pub actor_count: usize,
    /// Some of them.
    pub actors: Vec<ActorInfo>,
    /// Some of its objects.
    pub objects: Vec<ObjectInfo>,
    /// Its counts since it started.
    pub totals: Totals,
    /// What it has fetched from each live producer, since it started.
    pub flows: Vec<Flow>,
    /// Empty unless they were wanted.
    pub records: Records,
}

/// What a process's actors have done.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    /// The calls that have run.
    pub calls: u64,
    /// Those of them that failed.
    pub failed_calls: u64,
    /// The time that they ran for.
    pub call_micros: u64,
    /// The calls that run or wait now.
    pub unfinished_calls: u64,
}

/// One actor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ActorInfo {
    /// Its identity, as in a [`Named`](stayput_scheduler::Named).
    pub id: ObjectId,
    /// Its name: its process's, or `Type#N@process` if it is packed.
    pub name: String,
    /// Its calls that run or wait.
    pub unfinished_calls: usize,
}

/// One object, at its keeper.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ObjectInfo {
    /// Its identity. Its origin is the process that made the call.
    pub id: ObjectId,
    /// How far it has come.
    pub state: ObjectState,
    /// The tensor bytes in it.
    pub len_bytes: u64,
    /// What made it, such as `Trainer#0.weights, called by driver`.
    pub made_by: String,
    /// The processes that hold it, each with its name.
    pub holders: Vec<(ProcessId, String)>,
    /// For the object asked for if it is unfinished, and for running calls.
    pub waiting: Option<Waiting>,
}

/// How far an object has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ObjectState {
    /// Its call has not ended.
    Unfinished,
    /// It has its value.
    Ready,
    /// Its call failed so.
    Failed(String),
    /// It is memory that its holders have mapped.
    View,
}

/// What an unfinished object waits for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Waiting {
    /// In words, such as `it waits for its arguments`.
    pub reason: String,
    /// The objects that must be finished first. Any process may keep them.
    pub objects: Vec<ObjectId>,
    /// Those that another process is known to keep, each with that.
    pub keepers: Vec<(ObjectId, Arc<Peer>)>,
    /// For a task with no worker yet, its keeper's query in
    /// [`waiting_tasks`](stayput_scheduler::Snapshot::waiting_tasks).
    pub query: Option<QueryId>,
    /// For how long its method has run, if it runs.
    pub running_for: Option<Duration>,
}

impl Waiting {
    pub(crate) fn new(reason: &str, objects: Vec<ObjectId>) -> Self {
        Self { reason: reason.to_owned(), objects, ..Self::default() }
    }
}

/// The bytes that one process has fetched from another by one transport.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flow {
    /// The producer.
    pub from: ProcessId,
    /// The transport's name.
    pub transport: String,
    /// The bytes.
    pub len_bytes: u64,
}

/// A process's latest calls and transfers, oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Records {
    /// Its identity, its name, and its node's.
    pub process: Option<(ProcessId, String, Option<String>)>,
    /// The calls that it ran.
    pub calls: Vec<CallRecord>,
    /// The transfers to it.
    pub transfers: Vec<TransferRecord>,
}

/// When something ran, by its own machine's clock.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Period {
    /// Since 1970.
    pub start_micros: u64,
    /// Its length.
    pub micros: u64,
}

/// One call that has run. Calls of one lane may overlap.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallRecord {
    /// Its result's identity.
    pub call: ObjectId,
    /// The call that made it, unless no call did.
    pub parent: Option<ObjectId>,
    /// The first call of its chain of parents, which may be itself.
    pub trace: ObjectId,
    /// Its actor's name.
    pub actor: String,
    /// Its method's.
    pub method: String,
    /// Its lane's.
    pub lane: String,
    /// When it ran.
    pub period: Period,
    /// Whether it failed.
    pub failed: bool,
}

/// One kind of one object's tensors, fetched.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TransferRecord {
    /// The object.
    pub object: ObjectId,
    /// Its producer.
    pub from: ProcessId,
    /// The transport's name.
    pub transport: String,
    /// The bytes.
    pub len_bytes: u64,
    /// When they moved.
    pub period: Period,
}
