//! Workers for tasks. One is leased for each task, and stays warm for a while after.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;

use super::claims::Claimant;
use super::processes::Kind;
use super::{Action, Asker, Grant, Head, Timer};
use crate::placement::{ClaimId, NodeId};
use crate::{Claim, DeathCause, FromHead, JobId, Reply};

const WARM: Duration = Duration::from_secs(10);

/// A worker can be used again by a task with the same node, accelerators and detachment.
type Fit = (NodeId, Vec<String>, bool);

/// A job's warm workers. The one that has been idle for the shortest time comes last.
pub(super) type Idle = BTreeMap<Fit, Vec<ProcessId>>;

#[derive(Serialize, Deserialize)]
pub(super) struct Lease {
    pub id: ClaimId,
    pub claim: Claim,
    pub worker: Option<ProcessId>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Runner {
    job: JobId,
    fit: Fit,
    lessee: Option<(Asker, ClaimId)>,
    /// The claim of a task that runs on after its caller's death.
    orphan: Option<ClaimId>,
    /// How many leases it has had.
    leases: u64,
}

impl Head {
    pub(super) fn lease(&mut self, asker: Asker, claim: Claim) {
        if let Err(reason) = self.check_parent(asker.0) {
            return self.reply(asker, Err(reason));
        }
        let id = self.claim(Claimant::Task(asker), asker.0, &claim);
        self.grants.insert(asker, Grant::Lease(Lease { id, claim, worker: None }));
    }

    /// Finds or starts a worker for a lease that has been placed.
    pub(super) fn staff(&mut self, asker: Asker, node: NodeId, devices: Vec<String>) {
        if let Err(reason) = self.check_parent(asker.0) {
            return self.refuse(asker, reason);
        }
        let lessee = &self.live[&asker.0];
        let (job, fit) = (lessee.job.expect("it was checked"), (node, devices, lessee.is_detached));
        let warm = self.idle(job).get_mut(&fit).and_then(Vec::pop);
        // Made from the query, so that the head needs no randomness.
        let worker = warm.unwrap_or_else(|| self.unused(asker.0.derive(asker.1.0)));
        let Some(Grant::Lease(lease)) = self.grants.get_mut(&asker) else { return };
        lease.worker = Some(worker);
        let lessee = Some((asker, lease.id));
        if warm.is_none() {
            let (claim, ids) = (lease.claim.clone(), fit.1.clone());
            self.add_worker(
                worker,
                asker.0,
                "task",
                Kind::Tasks(Runner { job, fit, lessee, orphan: None, leases: 1 }),
            );
            return self.launch(worker, node, Some(&claim), &ids);
        }
        let runner = self.runner(worker).expect("it was idle");
        (runner.lessee, runner.leases) = (lessee, runner.leases + 1);
        self.hand_over(worker);
    }

    /// Tells a worker's lessee of it, once it is ready.
    pub(super) fn hand_over(&mut self, worker: ProcessId) {
        let lessee = self.runner(worker).and_then(|runner| runner.lessee);
        if let Some(((asker, _), peer)) = lessee.zip(self.live[&worker].peer.clone()) {
            self.reply(asker, Ok(Reply::Leased(peer)));
        }
    }

    /// Unless the lessee ended it itself, the task may still be running.
    pub(super) fn end_lease(&mut self, lease: Lease, by_lessee: bool) {
        let Some((worker, runner)) = lease.worker.and_then(|id| Some((id, self.runner(id)?)))
        else {
            return self.claims.release(lease.id);
        };
        (runner.lessee, runner.orphan) = (None, (!by_lessee).then_some(lease.id));
        let (job, fit) = (runner.job, runner.fit.clone());
        let is_wanted = (fit.2 || self.jobs.is_running(job)) && !self.nodes[&fit.0].is_draining;
        if by_lessee {
            self.claims.release(lease.id);
        }
        if by_lessee && is_wanted && self.live[&worker].cause.is_none() {
            self.idle(job).entry(fit).or_default().push(worker);
            self.keep_warm(worker);
        } else {
            self.tell(worker, FromHead::Retire);
        }
    }

    pub(super) fn keep_warm(&mut self, worker: ProcessId) {
        if let Some(leases) = self.runner(worker).map(|runner| runner.leases) {
            self.actions.push_back(Action::Timer(WARM, Timer::Idle(worker, leases)));
        }
    }

    pub(super) fn note_blocked(&mut self, worker: ProcessId, is_blocked: bool) {
        let claim = |runner: &mut Runner| runner.lessee.map(|(_, claim)| claim).or(runner.orphan);
        if let Some(claim) = self.runner(worker).and_then(claim) {
            self.claims.placer.handle_blocked(claim, is_blocked);
        }
    }

    pub(super) fn note_idle(&mut self, worker: ProcessId) {
        if let Some(claim) = self.runner(worker).and_then(|runner| runner.orphan.take()) {
            self.claims.release(claim);
        }
    }

    pub(super) fn retire_if_idle(&mut self, worker: ProcessId, leases: u64) {
        if self.runner(worker).is_some_and(|runner| runner.leases == leases) {
            self.retire_idle(worker);
        }
    }

    /// Does nothing to any other process.
    pub(super) fn retire_idle(&mut self, worker: ProcessId) {
        let idle = self.runner(worker).map(|runner| (runner.job, runner.fit.clone()));
        if idle.is_some_and(|(job, fit)| self.take_idle(job, &fit, worker)) {
            self.tell(worker, FromHead::Retire);
        }
    }

    pub(super) fn lose_runner(&mut self, worker: ProcessId, runner: Runner, cause: &DeathCause) {
        self.take_idle(runner.job, &runner.fit, worker);
        runner.orphan.into_iter().for_each(|claim| self.claims.release(claim));
        if let Some((asker, _)) = runner.lessee {
            self.refuse(asker, format!("its worker is gone: {cause}"));
        }
    }

    fn take_idle(&mut self, job: JobId, fit: &Fit, worker: ProcessId) -> bool {
        let Some(idle) = self.idle(job).get_mut(fit) else { return false };
        idle.iter().position(|&other| other == worker).map(|at| idle.remove(at)).is_some()
    }

    fn idle(&mut self, job: JobId) -> &mut Idle {
        &mut self.jobs.live.get_mut(&job).expect("a job outlives its processes").idle
    }

    fn runner(&mut self, worker: ProcessId) -> Option<&mut Runner> {
        match &mut self.live.get_mut(&worker)?.kind {
            Kind::Tasks(runner) => Some(runner),
            _ => None,
        }
    }
}
