//! The state of a cluster, as the head reports it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;
use stayput_transports::link::Peer;

use crate::placement::{Packing, ResourceUsage};
use crate::{Channel, DeathCause, Name, Named, QueryId};

/// Numbers a cluster's jobs, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(pub u64);

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Everything that the head knows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    /// The nodes, in the order in which they joined.
    pub nodes: Vec<NodeInfo>,
    /// The jobs that run, and the last few that have ended.
    pub jobs: Vec<JobInfo>,
    /// The drivers and workers that live or wait, and the last few that have ended.
    pub processes: Vec<ProcessInfo>,
    /// The latest, oldest first.
    pub mishaps: Vec<Mishap>,
    /// The named actors.
    pub names: Vec<(Name, Named)>,
    /// The placement groups.
    pub reservations: Vec<ReservationInfo>,
    /// The first tasks that wait for a worker.
    pub waiting_tasks: Vec<WaitingTasks>,
    /// How many tasks wait in all.
    pub waiting_task_count: usize,
    /// The names of the drained nodes that are not in the cluster now.
    pub absent_drained: Vec<String>,
    /// Why the head cannot write its store, if it cannot.
    pub store_error: Option<String>,
}

/// One node of a cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeInfo {
    /// Its name, which no other node has.
    pub name: String,
    /// Where its processes are reached.
    pub address: IpAddr,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// What it has, and how much is taken: `cpu`, `memory` in bytes, its own resources, and its
    /// kinds of accelerator.
    pub resources: Vec<ResourceUsage>,
    /// How many workers run on it.
    pub workers: usize,
    /// Whether it takes nothing new.
    pub is_draining: bool,
}

/// One run of a program.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobInfo {
    /// Its number.
    pub id: JobId,
    /// Its program's name.
    pub name: String,
    /// Its namespace.
    pub namespace: String,
    /// Whether its driver, or its submitted program, lives.
    pub is_running: bool,
    /// Whether it has no driver, no worker and no actor that is to be restarted.
    pub has_ended: bool,
    /// How many workers it has.
    pub workers: usize,
    /// The process of its program, if that was submitted.
    pub submitted: Option<ProcessId>,
    /// In seconds since 1970, by the head's clock.
    pub started_at: Option<u64>,
    /// When its program ended, likewise.
    pub ended_at: Option<u64>,
    /// How it did. `Stopped` is in good order, with no word of its exit code.
    pub end: Option<DeathCause>,
}

impl JobInfo {
    /// One word for how its program has ended.
    pub fn status(&self) -> Option<&'static str> {
        self.end.as_ref().map(|end| match end {
            DeathCause::Exited(0) => "succeeded",
            DeathCause::Stopped => "finished",
            DeathCause::Killed => "killed",
            _ => "failed",
        })
    }

    /// Why it has failed, if it has.
    pub fn failure(&self) -> Option<String> {
        self.end.as_ref().filter(|_| self.status() == Some("failed")).map(ToString::to_string)
    }
}

/// What a process is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// It runs a job's `main`.
    Driver,
    /// It hosts an actor, and any packed beside it.
    Actor,
    /// It runs tasks.
    Tasks,
}

/// How far a process has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessState {
    /// It has no node yet, for this reason.
    Waiting(String),
    /// Its node is fetching its program, or starting it.
    Starting,
    /// It runs.
    Running,
    /// It is gone.
    Dead(DeathCause),
}

/// One driver or worker, or a restartable actor that has none now.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessInfo {
    /// Its identity.
    pub id: ProcessId,
    /// Its name, which no other process of its job has.
    pub name: String,
    /// What it is for.
    pub role: Role,
    /// Its job.
    pub job: JobId,
    /// Its node's name.
    pub node: Option<String>,
    /// Its process id there.
    pub pid: Option<u32>,
    /// How far it has come.
    pub state: ProcessState,
    /// The resources that it asked for, in words.
    pub demand: String,
    /// Whether it may outlive its job.
    pub is_detached: bool,
    /// For an actor that may be restarted, how often it was before this process.
    pub restarts: Option<u32>,
    /// For such an actor, its supervisor.
    pub supervisor: Option<ProcessId>,
    /// Whether the actor has left this process, for another or for good.
    pub is_former: bool,
    /// How to reach it, while it runs.
    pub peer: Option<Arc<Peer>>,
}

/// One placement group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReservationInfo {
    /// The name of the process that asked for it.
    pub owner: String,
    /// Its bundles, in words.
    pub bundles: Vec<String>,
    /// How they are laid out.
    pub packing: Packing,
    /// Each bundle's node, or why it waits.
    pub nodes: Result<Vec<String>, String>,
}

/// The end of a process's output.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Log {
    /// The lines, with their control codes spelled out.
    pub lines: Vec<(Channel, String)>,
    /// The number of the line after those.
    pub next: u64,
    /// Whether more may come.
    pub is_open: bool,
}

/// A task that waits for a worker, with any like it that wait behind it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WaitingTasks {
    /// The process that called them.
    pub asker: ProcessId,
    /// Its query.
    pub query: QueryId,
    /// How many they are.
    pub count: usize,
    /// Why they wait.
    pub reason: String,
}

/// A process or a node that has ended, and was not meant to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mishap {
    /// In seconds since 1970, by the head's clock.
    pub at: u64,
    /// Its name.
    pub name: String,
    /// Its job and its identity, if it is a process.
    pub process: Option<(JobId, ProcessId)>,
    /// What has happened to it.
    pub reason: String,
}
