//! Tells the head what this worker has left to do, so that the end of its job does not cut that short.

use rustc_hash::FxHashSet;
use stayput_gpu_objects::ObjectId;
use stayput_scheduler::{Chore, DeathCause, ToHead};

use super::System;
use crate::Error;

#[derive(Default)]
pub(super) struct Chores {
    /// The actors that have an `on_stop` hook, and have not been dropped.
    pub hooked: FxHashSet<ObjectId>,
    /// How many actors are in their hook or their drop.
    pub stopping: usize,
    has_job_ended: bool,
    told: Option<Chore>,
    /// The restartable actor that was stopped for its hook, and the calls that it ran then.
    interrupted: Option<(ObjectId, Vec<ObjectId>)>,
}

impl System {
    pub(super) fn report_chores(&mut self) {
        let Chores { hooked, stopping, has_job_ended, told, .. } = &mut self.chores;
        let chore = match *stopping > 0 && *has_job_ended {
            true => Some(Chore::Stopping),
            false => (!hooked.is_empty()).then_some(Chore::Hook),
        };
        if std::mem::replace(told, chore) != chore {
            let (config, _) = self.runtime.settings.get().expect("the lane has started");
            self.head.send(ToHead::Chores(chore.map(|chore| (chore, config.stop_timeout))));
        }
    }

    pub(super) fn note_stopping(&mut self) {
        self.chores.stopping += 1;
        self.report_chores();
    }

    /// The head may have restarted, and know of none.
    pub(super) fn note_job_ended(&mut self) {
        self.chores.has_job_ended = true;
        if self.chores.stopping > 0 || !self.chores.hooked.is_empty() {
            self.chores.told = None;
        }
        self.report_chores();
    }

    pub(super) fn run_hooks(&mut self) {
        for token in self.chores.hooked.clone() {
            self.stop_actor(token);
            let Some(actor) = self.actors.all.get(&token) else { continue };
            let running = actor.host.cancel_all();
            if self.incarnate.is_some() && !actor.host.is_packed {
                self.chores.interrupted.get_or_insert((token, running));
            }
        }
    }

    /// If a restartable actor's call has ended for the sake of its hook, the error that lets its
    /// caller try the next incarnation.
    pub(super) fn interruption(
        &self,
        token: ObjectId,
        call: ObjectId,
        error: &Error,
    ) -> Option<Error> {
        let (_, running) = self.chores.interrupted.as_ref().filter(|it| it.0 == token)?;
        let ended = |has_run| Error::ended(&self.runtime.me.name, DeathCause::Stopped, has_run);
        match running.contains(&call) {
            true => matches!(error, Error::Cancelled { .. }).then(|| ended(true)),
            false => Some(ended(false)).filter(|ended| ended == error),
        }
    }
}
