//! Incarnations: starting them, gang by gang, and what follows when one ends.
//!
//! An actor with no gang is a gang of one. A gang starts only when none of its members has an
//! incarnation, so the ranks that serve together were started together.

use std::time::Duration;

use stayput_gpu_objects::ProcessId;

use super::claims::Claimant;
use super::processes::{Kind, Process};
use super::supervisors::Phase;
use super::{Action, Head, Timer};
use crate::{Death, DeathCause, FromHead, Incarnation};

const BACKOFF_LIMIT: Duration = Duration::from_secs(30);
/// An incarnation that has served for this long ends a row of restarts.
const STEADY: Duration = Duration::from_secs(10);

/// The wait before the `row`th restart in a row.
pub(super) fn delay(backoff: Duration, row: u32) -> Duration {
    let Some(doublings) = row.checked_sub(2) else { return Duration::ZERO };
    backoff.saturating_mul(1 << doublings.min(31)).min(BACKOFF_LIMIT.max(backoff))
}

pub(super) fn lost_with(member: &str, cause: &DeathCause) -> DeathCause {
    DeathCause::Crashed(format!("its gang lost {member}: {cause}"))
}

impl Head {
    /// The live members of a supervisor's gang, by rank.
    pub(super) fn gang(&self, id: ProcessId) -> Vec<ProcessId> {
        match self.supervisor(id).map(|supervisor| &supervisor.terms.gang) {
            None => Vec::new(),
            Some(gang) if !gang.contains(&id) => vec![id],
            Some(gang) => {
                gang.iter().copied().filter(|&it| self.supervisor(it).is_some()).collect()
            }
        }
    }

    fn are_all(&self, gang: &[ProcessId], phase: Phase) -> bool {
        gang.iter().all(|&member| self.supervisor(member).is_some_and(|it| it.phase == phase))
    }

    /// Starts the first incarnations, once every member has been asked for.
    pub(super) fn start_if_gathered(&mut self, id: ProcessId) {
        let Some(supervisor) = self.supervisor(id).filter(|it| it.incarnations == 0) else {
            return;
        };
        let gang = &supervisor.terms.gang;
        let lost = gang.iter().filter_map(|&member| self.deaths.find(member));
        if let Some(death) = lost.into_iter().find(|death| death.cause != DeathCause::Stopped) {
            self.end_supervisor(id, lost_with("a member", &death.cause));
        } else if gang.iter().all(|&member| self.is_known(member)) {
            self.start_gang(id, 0);
        }
    }

    /// Does nothing unless the gang is down, and `id` has had this many incarnations. A cluster that
    /// is stopping leaves restarts to its next head.
    pub(super) fn start_gang(&mut self, id: ProcessId, incarnations: u32) {
        let gang = self.gang(id);
        let is_due = self.supervisor(id).is_some_and(|it| it.incarnations == incarnations);
        let is_held = (incarnations > 0 && self.is_cluster_stopping())
            || self.is_of_another_release(id)
            || self.replacements.get(&id).is_some_and(|it| it.has_begun);
        if is_due && !is_held && self.are_all(&gang, Phase::Down) {
            gang.into_iter().for_each(|member| self.incarnate(member));
        }
    }

    fn incarnate(&mut self, id: ProcessId) {
        let Some(supervisor) = self.supervisor(id).filter(|it| it.current.is_none()) else {
            return;
        };
        let worker = self.unused(id.derive(supervisor.incarnations.into()));
        let supervisor = self.supervisor_mut(id).expect("it was just found");
        supervisor.incarnations += 1;
        (supervisor.current, supervisor.phase) = (Some(worker), Phase::Starting);
        let (spec, restarts) = (Box::new(supervisor.terms.spec.clone()), Some(supervisor.restarts));
        self.replacements.get_mut(&id).into_iter().for_each(|it| it.is_stale = true);
        let berth = self.take_berth(id, worker);
        let claim = match &berth {
            Some((claim, ..)) => *claim,
            None => self.claim(Claimant::Actor(worker), id, &spec.claim),
        };
        let Process { name, job, is_detached, .. } = &self.live[&id];
        let kind = Kind::Actor { spawner: id, claim, spec, restarts };
        let mut process = Process::new(kind, name.clone(), *job);
        process.is_detached = *is_detached;
        self.add_process(worker, process);
        if let Some((_, node, devices)) = berth {
            self.launch(worker, node, None, &devices);
        }
    }

    /// Tells a worker that is ready what it is to become.
    pub(super) fn brief(&mut self, worker: ProcessId) {
        if let Some(id) = self.candidate_for(worker) {
            return self.brief_candidate(id);
        }
        let Some(id) = self.supervisor_of(worker) else { return };
        if self.programless.remove(&id).is_some() {
            self.announce(id);
        }
        let supervisor = self.supervisor(id).expect("it was just found");
        let incarnation = Incarnation {
            supervisor: self.live[&id].peer.clone().expect("a supervisor has a peer"),
            number: supervisor.incarnations - 1,
            recipe: self.recipes[&id].clone(),
            checkpoint: self.checkpoints.get(&id).cloned(),
        };
        if supervisor.phase == Phase::Starting {
            self.tell(worker, FromHead::Incarnate(Box::new(incarnation)));
        }
    }

    pub(super) fn note_constructed(&mut self, worker: ProcessId) {
        if let Some(id) = self.candidate_for(worker) {
            return self.note_candidate_constructed(id);
        }
        let Some(id) = self.supervisor_of(worker) else { return };
        if self.are_all(&[id], Phase::Starting) && self.live[&worker].peer.is_some() {
            self.enter(id, Phase::Constructed);
            self.assemble(id);
        }
    }

    /// A gang that lacks a member, which was stopped, has no group.
    pub(super) fn assemble(&mut self, id: ProcessId) {
        let gang = self.gang(id);
        if gang.is_empty() || !self.are_all(&gang, Phase::Constructed) {
            return;
        }
        if self.supervisor(id).is_some_and(|supervisor| supervisor.terms.gang != gang) {
            return self.serve(gang);
        }
        let peer = |&member: &_| self.live.get(&self.supervisor(member)?.current?)?.peer.clone();
        let peers: Vec<_> = gang.iter().filter_map(peer).collect();
        self.tell(peers[0].id, FromHead::Assemble(peers));
    }

    pub(super) fn note_assembled(&mut self, worker: ProcessId) {
        let gang = self.supervisor_of(worker).map(|id| self.gang(id)).unwrap_or_default();
        if self.are_all(&gang, Phase::Constructed) {
            self.serve(gang);
        }
    }

    pub(super) fn serve(&mut self, gang: Vec<ProcessId>) {
        for &member in &gang {
            self.enter(member, Phase::Serving);
            self.await_steady(member);
        }
        gang.into_iter().for_each(|member| self.seek_berth(member));
    }

    pub(super) fn await_steady(&mut self, id: ProcessId) {
        if let Some(supervisor) = self.supervisor(id).filter(|supervisor| supervisor.row > 0) {
            self.actions
                .push_back(Action::Timer(STEADY, Timer::Steady(id, supervisor.incarnations)));
        }
    }

    pub(super) fn note_steady(&mut self, id: ProcessId, incarnations: u32) {
        if let Some(supervisor) = self.supervisor_mut(id)
            && supervisor.incarnations == incarnations
            && supervisor.current.is_some()
        {
            supervisor.row = 0;
        }
    }

    /// A worker runs nothing any more.
    pub(super) fn note_retired(&mut self, worker: ProcessId) {
        let id = self.supervisor_of(worker).filter(|&id| self.are_all(&[id], Phase::Retiring));
        let cause = self.live[&worker].cause.clone().unwrap_or(DeathCause::Stopped);
        id.into_iter().for_each(|id| self.lose_incarnation(id, cause.clone().into()));
    }

    pub(super) fn lose_incarnation(&mut self, id: ProcessId, death: Death) {
        let mut fenced = self.supervisor(id).map(|it| it.fenced.clone()).unwrap_or_default();
        fenced.retain(|&old| !self.deaths.of(old).is_reaped);
        let has_heir = self.replacements.contains_key(&id) || self.checkpoints.contains_key(&id);
        let Some(supervisor) = self.supervisor_mut(id) else { return };
        fenced.extend(supervisor.current.take().filter(|_| !death.is_reaped));
        supervisor.fenced = fenced;
        let (was_moving, fate) = (supervisor.phase == Phase::Retiring, supervisor.fate.clone());
        let limit = supervisor.terms.max_restarts;
        // A move uses up no restart. But one that may have none must not begin anew, unnoticed.
        let is_free = was_moving && (limit > 0 || has_heir);
        let is_spent = !is_free && limit != u32::MAX && supervisor.restarts >= limit;
        if fate.is_none() && !is_spent && !was_moving {
            supervisor.restarts = supervisor.restarts.saturating_add(1);
            supervisor.row = supervisor.row.saturating_add(1);
        }
        self.enter(id, Phase::Down);
        if fate.is_some() || is_spent {
            // One that was to stop in good order may not have.
            let fate = fate.filter(|fate| !was_moving || *fate != DeathCause::Stopped);
            return self.bury(id, Death { cause: fate.unwrap_or(death.cause), ..death });
        }
        let cause = lost_with(&self.live[&id].name, &death.cause);
        for member in self.gang(id) {
            // One that retires is left to finish its calls.
            let spared = [Phase::Doomed, Phase::Retiring];
            if self.supervisor(member).is_some_and(|it| !spared.contains(&it.phase)) {
                self.doom(member, cause.clone());
            }
        }
        self.advance_replacement(id);
        self.restart_if_down(id, was_moving);
    }

    /// Each member has a timer, since any may be stopped meanwhile. The first one starts them all.
    pub(super) fn restart_if_down(&mut self, id: ProcessId, at_once: bool) {
        let gang = self.gang(id);
        if !self.are_all(&gang, Phase::Down) {
            return;
        }
        let members = gang.iter().filter_map(|&member| Some((member, self.supervisor(member)?)));
        let members: Vec<_> = members
            .map(|(member, it)| (member, it.incarnations, delay(it.terms.backoff, it.row)))
            .collect();
        let wait = members.iter().map(|member| member.2).max().filter(|_| !at_once);
        for (member, incarnations, _) in members {
            match if self.programless.contains_key(&id) {
                BACKOFF_LIMIT
            } else {
                wait.unwrap_or_default()
            } {
                _ if incarnations == 0 => self.start_if_gathered(member),
                Duration::ZERO => self.start_gang(member, incarnations),
                wait => {
                    let timer = Timer::Restart(member, incarnations);
                    self.actions.push_back(Action::Timer(wait, timer));
                }
            }
        }
    }

    /// A member's supervisor has died. Unless it was stopped, the others die with it.
    pub(super) fn leave_gang(&mut self, gang: &[ProcessId], name: &str, cause: &DeathCause) {
        if *cause != DeathCause::Stopped {
            for &member in gang {
                if self.supervisor(member).is_some_and(|it| it.fate.is_none()) {
                    self.end_supervisor(member, lost_with(name, cause));
                }
            }
        } else if let Some(&member) = gang.iter().find(|&&it| self.supervisor(it).is_some()) {
            self.assemble(member);
            self.restart_if_down(member, false);
        }
    }
}
