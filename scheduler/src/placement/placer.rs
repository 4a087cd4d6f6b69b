//! The placer's state, and what each event does to it.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::Unavailable;

use super::choose::Rotation;
use super::fairness::Fairness;
use super::nodes::{Node, Nodes};
use super::queue::{Ask, Layout, Queue, Serial, Shape};
use super::room::{CPU, Need, Parts, Room};
use super::types::{
    Capacity, ClaimId, Decision, Demand, NodeId, Packing, ReservationId, Strategy, Subject,
};
use crate::records::Hashed;

/// What a claim takes its share from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Supply {
    Node(NodeId),
    Bundle(ReservationId, usize),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Claim {
    pub serial: Serial,
    pub ask: Arc<Ask>,
    pub strategy: Strategy,
    /// `None` while it waits.
    pub allotment: Option<Allotment>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Allotment {
    pub since: Serial,
    pub node: NodeId,
    pub pool: Supply,
    pub devices: Vec<String>,
    pub is_blocked: bool,
}

impl Claim {
    fn cpu(&self) -> Parts {
        self.ask.need.resources.get(CPU).copied().unwrap_or(0)
    }

    /// Takes from `room` what the claim has now.
    fn charge(&self, room: &mut Room) {
        let Some(allotment) = &self.allotment else { return };
        room.charge(&self.ask.need, &allotment.devices);
        room.add_cpu(if allotment.is_blocked { self.cpu() } else { 0 });
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Reservation {
    pub serial: Serial,
    pub layout: Arc<Layout>,
    /// Empty while it waits. A bundle whose node has left is `None`.
    pub bundles: Vec<Option<Bundle>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Bundle {
    pub node: NodeId,
    pub devices: Vec<String>,
    pub free: Room,
    pub claims: BTreeSet<ClaimId>,
}

/// The state machine. See the [module](super) for its invariants.
///
/// An event about an unknown id is ignored, as is a request under an id that is in use.
#[derive(Default)]
pub struct Placer {
    pub(super) nodes: Nodes,
    pub(super) claims: Hashed<ClaimId, Claim>,
    pub(super) reservations: Hashed<ReservationId, Reservation>,
    pub(super) queue: Queue,
    /// The pools that have gained room since the queue was last served.
    pub(super) freed: BTreeSet<Supply>,
    pub(super) rotation: Rotation,
    pub(super) fairness: Fairness,
    pub(super) decisions: VecDeque<Decision>,
    pub(super) last_serial: Serial,
}

impl Placer {
    /// A node joins. A known node changes its capacity, and keeps what runs on it.
    pub fn handle_node(&mut self, id: NodeId, capacity: Capacity) {
        let mut node = Node::new(id, capacity);
        let old = self.nodes.remove(id);
        let is_known = old.is_some();
        if let Some(old) = old {
            (node.is_drained, node.tenants) = (old.is_drained, old.tenants);
        }
        self.nodes.insert(node);
        self.charge_tenants(id);
        if is_known {
            self.refuse_the_hopeless(None);
        }
        self.freed.insert(Supply::Node(id));
        self.serve();
    }

    /// A node joins that takes nothing.
    pub fn handle_drained_node(&mut self, id: NodeId, capacity: Capacity) {
        let mut node = Node::new(id, capacity);
        node.is_drained = true;
        self.nodes.insert(node);
    }

    /// Takes from an empty node what its claims and bundles have.
    pub(super) fn charge_tenants(&mut self, id: NodeId) {
        let tenants = self.nodes.tenants(id);
        let (claims, bundles) = (tenants.claims.clone(), tenants.bundles.clone());
        self.nodes.change_free(id, |room| {
            for claim in claims.iter().map(|claim| &self.claims[claim]) {
                if claim
                    .allotment
                    .as_ref()
                    .is_some_and(|allotment| allotment.pool == Supply::Node(id))
                {
                    claim.charge(room);
                }
            }
            for (reservation, position) in bundles {
                let Reservation { layout, bundles, .. } = &self.reservations[&reservation];
                if let Some(bundle) = &bundles[position] {
                    room.charge(&layout.bundles[position], &bundle.devices);
                    self.freed.insert(Supply::Bundle(reservation, position));
                }
            }
        });
    }

    /// A node has discovered its devices of one kind. Until then it counts as having none.
    pub fn handle_devices(
        &mut self,
        id: NodeId,
        kind: String,
        ids: Result<Vec<String>, Unavailable>,
    ) {
        let Some(node) = self.nodes.get(id) else { return };
        let mut capacity = node.capacity.clone();
        capacity.devices.insert(kind, ids);
        self.handle_node(id, capacity);
    }

    /// Nothing new lands on the node, and what only it could meet is refused.
    pub fn handle_drain(&mut self, id: NodeId) {
        let Some(mut node) = self.nodes.remove(id) else { return };
        node.is_drained = true;
        self.nodes.insert(node);
        self.refuse_the_hopeless(None);
        self.serve();
    }

    /// The node takes claims again.
    pub fn handle_undrain(&mut self, id: NodeId) {
        let Some(mut node) = self.nodes.remove(id) else { return };
        node.is_drained = false;
        let bundles = node.tenants.bundles.iter().map(|&(id, at)| Supply::Bundle(id, at));
        self.freed.extend(bundles.chain([Supply::Node(id)]));
        self.nodes.insert(node);
        self.serve();
    }

    /// The node's claims and bundles vanish. Other bundles of their reservations stay.
    pub fn handle_node_gone(&mut self, id: NodeId) {
        let Some(node) = self.nodes.remove(id) else { return };
        for claim in &node.tenants.claims {
            if let Some(claim) = self.claims.remove(claim) {
                self.rotation.forget(&claim.strategy, id);
            }
        }
        for (reservation, position) in node.tenants.bundles {
            if let Some(reservation) = self.reservations.get_mut(&reservation) {
                reservation.bundles[position] = None;
            }
        }
        self.refuse_the_hopeless(None);
        self.serve();
    }

    /// Asks for the share of one actor or task.
    pub fn handle_claim(&mut self, id: ClaimId, demand: Demand, strategy: Strategy) {
        if self.claims.contains_key(&id) {
            return;
        }
        let ask = match Need::new(&demand) {
            Ok(need) => Arc::new(Ask::new(need, &strategy)),
            Err(why) => return self.refuse(Subject::Claim(id), why.into()),
        };
        let serial = self.next_serial();
        self.claims.insert(id, Claim { serial, ask: ask.clone(), strategy, allotment: None });
        self.admit(Shape::Claim(ask), (serial, Subject::Claim(id)));
    }

    /// Ends a claim, whether it is placed or waits.
    pub fn handle_release(&mut self, id: ClaimId) {
        self.set_blocked(id, false);
        let Some(claim) = self.claims.remove(&id) else { return };
        if let Some(allotment) = &claim.allotment {
            self.change_free(allotment.pool, |room| {
                room.give_back(&claim.ask.need, &allotment.devices)
            });
            self.nodes.tenants(allotment.node).claims.remove(&id);
            if let Some(bundle) = self.bundle_mut(allotment.pool) {
                bundle.claims.remove(&id);
            }
            self.rotation.forget(&claim.strategy, allotment.node);
            self.freed.insert(allotment.pool);
        } else {
            self.leave_queue(&Shape::Claim(claim.ask), (claim.serial, Subject::Claim(id)));
        }
        self.serve();
    }

    /// A blocked task lends its `cpu` to its node or bundle. When it unblocks it takes it back at
    /// once, even over capacity.
    pub fn handle_blocked(&mut self, id: ClaimId, is_blocked: bool) {
        if let Some(pool) = self.set_blocked(id, is_blocked).filter(|_| is_blocked) {
            self.stop_keeping(pool);
            self.freed.insert(pool);
            self.serve();
        }
    }

    /// A claim that waits takes an older one's place in the order, if it needs only CPUs which that
    /// one can lend.
    pub fn handle_stand_in(&mut self, id: ClaimId, lender: ClaimId) {
        let Some((claim, lender)) = self.claims.get(&id).zip(self.claims.get(&lender)) else {
            return;
        };
        let (need, serial) = (&claim.ask.need, lender.serial);
        let is_lendable = need.share.is_none()
            && need.resources.keys().all(|name| name == CPU)
            && claim.cpu() <= lender.cpu();
        if is_lendable && claim.allotment.is_none() && serial < claim.serial {
            let (shape, subject) = (Shape::Claim(claim.ask.clone()), Subject::Claim(id));
            self.leave_queue(&shape, (claim.serial, subject));
            self.claims.get_mut(&id).expect("it was just found").serial = serial;
            self.queue.join(shape, (serial, subject));
            self.serve();
        }
    }

    /// The claim's pool, if this changed anything.
    fn set_blocked(&mut self, id: ClaimId, is_blocked: bool) -> Option<Supply> {
        let claim = self.claims.get_mut(&id)?;
        let lent = if is_blocked { claim.cpu() } else { -claim.cpu() };
        let allotment =
            claim.allotment.as_mut().filter(|allotment| allotment.is_blocked != is_blocked)?;
        allotment.is_blocked = is_blocked;
        let pool = allotment.pool;
        self.change_free(pool, |room| room.add_cpu(lent));
        Some(pool)
    }

    /// Asks for all of the bundles at once. Nothing is taken or kept for them while they wait.
    pub fn handle_reserve(&mut self, id: ReservationId, bundles: Vec<Demand>, packing: Packing) {
        if self.reservations.contains_key(&id) {
            return;
        }
        let subject = Subject::Reservation(id);
        let check = |(at, demand)| Need::new(demand).map_err(|why| format!("bundle {at}: {why}"));
        let layout = match bundles.iter().enumerate().map(check).collect::<Result<Vec<_>, _>>() {
            Ok(bundles) if bundles.is_empty() => {
                return self.refuse(subject, "a placement group needs at least one bundle".into());
            }
            Ok(bundles) => Arc::new(Layout { bundles, packing }),
            Err(why) => return self.refuse(subject, why),
        };
        let serial = self.next_serial();
        let reservation = Reservation { serial, layout: layout.clone(), bundles: Vec::new() };
        self.reservations.insert(id, reservation);
        self.admit(Shape::Reservation(layout), (serial, subject));
    }

    /// Ends a reservation. Claims that run in it keep their share; those that wait are refused.
    pub fn handle_unreserve(&mut self, id: ReservationId) {
        let Some(reservation) = self.reservations.remove(&id) else { return };
        let Reservation { serial, layout, bundles } = reservation;
        for (position, bundle) in bundles.into_iter().enumerate() {
            let Some(bundle) = bundle else { continue };
            let pool = Supply::Node(bundle.node);
            self.nodes.tenants(bundle.node).bundles.remove(&(id, position));
            self.nodes.change_free(bundle.node, |room| {
                room.give_back(&layout.bundles[position], &bundle.devices);
                for claim in &bundle.claims {
                    let claim = self.claims.get_mut(claim).expect("a bundle's claims are known");
                    claim.charge(room);
                    claim.allotment.as_mut().expect("a bundle's claims are placed").pool = pool;
                }
            });
            self.freed.insert(pool);
        }
        self.leave_queue(&Shape::Reservation(layout), (serial, Subject::Reservation(id)));
        self.refuse_the_hopeless(Some(id));
        self.serve();
    }

    /// Whether a claim has lent its `cpu`.
    pub fn is_blocked(&self, id: ClaimId) -> bool {
        self.claims.get(&id).and_then(|it| it.allotment.as_ref()).is_some_and(|it| it.is_blocked)
    }

    /// Whether a claim is placed or waits.
    pub fn has_claim(&self, id: ClaimId) -> bool {
        self.claims.contains_key(&id)
    }

    /// The oldest decision not yet taken. Drain them after each event.
    pub fn poll_decision(&mut self) -> Option<Decision> {
        self.decisions.pop_front()
    }

    pub(super) fn next_serial(&mut self) -> Serial {
        self.last_serial += 1;
        self.last_serial
    }

    pub(super) fn bundle(&self, pool: Supply) -> Option<&Bundle> {
        let Supply::Bundle(id, position) = pool else { return None };
        self.reservations.get(&id)?.bundles.get(position)?.as_ref()
    }

    pub(super) fn bundle_mut(&mut self, pool: Supply) -> Option<&mut Bundle> {
        let Supply::Bundle(id, position) = pool else { return None };
        self.reservations.get_mut(&id)?.bundles.get_mut(position)?.as_mut()
    }

    pub(super) fn change_free<T>(
        &mut self,
        pool: Supply,
        change: impl FnOnce(&mut Room) -> T,
    ) -> T {
        match pool {
            Supply::Node(node) => self.nodes.change_free(node, change),
            Supply::Bundle(..) => change(&mut self.bundle_mut(pool).expect("a live bundle").free),
        }
    }
}
