//! What processes and the head say to each other about restarts, lost objects and injected faults.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_transports::link::Peer;

use crate::SpawnSpec;

/// The most that a recipe, or a checkpoint, may take.
pub const KEPT_LIMIT_BYTES: usize = 16 << 20;

/// An actor that the head restarts.
///
/// Its *supervisor* is an identity that lasts through all its incarnations. It can be watched, killed
/// and named as a process can, and dies when no incarnation will follow.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Supervision {
    /// Its supervisor.
    pub supervisor: ProcessId,
    /// The worker of each incarnation.
    pub spec: SpawnSpec,
    /// What a worker makes the actor from. The head does not read it.
    pub recipe: Arc<[u8]>,
    /// How often it may be restarted.
    pub max_restarts: u32,
    /// The wait before the second restart in a row. It doubles from there.
    pub backoff: Duration,
    /// The supervisors, by rank, of all the actors that start and restart with it, its own too. It is
    /// empty if there are none.
    pub gang: Vec<ProcessId>,
    /// The supervisors of the actors to which its recipe has handles. It follows them while it lives.
    pub follows: Vec<ProcessId>,
}

/// What a restartable actor is doing. Its end is its supervisor's death.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Life {
    /// It takes no calls now: it is starting, backing off or moving.
    Away,
    /// It has been constructed.
    Serving {
        /// Its process.
        peer: Arc<Peer>,
        /// How many incarnations there were before.
        incarnation: u32,
        /// Earlier incarnations that were given up for silent, and may still be running.
        fenced: Vec<ProcessId>,
    },
    /// Its build cannot be started, for this reason. It waits to be replaced.
    Stuck(String),
}

/// What a worker is to become.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Incarnation {
    /// The actor's supervisor.
    pub supervisor: Arc<Peer>,
    /// How many incarnations there were before.
    pub number: u32,
    /// See [`Supervision::recipe`].
    pub recipe: Arc<[u8]>,
    /// The last that an earlier incarnation saved.
    pub checkpoint: Option<Arc<[u8]>>,
}

/// A supervisor as a peer. Nothing listens at its address.
pub fn supervisor_peer(id: ProcessId, name: String) -> Arc<Peer> {
    Arc::new(Peer { id, name, address: (Ipv4Addr::UNSPECIFIED, 0).into() })
}

/// Whether a peer is a supervisor.
pub fn is_supervisor(peer: &Peer) -> bool {
    peer.address.port() == 0 && peer.address.ip().is_unspecified()
}

/// One process's part in finding copies of a dead keeper's objects.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CopySearch {
    /// The dead process.
    pub keeper: ProcessId,
    /// Its objects of which the asker has a copy.
    pub has: Vec<ObjectId>,
    /// Those of which it wants one.
    pub wants: Vec<ObjectId>,
}

/// A fault that a test asks for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fault {
    /// SIGKILL to a worker.
    Crash(ProcessId),
    /// SIGSTOP to a worker, and SIGCONT after this long.
    Freeze(ProcessId, Duration),
    /// The node with this name dies with its workers, and joins again empty.
    CrashNode(String),
    /// The node and its workers stand still for this long.
    FreezeNode(String, Duration),
    /// The node and the head hear nothing of each other for this long. Its workers run on.
    CutNode(String, Duration),
}
