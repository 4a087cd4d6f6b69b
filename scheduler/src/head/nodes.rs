//! Nodes: joining, looking for accelerators, draining and leaving.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;

use super::faults::Faults;
use super::{Action, Head};
use crate::placement::{Capacity, Demand, NodeId};
use crate::protocol::ToNode;
use crate::{Death, DeathCause};

#[derive(Serialize, Deserialize)]
pub(super) struct Node {
    pub name: String,
    pub address: IpAddr,
    pub capacity: Capacity,
    #[serde(skip)]
    pub workers: FxHashSet<ProcessId>,
    pub is_draining: bool,
    pub faults: Faults,
    /// For a node that looks for accelerators only when asked: the kinds that it has been asked
    /// for, and whether it has answered.
    asked: Option<BTreeMap<String, bool>>,
}

impl Head {
    /// An id that no node has had.
    pub fn next_node(&mut self) -> NodeId {
        self.joins += 1;
        NodeId(self.joins - 1)
    }

    pub fn node_name(&self, id: NodeId) -> Option<String> {
        self.nodes.get(&id).map(|node| node.name.clone())
    }

    /// A node has joined. It returns its name, which is made unique. With `is_lazy` it has not
    /// looked for accelerators, so that a program that uses none loads no driver.
    pub fn handle_node(
        &mut self,
        id: NodeId,
        mut capacity: Capacity,
        address: IpAddr,
        is_lazy: bool,
    ) -> String {
        let taken: BTreeSet<_> = self.nodes.values().map(|node| &node.name).collect();
        let numbered = (2..).map(|number| format!("{}-{number}", capacity.name));
        let mut names = [capacity.name.clone()].into_iter().chain(numbered);
        capacity.name = names.find(|name| !taken.contains(name)).expect("there are more numbers");
        let node = Node {
            name: capacity.name.clone(),
            address,
            capacity: capacity.clone(),
            workers: FxHashSet::default(),
            is_draining: false,
            faults: Faults::default(),
            asked: is_lazy
                .then(|| capacity.devices.keys().map(|kind| (kind.clone(), true)).collect()),
        };
        self.claims.placer.handle_node(id, capacity);
        let name = node.name.clone();
        self.nodes.insert(id, node);
        self.resettle();
        name
    }

    /// A node has left; or, if its workers are not known to be reaped, been given up for silent.
    pub fn handle_node_gone(&mut self, id: NodeId, is_reaped: bool) {
        let Some(node) = self.nodes.get(&id) else { return };
        let (cause, workers) = (DeathCause::NodeLost(node.name.clone()), node.workers.clone());
        self.claims.placer.handle_node_gone(id);
        let death = Death { is_reaped, ..cause.into() };
        // A gang's members must not be killed for each other's loss.
        workers.iter().for_each(|&worker| self.note_cause(worker, death.cause.clone()));
        workers.into_iter().for_each(|worker| self.handle_exit(worker, death.clone()));
        self.note_begun(id, None);
        self.nodes.remove(&id);
        self.pass_held_if_discovered();
    }

    /// Asks the nodes for any kind of accelerator in `demands` that they have not looked for. True
    /// if the request must wait for an answer.
    pub(super) fn discover<'a>(&mut self, demands: impl IntoIterator<Item = &'a Demand>) -> bool {
        let mut must_wait = false;
        for (kind, _) in demands.into_iter().filter_map(|demand| demand.accelerator.as_ref()) {
            let lazy = self.nodes.iter().filter(|(_, node)| node.asked.is_some());
            for id in lazy.map(|(&id, _)| id).collect::<Vec<_>>() {
                let asked = self.nodes.get_mut(&id).and_then(|node| node.asked.as_mut());
                let asked = asked.expect("it was just found");
                must_wait |= !*asked.entry(kind.clone()).or_insert_with(|| {
                    self.actions.push_back(Action::Node(id, ToNode::Discover(kind.clone())));
                    false
                });
            }
        }
        must_wait
    }

    pub(super) fn take_discovery(
        &mut self,
        id: NodeId,
        kind: String,
        ids: Result<Vec<String>, String>,
    ) {
        if let Some(asked) = self.nodes.get_mut(&id).and_then(|node| node.asked.as_mut()) {
            asked.insert(kind.clone(), true);
            self.claims.placer.handle_devices(id, kind, ids);
            self.pass_held_if_discovered();
        }
    }

    fn pass_held_if_discovered(&mut self) {
        if self.nodes.values().flat_map(|node| &node.asked).flatten().all(|(_, &answered)| answered)
        {
            self.claims.pass_held();
        }
    }

    pub(super) fn find_node(&self, name: &str) -> Result<NodeId, String> {
        let found = self.nodes.iter().find(|(_, node)| node.name == name);
        found.map(|(&id, _)| id).ok_or_else(|| {
            let names: Vec<_> = self.nodes.values().take(20).map(|node| &node.name).collect();
            format!("there is no node {name:?}; the cluster has {names:?}")
        })
    }

    pub(super) fn drain(&mut self, name: &str) -> Result<(), String> {
        let id = self.find_node(name)?;
        let node = self.nodes.get_mut(&id).expect("it was just found");
        node.is_draining = true;
        self.claims.placer.handle_drain(id);
        for worker in node.workers.clone() {
            self.retire_idle(worker);
        }
        self.resettle();
        Ok(())
    }

    pub(super) fn stop_node(&mut self, name: &str) -> Result<(), String> {
        self.drain(name)?;
        self.actions.push_back(Action::Node(self.find_node(name)?, ToNode::Stop));
        Ok(())
    }

    /// Ends the cluster.
    pub fn handle_stop(&mut self) {
        let stops = self.nodes.keys().map(|&id| Action::Node(id, ToNode::Stop));
        self.actions.extend(stops.chain([Action::Stop]));
    }
}
