//! Where an actor goes when it cannot stay where it was: off a drained node, or after a lost one.
//!
//! An actor on a drained node retires only once it has a *berth*, which is room elsewhere. So one
//! that has nowhere to go serves on.

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;

use super::Head;
use super::claims::Claimant;
use super::nodes::Node;
use super::processes::Kind;
use super::restarts::lost_with;
use super::supervisors::{Phase, Supervisor};
use crate::placement::{ClaimId, NodeId};
use crate::{Claim, DeathCause, FromHead, Place};

#[derive(Serialize, Deserialize)]
pub(super) struct Berth {
    pub claim: ClaimId,
    /// Its node and accelerators, once it has them.
    allotment: Option<(NodeId, Vec<String>)>,
    is_in_bundle: bool,
}

impl Head {
    /// Does nothing unless the actor serves on a drained node, and may be restarted.
    pub(super) fn seek_berth(&mut self, id: ProcessId) {
        let Some(supervisor) = self.supervisor(id) else { return };
        let node = self.node_of(id).and_then(|node| self.nodes.get(&node));
        if supervisor.phase == Phase::Serving
            && supervisor.terms.max_restarts > 0
            && supervisor.berth.is_none()
            && node.is_some_and(|node| node.is_draining)
        {
            self.claim_berth(id, supervisor.terms.spec.claim.clone());
        }
    }

    /// A worker's node is drained no more. One that has been told to retire still moves.
    pub(super) fn call_off_move(&mut self, worker: ProcessId) {
        let supervisor = self.supervisor_of(worker).and_then(|id| self.supervisor_mut(id));
        if let Some(berth) =
            supervisor.and_then(|it| it.berth.take_if(|berth| berth.allotment.is_none()))
        {
            self.claims.release(berth.claim);
        }
    }

    /// A worker's node is being stopped. That is no fault, so its actor's gang ends as one that moves.
    pub(super) fn evict(&mut self, worker: ProcessId, cause: &DeathCause) {
        let Some(id) = self.supervisor_of(worker) else { return };
        let (node, cause) = (self.node_of(id), lost_with(&self.live[&id].name, cause));
        for member in self.gang(id) {
            let is_staying =
                |it: &&Supervisor| !matches!(it.phase, Phase::Doomed | Phase::Retiring);
            let Some(current) =
                self.supervisor(member).filter(is_staying).and_then(|it| it.current)
            else {
                continue;
            };
            self.enter(member, Phase::Retiring);
            if self.node_of(member) != node {
                self.kill_for(current, cause.clone());
            }
        }
    }

    fn claim_berth(&mut self, id: ProcessId, wanted: Claim) {
        let claim = self.claim(Claimant::Berth(id), id, &wanted);
        let berth = Berth { claim, allotment: None, is_in_bundle: is_in_bundle(&wanted) };
        self.supervisor_mut(id).expect("only a supervisor moves").berth = Some(berth);
    }

    /// The whole gang retires, since its group must be formed anew.
    pub(super) fn grant_berth(&mut self, id: ProcessId, node: NodeId, devices: Vec<String>) {
        let Some(supervisor) = self.supervisor_mut(id) else { return };
        supervisor.berth.as_mut().expect("it has claimed one").allotment = Some((node, devices));
        self.retire_gang(id);
    }

    /// Returns the gang's incarnations that retire, now or since earlier.
    pub(super) fn retire_gang(&mut self, id: ProcessId) -> Vec<ProcessId> {
        let gang = self.gang(id);
        for &member in &gang {
            let serving = self.supervisor(member).filter(|it| it.phase == Phase::Serving);
            if let Some(worker) = serving.and_then(|it| it.current) {
                self.enter(member, Phase::Retiring);
                let followers = self.supervisor(member).into_iter().flat_map(|it| &it.followers);
                let callers = followers.filter_map(|it| self.live.get(&it.0)?.peer.clone());
                self.tell(worker, FromHead::HandOver(callers.collect()));
            }
        }
        let supervisors = gang.into_iter().filter_map(|member| self.supervisor(member));
        supervisors.filter(|it| it.phase == Phase::Retiring).filter_map(|it| it.current).collect()
    }

    pub(super) fn refuse_berth(&mut self, id: ProcessId) {
        let Some(supervisor) = self.supervisor_mut(id) else { return };
        let anywhere = Claim { place: Place::Any, ..supervisor.terms.spec.claim.clone() };
        let berth = supervisor.berth.take().expect("it has claimed one");
        self.claims.release(berth.claim);
        if berth.is_in_bundle {
            self.claim_berth(id, anywhere);
        }
    }

    /// Hands a berth to a new incarnation, if it is still good.
    pub(super) fn take_berth(
        &mut self,
        id: ProcessId,
        worker: ProcessId,
    ) -> Option<(ClaimId, NodeId, Vec<String>)> {
        let Berth { claim, allotment, .. } = self.supervisor_mut(id)?.berth.take()?;
        let is_open = |node: &NodeId| self.nodes.get(node).is_some_and(Node::is_open);
        let allotment =
            allotment.filter(|(node, _)| is_open(node) && self.claims.placer.has_claim(claim));
        match allotment {
            Some(_) => self.claims.hand_over(claim, Claimant::Actor(worker)),
            None => self.claims.release(claim),
        }
        allotment.map(|(node, devices)| (claim, node, devices))
    }

    /// No node could ever have room for a worker. Only a restart waits for one to join.
    pub(super) fn refuse_actor(&mut self, worker: ProcessId, why: String) {
        let cause = DeathCause::Crashed(why.clone());
        let Some(id) = self.supervisor_of(worker) else {
            return self.handle_exit(worker, cause.into());
        };
        if self.supervisor(id).is_some_and(|supervisor| supervisor.incarnations == 1) {
            return self.end_supervisor(id, cause);
        }
        let Some(Kind::Actor { spec, .. }) = self.live.get_mut(&worker).map(|it| &mut it.kind)
        else {
            return;
        };
        if is_in_bundle(&spec.claim) {
            spec.claim.place = Place::Any;
            return self.claim_again(worker);
        }
        self.warn(worker, format!("{} waits: {why}", self.live[&worker].name));
        self.stranded.insert(worker, why);
    }

    pub(super) fn claim_again(&mut self, worker: ProcessId) {
        let Some(Kind::Actor { claim, spec, .. }) = self.live.get(&worker).map(|it| &it.kind)
        else {
            return;
        };
        let (old, wanted) = (*claim, spec.claim.clone());
        self.claims.release(old);
        let new = self.claim(Claimant::Actor(worker), worker, &wanted);
        if let Some(Kind::Actor { claim, .. }) = self.live.get_mut(&worker).map(|it| &mut it.kind) {
            *claim = new;
        }
    }

    /// A node has joined or been drained.
    pub(super) fn resettle(&mut self) {
        for worker in self.stranded.keys().copied().collect::<Vec<_>>() {
            self.stranded.remove(&worker);
            self.claim_again(worker);
        }
        let drained = self.nodes.values().filter(|node| node.is_draining);
        let workers = drained.flat_map(|node| &node.workers);
        let supervisors: Vec<_> =
            workers.filter_map(|&worker| self.supervisor_of(worker)).collect();
        supervisors.into_iter().for_each(|id| self.seek_berth(id));
    }
}

fn is_in_bundle(claim: &Claim) -> bool {
    matches!(claim.place, Place::Bundle(..))
}
