//! Moves requests into the queue and out of it: to their room, or to a refusal.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use super::nodes::View;
use super::placer::{Allotment, Bundle, Placer, Supply};
use super::plan::Planner;
use super::queue::{Scope, Shape, Waiter};
use super::room::{Need, Room};
use super::types::{ClaimId, Decision, ReservationId, Subject};

impl Placer {
    /// Grants a new request, refuses it, or has it wait.
    pub(super) fn admit(&mut self, shape: Shape, waiter: Waiter) {
        let subject = waiter.1;
        if self.queue.first(&shape).is_none() {
            if self.grant(subject) {
                return;
            }
            if let Some(why) = self.why_hopeless(&shape) {
                return self.refuse(subject, why);
            }
        }
        self.queue.join(shape, waiter);
        self.decisions.extend(self.why_waiting(subject).map(|why| Decision::Waiting(subject, why)));
    }

    /// Offers the room that was freed to those that wait, oldest first (invariant 5).
    pub(super) fn serve(&mut self) {
        while !self.freed.is_empty() {
            let mut firsts = BTreeMap::new();
            for pool in mem::take(&mut self.freed) {
                let Some((node, free)) = self.look_at(pool) else { continue };
                let scopes = match pool {
                    Supply::Node(_) => [Scope::Anywhere, Scope::Named(node.capacity.name.clone())],
                    Supply::Bundle(id, at) => {
                        [Scope::Bundle(id, None), Scope::Bundle(id, Some(at))]
                    }
                };
                let fits = |need: &Need| free.fits(need) && node.admits(need);
                for (shape, waiter) in scopes.iter().flat_map(|scope| self.queue.firsts(scope)) {
                    let gains = match shape {
                        Shape::Claim(ask) => fits(&ask.need),
                        Shape::Reservation(layout) => layout.bundles.iter().any(fits),
                    };
                    if gains {
                        firsts.insert(waiter, shape.clone());
                    }
                }
            }
            while let Some((waiter, shape)) = firsts.pop_first() {
                if self.grant(waiter.1) {
                    self.leave_queue(&shape, waiter);
                    firsts.extend(self.queue.first(&shape).map(|next| (next, shape)));
                }
            }
        }
    }

    /// Keeps invariant 4 after a loss, for all that wait or for the claims on one reservation.
    pub(super) fn refuse_the_hopeless(&mut self, only: Option<ReservationId>) {
        let firsts = self.queue.scopes(only).flat_map(|scope| self.queue.firsts(scope));
        let shapes: Vec<_> = firsts.map(|(shape, _)| shape.clone()).collect();
        // Reservations come before the claims on them, which so learn of a refusal in this pass.
        for shape in shapes {
            let Some(why) = self.why_hopeless(&shape) else { continue };
            while let Some(waiter) = self.queue.first(&shape) {
                self.leave_queue(&shape, waiter);
                self.refuse(waiter.1, why.clone());
            }
        }
    }

    pub(super) fn refuse(&mut self, subject: Subject, why: String) {
        match subject {
            Subject::Claim(id) => drop(self.claims.remove(&id)),
            Subject::Reservation(id) => drop(self.reservations.remove(&id)),
        }
        self.decisions.push_back(Decision::Refused(subject, why));
    }

    pub(super) fn leave_queue(&mut self, shape: &Shape, waiter: Waiter) {
        self.queue.leave(shape, waiter);
        self.freed.extend(self.fairness.forget(waiter.0));
    }

    fn grant(&mut self, subject: Subject) -> bool {
        match subject {
            Subject::Claim(id) => self.place(id).is_some(),
            Subject::Reservation(id) => self.reserve(id).is_some(),
        }
    }

    fn place(&mut self, id: ClaimId) -> Option<()> {
        let claim = self.claims.get(&id)?;
        let (pool, ask) = (self.choose(claim)?, claim.ask.clone());
        let node = self.look_at(pool)?.0.id;
        let devices = self.change_free(pool, |room| room.take(&ask.need));
        self.nodes.tenants(node).claims.insert(id);
        if let Some(bundle) = self.bundle_mut(pool) {
            bundle.claims.insert(id);
        }
        let since = self.next_serial();
        let claim = self.claims.get_mut(&id)?;
        claim.allotment =
            Some(Allotment { since, node, pool, devices: devices.clone(), is_blocked: false });
        self.rotation.note(&claim.strategy, node, self.nodes.slot_after(node));
        self.decisions.push_back(Decision::Placed { claim: id, node, devices });
        Some(())
    }

    fn reserve(&mut self, id: ReservationId) -> Option<()> {
        let reservation = self.reservations.get_mut(&id)?;
        let needs = &reservation.layout.bundles;
        let barred = match needs.iter().find_map(|n| self.fairness.barred(reservation.serial, n)) {
            Some(Supply::Node(node)) => Some(node),
            _ => None,
        };
        let planner = Planner { nodes: &self.nodes, view: View::Free, bundles: needs, barred };
        let plan = planner.plan(reservation.layout.packing)?;
        reservation.bundles.resize_with(needs.len(), || None);
        for (position, node) in plan {
            let devices = self.nodes.change_free(node, |room| room.take(&needs[position]));
            self.nodes.tenants(node).bundles.insert((id, position));
            let free = Room::of_bundle(&needs[position], &devices);
            let bundle = Bundle { node, devices, free, claims: BTreeSet::new() };
            reservation.bundles[position] = Some(bundle);
        }
        let nodes = reservation.bundles.iter().flatten().map(|bundle| bundle.node).collect();
        self.decisions.push_back(Decision::Reserved { reservation: id, nodes });
        if self.queue.scopes(Some(id)).next().is_some() {
            self.freed.extend((0..needs.len()).map(|position| Supply::Bundle(id, position)));
            // Only now is it known whether the bundles' nodes have the claims' labels.
            self.refuse_the_hopeless(Some(id));
        }
        Some(())
    }
}
