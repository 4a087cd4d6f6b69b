//! Nodes: joining, looking for accelerators, draining and leaving.
//!
//! A drain belongs to a name. It holds for a node that comes back, until it is taken back or the node
//! is stopped on request.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{ProcessId, Unavailable};

use super::faults::Faults;
use super::{Action, Asker, Head};
use crate::Reply;
use crate::placement::{CPU, Capacity, Demand, NodeId};
use crate::protocol::ToNode;
use crate::{Death, DeathCause, Refusal};

#[derive(Serialize, Deserialize)]
pub(super) struct Node {
    pub name: String,
    pub address: IpAddr,
    pub capacity: Capacity,
    #[serde(skip)]
    pub workers: FxHashSet<ProcessId>,
    pub is_draining: bool,
    /// Whether it is being stopped on request, so that its drain ends with it.
    #[serde(skip)]
    is_let_go: bool,
    /// Whether it is ending its workers.
    #[serde(skip)]
    is_leaving: bool,
    pub faults: Faults,
    /// For a node that looks for accelerators only when asked: the kinds that it has been asked
    /// for, and whether it has answered.
    asked: Option<BTreeMap<String, bool>>,
}

impl Node {
    pub fn is_open(&self) -> bool {
        !self.is_draining && !self.is_leaving
    }

    /// How many with this demand its CPUs have room for.
    pub fn runs_at_once(&self, demand: &Demand) -> f64 {
        let cpus = |of: &BTreeMap<String, f64>| of.get(CPU).copied().unwrap_or(0.0);
        match cpus(&demand.resources) {
            0.0 => f64::INFINITY,
            each => cpus(&self.capacity.resources) / each,
        }
    }
}

impl Head {
    /// The nodes that have this name, or it and a number, up to the first such name that is free.
    pub fn namesakes(&self, name: &str) -> (Vec<NodeId>, String) {
        let taken: BTreeMap<_, _> = self.nodes.iter().map(|(&id, node)| (&node.name, id)).collect();
        let (mut namesakes, mut free) = (Vec::new(), name.to_owned());
        while let Some(&id) = taken.get(&free) {
            namesakes.push(id);
            free = format!("{name}-{}", namesakes.len() + 1);
        }
        (namesakes, free)
    }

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
        capacity.name = self.namesakes(&capacity.name).1;
        let is_draining = self.drained.remove(&capacity.name).is_some();
        let node = Node {
            name: capacity.name.clone(),
            address,
            capacity: capacity.clone(),
            workers: FxHashSet::default(),
            is_draining,
            is_let_go: false,
            is_leaving: false,
            faults: Faults::default(),
            asked: is_lazy
                .then(|| capacity.devices.keys().map(|kind| (kind.clone(), true)).collect()),
        };
        match is_draining {
            true => self.claims.placer.handle_drained_node(id, capacity),
            false => self.claims.placer.handle_node(id, capacity),
        }
        let name = node.name.clone();
        self.nodes.insert(id, node);
        self.resettle();
        name
    }

    /// A node has left; or, if its workers are not known to be reaped, been given up for silent.
    pub fn handle_node_gone(&mut self, id: NodeId, is_reaped: bool) {
        let Some(node) = self.nodes.get(&id) else { return };
        let (cause, workers) = (DeathCause::NodeLost(node.name.clone()), node.workers.clone());
        let lost = (!node.is_let_go).then(|| format!("node {}", node.name));
        if node.is_draining && !node.is_let_go {
            self.drained.insert(node.name.clone(), ());
        }
        self.claims.placer.handle_node_gone(id);
        let death = Death { is_reaped, ..cause.into() };
        // A gang's members must not be killed for each other's loss.
        workers.iter().for_each(|&worker| self.note_cause(worker, death.cause.clone()));
        workers.into_iter().for_each(|worker| self.handle_exit(worker, death.clone()));
        let reason =
            if is_reaped { "it has left the cluster" } else { "it fell silent, and was given up" };
        lost.into_iter().for_each(|name| self.note_mishap(name, None, reason.into()));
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

    pub(super) fn await_discovery(&mut self, asker: Asker, kind: String) {
        match self.discover([&Demand { accelerator: Some((kind, 1.0)), ..Demand::default() }]) {
            true => self.discoverers.push(asker),
            false => self.reply(asker, Ok(Reply::Done)),
        }
    }

    pub(super) fn take_discovery(
        &mut self,
        id: NodeId,
        kind: String,
        ids: Result<Vec<String>, Unavailable>,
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
            for asker in std::mem::take(&mut self.discoverers) {
                self.reply(asker, Ok(Reply::Done));
            }
        }
    }

    pub(super) fn find_node(&self, name: &str) -> Result<NodeId, Refusal> {
        let found = self.nodes.iter().find(|(_, node)| node.name == name);
        Ok(found.map(|(&id, _)| id).ok_or_else(|| {
            let names: Vec<_> = self.nodes.values().take(20).map(|node| &node.name).collect();
            format!("there is no node {name:?}; the cluster has {names:?}")
        })?)
    }

    pub(super) fn drain(&mut self, name: &str) -> Result<(), Refusal> {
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

    pub(super) fn undrain(&mut self, name: &str) -> Result<(), Refusal> {
        if self.drained.remove(&name.to_owned()).is_some() {
            return Ok(());
        }
        let id = self.find_node(name)?;
        let node = self.nodes.get_mut(&id).expect("it was just found");
        if node.is_leaving || node.is_let_go {
            return Err(format!("node {name:?} is stopping").into());
        }
        node.is_draining = false;
        node.workers.clone().into_iter().for_each(|worker| self.call_off_move(worker));
        self.claims.placer.handle_undrain(id);
        self.resettle();
        Ok(())
    }

    /// Drains a node that is to be stopped.
    pub(super) fn let_go(&mut self, name: &str) -> Result<NodeId, Refusal> {
        let id = self.find_node(name)?;
        self.drain(name)?;
        self.nodes.get_mut(&id).expect("it was just found").is_let_go = true;
        Ok(id)
    }

    pub(super) fn tell_to_stop(&mut self, id: NodeId) {
        self.close_orderly_stop(Some(id), false);
        self.note_leaving(id);
        self.actions.push_back(Action::Node(id, ToNode::Stop));
    }

    /// Its workers die of that. None of them is restarted there, or uses up a restart.
    pub(super) fn note_leaving(&mut self, id: NodeId) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        node.is_leaving = true;
        let (cause, workers) = (DeathCause::NodeLost(node.name.clone()), node.workers.clone());
        let workers = BTreeSet::from_iter(workers);
        workers.iter().for_each(|&worker| self.note_cause(worker, cause.clone()));
        self.claims.placer.handle_drain(id);
        workers.into_iter().for_each(|worker| self.evict(worker, &cause));
    }
}
