//! Async tasks that wait share workers, so a tree of nested tasks needs few processes.
//!
//! A worker's further bookings are its *guests*. Nothing here is stored: guests are found again from
//! the bookings, and a new head starts no sharing with the bookings of the last.
//!
//! Invariants:
//! 1. The bookings of one worker all allow it, and have the same label and demand.
//! 2. A worker gets a guest only while all its tasks wait.
//! 3. A node first gets as many workers for a label as its CPUs can run. So the tasks still have all
//!    those CPUs when their waits end.

use std::collections::{BTreeMap, BTreeSet};

use stayput_gpu_objects::ProcessId;

use super::processes::Kind;
use super::tasks::{Booking, Fit, Runner};
use super::{Asker, Grant, Head};
use crate::placement::ClaimId;
use crate::{Claim, JobId, Place, Reply};

#[derive(Default)]
pub(super) struct Sharing {
    willing: BTreeSet<Asker>,
    /// The oldest first. No list is empty.
    guests: BTreeMap<ProcessId, Vec<(Asker, ClaimId)>>,
}

impl Sharing {
    /// A failed device would end the other tasks, and a bundle's CPUs are not the node's.
    pub fn allow(&mut self, asker: Asker, claim: &Claim) {
        if claim.demand.accelerator.is_none() && !matches!(claim.place, Place::Bundle(..)) {
            self.willing.insert(asker);
        }
    }

    pub fn take_guests(&mut self, worker: ProcessId) -> Vec<(Asker, ClaimId)> {
        self.guests.remove(&worker).unwrap_or_default()
    }
}

impl Head {
    /// The claims of a worker's bookings.
    pub(super) fn claims_on(&self, worker: ProcessId) -> impl Iterator<Item = ClaimId> {
        let guests = self.sharing.guests.get(&worker).into_iter().flatten();
        self.booked(worker)
            .and_then(|it| it.booker.as_ref())
            .into_iter()
            .chain(guests)
            .map(|it| it.1)
    }

    /// Makes a booking that has been placed a guest, if it can be one.
    pub(super) fn share_worker(&mut self, asker: Asker, job: JobId, fit: &Fit) -> bool {
        let Some(worker) = self.find_host(asker, job, fit) else { return false };
        let Some(peer) = self.live[&worker].peer.clone() else { return false };
        let Some(Grant::Booking(booking)) = self.grants.get_mut(&asker) else { return false };
        booking.worker = Some(worker);
        self.sharing.guests.entry(worker).or_default().push((asker, booking.id));
        self.reply(asker, Ok(Reply::Booked(peer)));
        true
    }

    fn find_host(&self, asker: Asker, job: JobId, fit: &Fit) -> Option<ProcessId> {
        let (claim, node) = (self.willing_claim(asker)?, self.nodes.get(&fit.0)?);
        let is_alike = |worker: &ProcessId| {
            let runner = self.booked(*worker).filter(|it| it.job == job && it.fit == *fit);
            let theirs = runner.and_then(|it| self.willing_claim(it.booker?.0));
            theirs.is_some_and(|it| it.label == claim.label && it.demand == claim.demand)
                && self.live[worker].cause.is_none()
        };
        let alike = Vec::from_iter(node.workers.iter().copied().filter(is_alike));
        if (alike.len() + 1) as f64 <= node.runs_at_once(&claim.demand) {
            return None;
        }
        let waits =
            |it: &ProcessId| self.claims_on(*it).all(|it| self.claims.placer.is_blocked(it));
        alike.into_iter().filter(waits).min_by_key(|&it| (self.claims_on(it).count(), it))
    }

    /// Ends a booking whose worker has others. False if it has none.
    pub(super) fn leave_shared(&mut self, asker: Asker, booking: &Booking) -> bool {
        self.sharing.willing.remove(&asker);
        let Some(worker) = booking.worker.filter(|it| self.sharing.guests.contains_key(it)) else {
            return false;
        };
        let blocked =
            self.claims_on(worker).filter(|&it| self.claims.placer.is_blocked(it)).count();
        let mut guests = self.sharing.take_guests(worker);
        match self.runner(worker).filter(|it| it.booker == Some((asker, booking.id))) {
            Some(runner) => runner.booker = Some(guests.remove(0)),
            None => guests.retain(|guest| guest.0 != asker),
        }
        if !guests.is_empty() {
            self.sharing.guests.insert(worker, guests);
        }
        self.claims.release(booking.id);
        self.note_blocked(worker, blocked);
        true
    }

    pub(super) fn index_guests(&mut self) {
        for (&asker, grant) in self.grants.iter() {
            if let &Grant::Booking(Booking { id, worker: Some(worker), .. }) = grant
                && self.booked(worker).is_some_and(|it| it.booker != Some((asker, id)))
            {
                self.sharing.guests.entry(worker).or_default().push((asker, id));
            }
        }
    }

    fn willing_claim(&self, asker: Asker) -> Option<&Claim> {
        Some(&self.booking_at(*self.sharing.willing.get(&asker)?)?.claim)
    }

    pub(super) fn booked(&self, worker: ProcessId) -> Option<&Runner> {
        match &self.live.get(&worker)?.kind {
            Kind::Tasks(runner) => Some(runner),
            _ => None,
        }
    }
}
