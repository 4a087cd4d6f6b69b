//! The time between the end of a job's program and the killing of its workers.
//!
//! They are killed once a second has passed in which none had a cleanup. While one has, all live on,
//! since a hook may call any of them. Actors that are still held or busy are stopped for the sake of
//! their hooks only when no other is stopping, so a hook can call the actors that its own holds.

use std::time::Duration;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::ProcessId;

use super::{Action, Head, Timer};
use crate::{Cleanup, DeathCause, FromHead, JobId};

pub(super) const GRACE: Duration = Duration::from_secs(1);

pub(super) fn out_of_time(time: Duration, since: &str) -> DeathCause {
    DeathCause::Crashed(format!(
        "its on_stop hook or its drop had not ended {time:?} after {since}; raise stop_timeout_ms \
         if it needs longer"
    ))
}

/// Those of one job. A head that starts from its store asks for them again.
#[derive(Default)]
pub(super) struct Cleanups {
    open: FxHashMap<ProcessId, (Cleanup, Duration)>,
    /// Whether an actor has been stopping since the last review.
    was_busy: bool,
    waited: Duration,
}

impl Cleanups {
    pub fn forget(&mut self, worker: ProcessId) {
        self.open.remove(&worker);
    }
}

impl Head {
    fn cleanups(&mut self, job: JobId) -> Option<&mut Cleanups> {
        self.jobs.live.get_mut(&job).map(|job| &mut job.cleanups)
    }

    pub(super) fn cleanup_of(&self, worker: ProcessId) -> Option<(Cleanup, Duration)> {
        self.jobs.live.get(&self.live.get(&worker)?.job?)?.cleanups.open.get(&worker).copied()
    }

    pub(super) fn forget_cleanup(&mut self, worker: ProcessId) {
        let cleanups = self.live[&worker].job.and_then(|job| self.cleanups(job));
        cleanups.into_iter().for_each(|cleanups| cleanups.forget(worker));
    }

    pub(super) fn note_cleanup(&mut self, worker: ProcessId, cleanup: Option<(Cleanup, Duration)>) {
        if let Some(cause) = self.live[&worker].cause.clone().filter(|_| cleanup.is_none()) {
            self.note_failed_cleanup(worker, &cause);
        }
        let Some(cleanups) = self.live[&worker].job.and_then(|job| self.cleanups(job)) else {
            return;
        };
        cleanups.was_busy |= matches!(cleanup, Some((Cleanup::Stopping, _)));
        match cleanup {
            Some(cleanup) => drop(cleanups.open.insert(worker, cleanup)),
            None => cleanups.forget(worker),
        }
    }

    /// Starts the time of a job whose program has ended.
    pub(super) fn await_cleanups(&mut self, job: JobId) {
        for worker in self.jobs.workers(job) {
            if self.live.get(&worker).is_some_and(|it| !it.is_detached && it.peer.is_some()) {
                self.tell(worker, FromHead::JobEnded);
            }
        }
        self.actions.push_back(Action::Timer(GRACE, Timer::Grace(job)));
    }

    pub(super) fn review_cleanups(&mut self, job: JobId) {
        let Some(Cleanups { open, was_busy, waited }) =
            self.jobs.live.get_mut(&job).map(|it| &mut it.cleanups)
        else {
            return;
        };
        *waited += GRACE;
        let open = open.iter().filter(|it| self.live.get(it.0).is_some_and(|it| !it.is_detached));
        let is_busy = open.clone().any(|(_, (cleanup, _))| *cleanup == Cleanup::Stopping);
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
        self.note_failed_cleanup(worker, &cause);
        self.warn(worker, format!("{} is killed: {cause}", self.live[&worker].name));
        self.note_cause(worker, cause);
        self.forget_cleanup(worker);
        self.note_status(job, 1);
        self.jobs.driver(job).into_iter().for_each(|it| self.tell(it, FromHead::CutShort));
    }
}
