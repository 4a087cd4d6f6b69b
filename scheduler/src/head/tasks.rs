//! Workers for tasks. A process books one for a task or a few, and it stays warm for a while after.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;

use super::claims::Claimant;
use super::processes::Kind;
use super::{Action, Asker, Grant, Head, Timer};
use crate::placement::{ClaimId, NodeId};
use crate::{Claim, DeathCause, FromHead, JobId, QueryId, Refusal, Reply};

const WARM: Duration = Duration::from_secs(10);

/// A worker can be used again by a task with the same node, accelerators and detachment.
pub(super) type Fit = (NodeId, Vec<String>, bool);

/// A job's warm workers. The one that has been idle for the shortest time comes last.
pub(super) type Idle = BTreeMap<Fit, Vec<ProcessId>>;

#[derive(Serialize, Deserialize)]
pub(super) struct Booking {
    pub id: ClaimId,
    pub claim: Claim,
    pub worker: Option<ProcessId>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Runner {
    pub job: JobId,
    pub fit: Fit,
    /// If it is shared, the oldest.
    pub booker: Option<(Asker, ClaimId)>,
    /// The claim of a task that runs on after its caller's death.
    orphan: Option<ClaimId>,
    /// How many bookings it has had.
    bookings: u64,
    /// Whether it is to end with its booking. After a head's restart it says so again, at its next task.
    #[serde(skip)]
    is_spent: bool,
}

impl Head {
    pub(super) fn booking(&mut self, asker: Asker, claim: Claim, may_share: bool) {
        if let Err(reason) = self.check_parent(asker.0) {
            return self.reply(asker, Err(reason));
        }
        if may_share {
            self.sharing.allow(asker, &claim);
        }
        let id = self.claim(Claimant::Task(asker), asker.0, &claim);
        self.grants.insert(asker, Grant::Booking(Booking { id, claim, worker: None }));
        self.advance_child_if_blocked(asker.0);
    }

    /// Finds or starts a worker for a booking that has been placed.
    pub(super) fn staff(&mut self, asker: Asker, node: NodeId, devices: Vec<String>) {
        if let Err(reason) = self.check_parent(asker.0) {
            return self.refuse(asker, reason.into());
        }
        let booker = &self.live[&asker.0];
        let (job, fit) = (booker.job.expect("it was checked"), (node, devices, booker.is_detached));
        let warm = self.idle(job).get_mut(&fit).and_then(Vec::pop);
        if warm.is_none() && (self.share_worker(asker, job, &fit) || self.park(asker, job, node)) {
            return;
        }
        // Made from the query, so that the head needs no randomness.
        let worker = warm.unwrap_or_else(|| self.unused(asker.0.derive(asker.1.0)));
        let Some(Grant::Booking(booking)) = self.grants.get_mut(&asker) else { return };
        booking.worker = Some(worker);
        let booker = Some((asker, booking.id));
        if warm.is_none() {
            let (claim, ids) = (booking.claim.clone(), fit.1.clone());
            let runner = Runner { job, fit, booker, orphan: None, bookings: 1, is_spent: false };
            self.add_worker(worker, asker.0, "task", Kind::Tasks(runner));
            return self.launch(worker, node, Some(&claim), &ids);
        }
        let runner = self.runner(worker).expect("it was idle");
        (runner.booker, runner.bookings) = (booker, runner.bookings + 1);
        self.hand_over(worker);
    }

    /// Tells a worker's booker of it, once it is ready.
    pub(super) fn hand_over(&mut self, worker: ProcessId) {
        let booker = self.runner(worker).and_then(|runner| runner.booker);
        if let Some(((asker, _), peer)) = booker.zip(self.live[&worker].peer.clone()) {
            self.reply(asker, Ok(Reply::Booked(peer)));
        }
    }

    /// Unless the booker ended it itself, the task may still be running.
    pub(super) fn end_booking(&mut self, asker: Asker, booking: Booking) {
        self.make_way(asker, &booking);
        if self.leave_shared(asker, &booking) {
            return;
        }
        let by_booker = self.live.contains_key(&asker.0);
        let Some((worker, runner)) = booking.worker.and_then(|id| Some((id, self.runner(id)?)))
        else {
            return self.claims.release(booking.id);
        };
        (runner.booker, runner.orphan) = (None, (!by_booker).then_some(booking.id));
        let (job, fit, is_spent) = (runner.job, runner.fit.clone(), runner.is_spent);
        let is_wanted = (fit.2 || self.jobs.is_running(job)) && !self.nodes[&fit.0].is_draining;
        if by_booker {
            self.claims.release(booking.id);
        }
        if by_booker && is_wanted && !is_spent && self.live[&worker].cause.is_none() {
            self.idle(job).entry(fit).or_default().push(worker);
            self.keep_warm(worker);
        } else {
            self.tell(worker, FromHead::Retire);
        }
    }

    pub(super) fn spend(&mut self, worker: ProcessId) -> Result<(), Refusal> {
        self.runner(worker).ok_or("it runs no tasks")?.is_spent = true;
        Ok(())
    }

    pub(super) fn keep_warm(&mut self, worker: ProcessId) {
        if let Some(bookings) = self.runner(worker).map(|runner| runner.bookings) {
            self.actions.push_back(Action::Timer(WARM, Timer::Idle(worker, bookings)));
        }
    }

    /// A shared worker's claims are alike, so it does not matter which of them lend.
    pub(super) fn note_blocked(&mut self, worker: ProcessId, count: usize) {
        if count > 0 {
            self.advance_child(worker);
        }
        let orphan = self.runner(worker).and_then(|runner| runner.orphan);
        let claims = Vec::from_iter(self.claims_on(worker).chain(orphan));
        for (index, claim) in claims.into_iter().enumerate() {
            self.claims.placer.handle_blocked(claim, index < count);
        }
    }

    pub(super) fn check_keeping(&self, booker: ProcessId, waiting: usize) -> Result<(), Refusal> {
        let is_closing = |worker| {
            let node = self.node_of(worker).and_then(|node| self.nodes.get(&node));
            !node.is_some_and(|node| node.is_open())
        };
        let mut own = self.bookings_of(booker).filter_map(|it| it.1.worker);
        if self.claims.count_waiting() > waiting || own.any(is_closing) {
            return Err("its workers are needed back".into());
        }
        self.check_parent(booker)
    }

    pub(super) fn note_idle(&mut self, worker: ProcessId) {
        // An actor's process stays for its tasks, which may need the CPU that it has.
        if let Some(&Kind::Actor { claim, .. }) = self.live.get(&worker).map(|it| &it.kind) {
            self.claims.placer.handle_blocked(claim, true);
        }
        if let Some(claim) = self.runner(worker).and_then(|runner| runner.orphan.take()) {
            self.claims.release(claim);
        }
    }

    pub(super) fn retire_if_idle(&mut self, worker: ProcessId, bookings: u64) {
        if self.runner(worker).is_some_and(|runner| runner.bookings == bookings) {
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
        for (asker, _) in runner.booker.into_iter().chain(self.sharing.take_guests(worker)) {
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

    pub(super) fn booking_at(&self, asker: Asker) -> Option<&Booking> {
        let Grant::Booking(booking) = self.grants.get(&asker)? else { return None };
        Some(booking)
    }

    /// The oldest first.
    pub(super) fn bookings_of(&self, booker: ProcessId) -> impl Iterator<Item = (Asker, &Booking)> {
        let own = self.grants.range((booker, QueryId(0))..=(booker, QueryId(u64::MAX)));
        own.filter_map(|(&asker, grant)| match grant {
            Grant::Booking(booking) => Some((asker, booking)),
            _ => None,
        })
    }

    pub(super) fn runner(&mut self, worker: ProcessId) -> Option<&mut Runner> {
        match &mut self.live.get_mut(&worker)?.kind {
            Kind::Tasks(runner) => Some(runner),
            _ => None,
        }
    }
}
