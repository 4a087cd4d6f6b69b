//! What processes, node agents and the head say to each other.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{ObjectId, ProcessId, Unavailable};
use stayput_transports::Network;
use stayput_transports::link::{Peer, Secret};

use crate::Refusal;
use crate::config::ProcessConfig;
use crate::failure::{CopySearch, Fault, Incarnation, Life, Supervision};
use crate::placement::{Demand, Packing, ReservationId};
use crate::programs::Program;
use crate::snapshot::{JobId, Log, Snapshot};

/// Why a process is gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DeathCause {
    /// It ended in good order: it was stopped, or its last handle was dropped.
    Stopped,
    /// It was killed on request: by `kill`, or with its job by `stayput kill --job`.
    Killed,
    /// A signal ended it.
    Signal(i32),
    /// It exited by itself with this code.
    Exited(i32),
    /// The kernel's out-of-memory killer ended it.
    OutOfMemory,
    /// Its code panicked. The text says where, and with what message.
    Panicked(String),
    /// It could not start, or go on, for this reason.
    Crashed(String),
    /// The node with this name was stopped, died, or fell silent.
    NodeLost(String),
    /// It ended too long ago for the cause to be on record.
    Unknown,
}

impl fmt::Display for DeathCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stopped => f.write_str("it was stopped, or its last handle was dropped"),
            Self::Killed => f.write_str("it was killed on request"),
            Self::Signal(signal) => write!(f, "signal {signal} ended its process"),
            Self::Exited(code) => write!(f, "its process exited with code {code}"),
            Self::OutOfMemory => f.write_str("the kernel killed it for lack of memory"),
            Self::Panicked(reason) | Self::Crashed(reason) => f.write_str(reason),
            Self::NodeLost(node) => write!(f, "its node {node} was lost or stopped"),
            Self::Unknown => f.write_str("it ended long ago"),
        }
    }
}

/// How a process ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Death {
    /// Why.
    pub cause: DeathCause,
    /// The last lines of its standard error.
    pub stderr: Vec<String>,
    /// False if it was only given up for silent. It may then still read memory that it has mapped.
    pub is_reaped: bool,
}

impl From<DeathCause> for Death {
    fn from(cause: DeathCause) -> Self {
        Self { cause, stderr: Vec::new(), is_reaped: true }
    }
}

/// Which nodes a process may go to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Place {
    /// Any with room.
    #[default]
    Any,
    /// One with few others of its job and label.
    Spread,
    /// The one with this name.
    OnNode(String),
    /// That of this process, if it has room.
    Near(ProcessId),
    /// Any but that of this process.
    AwayFrom(ProcessId),
    /// That of a bundle of a placement group.
    Bundle(ReservationId, Option<usize>),
}

/// What a process, or one task in it, needs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Claim {
    /// What it is for: an actor's type, or a task's name.
    pub label: String,
    /// The resources that it takes.
    pub demand: Demand,
    /// Where it may go.
    pub place: Place,
    /// The variable that lists its accelerators. A node may not know their kind.
    pub visibility_variable: Option<String>,
}

/// A worker to start for an actor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SpawnSpec {
    /// What it needs. Its name is the label and a number.
    pub claim: Claim,
    /// Environment variables to set.
    pub env: Vec<(String, String)>,
    /// Whether it, and all that it starts, may outlive its job.
    pub is_detached: bool,
}

/// A program that runs on a cluster.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobSpec {
    /// What people call it.
    pub name: String,
    /// Its binary. With none, that is the agent's own.
    pub program: Option<Program>,
    /// The arguments that make the binary reach its worker entry.
    pub worker_args: Vec<String>,
    /// Variables for all its workers.
    pub env: Vec<(String, String)>,
    /// Where its workers run, on the nodes that have such a folder.
    pub folder: Option<PathBuf>,
    /// Where its actors' names are looked up.
    pub namespace: String,
}

/// The first thing that a worker is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Boot {
    /// Its identity.
    pub id: ProcessId,
    /// Its name.
    pub name: String,
    /// The cluster's secret.
    pub secret: Secret,
    /// Where it listens.
    pub network: Network,
    /// Its other settings.
    pub config: ProcessConfig,
    /// The process that is to construct its actor, or the actor's supervisor. With none, it runs tasks
    /// until it is retired.
    pub spawner: Option<ProcessId>,
    /// The kind of accelerator that it was given, and how many it can see.
    pub devices: Option<(String, usize)>,
    /// What it knows of its surroundings.
    pub context: Context,
}

/// Where a process runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Context {
    /// Its node's name. A driver that has joined a cluster has none.
    pub node: Option<String>,
    /// Its job's namespace.
    pub namespace: String,
    /// Whether the head keeps what it [leaves](ToHead::Leave).
    pub leaves_records: bool,
    /// How long anything in its cluster may be silent before it counts as gone.
    pub detection: Duration,
}

/// An actor's name, in its namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name {
    /// The namespace.
    pub namespace: String,
    /// The name in it.
    pub name: String,
}

/// The actor that has a name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Named {
    /// Its process.
    pub peer: Arc<Peer>,
    /// Which of that process's actors it is.
    pub actor: ObjectId,
}

/// Numbers a process's queries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueryId(pub u64);

/// Something to ask of the head. What it gives lasts until the query is [ended](ToHead::End), or
/// its asker is gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Query {
    /// The actor with this name, once any claim on it is settled. If there is none the reply is
    /// `Done`, and with `claim` the asker alone may then [register](ToHead::Register) one.
    Name {
        /// The name.
        name: Name,
        /// Whether to claim it.
        claim: bool,
    },
    /// A placement group. The reply names each bundle's node.
    Reserve(ReservationId, Vec<Demand>, Packing),
    /// A worker that runs one task at a time.
    Booking(Claim),
    /// The state of the cluster.
    Snapshot,
    /// A process's output, from this line number on.
    Log(ProcessId, u64),
    /// What ended processes have [left](ToHead::Leave).
    Records,
    /// Place nothing more on the node with this name.
    Drain(String),
    /// Take a drain back.
    Undrain(String),
    /// End a job's driver and all its actors, detached ones too.
    KillJob(JobId),
    /// End the node with this name.
    StopNode(String),
    /// End every node and the head.
    Stop(Checkpoints),
    /// Keep the actor with this supervisor alive. The reply is its `Life`, at once and again at each
    /// change; or an error, once the supervisor is dead.
    Follow(ProcessId),
    /// Like `Follow`, for an actor that this makes. The first reply is `Supervised`.
    Supervise(Box<Supervision>),
    /// Keep these bytes for the asker's later incarnations. It is refused unless the asker is the
    /// latest.
    Checkpoint(Arc<[u8]>),
    /// The reply is `Copies`, once each watcher of the dead process has asked this too, or has had
    /// its time to.
    CopySearch(CopySearch),
    /// The reply comes when the fault has begun.
    Fault(Fault),
    /// Like `StopNode`, or with no name `Stop`, once the actors there have run their hooks. The reply
    /// is `Stopped`.
    OrderlyStop(Option<String>, Checkpoints),
    /// Put another build in the place of a restartable actor. The reply is `Replaced` once that serves.
    Replace {
        /// With the supervisor that the actor has.
        terms: Box<Supervision>,
        /// With this, the reply is `Done` unless the actor's life is `Stuck`.
        only_if_stuck: bool,
    },
    /// The reply comes once every node has looked for this kind of accelerator.
    Discover(String),
    /// Make a job, and have this node or any run its program. The reply is `Submitted`.
    Submit(Box<JobSpec>, Option<String>),
    /// Like `Booking`, for an async task. Its worker may have like tasks that wait.
    SharedBooking(Claim),
    /// Whether the asker, of whose bookings this many wait, may keep those that it has. It is refused
    /// if anything else waits, or one of them is on a node that is closing.
    KeepBookings(u32),
    /// Give the asker, which runs tasks, no booking after the one that it has.
    LastBooking,
    /// End a placement group, whoever has reserved it, and kill the restartable actors in it.
    RemoveGroup(ReservationId),
}

/// How the actors of a node, or of the cluster, have stopped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stopped {
    /// Each worker whose hook has failed or was cut short, and why.
    pub failures: Vec<String>,
    /// The detached actors that have written a checkpoint during a stop that was to guard those.
    pub checkpointed: Vec<String>,
    /// Whether the cluster has ended, and its store stays.
    pub keeps_store: bool,
}

/// What becomes of detached actors' checkpoints when their cluster is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Checkpoints {
    /// The stop is refused if there is any.
    Guard,
    /// The store stays, and the next head restarts its detached actors.
    Keep,
    /// The store is deleted.
    Forget,
}

/// What the head answers.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each is described at its query")]
pub enum Reply {
    Done,
    Named(Named),
    Reserved(Vec<String>),
    Booked(Arc<Peer>),
    Snapshot(Box<Snapshot>),
    Log(Log),
    Records(Vec<Arc<[u8]>>),
    /// The supervisor, under the actor's name.
    Supervised(Arc<Peer>),
    Life(Life),
    /// Each live process that has a copy of a wanted object.
    Copies(Vec<(ObjectId, Arc<Peer>)>),
    Stopped(Stopped),
    /// The recipe that the actor had.
    Replaced(Arc<[u8]>),
    Submitted(JobId),
}

/// A message from a process to the head.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToHead {
    /// Start a worker with this identity. The answer is `Started` or `Died`.
    Spawn(ProcessId, Box<SpawnSpec>),
    /// This process's link is listening.
    Ready(Arc<Peer>),
    /// Report a process's death, even if it has already happened.
    Watch(ProcessId),
    /// End a worker at once; or a supervisor's actor, with no restart.
    Kill(ProcessId),
    /// Like `Kill`, for one that is of no more use for this reason, which is then its cause of death.
    Abandon(ProcessId, DeathCause),
    /// End a supervisor's actor in good order, with no restart.
    Stop(ProcessId),
    /// This worker has constructed its incarnation.
    Constructed,
    /// This worker, rank 0 of its gang, has formed the gang's group.
    Assembled,
    /// This worker's actor is not to be restarted. The cause is its supervisor's too.
    GiveUp(DeathCause),
    /// This worker is about to exit, for this reason.
    Exiting(DeathCause),
    /// Keep these bytes, which say what this process did, for a while after it has gone.
    Leave(Arc<[u8]>),
    /// The answer is a `Reply`.
    Ask(QueryId, Box<Query>),
    /// Withdraw a query, or give back what it gave.
    End(QueryId),
    /// Give a claimed name to an actor.
    Register(Name, Named),
    /// Free a name, if this actor has it.
    Unregister(Name, ObjectId),
    /// How many tasks wait behind each of these bookings, with none of their own. It replaces the last.
    Backlog(Vec<(QueryId, u32)>),
    /// How many of this worker's tasks wait for others, and so need no CPU.
    Blocked(u32),
    /// This worker runs nothing any more, though it may stay for its objects.
    Idle,
    /// This driver's program has ended. The answer is `Finished`.
    Finish,
    /// Tell the job's user how it could be faster, unless they have been told.
    Advise(String),
    /// What this worker has left to do when its job ends, if anything, and how long it may take.
    Cleanups(Option<(Cleanup, Duration)>),
    /// This driver's program is to exit with this code.
    Status(u8),
}

/// What keeps the workers of a job that has ended from being killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cleanup {
    /// An actor that has not been stopped has an `on_stop` hook.
    Hook,
    /// An actor's hook or drop is under way.
    Stopping,
}

/// A message from the head to a process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromHead {
    /// A worker that this process asked for is ready.
    Started(Arc<Peer>),
    /// A watched process is gone. If it is not reaped yet, this comes again once it is.
    Died(ProcessId, Death),
    /// This worker is to make a restartable actor.
    Incarnate(Box<Incarnation>),
    /// This worker is rank 0 of a gang whose members have been constructed, and is to form its group.
    Assemble(Vec<Arc<Peer>>),
    /// The answer to a query, or why there is none.
    Reply(QueryId, Result<Reply, Refusal>),
    /// This worker gets no more tasks; or its restartable actor is to stop once its calls have run.
    Retire,
    /// A line for the driver to show, from the process with this name.
    Output(String, Channel, String),
    /// This driver is to exit.
    Killed,
    /// The driver's workers are gone, except detached ones.
    Finished,
    /// This worker's job has ended, or its node is to stop. From now on it reports every cleanup.
    JobEnded,
    /// This worker is to cancel the calls of its actors that have an `on_stop` hook, and stop those.
    RunHooks,
    /// A worker of this driver's was killed before it had done its cleanups.
    CutShort,
    /// Like `Retire`, for an actor that will have a successor, once these processes call it no more.
    HandOver(Vec<Arc<Peer>>),
}

/// One of a process's two outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Channel {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

/// A worker that a node is to start.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[doc(hidden)]
pub struct Launch {
    pub id: ProcessId,
    pub name: String,
    pub job: Arc<JobSpec>,
    pub env: Vec<(String, String)>,
    pub spawner: Option<ProcessId>,
    pub devices: Option<(String, usize)>,
    /// If it is no worker, but the submitted program of this job.
    pub submitted: Option<JobId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[doc(hidden)]
pub enum ToNode {
    Launch(Box<Launch>),
    Kill(ProcessId),
    Tell(ProcessId, FromHead),
    /// Find the accelerators of this kind.
    Discover(String),
    /// For this query of this process.
    Fault((ProcessId, QueryId), Fault),
    /// Kill every worker, and end.
    Stop,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[doc(hidden)]
pub enum FromNode {
    Message(ProcessId, ToHead),
    Launched(ProcessId, u32),
    Output(ProcessId, Channel, String),
    /// A worker has been reaped, or never started.
    Exit(ProcessId, Death),
    /// The fault that was asked for so has begun.
    Begun((ProcessId, QueryId)),
    /// A freeze or a cut has begun. Whatever carries this says and hears nothing for that long.
    Silent(Duration),
    /// It is over.
    Woken,
    Discovered(String, Result<Vec<String>, Unavailable>),
    /// It is about to end its workers, and then itself.
    Leaving,
    /// It cannot get this worker's binary, for this reason. The worker's exit follows.
    Programless(ProcessId, String),
}
