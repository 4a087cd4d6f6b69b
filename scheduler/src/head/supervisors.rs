//! Supervisors: the lasting identities of actors that are restarted, and who keeps them alive.
//!
//! Invariants:
//! 1. A supervisor has at most one current incarnation. Any other has died, been given up for silent,
//!    or said that it runs nothing any more.
//! 2. Followers are told `Serving` only of the current incarnation, and `Away` before of another.
//! 3. Once a supervisor has a fate, it gets no new incarnation.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;

use super::moves::Berth;
use super::processes::{Kind, Process};
use super::{Asker, Grant, Head};
use crate::{
    Death, DeathCause, FromHead, KEPT_LIMIT_BYTES, Life, Refusal, Reply, Supervision,
    supervisor_peer,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Phase {
    /// It has no incarnation: it backs off, or waits for the rest of its gang.
    Down,
    Starting,
    /// It waits for its gang's group.
    Constructed,
    Serving,
    /// Its incarnation has been told to retire.
    Retiring,
    /// Its incarnation has been killed.
    Doomed,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Supervisor {
    /// Without the recipe.
    pub terms: Supervision,
    pub phase: Phase,
    pub current: Option<ProcessId>,
    /// How many incarnations it has had, the current one included.
    pub incarnations: u32,
    pub restarts: u32,
    /// How many restarts it has had in a row.
    pub row: u32,
    /// What it is to die of, when its incarnation has ended.
    pub fate: Option<DeathCause>,
    /// Incarnations that were given up for silent.
    pub fenced: Vec<ProcessId>,
    /// Room for its next incarnation, while its node is drained.
    pub berth: Option<Berth>,
    pub followers: BTreeSet<Asker>,
    /// The supervisors that follow it.
    keepers: BTreeSet<ProcessId>,
}

impl Supervisor {
    pub fn new(terms: Supervision) -> Self {
        Self {
            terms,
            phase: Phase::Down,
            current: None,
            incarnations: 0,
            restarts: 0,
            row: 0,
            fate: None,
            fenced: Vec::new(),
            berth: None,
            followers: BTreeSet::new(),
            keepers: BTreeSet::new(),
        }
    }
}

pub(super) fn check_size(what: &str, bytes: &[u8]) -> Result<(), Refusal> {
    match bytes.len() {
        ..=KEPT_LIMIT_BYTES => Ok(()),
        len => Err(format!("its {what} has {len} bytes; the limit is {KEPT_LIMIT_BYTES}").into()),
    }
}

impl Head {
    pub(super) fn supervisor(&self, id: ProcessId) -> Option<&Supervisor> {
        match &self.live.get(&id)?.kind {
            Kind::Supervisor(supervisor) => Some(supervisor),
            _ => None,
        }
    }

    pub(super) fn supervisor_mut(&mut self, id: ProcessId) -> Option<&mut Supervisor> {
        match &mut self.live.get_mut(&id)?.kind {
            Kind::Supervisor(supervisor) => Some(supervisor),
            _ => None,
        }
    }

    /// The supervisor whose current incarnation this is.
    pub(super) fn supervisor_of(&self, worker: ProcessId) -> Option<ProcessId> {
        let Kind::Actor { spawner, .. } = self.live.get(&worker)?.kind else { return None };
        (self.supervisor(spawner)?.current == Some(worker)).then_some(spawner)
    }

    pub(super) fn supervise(&mut self, asker: Asker, mut terms: Supervision) {
        let id = terms.supervisor;
        if !self.is_known(id) {
            let checked = self.check_parent(asker.0).and(check_size("recipe", &terms.recipe));
            if let Err(reason) = checked {
                return self.reply(asker, Err(reason));
            }
            let parent = &self.live[&asker.0];
            let (job, is_detached) = (parent.job, parent.is_detached || terms.spec.is_detached);
            let name = self.jobs.number(job.expect("it was checked"), &terms.spec.claim.label);
            self.recipes.insert(id, std::mem::take(&mut terms.recipe));
            let kind = Kind::Supervisor(Box::new(Supervisor::new(terms)));
            let mut process = Process::new(kind, name.clone(), job);
            (process.is_detached, process.peer) = (is_detached, Some(supervisor_peer(id, name)));
            self.add_process(id, process);
            self.keep_followed(id);
        }
        if let Some(peer) = self.supervisor(id).and_then(|_| self.live[&id].peer.clone()) {
            self.reply(asker, Ok(Reply::Supervised(peer)));
        }
        self.follow(asker, id);
        self.start_if_gathered(id);
    }

    /// Makes a supervisor a follower of those to which its recipe has handles.
    pub(super) fn keep_followed(&mut self, id: ProcessId) {
        for other in self.supervisor(id).map(|it| it.terms.follows.clone()).unwrap_or_default() {
            self.supervisor_mut(other).filter(|_| other != id).map(|it| it.keepers.insert(id));
        }
    }

    pub(super) fn keep_no_more(&mut self, id: ProcessId, others: Vec<ProcessId>) {
        for other in others {
            if self.supervisor_mut(other).is_some_and(|other| other.keepers.remove(&id)) {
                self.stop_if_unfollowed(other);
            }
        }
    }

    pub(super) fn follow(&mut self, asker: Asker, id: ProcessId) {
        let Some(supervisor) = self.supervisor_mut(id) else {
            return self.reply(asker, Err(self.deaths.of(id).cause.to_string().into()));
        };
        supervisor.followers.insert(asker);
        self.grants.insert(asker, Grant::Follow(id));
        self.reply(asker, Ok(Reply::Life(self.life(id))));
    }

    pub(super) fn unfollow(&mut self, asker: Asker, id: ProcessId) {
        self.supervisor_mut(id).map(|supervisor| supervisor.followers.remove(&asker));
        self.stop_if_unfollowed(id);
    }

    pub(super) fn stop_if_unfollowed(&mut self, id: ProcessId) {
        let is_unfollowed = |it: &Supervisor| {
            it.followers.is_empty() && it.keepers.is_empty() && !it.terms.spec.is_detached
        };
        if self.supervisor(id).is_some_and(is_unfollowed) && !self.is_handed_over(id) {
            self.end_supervisor(id, DeathCause::Stopped);
        }
    }

    fn life(&self, id: ProcessId) -> Life {
        let serving = self.supervisor(id).filter(|it| it.phase == Phase::Serving).and_then(|it| {
            let fenced = it.fenced.iter().filter(|&&old| !self.deaths.of(old).is_reaped);
            Some(Life::Serving {
                peer: self.live.get(&it.current?)?.peer.clone()?,
                incarnation: it.incarnations - 1,
                fenced: fenced.copied().collect(),
            })
        });
        let stuck = || self.why_stuck(id).filter(|_| !self.replacements.contains_key(&id));
        let stuck = || Some(Life::Stuck(format!("{} waits: {}", self.live[&id].name, stuck()?)));
        serving.or_else(stuck).unwrap_or(Life::Away)
    }

    /// Invariant 2.
    pub(super) fn enter(&mut self, id: ProcessId, phase: Phase) {
        let Some(supervisor) = self.supervisor_mut(id) else { return };
        let before = std::mem::replace(&mut supervisor.phase, phase);
        if (before == Phase::Serving) != (phase == Phase::Serving) {
            self.announce(id);
        }
    }

    pub(super) fn announce(&mut self, id: ProcessId) {
        let Some(supervisor) = self.supervisor(id) else { return };
        let (followers, life) = (supervisor.followers.clone(), self.life(id));
        for follower in followers {
            self.reply(follower, Ok(Reply::Life(life.clone())));
        }
    }

    pub(super) fn checkpoint(&mut self, from: ProcessId, bytes: Arc<[u8]>) -> Result<(), Refusal> {
        check_size("checkpoint", &bytes)?;
        if let Some(own) = self.candidate_for(from).and_then(|id| self.replacements.get_mut(&id)) {
            own.checkpoint = Some(bytes);
            return Ok(());
        }
        let id = self.supervisor_of(from);
        let id = id.ok_or("only the latest incarnation of a restartable actor can checkpoint")?;
        if let Some(replacement) = self.replacements.get_mut(&id) {
            replacement.is_stale |= self.checkpoints.get(&id) != Some(&bytes);
        }
        self.checkpoints.insert(id, bytes);
        Ok(())
    }

    /// Seals a supervisor's fate. For `Stopped` an actor that has been constructed runs its calls first.
    pub(super) fn end_supervisor(&mut self, id: ProcessId, cause: DeathCause) {
        let Some(supervisor) = self.supervisor_mut(id) else { return };
        if supervisor.fate.as_ref().is_some_and(|fate| *fate != DeathCause::Stopped) {
            return;
        }
        supervisor.fate = Some(cause.clone());
        match (supervisor.current, supervisor.phase) {
            (None, _) => self.bury(id, cause.into()),
            (Some(_), Phase::Retiring) if cause == DeathCause::Stopped => {}
            (Some(worker), Phase::Constructed | Phase::Serving) if cause == DeathCause::Stopped => {
                self.enter(id, Phase::Retiring);
                self.tell(worker, FromHead::Retire);
            }
            (Some(_), _) => self.doom(id, cause),
        }
    }

    /// Kills a supervisor's incarnation.
    pub(super) fn doom(&mut self, id: ProcessId, cause: DeathCause) {
        let Some(worker) = self.supervisor(id).and_then(|supervisor| supervisor.current) else {
            return;
        };
        self.enter(id, Phase::Doomed);
        self.note_cause(worker, cause);
        self.kill(worker);
    }

    /// What follows from a supervisor's death, which its watchers have been told of.
    pub(super) fn lose_supervisor(&mut self, id: ProcessId, name: &str, supervisor: Supervisor) {
        let cause = self.deaths.of(id).cause;
        let ended =
            DeathCause::Crashed(format!("{name}, which it was to replace, has ended: {cause}"));
        self.give_up_replacement(id, ended);
        self.programless.remove(&id);
        self.recipes.remove(&id);
        self.checkpoints.remove(&id);
        for follower in supervisor.followers {
            self.grants.remove(&follower);
            self.reply(follower, Err(cause.to_string().into()));
        }
        supervisor.berth.into_iter().for_each(|berth| self.claims.release(berth.claim));
        self.keep_no_more(id, supervisor.terms.follows);
        self.leave_gang(&supervisor.terms.gang, name, &cause);
    }

    /// A supervisor has no memory that others could have mapped, so it counts as reaped.
    pub(super) fn bury(&mut self, id: ProcessId, death: Death) {
        self.handle_exit(id, Death { is_reaped: true, ..death });
    }
}
