//! Picks the node or bundle for one claim.
//!
//! It compares the next few nodes that have room, starting after the last one picked. That is the
//! best choice on a small cluster, and a rotation at a fixed cost on a large one.

use rustc_hash::FxHashMap;

use super::index::{Measure, Slot};
use super::nodes::{Node, View};
use super::placer::{Claim, Placer, Supply};
use super::queue::{Ask, Scope};
use super::room::{Parts, Room, WHOLE};
use super::types::{NodeId, ReservationId, Strategy};

const NODES_COMPARED: usize = 16;

/// Where the next search starts: for all claims, and for each key of [`Strategy::Spread`].
#[derive(Default)]
pub(super) struct Rotation {
    next: Slot,
    spreads: FxHashMap<String, Spread>,
}

#[derive(Default)]
struct Spread {
    next: Slot,
    claims: FxHashMap<NodeId, usize>,
}

impl Rotation {
    pub fn note(&mut self, strategy: &Strategy, node: NodeId, next: Slot) {
        match strategy {
            Strategy::Any | Strategy::AwayFrom(_) => self.next = next,
            Strategy::Spread(key) => {
                let spread = self.spreads.entry(key.clone()).or_default();
                *spread.claims.entry(node).or_default() += 1;
                (spread.next, self.next) = (next, next);
            }
            // These would drag the rotation back to one place again and again.
            Strategy::OnNode(_) | Strategy::Near(_) | Strategy::Bundle(..) => {}
        }
    }

    pub fn forget(&mut self, strategy: &Strategy, node: NodeId) {
        let Strategy::Spread(key) = strategy else { return };
        let Some(spread) = self.spreads.get_mut(key) else { return };
        if let Some(count @ 2..) = spread.claims.remove(&node) {
            spread.claims.insert(node, count - 1);
        }
        if spread.claims.is_empty() {
            self.spreads.remove(key);
        }
    }
}

impl Ask {
    fn measures(&self) -> Vec<(Measure, Parts)> {
        let mut least = Measure::of_need(&self.need);
        if let Scope::Named(name) = &self.scope {
            least.insert(0, (Measure::Name(name.clone()), 1));
        }
        least
    }
}

impl Placer {
    /// A pool's node and what is free in the pool, unless it is gone.
    pub(super) fn look_at(&self, pool: Supply) -> Option<(&Node, &Room)> {
        match pool {
            Supply::Node(id) => self.nodes.get(id).map(|node| (node, node.room(View::Free))),
            Supply::Bundle(..) => {
                let bundle = self.bundle(pool)?;
                Some((self.nodes.get(bundle.node)?, &bundle.free))
            }
        }
    }

    /// The pools that could meet `ask` if they were empty.
    pub(super) fn able_pools<'a>(&'a self, ask: &'a Ask) -> Box<dyn Iterator<Item = Supply> + 'a> {
        if let Scope::Bundle(id, only) = ask.scope {
            let is_open =
                |pool: &Supply| self.look_at(*pool).is_some_and(|(n, _)| n.admits(&ask.need));
            let bundles = self.large_bundles(ask, id, only).map(move |at| Supply::Bundle(id, at));
            return Box::new(bundles.filter(is_open));
        }
        let nodes = self.nodes.search(View::Total, &ask.measures(), 0).map(|node| node.id);
        Box::new(nodes.filter(|id| Some(*id) != ask.away_from).map(Supply::Node))
    }

    /// The positions of the bundles that are large enough, whether or not they are reserved.
    pub(super) fn large_bundles(
        &self,
        ask: &Ask,
        id: ReservationId,
        only: Option<usize>,
    ) -> impl Iterator<Item = usize> {
        let needs = self.reservations.get(&id).map_or(&[][..], |r| &r.layout.bundles);
        let positions = only.map_or(0..needs.len(), |at| at..at.saturating_add(1));
        positions.filter(|at| needs.get(*at).is_some_and(|bundle| ask.need.is_within(bundle)))
    }

    pub(super) fn choose(&self, claim: &Claim) -> Option<Supply> {
        let Ask { need, away_from, .. } = &*claim.ask;
        let barred = self.fairness.barred(claim.serial, need);
        let has_room = |pool: &Supply| {
            Some(*pool) != barred
                && self
                    .look_at(*pool)
                    .is_some_and(|(node, free)| node.admits(need) && free.fits(need))
        };
        let fraction = need.share.as_ref().filter(|share| share.parts_of_each < WHOLE);
        let tightest = |room: &Room| room.roomy(fraction?).map(|(_, free)| *free).min();
        let search = |least: &[_], start| {
            let nodes = self.nodes.search(View::Free, least, start);
            let allowed = move |id| Some(id) != *away_from && Some(Supply::Node(id)) != barred;
            nodes.filter(move |node| allowed(node.id)).take(NODES_COMPARED)
        };
        let mut least = claim.ask.measures();
        match &claim.strategy {
            Strategy::Bundle(..) => {
                let pools = self.able_pools(&claim.ask).filter(has_room);
                return pools.min_by_key(|pool| {
                    self.bundle(*pool).map(|bundle| (tightest(&bundle.free), bundle.claims.len()))
                });
            }
            Strategy::Near(node) if has_room(&Supply::Node(*node)) => {
                return Some(Supply::Node(*node));
            }
            Strategy::Spread(key) if self.rotation.spreads.contains_key(key) => {
                let spread = &self.rotation.spreads[key];
                let node = search(&least, spread.next).min_by_key(|n| spread.claims.get(&n.id));
                return node.map(|node| Supply::Node(node.id));
            }
            _ => {}
        }
        let best = |least: &[_]| {
            let rank = |node: &&Node| (tightest(node.room(View::Free)), node.tenants.claims.len());
            search(least, self.rotation.next).min_by_key(rank).map(|node| Supply::Node(node.id))
        };
        if let Some(share) = fraction {
            least.insert(0, (Measure::SharedDevice(share.kind.clone()), share.parts_of_each));
            return best(&least).or_else(|| best(&least[1..]));
        }
        best(&least)
    }
}
