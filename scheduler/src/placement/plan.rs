//! Lays the bundles of a reservation over the nodes, without taking anything.
//!
//! This is bin packing. The search is exact for equal bundles; for unequal ones it places the
//! hardest first and takes back a bounded number of steps.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::index::Measure;
use super::nodes::{Node, Nodes, View};
use super::room::Need;
use super::types::{NodeId, Packing};

const BACKTRACK_LIMIT: usize = 2_000;

/// Each bundle's position and node, in the order in which they must be taken.
pub(super) type Assignment = Vec<(usize, NodeId)>;

pub(super) struct Planner<'a> {
    pub nodes: &'a Nodes,
    pub view: View,
    pub bundles: &'a [Need],
    /// A node to stay off.
    pub barred: Option<NodeId>,
}

impl Planner<'_> {
    pub fn plan(&self, packing: Packing) -> Option<Assignment> {
        match packing {
            Packing::StrictPack => self.on_one_node(),
            Packing::StrictSpread => self.on_several(packing),
            Packing::Pack => self.on_one_node().or_else(|| self.on_several(packing)),
            Packing::Spread => (self.on_several(Packing::StrictSpread))
                .or_else(|| self.on_several(packing))
                .or_else(|| self.on_one_node()),
        }
    }

    fn roomy(&self, need: &Need) -> impl Iterator<Item = &Node> {
        let nodes = self.nodes.search(self.view, &Measure::of_need(need), 0);
        nodes.filter(|node| Some(node.id) != self.barred)
    }

    fn on_one_node(&self) -> Option<Assignment> {
        let mut order: Vec<_> = self.bundles.iter().enumerate().collect();
        order.sort_by_key(|(_, need)| Reverse(*need));
        let mut sum = Need { share: order.first()?.1.share.clone(), ..Need::default() };
        for need in self.bundles {
            sum.labels.extend(need.labels.clone());
            for (name, parts) in &need.resources {
                *sum.resources.entry(name.clone()).or_default() += parts;
            }
        }
        let node = self.roomy(&sum).find(|node| {
            let mut room = node.room(self.view).clone();
            order.iter().all(|(_, need)| {
                (node.admits(need) && room.fits(need)).then(|| room.take(need)).is_some()
            })
        })?;
        Some(order.iter().map(|(bundle, _)| (*bundle, node.id)).collect())
    }

    fn on_several(&self, packing: Packing) -> Option<Assignment> {
        // The other bundles cannot spoil as many nodes as there are bundles, so no more are needed.
        let mut candidates = BTreeMap::new();
        let mut choices = BTreeMap::new();
        for need in self.bundles.iter().collect::<BTreeSet<_>>() {
            let roomy: Vec<_> = self.roomy(need).take(self.bundles.len()).collect();
            choices.insert(need, Some(roomy.len()).filter(|count| *count > 0)?);
            candidates.extend(roomy.into_iter().map(|node| (node.id, node)));
        }
        let is_exclusive = packing == Packing::StrictSpread;
        if is_exclusive && candidates.len() < self.bundles.len() {
            return None;
        }
        let mut order: Vec<_> = self.bundles.iter().enumerate().collect();
        order.sort_by_key(|(_, need)| (choices[need], Reverse(*need)));

        let nodes: Vec<_> = candidates.into_values().collect();
        let mut rooms: Vec<_> = nodes.iter().map(|node| node.room(self.view).clone()).collect();
        let mut tenants = vec![0_usize; nodes.len()];
        let mut backtracks_left = if choices.len() == 1 { 0 } else { BACKTRACK_LIMIT };
        // For each bundle so far: its node, how many nodes it has tried, and its devices.
        let mut steps: Vec<(usize, usize, Vec<String>)> = Vec::new();
        let mut tried = 0;
        while let Some((_, need)) = order.get(steps.len()) {
            let start =
                steps.last().map_or(0, |step| step.0 + usize::from(packing != Packing::Pack));
            let mut turns = (tried..nodes.len()).map(|turn| ((start + turn) % nodes.len(), turn));
            let found = turns.find(|&(at, _)| {
                !(is_exclusive && tenants[at] > 0) && nodes[at].admits(need) && rooms[at].fits(need)
            });
            if let Some((at, turn)) = found {
                tenants[at] += 1;
                steps.push((at, turn + 1, rooms[at].take(need)));
                tried = 0;
            } else {
                backtracks_left = backtracks_left.checked_sub(1)?;
                let (at, turns, devices) = steps.pop()?;
                tenants[at] -= 1;
                rooms[at].give_back(order[steps.len()].1, &devices);
                tried = turns;
            }
        }
        Some(
            order
                .iter()
                .zip(steps)
                .map(|((bundle, _), step)| (*bundle, nodes[step.0].id))
                .collect(),
        )
    }
}
