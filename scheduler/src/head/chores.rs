//! The time between the end of a job's program and the killing of its workers.
//!
//! They are killed once a second has passed in which none had a chore. While one has, all live on,
//! since a hook may call any of them. Actors that are still held or busy are stopped for the sake of
//! their hooks only when no other is stopping, so a hook can call the actors that its own holds.

use std::time::Duration;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::ProcessId;

use super::{Action, Head, Timer};
use crate::{Chore, DeathCause, FromHead, JobId};

pub(super) const GRACE: Duration = Duration::from_secs(1);

pub(super) fn out_of_time(time: Duration, since: &str) -> DeathCause {
    DeathCause::Crashed(format!(
        "its on_stop hook or its drop had not ended {time:?} after {since}; raise stop_timeout_ms \
         if it needs longer"
    ))
}

/// Those of one job. A head that starts from its store asks for them again.
#[derive(Default)]
pub(super) struct Chores {
    open: FxHashMap<ProcessId, (Chore, Duration)>,
    /// Whether an actor has been stopping since the last review.
    was_busy: bool,
    waited: Duration,
}

impl Chores {
    pub fn forget(&mut self, worker: ProcessId) {
        self.open.remove(&worker);
    }
}

impl Head {
    fn chores(&mut self, job: JobId) -> Option<&mut Chores> {
        self.jobs.live.get_mut(&job).map(|job| &mut job.chores)
    }

    pub(super) fn chore_of(&self, worker: ProcessId) -> Option<(Chore, Duration)> {
        self.jobs.live.get(&self.live.get(&worker)?.job?)?.chores.open.get(&worker).copied()
    }

    pub(super) fn forget_chore(&mut self, worker: ProcessId) {
        let chores = self.live[&worker].job.and_then(|job| self.chores(job));
        chores.into_iter().for_each(|chores| chores.forget(worker));
    }

    pub(super) fn note_chore(&mut self, worker: ProcessId, chore: Option<(Chore, Duration)>) {
        if let Some(cause) = self.live[&worker].cause.clone().filter(|_| chore.is_none()) {
            self.note_failed_chore(worker, &cause);
        }
        let Some(chores) = self.live[&worker].job.and_then(|job| self.chores(job)) else { return };
        chores.was_busy |= matches!(chore, Some((Chore::Stopping, _)));
        match chore {
            Some(chore) => drop(chores.open.insert(worker, chore)),
            None => chores.forget(worker),
        }
    }

    /// Starts the time of a job whose program has ended.
    pub(super) fn await_chores(&mut self, job: JobId) {
        for worker in self.jobs.workers(job) {
            if self.live.get(&worker).is_some_and(|it| !it.is_detached && it.peer.is_some()) {
                self.tell(worker, FromHead::JobEnded);
            }
        }
        self.actions.push_back(Action::Timer(GRACE, Timer::Grace(job)));
    }

    pub(super) fn review_chores(&mut self, job: JobId) {
        let Some(Chores { open, was_busy, waited }) =
            self.jobs.live.get_mut(&job).map(|it| &mut it.chores)
        else {
            return;
        };
        *waited += GRACE;
        let open = open.iter().filter(|it| self.live.get(it.0).is_some_and(|it| !it.is_detached));
        let is_busy = open.clone().any(|(_, (chore, _))| *chore == Chore::Stopping);
        let (was_busy, waited) = (std::mem::replace(was_busy, is_busy), *waited);
        let mut open = Vec::from_iter(open.map(|(&worker, &(_, time))| (time, worker)));
        open.sort_unstable();
        // The first second is not counted, since a hook may not have been asked for until then.
        let is_over = open.last().map_or(!was_busy, |&(longest, _)| waited > longest);
        if is_over {
            open.into_iter().for_each(|(time, worker)| self.cut_short(job, worker, time));
            return self.kill_workers(job, false);
        }
        if !was_busy {
            open.into_iter().for_each(|(_, worker)| self.tell(worker, FromHead::RunHooks));
        }
        self.actions.push_back(Action::Timer(GRACE, Timer::Grace(job)));
    }

    fn cut_short(&mut self, job: JobId, worker: ProcessId, time: Duration) {
        let cause = out_of_time(time, "its job did");
        self.note_failed_chore(worker, &cause);
        self.warn(worker, format!("{} is killed: {cause}", self.live[&worker].name));
        self.note_cause(worker, cause);
        self.forget_chore(worker);
        self.jobs.driver(job).into_iter().for_each(|it| self.tell(it, FromHead::CutShort));
    }
}
