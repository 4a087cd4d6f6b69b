//! The placer's records: its claims and reservations. What is free follows from those.

use super::nodes::Node;
use super::placer::{Placer, Pool};
use super::queue::Shape;
use super::types::{Capacity, NodeId, Subject};
use crate::records::{Changes, Hashed, Records, Table};

impl Placer {
    pub(crate) fn save(&mut self, changes: &mut Changes) {
        self.claims.save(changes);
        self.reservations.save(changes);
    }

    /// Each node comes with whether it is drained.
    pub(crate) fn load(
        records: &Records,
        nodes: Vec<(NodeId, Capacity, bool)>,
    ) -> Result<Self, String> {
        let mut placer = Self {
            claims: Hashed::load(records, Table::Claims)?,
            reservations: Hashed::load(records, Table::Reservations)?,
            ..Self::default()
        };
        for (id, capacity, is_drained) in nodes {
            let mut node = Node::new(id, capacity);
            node.is_drained = is_drained;
            placer.nodes.insert(node);
            placer.freed.insert(Pool::Node(id));
        }
        for (&id, claim) in placer.claims.iter() {
            let latest = claim.seat.as_ref().map_or(claim.ticket, |seat| seat.since);
            placer.last_ticket = placer.last_ticket.max(latest);
            if let Some(seat) = &claim.seat {
                placer.nodes.tenants(seat.node).claims.insert(id);
                placer.rotation.note(&claim.strategy, seat.node, 0);
            } else {
                let shape = Shape::Claim(claim.ask.clone());
                placer.queue.join(shape, (claim.ticket, Subject::Claim(id)));
            }
        }
        for (&id, reservation) in placer.reservations.iter() {
            placer.last_ticket = placer.last_ticket.max(reservation.ticket);
            if reservation.bundles.is_empty() {
                let shape = Shape::Reservation(reservation.layout.clone());
                placer.queue.join(shape, (reservation.ticket, Subject::Reservation(id)));
            }
            for (position, bundle) in reservation.bundles.iter().enumerate() {
                let Some(bundle) = bundle else { continue };
                placer.nodes.tenants(bundle.node).bundles.insert((id, position));
            }
        }
        for id in placer.nodes.iter().map(|node| node.id).collect::<Vec<_>>() {
            placer.charge_tenants(id);
        }
        placer.serve();
        Ok(placer)
    }

    pub(crate) fn waiting_claims(&self) -> impl Iterator<Item = super::ClaimId> {
        self.claims.iter().filter(|(_, claim)| claim.seat.is_none()).map(|(&id, _)| id)
    }
}
