//! A task that blocks lends its CPUs but keeps its process. Two rules keep those processes few.
//!
//! 1. A blocked task with no child under way has its next child served in its own place in the order.
//!    So a tree of tasks runs depth first, and goes ahead of others only with the CPUs that it had.
//! 2. A booking that would start a worker beside a *crowd* of like tasks that are blocked is *parked*:
//!    it gives up its claim, and makes a new one when a like task ends. While none does, one at a time
//!    gets a *pass*, ever more slowly, since the crowd may wait for it. A task's only child is never
//!    parked.
//!
//! Nothing here is stored. A new head knows a parked booking by its lack of a claim.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use stayput_gpu_objects::ProcessId;

use super::claims::Claimant;
use super::tasks::Booking;
use super::{Action, Asker, Grant, Head, Timer};
use crate::JobId;
use crate::placement::NodeId;

/// A crowd has this many, and so many more for each that the node's CPUs can run at once.
const CROWD_LEAST: f64 = 16.0;
const CROWD_FOR_EACH: f64 = 4.0;
/// Each pass comes this much later than the one before.
const PASS_STEP: Duration = Duration::from_millis(100);

/// A job, and the label of like tasks.
pub(super) type Function = (JobId, String);

#[derive(Default)]
pub(super) struct Parking {
    /// Each has one timer, which ends it.
    lots: BTreeMap<Function, Lot>,
    passes: BTreeSet<Asker>,
}

#[derive(Default)]
struct Lot {
    /// The oldest first. Some may have been ended since.
    parked: VecDeque<Asker>,
    has_task_ended: bool,
}

impl Head {
    /// Rule 1. It comes before CPUs are freed, so that the child is in its place by then.
    pub(super) fn advance_child(&mut self, parent: ProcessId) {
        let Some(lender) = self.claims_on(parent).next() else { return };
        let next = self.bookings_of(parent).next().map(|it| it.0);
        let Some(child) = next.filter(|_| self.is_childless_task(parent)) else { return };
        self.unpark(child);
        if let Some(booking) = self.booking_at(child) {
            self.claims.placer.handle_stand_in(booking.id, lender);
        }
    }

    /// Rule 2, for a booking that has been placed and has found no worker. False if it may start one.
    pub(super) fn park(&mut self, asker: Asker, job: JobId, node: NodeId) -> bool {
        let Some(Booking { id, claim, .. }) = self.booking_at(asker) else { return false };
        let Some(node) = self.nodes.get(&node) else { return false };
        let is_blocked_alike = |worker: &&ProcessId| {
            let booker = self.booked(**worker).filter(|it| it.job == job).and_then(|it| it.booker);
            booker.and_then(|it| self.booking_at(it.0)).is_some_and(|it| {
                it.claim.label == claim.label && self.claims.placer.is_blocked(it.id)
            })
        };
        let limit = CROWD_LEAST + CROWD_FOR_EACH * node.runs_at_once(&claim.demand);
        let excess = node.workers.iter().filter(is_blocked_alike).count() as f64 - limit;
        let (id, function) = (*id, (job, claim.label.clone()));
        if self.parking.passes.remove(&asker) || excess < 0.0 || self.is_childless_task(asker.0) {
            return false;
        }
        self.claims.release(id);
        if !self.parking.lots.contains_key(&function) {
            let timer = Timer::Parked(function.clone());
            self.actions.push_back(Action::Timer(PASS_STEP.mul_f64(1.0 + excess), timer));
        }
        self.parking.lots.entry(function).or_default().parked.push_back(asker);
        true
    }

    /// A booking is about to give its claim back.
    pub(super) fn make_way(&mut self, asker: Asker, booking: &Booking) {
        self.parking.passes.remove(&asker);
        self.advance_child_if_blocked(asker.0);
        let Some(job) = booking.worker.and_then(|it| self.live.get(&it)?.job) else { return };
        let function = (job, booking.claim.label.clone());
        while let Some(lot) = self.parking.lots.get_mut(&function) {
            lot.has_task_ended = true;
            if lot.parked.pop_front().is_none_or(|next| self.unpark(next)) {
                break;
            }
        }
    }

    pub(super) fn advance_child_if_blocked(&mut self, parent: ProcessId) {
        if self.claims_on(parent).any(|it| self.claims.placer.is_blocked(it)) {
            self.advance_child(parent);
        }
    }

    /// All claim again, since the crowd may be gone, or another node may have room.
    pub(super) fn review_parked(&mut self, function: &Function) {
        let Lot { parked, has_task_ended } = self.parking.lots.remove(function).unwrap_or_default();
        let first = parked.into_iter().filter(|&it| self.unpark(it)).reduce(|first, _| first);
        self.parking.passes.extend(first.filter(|_| !has_task_ended));
    }

    pub(super) fn unpark_all(&mut self) {
        for asker in Vec::from_iter(self.grants.keys().copied()) {
            self.unpark(asker);
        }
    }

    pub(super) fn is_parked(&self, booking: &Booking) -> bool {
        booking.worker.is_none() && !self.claims.has(booking.id)
    }

    /// False if it is not parked.
    fn unpark(&mut self, asker: Asker) -> bool {
        let is_live = self.live.contains_key(&asker.0);
        let parked = self.booking_at(asker).filter(|it| is_live && self.is_parked(it));
        let Some(wanted) = parked.map(|it| it.claim.clone()) else { return false };
        let claim = self.claim(Claimant::Task(asker), asker.0, &wanted);
        if let Some(Grant::Booking(booking)) = self.grants.get_mut(&asker) {
            booking.id = claim;
        }
        true
    }

    fn is_childless_task(&self, process: ProcessId) -> bool {
        self.booked(process).is_some() && self.bookings_of(process).all(|it| it.1.worker.is_none())
    }
}
