//! Says what is used, why a request waits, and why one can never be met.

use super::nodes::{Node, View};
use super::placer::{Placer, Supply};
use super::plan::Planner;
use super::queue::{Ask, Layout, Scope, Shape};
use super::room::{Need, Parts, Room, WHOLE, to_amount};
use super::types::{NodeId, Packing, ReservationId, ResourceUsage, Subject, quantity};

/// How many nodes or bundles a message names.
const LISTED: usize = 4;

impl Placer {
    /// The node's resources and then its kinds of device, each by name.
    pub fn usage(&self, id: NodeId) -> Vec<ResourceUsage> {
        let Some(node) = self.nodes.get(id) else { return Vec::new() };
        let rows = sums(node.room(View::Total)).zip(sums(node.room(View::Free)));
        rows.map(|((name, total), (_, free))| ResourceUsage {
            name: name.clone(),
            total: to_amount(total),
            used: to_amount(total - free),
        })
        .collect()
    }

    /// Why the request waits now, or `None` if it does not wait.
    pub fn why_waiting(&self, subject: Subject) -> Option<String> {
        match subject {
            Subject::Claim(id) => {
                let claim = self.claims.get(&id).filter(|claim| claim.allotment.is_none())?;
                let (ask, asked) = (&claim.ask, self.asked(&claim.ask));
                if matches!(ask.scope, Scope::Bundle(id, _) if self.is_pending(id)) {
                    return Some(format!("needs {asked}, which is not reserved yet"));
                }
                let barred = self.fairness.barred(claim.serial, &ask.need);
                let pools = self.able_pools(ask).filter_map(|pool| {
                    let (node, free) = self.look_at(pool)?;
                    let name = match pool {
                        Supply::Node(_) => format!("node {:?}", node.capacity.name),
                        Supply::Bundle(_, position) => format!("bundle {position}"),
                    };
                    let kept =
                        if barred == Some(pool) { ", kept for an older request" } else { "" };
                    Some(format!("{name} has {} free{kept}", amounts(node, free, &[&ask.need])))
                });
                Some(format!("needs {asked}, and no room is free: {}", list(pools)))
            }
            Subject::Reservation(id) => {
                let layout = &self.reservations.get(&id).filter(|_| self.is_pending(id))?.layout;
                let needs: Vec<_> = layout.bundles.iter().collect();
                let nodes = self.nodes.iter().filter(|node| !node.is_drained).map(|node| {
                    let free = amounts(node, node.room(View::Free), &needs);
                    format!("node {:?} has {free} free", node.capacity.name)
                });
                let asked = describe(layout);
                Some(format!("needs {asked}, and there is no room for all: {}", list(nodes)))
            }
        }
    }

    /// `None` if the open nodes could meet it when empty.
    pub(super) fn why_hopeless(&self, shape: &Shape) -> Option<String> {
        match shape {
            Shape::Claim(ask) if self.able_pools(ask).next().is_some() => None,
            Shape::Claim(ask) => {
                let what_exists = match &ask.scope {
                    Scope::Bundle(id, only) => self.why_no_bundle(ask, *id, *only)?,
                    Scope::Anywhere => self.inventory(self.nodes.iter(), &[&ask.need]),
                    Scope::Named(name) => {
                        let named = || self.nodes.iter().filter(|n| n.capacity.name == *name);
                        if named().next().is_some() {
                            self.inventory(named(), &[&ask.need])
                        } else {
                            let all = self.inventory(self.nodes.iter(), &[&ask.need]);
                            format!("no node has that name; {all}")
                        }
                    }
                };
                Some(format!(
                    "needs {}, which the cluster cannot give: {what_exists}",
                    self.asked(ask)
                ))
            }
            Shape::Reservation(layout) => {
                let bundles = &layout.bundles;
                let planner =
                    Planner { nodes: &self.nodes, view: View::Total, bundles, barred: None };
                planner.plan(layout.packing).is_none().then(|| {
                    format!(
                        "needs {}, which the cluster of {} cannot give: {}",
                        describe(layout),
                        count(self.nodes.len(), "node"),
                        self.inventory(self.nodes.iter(), &bundles.iter().collect::<Vec<_>>()),
                    )
                })
            }
        }
    }

    fn is_pending(&self, id: ReservationId) -> bool {
        self.reservations.get(&id).is_some_and(|reservation| reservation.bundles.is_empty())
    }

    fn why_no_bundle(&self, ask: &Ask, id: ReservationId, only: Option<usize>) -> Option<String> {
        let Some(reservation) = self.reservations.get(&id) else {
            return Some("the group was removed, or could not be reserved".into());
        };
        let mut large = self.large_bundles(ask, id, only).peekable();
        if large.peek().is_none() {
            let needs = &reservation.layout.bundles;
            return Some(match only.map(|at| (at, needs.get(at))) {
                Some((at, Some(need))) => format!("bundle {at} has {}", need.to_demand()),
                Some(_) => {
                    format!("the group has {}, counted from 0", count(needs.len(), "bundle"))
                }
                None => format!("the group has {}", describe(&reservation.layout)),
            });
        }
        let fates = large.map(|at| match self.look_at(Supply::Bundle(id, at)) {
            None => format!("bundle {at} was lost with its node"),
            Some((node, _)) => {
                let fate = if node.is_drained { "is drained" } else { "lacks the labels" };
                format!("bundle {at} is on node {:?}, which {fate}", node.capacity.name)
            }
        });
        (!self.is_pending(id)).then(|| list(fates))
    }

    fn asked(&self, ask: &Ask) -> String {
        let demand = ask.need.to_demand();
        match (&ask.scope, ask.away_from.and_then(|id| self.nodes.get(id))) {
            (Scope::Named(name), _) => format!("{demand} on node {name:?}"),
            (Scope::Bundle(_, Some(at)), _) => {
                format!("{demand} in bundle {at} of a placement group")
            }
            (Scope::Bundle(_, None), _) => format!("{demand} in a placement group"),
            (Scope::Anywhere, Some(node)) => {
                format!("{demand} away from node {:?}", node.capacity.name)
            }
            (Scope::Anywhere, None) => demand.to_string(),
        }
    }

    /// What the nodes have of the things asked for, those that come closest first.
    fn inventory<'a>(&self, nodes: impl Iterator<Item = &'a Node>, needs: &[&Need]) -> String {
        let mut nodes: Vec<_> = nodes.collect();
        let Some(need) = needs.iter().max().filter(|_| !nodes.is_empty()) else {
            return "there are no nodes".into();
        };
        nodes.sort_by_cached_key(|node| {
            let total = node.room(View::Total);
            let devices = need.share.as_ref().map(|share| total.roomy(share).count());
            let resources = need.resources.iter().map(|(name, parts)| {
                total.resources.get(name).map_or(0, |has| has.min(parts) * WHOLE / parts)
            });
            std::cmp::Reverse((node.admits(need), devices, resources.sum::<Parts>()))
        });
        list(nodes.iter().map(|node| match node.is_drained {
            true => format!("node {:?} is drained", node.capacity.name),
            false => {
                let total = amounts(node, node.room(View::Total), needs);
                format!("node {:?} has {total}", node.capacity.name)
            }
        }))
    }
}

fn sums(room: &Room) -> impl Iterator<Item = (&String, Parts)> {
    let devices = room.devices.iter().map(|(kind, all)| (kind, all.iter().map(|d| d.1).sum()));
    room.resources.iter().map(|(name, parts)| (name, *parts)).chain(devices)
}

/// What `room` has of each thing that the needs name.
fn amounts(node: &Node, room: &Room, needs: &[&Need]) -> String {
    let mut phrases = Vec::new();
    let mut say = |phrase| phrases.extend(Some(phrase).filter(|new| !phrases.contains(new)));
    for need in needs.chunk_by(|a, b| a == b).map(|run| run[0]).take(LISTED) {
        for name in need.resources.keys() {
            say(quantity(name, to_amount(room.resources.get(name).map_or(0, |has| 0.max(*has)))));
        }
        if let Some(share) = &need.share {
            let free = room.devices.get(&share.kind).into_iter().flatten().map(|d| d.1);
            let (kind, most) = (&share.kind, free.clone().max().unwrap_or(0));
            say(match node.capacity.devices.get(kind) {
                Some(Err(why)) => format!("no {kind} ({why})"),
                _ if (1..WHOLE).contains(&most) => format!("{} of one {kind}", to_amount(most)),
                _ => format!("{} {kind}", free.filter(|free| *free == WHOLE).count()),
            });
        }
        for key in need.labels.keys() {
            say(match node.capacity.labels.get(key) {
                Some(value) => format!("label {key}={}", value.escape_debug()),
                None => format!("no label {key}"),
            });
        }
    }
    if phrases.is_empty() { "room".into() } else { phrases.join(", ") }
}

fn describe(layout: &Layout) -> String {
    let runs = layout.bundles.chunk_by(|a, b| a == b);
    let bundles =
        list(runs.map(|run| format!("{} of {}", count(run.len(), "bundle"), run[0].to_demand())));
    match layout.packing {
        Packing::Pack | Packing::Spread => bundles,
        Packing::StrictPack => format!("{bundles}, all on one node"),
        Packing::StrictSpread => format!("{bundles}, each on a node of its own"),
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn list(mut items: impl Iterator<Item = String>) -> String {
    let listed = items.by_ref().take(LISTED).collect::<Vec<_>>().join("; ");
    if items.next().is_some() { listed + "; and more" } else { listed }
}
