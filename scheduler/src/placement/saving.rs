//! The placer's records: its claims and reservations. What is free follows from those.

use super::nodes::Node;
use super::placer::{Placer, Supply};
use super::queue::Shape;
use super::types::{Capacity, NodeId, Subject};
use crate::StoreError;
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
    ) -> Result<Self, StoreError> {
        let mut placer = Self {
            claims: Hashed::load(records, Table::Claims)?,
            reservations: Hashed::load(records, Table::Reservations)?,
            ..Self::default()
        };
        for (id, capacity, is_drained) in nodes {
            let mut node = Node::new(id, capacity);
            node.is_drained = is_drained;
            placer.nodes.insert(node);
            placer.freed.insert(Supply::Node(id));
        }
        for (&id, claim) in placer.claims.iter() {
            let latest = claim.allotment.as_ref().map_or(claim.serial, |allotment| allotment.since);
            placer.last_serial = placer.last_serial.max(latest);
            if let Some(allotment) = &claim.allotment {
                placer.nodes.tenants(allotment.node).claims.insert(id);
                placer.rotation.note(&claim.strategy, allotment.node, 0);
            } else {
                let shape = Shape::Claim(claim.ask.clone());
                placer.queue.join(shape, (claim.serial, Subject::Claim(id)));
            }
        }
        for (&id, reservation) in placer.reservations.iter() {
            placer.last_serial = placer.last_serial.max(reservation.serial);
            if reservation.bundles.is_empty() {
                let shape = Shape::Reservation(reservation.layout.clone());
                placer.queue.join(shape, (reservation.serial, Subject::Reservation(id)));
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
        self.claims.iter().filter(|(_, claim)| claim.allotment.is_none()).map(|(&id, _)| id)
    }
}
