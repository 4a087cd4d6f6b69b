//! Tells the head what this worker has left to do, so that the end of its job does not cut that short.

use rustc_hash::FxHashSet;
use stayput_gpu_objects::ObjectId;
use stayput_scheduler::{Chore, ToHead};

use super::System;

#[derive(Default)]
pub(super) struct Chores {
    /// The actors that have an `on_stop` hook, and have not been dropped.
    pub hooked: FxHashSet<ObjectId>,
    /// How many actors are in their hook or their drop.
    pub stopping: usize,
    has_job_ended: bool,
    told: Option<Chore>,
}

impl System {
    pub(super) fn report_chores(&mut self) {
        let Chores { hooked, stopping, has_job_ended, told } = &mut self.chores;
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
            self.actors.all.get(&token).inspect(|actor| actor.host.cancel_all());
        }
    }
}
