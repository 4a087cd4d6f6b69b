//! The life of a process: spawned, placed, ready, watched and killed.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;
use stayput_transports::link::Peer;

use super::claims::Claimant;
use super::supervisors::Supervisor;
use super::tasks::Runner;
use super::{Action, Head};
use crate::placement::{ClaimId, NodeId};
use crate::protocol::{Launch, ToNode};
use crate::{Claim, DeathCause, FromHead, JobId, Refusal, Role, SpawnSpec};

#[derive(Serialize, Deserialize)]
pub(super) enum Kind {
    /// It only asks: a command, or the dashboard.
    Observer,
    Driver,
    Actor {
        spawner: ProcessId,
        claim: ClaimId,
        spec: Box<SpawnSpec>,
        /// For an incarnation, whose spawner is its supervisor: the restarts before it.
        restarts: Option<u32>,
    },
    /// It has no process of its own.
    Supervisor(Box<Supervisor>),
    Tasks(Runner),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Process {
    pub kind: Kind,
    pub name: String,
    pub job: Option<JobId>,
    pub node: Option<NodeId>,
    pub pid: Option<u32>,
    pub peer: Option<Arc<Peer>>,
    pub is_detached: bool,
    #[serde(skip)]
    pub watchers: FxHashSet<ProcessId>,
    pub watching: BTreeSet<ProcessId>,
    /// The dead processes whose searches wait for it.
    #[serde(skip)]
    pub searches: FxHashSet<ProcessId>,
    /// The first reason given for its end. It outranks the exit status that follows from it.
    pub cause: Option<DeathCause>,
}

impl Process {
    pub fn new(kind: Kind, name: String, job: Option<JobId>) -> Self {
        let (watchers, watching, searches) = Default::default();
        let (node, pid, peer, cause) = Default::default();
        Self {
            kind,
            name,
            job,
            node,
            pid,
            peer,
            is_detached: false,
            watchers,
            watching,
            searches,
            cause,
        }
    }

    pub fn is_worker(&self) -> bool {
        matches!(self.kind, Kind::Actor { .. } | Kind::Tasks(_))
    }

    pub fn role(&self) -> Option<Role> {
        match self.kind {
            Kind::Observer | Kind::Supervisor(_) => None,
            Kind::Driver => Some(Role::Driver),
            Kind::Actor { .. } => Some(Role::Actor),
            Kind::Tasks(_) => Some(Role::Tasks),
        }
    }
}

impl Head {
    /// A process that has no job, and only asks.
    pub fn handle_observer(&mut self, id: ProcessId) {
        self.live.insert(id, Process::new(Kind::Observer, "observer".into(), None));
    }

    /// Records a worker of the same job as `parent`, whose name is `label` and a number.
    pub(super) fn add_worker(&mut self, id: ProcessId, parent: ProcessId, label: &str, kind: Kind) {
        let (job, is_detached) = (self.live[&parent].job, self.live[&parent].is_detached);
        let name = self.jobs.number(job.expect("an observer starts nothing"), label);
        self.add_process(id, Process { is_detached, ..Process::new(kind, name, job) });
    }

    /// Records a worker or a supervisor.
    pub(super) fn add_process(&mut self, id: ProcessId, process: Process) {
        self.jobs.add(process.job.expect("it has a job"), id, process.is_worker());
        self.live.insert(id, process);
    }

    /// Whether it lives, or its death is on record.
    pub fn is_known(&self, id: ProcessId) -> bool {
        self.live.contains_key(&id) || self.deaths.find(id).is_some()
    }

    /// `id`, unless it is known; then another that follows from it.
    pub(super) fn unused(&self, id: ProcessId) -> ProcessId {
        let mut ids = [id].into_iter().chain((0..).map(|number| id.derive(number)));
        ids.find(|&id| !self.is_known(id)).expect("there are more ids")
    }

    /// A supervisor is on the node of its incarnation.
    pub(super) fn node_of(&self, id: ProcessId) -> Option<NodeId> {
        self.live.get(&self.supervisor(id).and_then(|it| it.current).unwrap_or(id))?.node
    }

    /// Why a process may start no more workers, if it may not.
    pub(super) fn check_parent(&self, parent: ProcessId) -> Result<(), Refusal> {
        let parent = &self.live[&parent];
        match parent.job {
            _ if !parent.is_worker() && self.is_cluster_stopping() => {
                Err("its cluster is stopping".into())
            }
            Some(job) if parent.is_detached || self.jobs.takes_workers(job) => Ok(()),
            _ => Err("its job has ended".into()),
        }
    }

    pub(super) fn spawn(&mut self, spawner: ProcessId, id: ProcessId, spec: SpawnSpec) {
        if self.is_known(id) {
            return self.watch(spawner, id);
        }
        if let Err(reason) = self.check_parent(spawner) {
            return self
                .tell(spawner, FromHead::Died(id, DeathCause::Crashed(reason.into()).into()));
        }
        let (claim, is_detached) =
            (self.claim(Claimant::Actor(id), spawner, &spec.claim), spec.is_detached);
        let label = spec.claim.label.clone();
        self.add_worker(
            id,
            spawner,
            &label,
            Kind::Actor { spawner, claim, spec: Box::new(spec), restarts: None },
        );
        self.live.get_mut(&id).expect("it was just added").is_detached |= is_detached;
        self.watch(spawner, id);
    }

    /// Has a node start a worker, which may see the accelerators with these ids.
    pub(super) fn launch(
        &mut self,
        id: ProcessId,
        node: NodeId,
        claim: Option<&Claim>,
        ids: &[String],
    ) {
        let process = self.live.get_mut(&id).expect("only a live worker is placed");
        process.node = Some(node);
        let (mut env, spawner, claim) = match &process.kind {
            Kind::Actor { spawner, spec, .. } => (spec.env.clone(), Some(*spawner), &spec.claim),
            _ => (Vec::new(), None, claim.expect("a booking has a claim")),
        };
        let kind = claim.demand.accelerator.as_ref().filter(|_| !ids.is_empty());
        let devices = kind.map(|(kind, _)| (kind.clone(), ids.len()));
        env.extend(kind.and(claim.visibility_variable.clone()).map(|name| (name, ids.join(","))));
        let (name, job) = (process.name.clone(), process.job.expect("a worker has a job"));
        let submitted = Some(job).filter(|&job| self.submitted(job) == Some(id));
        let launch =
            Launch { id, name, job: self.jobs.spec(job), env, spawner, devices, submitted };
        self.nodes.get_mut(&node).expect("it was just picked").workers.insert(id);
        self.actions.push_back(Action::Node(node, ToNode::Launch(Box::new(launch))));
    }

    pub(super) fn ready(&mut self, id: ProcessId, peer: Arc<Peer>) {
        let process = self.live.get_mut(&id).expect("its message was taken");
        process.peer = Some(peer.clone());
        match process.kind {
            Kind::Actor { restarts: Some(_), .. } => self.brief(id),
            Kind::Actor { spawner, .. } => self.tell(spawner, FromHead::Started(peer)),
            Kind::Tasks(_) => self.hand_over(id),
            Kind::Driver | Kind::Observer | Kind::Supervisor(_) => {}
        }
    }

    pub(super) fn watch(&mut self, watcher: ProcessId, id: ProcessId) {
        let Some(process) = self.live.get_mut(&id) else {
            self.deaths.unreaped.get_mut(&id).map(|it| it.watchers.insert(watcher));
            return self.tell(watcher, FromHead::Died(id, self.deaths.of(id)));
        };
        process.watchers.insert(watcher);
        if let Some(watcher) = self.live.get_mut(&watcher) {
            watcher.watching.insert(id);
        }
    }

    pub(super) fn kill(&mut self, id: ProcessId) {
        self.kill_for(id, DeathCause::Killed);
    }

    pub(super) fn kill_for(&mut self, id: ProcessId, cause: DeathCause) {
        if self.supervisor(id).is_some() {
            return self.end_supervisor(id, cause);
        }
        self.note_cause(id, cause);
        let Some(process) = self.live.get(&id) else { return };
        match process.node {
            _ if !process.is_worker() => self.tell(id, FromHead::Killed),
            Some(node) => self.actions.push_back(Action::Node(node, ToNode::Kill(id))),
            None => self.handle_exit(id, DeathCause::Killed.into()),
        }
    }

    pub(super) fn note_cause(&mut self, id: ProcessId, cause: DeathCause) {
        if let Some(process) = self.live.get_mut(&id) {
            process.cause.get_or_insert(cause);
        }
    }
}
