//! The life of a process: spawned, placed, ready, watched and gone.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use stayput_gpu_objects::ProcessId;
use stayput_transports::link::Peer;

use super::claims::Claimant;
use super::tasks::Runner;
use super::{Action, Head};
use crate::placement::{ClaimId, NodeId};
use crate::protocol::{Launch, ToNode};
use crate::{Claim, DeathCause, FromHead, JobId, ProcessInfo, QueryId, Role, SpawnSpec};

/// How many deaths keep their cause on record, and how many of those are listed.
const CAUSES_KEPT: usize = 10_000;
const LISTED: usize = 200;

pub(super) enum Kind {
    /// It only asks: a command, or the dashboard.
    Observer,
    Driver,
    Actor {
        spawner: ProcessId,
        claim: ClaimId,
        spec: Box<SpawnSpec>,
    },
    Tasks(Runner),
}

pub(super) struct Process {
    pub kind: Kind,
    pub name: String,
    pub job: Option<JobId>,
    pub node: Option<NodeId>,
    pub pid: Option<u32>,
    pub peer: Option<Arc<Peer>>,
    pub is_detached: bool,
    watchers: FxHashSet<ProcessId>,
    watching: FxHashSet<ProcessId>,
    /// The first reason given for its end. It outranks the exit status that follows from it.
    pub cause: Option<DeathCause>,
}

impl Process {
    pub fn new(kind: Kind, name: String, job: Option<JobId>) -> Self {
        let (watchers, watching) = Default::default();
        let (node, pid, peer, cause) = Default::default();
        Self { kind, name, job, node, pid, peer, is_detached: false, watchers, watching, cause }
    }

    pub fn is_worker(&self) -> bool {
        matches!(self.kind, Kind::Actor { .. } | Kind::Tasks(_))
    }

    pub fn role(&self) -> Option<Role> {
        match self.kind {
            Kind::Observer => None,
            Kind::Driver => Some(Role::Driver),
            Kind::Actor { .. } => Some(Role::Actor),
            Kind::Tasks(_) => Some(Role::Tasks),
        }
    }
}

#[derive(Default)]
pub(super) struct Deaths {
    causes: FxHashMap<ProcessId, DeathCause>,
    oldest_first: VecDeque<ProcessId>,
    pub listed: VecDeque<ProcessInfo>,
}

impl Head {
    /// A process that has no job, and only asks.
    pub fn handle_observer(&mut self, id: ProcessId) {
        self.live.insert(id, Process::new(Kind::Observer, "observer".into(), None));
    }

    /// Records a worker of the same job as `parent`, whose name is `label` and a number.
    pub(super) fn add_worker(&mut self, id: ProcessId, parent: ProcessId, label: &str, kind: Kind) {
        let (job, is_detached) = (self.live[&parent].job, self.live[&parent].is_detached);
        let name = self.jobs.add_worker(job.expect("an observer starts nothing"), id, label);
        self.live.insert(id, Process { is_detached, ..Process::new(kind, name, job) });
    }

    /// Why a process may start no more workers, if it may not.
    pub(super) fn check_parent(&self, parent: ProcessId) -> Result<(), String> {
        let parent = &self.live[&parent];
        match parent.job {
            Some(job) if parent.is_detached || self.jobs.takes_workers(job) => Ok(()),
            _ => Err("its job has ended".into()),
        }
    }

    pub(super) fn spawn(&mut self, spawner: ProcessId, id: ProcessId, spec: SpawnSpec) {
        if let Err(reason) = self.check_parent(spawner) {
            return self.tell(spawner, FromHead::Died(id, DeathCause::Crashed(reason).into()));
        }
        let (claim, is_detached) =
            (self.claim(Claimant::Actor(id), spawner, &spec.claim), spec.is_detached);
        let label = spec.claim.label.clone();
        self.add_worker(id, spawner, &label, Kind::Actor { spawner, claim, spec: Box::new(spec) });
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
        let (mut env, spawner, claim) = match &mut process.kind {
            Kind::Actor { spawner, spec, .. } => {
                (std::mem::take(&mut spec.env), Some(*spawner), &spec.claim)
            }
            _ => (Vec::new(), None, claim.expect("a lease has a claim")),
        };
        let kind = claim.demand.accelerator.as_ref().filter(|_| !ids.is_empty());
        let devices = kind.map(|(kind, _)| (kind.clone(), ids.len()));
        env.extend(kind.and(claim.visibility_variable.clone()).map(|name| (name, ids.join(","))));
        let job = self.jobs.spec(process.job.expect("a worker has a job"));
        let launch = Launch { id, name: process.name.clone(), job, env, spawner, devices };
        self.nodes.get_mut(&node).expect("it was just picked").workers.insert(id);
        self.actions.push_back(Action::Node(node, ToNode::Launch(Box::new(launch))));
    }

    pub(super) fn ready(&mut self, id: ProcessId, peer: Arc<Peer>) {
        let process = self.live.get_mut(&id).expect("its message was taken");
        process.peer = Some(peer.clone());
        match process.kind {
            Kind::Actor { spawner, .. } => self.tell(spawner, FromHead::Started(peer)),
            Kind::Tasks(_) => self.hand_over(id),
            Kind::Driver | Kind::Observer => {}
        }
    }

    pub(super) fn watch(&mut self, watcher: ProcessId, id: ProcessId) {
        let Some(process) = self.live.get_mut(&id) else {
            let cause = self.deaths.causes.get(&id).cloned().unwrap_or(DeathCause::Unknown);
            return self.tell(watcher, FromHead::Died(id, cause.into()));
        };
        process.watchers.insert(watcher);
        if let Some(watcher) = self.live.get_mut(&watcher) {
            watcher.watching.insert(id);
        }
    }

    pub(super) fn kill(&mut self, id: ProcessId) {
        self.note_cause(id, DeathCause::Killed);
        let Some(process) = self.live.get(&id) else { return };
        match process.node {
            _ if !process.is_worker() => self.tell(id, FromHead::Killed),
            Some(node) => self.actions.push_back(Action::Node(node, ToNode::Kill(id))),
            None => self.handle_exit(id, DeathCause::Killed),
        }
    }

    pub(super) fn note_cause(&mut self, id: ProcessId, cause: DeathCause) {
        if let Some(process) = self.live.get_mut(&id) {
            process.cause.get_or_insert(cause);
        }
    }

    /// A worker has been reaped, or never started; or another process's connection has closed.
    pub fn handle_exit(&mut self, id: ProcessId, status: DeathCause) {
        let Some(mut process) = self.live.remove(&id) else { return };
        let cause = process.cause.take().unwrap_or(status);
        for watcher in &process.watchers {
            self.live.get_mut(watcher).map(|watcher| watcher.watching.remove(&id));
            self.tell(*watcher, FromHead::Died(id, cause.clone().into()));
        }
        let mut orphans = Vec::new();
        for other in &process.watching {
            let Some(watched) = self.live.get_mut(other) else { continue };
            watched.watchers.remove(&id);
            let is_its = matches!(watched.kind, Kind::Actor { spawner, .. } if spawner == id);
            orphans.extend((is_its && watched.node.is_none()).then_some(*other));
        }
        self.record_death(id, &process, &cause);

        let its_queries = (id, QueryId(0))..=(id, QueryId(u64::MAX));
        while let Some((&asker, _)) = self.grants.range(its_queries.clone()).next_back() {
            self.end(asker);
        }
        self.names.forget(id);
        if let Some(node) = process.node.and_then(|node| self.nodes.get_mut(&node)) {
            node.workers.remove(&id);
        }
        match process.kind {
            Kind::Actor { claim, .. } => self.claims.release(claim),
            Kind::Tasks(runner) => self.lose_runner(id, runner, &cause),
            Kind::Driver | Kind::Observer => {}
        }
        orphans.into_iter().for_each(|orphan| self.handle_exit(orphan, DeathCause::Stopped));
        if let Some(job) = process.job {
            self.leave_job(job, id);
        }
    }

    fn record_death(&mut self, id: ProcessId, process: &Process, cause: &DeathCause) {
        if let Some(info) = self.describe(id, process, Some(cause)) {
            self.deaths.listed.push_back(info);
        }
        if self.deaths.listed.len() > LISTED {
            self.deaths
                .listed
                .pop_front()
                .into_iter()
                .for_each(|oldest| self.logs.forget(oldest.id));
        }
        self.deaths.causes.insert(id, cause.clone());
        self.deaths.oldest_first.push_back(id);
        if self.deaths.oldest_first.len() > CAUSES_KEPT {
            self.deaths.oldest_first.pop_front().map(|oldest| self.deaths.causes.remove(&oldest));
        }
    }
}
