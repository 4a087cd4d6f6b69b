//! Restartable actors whose own build cannot be started: its binary is missing, or another release of
//! Stayput made it. Each keeps its name, its checkpoint and its restarts until a build replaces it.

use stayput_gpu_objects::ProcessId;

use super::Head;
use super::supervisors::Phase;
use crate::DeathCause;

impl Head {
    pub(super) fn is_of_another_release(&self, id: ProcessId) -> bool {
        self.live
            .get(&id)
            .and_then(|it| it.job)
            .is_some_and(|it| self.jobs.outdated.contains_key(&it))
    }

    pub(super) fn why_stuck(&self, id: ProcessId) -> Option<String> {
        let why = match self.is_of_another_release(id) {
            true => "its program is of another release of Stayput",
            false => self.programless.get(&id)?,
        };
        Some(format!(
            "{why}; a get_or_create of its name starts the caller's build from its checkpoint"
        ))
    }

    /// Followers hear that it is stuck only while nothing is replacing it.
    pub(super) fn announce_if_stuck(&mut self, id: ProcessId) {
        if self.why_stuck(id).is_some() {
            self.announce(id);
        }
    }

    /// The head speaks this version of the protocol. True if the one that wrote its records did not,
    /// so that none of the processes in them can return.
    pub fn handle_version(&mut self, version: u32) -> bool {
        if self.version.get(&()) == Some(&version) {
            return false;
        }
        self.version.insert((), version);
        for job in Vec::from_iter(self.jobs.live.keys().copied()) {
            self.jobs.outdated.insert(job, ());
        }
        for id in Vec::from_iter(self.replacements.keys().copied()) {
            self.give_up_replacement(id, DeathCause::Crashed("Stayput was upgraded".into()));
        }
        for id in Vec::from_iter(self.live.keys().copied()) {
            self.halt(id, "Stayput was upgraded");
        }
        true
    }

    /// A node cannot get a worker's binary, and is about to report its end.
    pub(super) fn note_programless(&mut self, worker: ProcessId, why: String) {
        let has_served =
            |id: &ProcessId| self.supervisor(*id).is_some_and(|it| it.incarnations > 1);
        let Some(id) = self.supervisor_of(worker).filter(has_served) else { return };
        if self.live[&id].is_detached {
            for member in self.gang(id) {
                self.programless.insert(member, why.clone());
                self.announce(member);
            }
            self.halt(id, &why);
        }
    }

    /// Kills the incarnations of a supervisor's gang, for no fault of theirs, so that it uses up no
    /// restart.
    pub(super) fn halt(&mut self, id: ProcessId, why: &str) {
        let current = |member| Some((member, self.supervisor(member)?.current?));
        let members = Vec::from_iter(self.gang(id).into_iter().filter_map(current));
        members.iter().for_each(|&(member, _)| self.enter(member, Phase::Retiring));
        for (_, worker) in members {
            self.kill_for(worker, DeathCause::Crashed(why.into()));
        }
    }
}
