//! Putting another build in the place of a restartable actor, under the same supervisor.
//!
//! A *candidate* is constructed while the old incarnation serves. Only then does that retire. If it has
//! saved another checkpoint by its end, a second candidate starts from that one.
//!
//! Invariants:
//! 1. A supervisor keeps its recipe, its terms and its job until a candidate becomes its incarnation.
//!    So after a candidate's failure the old build serves on, or is started again.
//! 2. A candidate becomes the incarnation only if it was given the latest checkpoint, and there is no
//!    other incarnation.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;

use super::claims::Claimant;
use super::processes::{Kind, Process};
use super::supervisors::{Phase, check_size};
use super::{Asker, Grant, Head};
use crate::{DeathCause, FromHead, Incarnation, JobId, Refusal, Reply, Supervision};

#[derive(Serialize, Deserialize)]
pub(super) struct Replacement {
    asker: Asker,
    job: JobId,
    terms: Supervision,
    candidate: ProcessId,
    is_constructed: bool,
    /// Whether the checkpoint, or the count of incarnations, has changed since the candidate got it.
    pub is_stale: bool,
    /// What the candidate has saved.
    pub checkpoint: Option<Arc<[u8]>>,
    /// Whether the old build has been told to go. It is then not restarted, nor is this withdrawn.
    pub has_begun: bool,
}

impl Head {
    /// The supervisor whose candidate this is.
    pub(super) fn candidate_for(&self, worker: ProcessId) -> Option<ProcessId> {
        let Kind::Actor { spawner, .. } = self.live.get(&worker)?.kind else { return None };
        (self.replacements.get(&spawner)?.candidate == worker).then_some(spawner)
    }

    pub(super) fn replace(&mut self, asker: Asker, mut terms: Supervision, only_if_stuck: bool) {
        let id = terms.supervisor;
        if only_if_stuck && (self.why_stuck(id).is_none() || self.replacements.contains_key(&id)) {
            return self.reply(asker, Ok(Reply::Done));
        }
        let job = match self.check_replacement(asker.0, &terms, only_if_stuck) {
            Ok(job) => job,
            Err(reason) => return self.reply(asker, Err(reason)),
        };
        let old = &self.supervisor(id).expect("it was checked").terms;
        terms.spec.is_detached |= old.spec.is_detached;
        if terms.max_restarts == 0 {
            (terms.max_restarts, terms.backoff) = (old.max_restarts, old.backoff);
        }
        let (is_constructed, is_stale, checkpoint, has_begun) = Default::default();
        let replacement = Replacement {
            asker,
            job,
            terms,
            candidate: id,
            is_constructed,
            is_stale,
            checkpoint,
            has_begun,
        };
        self.replacements.insert(id, replacement);
        self.grants.insert(asker, Grant::Replace(id));
        self.announce_if_stuck(id);
        self.start_candidate(id);
    }

    fn check_replacement(
        &self,
        by: ProcessId,
        terms: &Supervision,
        only_if_stuck: bool,
    ) -> Result<JobId, Refusal> {
        self.check_parent(by).and(check_size("recipe", &terms.recipe))?;
        let (id, job) = (terms.supervisor, self.live[&by].job.expect("it was checked"));
        let old = self.supervisor(id).filter(|it| it.fate.is_none());
        let old = &old.ok_or("the actor that has its name is ending")?.terms;
        let Process { name, job: old_job, is_detached, .. } = &self.live[&id];
        let fault = if self.replacements.contains_key(&id) {
            "is being replaced already".into()
        } else if !old.gang.is_empty() || !terms.gang.is_empty() {
            "cannot be replaced as a member of a gang; kill that, and start another".into()
        } else if *old_job != Some(job) && !is_detached && !terms.spec.is_detached {
            "is another job's, and would end with this one; add detached()".into()
        } else if only_if_stuck && old.spec.claim.label != terms.spec.claim.label {
            format!("is a `{}`; use replace() to give its name another type", old.spec.claim.label)
        } else {
            return Ok(job);
        };
        Err(format!("{name} {fault}").into())
    }

    /// It gives the one before.
    fn start_candidate(&mut self, id: ProcessId) -> ProcessId {
        let worker = self.unused(self.replacements[&id].candidate.derive(u64::MAX));
        let replacement = self.replacements.get_mut(&id).expect("it is under way");
        (replacement.is_constructed, replacement.checkpoint) = (false, None);
        let earlier = std::mem::replace(&mut replacement.candidate, worker);
        let (spec, job) = (Box::new(replacement.terms.spec.clone()), replacement.job);
        let claim = self.claim(Claimant::Actor(worker), id, &spec.claim);
        let is_detached = spec.is_detached || self.live[&id].is_detached;
        let kind = Kind::Actor { spawner: id, claim, spec, restarts: Some(0) };
        let process = Process::new(kind, self.live[&id].name.clone(), Some(job));
        self.add_process(worker, Process { is_detached, ..process });
        earlier
    }

    pub(super) fn brief_candidate(&mut self, id: ProcessId) {
        let number = self.supervisor(id).expect("it is being replaced").incarnations;
        let replacement = self.replacements.get_mut(&id).expect("it has a candidate");
        replacement.is_stale = false;
        let (worker, recipe) = (replacement.candidate, replacement.terms.recipe.clone());
        let supervisor = self.live[&id].peer.clone().expect("a supervisor has a peer");
        let checkpoint = self.checkpoints.get(&id).cloned();
        let incarnation = Incarnation { supervisor, number, recipe, checkpoint };
        self.tell(worker, FromHead::Incarnate(Box::new(incarnation)));
    }

    pub(super) fn note_candidate_constructed(&mut self, id: ProcessId) {
        let replacement = self.replacements.get_mut(&id).expect("it has a candidate");
        if self.live[&replacement.candidate].peer.is_some() {
            (replacement.is_constructed, replacement.has_begun) = (true, true);
            self.advance_replacement(id);
        }
    }

    /// Takes the next step, if one is due.
    pub(super) fn advance_replacement(&mut self, id: ProcessId) {
        let Some(replacement) = self.replacements.get(&id).filter(|it| it.is_constructed) else {
            return;
        };
        match self.supervisor(id).filter(|it| it.fate.is_none()).map(|it| it.phase) {
            Some(Phase::Down) if replacement.is_stale => {
                let earlier = self.start_candidate(id);
                self.kill_for(earlier, DeathCause::Crashed("its checkpoint was outdated".into()));
            }
            Some(Phase::Down) => self.promote(id),
            Some(Phase::Serving) => drop(self.retire_gang(id)),
            Some(Phase::Starting | Phase::Constructed) => self.halt(id, "it was replaced"),
            Some(Phase::Retiring | Phase::Doomed) | None => {}
        }
    }

    fn promote(&mut self, id: ProcessId) {
        let Replacement { asker, job, mut terms, candidate, checkpoint, .. } =
            self.replacements.remove(&id).expect("it is under way");
        let old_recipe = self.recipes[&id].clone();
        self.recipes.insert(id, std::mem::take(&mut terms.recipe));
        checkpoint.into_iter().for_each(|checkpoint| self.checkpoints.insert(id, checkpoint));
        self.programless.remove(&id);

        let process = self.live.get_mut(&id).expect("it is being replaced");
        process.is_detached |= terms.spec.is_detached;
        let old_job = process.job.replace(job).filter(|&old| old != job);
        self.jobs.add(job, id, false);
        let supervisor = self.supervisor_mut(id).expect("it is being replaced");
        (supervisor.current, supervisor.restarts, supervisor.row) = (Some(candidate), 0, 0);
        supervisor.incarnations += 1;
        let (old, berth) =
            (std::mem::replace(&mut supervisor.terms, terms), supervisor.berth.take());
        berth.into_iter().for_each(|berth| self.claims.release(berth.claim));
        self.serve(vec![id]);
        self.keep_followed(id);
        let kept = &self.supervisor(id).expect("it serves").terms.follows;
        self.keep_no_more(
            id,
            Vec::from_iter(old.follows.into_iter().filter(|it| !kept.contains(it))),
        );
        old_job.into_iter().for_each(|old| self.leave_job(old, id));
        self.grants.remove(&asker);
        self.reply(asker, Ok(Reply::Replaced(old_recipe)));
    }

    pub(super) fn withdraw_replacement(&mut self, id: ProcessId) {
        if self.replacements.get(&id).is_some_and(|it| !it.has_begun) {
            self.give_up_replacement(id, DeathCause::Crashed("its spawn was given up".into()));
        }
    }

    /// Invariant 1.
    pub(super) fn give_up_replacement(&mut self, id: ProcessId, cause: DeathCause) {
        let Some(Replacement { asker, candidate, has_begun, .. }) = self.replacements.remove(&id)
        else {
            return;
        };
        self.announce_if_stuck(id);
        self.grants.remove(&asker);
        self.reply(asker, Err(cause.to_string().into()));
        self.kill_for(candidate, cause);
        if has_begun {
            self.restart_if_down(id, true);
        }
    }
}
