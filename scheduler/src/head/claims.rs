//! Between requests and the placer: who has claimed what, and what follows from each decision.

use std::time::Duration;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;

use super::{Action, Asker, Grant, Head, Timer};
use crate::placement::{
    Capacity, ClaimId, Decision, Demand, NodeId, Packing, Placer, ReservationId, Strategy, Subject,
};
use crate::records::{Changes, Hashed, Records, Table};
use crate::{Claim, DeathCause, Place, Reply, StoreError};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Claimant {
    Actor(ProcessId),
    Task(Asker),
    /// The next incarnation of this supervisor.
    Berth(ProcessId),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Reservation {
    pub asker: Asker,
    pub bundles: Vec<Demand>,
    pub packing: Packing,
    pub nodes: Option<Vec<String>>,
}

#[derive(Default)]
pub(super) struct Claims {
    pub placer: Placer,
    pub made: u64,
    claimants: Hashed<ClaimId, Claimant>,
    pub reservations: Hashed<ReservationId, Reservation>,
    /// Requests, oldest first, that wait while nodes look for accelerators.
    held: Vec<Held>,
    /// The claims that the placer has no room for. Its clock runs only while there are some.
    waiting: FxHashSet<ClaimId>,
    is_ticking: bool,
}

enum Held {
    Claim(ClaimId, Demand, Strategy),
    Reservation(ReservationId),
}

impl Claims {
    pub fn save(&mut self, changes: &mut Changes) {
        debug_assert!(self.held.is_empty() || changes.0.is_empty(), "only embedded nodes are lazy");
        self.claimants.save(changes);
        self.reservations.save(changes);
        self.placer.save(changes);
    }

    pub fn load(
        records: &Records,
        made: u64,
        nodes: Vec<(NodeId, Capacity, bool)>,
    ) -> Result<Self, StoreError> {
        let placer = Placer::load(records, nodes)?;
        Ok(Self {
            waiting: placer.waiting_claims().collect(),
            placer,
            made,
            claimants: Hashed::load(records, Table::Claimants)?,
            reservations: Hashed::load(records, Table::Groups)?,
            ..Self::default()
        })
    }

    pub fn release(&mut self, id: ClaimId) {
        self.claimants.remove(&id);
        self.waiting.remove(&id);
        self.placer.handle_release(id);
    }

    pub fn has(&self, id: ClaimId) -> bool {
        self.claimants.contains_key(&id)
    }

    pub fn hand_over(&mut self, id: ClaimId, claimant: Claimant) {
        self.claimants.insert(id, claimant);
    }

    pub fn unreserve(&mut self, id: ReservationId) {
        self.reservations.remove(&id);
        self.placer.handle_unreserve(id);
    }

    /// How many claims and placement groups have no room yet.
    pub fn count_waiting(&self) -> usize {
        self.waiting.len() + self.reservations.values().filter(|it| it.nodes.is_none()).count()
    }

    pub fn why_waiting(&self, subject: Subject) -> String {
        let why = self.placer.why_waiting(subject);
        why.unwrap_or_else(|| "the nodes are looking for their accelerators".into())
    }

    /// Passes on the requests that were held and are still wanted.
    pub fn pass_held(&mut self) {
        for held in std::mem::take(&mut self.held) {
            match held {
                Held::Claim(id, demand, strategy) if self.claimants.contains_key(&id) => {
                    self.placer.handle_claim(id, demand, strategy);
                }
                Held::Reservation(id) => {
                    if let Some(Reservation { bundles, packing, .. }) = self.reservations.get(&id) {
                        self.placer.handle_reserve(id, bundles.clone(), *packing);
                    }
                }
                Held::Claim(..) => {}
            }
        }
    }
}

impl Head {
    pub(super) fn claim(&mut self, claimant: Claimant, from: ProcessId, claim: &Claim) -> ClaimId {
        let node_of = |process: &ProcessId| self.node_of(*process);
        let strategy = match &claim.place {
            Place::Any => Strategy::Any,
            Place::Spread => {
                Strategy::Spread(format!("{:?} {}", self.live[&from].job, claim.label))
            }
            Place::OnNode(name) => Strategy::OnNode(name.clone()),
            Place::Near(process) => node_of(process).map_or(Strategy::Any, Strategy::Near),
            Place::AwayFrom(process) => node_of(process).map_or(Strategy::Any, Strategy::AwayFrom),
            Place::Bundle(reservation, bundle) => Strategy::Bundle(*reservation, *bundle),
        };
        self.claims.made += 1;
        let id = ClaimId(self.claims.made);
        self.claims.claimants.insert(id, claimant);
        if self.discover([&claim.demand]) {
            self.claims.held.push(Held::Claim(id, claim.demand.clone(), strategy));
        } else {
            self.claims.placer.handle_claim(id, claim.demand.clone(), strategy);
        }
        id
    }

    pub(super) fn reserve(
        &mut self,
        asker: Asker,
        id: ReservationId,
        bundles: Vec<Demand>,
        packing: Packing,
    ) {
        if self.discover(&bundles) {
            self.claims.held.push(Held::Reservation(id));
        } else {
            self.claims.placer.handle_reserve(id, bundles.clone(), packing);
        }
        self.claims.reservations.insert(id, Reservation { asker, bundles, packing, nodes: None });
        self.grants.insert(asker, Grant::Reservation(id));
    }

    /// Tasks run to their end, since their workers keep the results of others too.
    pub(super) fn remove_group(&mut self, id: ReservationId) {
        let is_inside = |process: &ProcessId| {
            let place = self.supervisor(*process).map(|it| &it.terms.spec.claim.place);
            matches!(place, Some(Place::Bundle(group, _)) if *group == id)
        };
        for supervisor in Vec::from_iter(self.live.keys().copied().filter(is_inside)) {
            let cause = DeathCause::Crashed("its placement group was removed".into());
            self.end_supervisor(supervisor, cause);
        }
        if let Some(reservation) = self.claims.reservations.get(&id) {
            self.refuse(reservation.asker, "it has been removed".into());
        }
    }

    /// Carries out the placer's next decision. False if it has none.
    pub(super) fn take_decision(&mut self) -> bool {
        let Some(decision) = self.claims.placer.poll_decision() else { return false };
        match decision {
            Decision::Waiting(Subject::Claim(claim), _)
                if self.claims.claimants.contains_key(&claim) =>
            {
                self.claims.waiting.insert(claim);
                self.keep_ticking();
            }
            Decision::Placed { claim, .. } => _ = self.claims.waiting.remove(&claim),
            _ => {}
        }
        let claimant = |claim| self.claims.claimants.get(&claim).copied();
        let asker = |id| self.claims.reservations.get(&id).map(|reservation| reservation.asker);
        match decision {
            Decision::Placed { claim, node, devices } => match claimant(claim) {
                // Its node has gone since.
                Some(Claimant::Actor(id)) if !self.nodes.contains_key(&node) => {
                    self.claim_again(id)
                }
                Some(Claimant::Berth(id)) => self.grant_berth(id, node, devices),
                Some(Claimant::Actor(id)) => self.launch(id, node, None, &devices),
                Some(Claimant::Task(asker)) => self.staff(asker, node, devices),
                None => {}
            },
            Decision::Reserved { reservation, nodes } => {
                let names: Vec<_> =
                    nodes.iter().map(|node| self.nodes[node].name.clone()).collect();
                if let Some(reservation) = self.claims.reservations.get_mut(&reservation) {
                    reservation.nodes = Some(names.clone());
                    let asker = reservation.asker;
                    self.reply(asker, Ok(Reply::Reserved(names)));
                }
            }
            // A task that waits for its turn is nothing to tell of.
            Decision::Waiting(Subject::Claim(claim), why) => {
                if let Some(Claimant::Actor(id)) = claimant(claim) {
                    self.warn(id, format!("{} waits: {why}", self.live[&id].name));
                }
            }
            Decision::Waiting(Subject::Reservation(id), why) => {
                if let Some((process, _)) = asker(id) {
                    self.warn(process, format!("a placement group waits: {why}"));
                }
            }
            Decision::Refused(Subject::Claim(claim), why) => match claimant(claim) {
                Some(Claimant::Actor(id)) => self.refuse_actor(id, why),
                Some(Claimant::Berth(id)) => self.refuse_berth(id),
                Some(Claimant::Task(asker)) => self.refuse(asker, why),
                None => {}
            },
            Decision::Refused(Subject::Reservation(id), why) => {
                asker(id).into_iter().for_each(|asker| self.refuse(asker, why.clone()));
            }
        }
        true
    }

    pub(super) fn tick(&mut self) {
        self.claims.is_ticking = false;
        self.claims.placer.handle_tick();
        self.keep_ticking();
    }

    pub(super) fn keep_ticking(&mut self) {
        if !self.claims.waiting.is_empty() && !std::mem::replace(&mut self.claims.is_ticking, true)
        {
            self.actions.push_back(Action::Timer(Duration::from_secs(1), Timer::Tick));
        }
    }

    pub(super) fn refuse(&mut self, asker: Asker, why: String) {
        self.reply(asker, Err(why.into()));
        self.end(asker);
    }
}
