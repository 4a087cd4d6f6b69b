//! The five promises, and the checks that wait for the end of the faults.

use std::fmt;
use std::sync::Arc;

use futures::FutureExt;
use stayput_actor_core::Error;
use stayput_actor_core::proto::inspection::Wanted;
use stayput_actor_core::shell::slot::Slot;
use stayput_scheduler::{ProcessState, ToHead};

use crate::schedule::Time;
use crate::world::{DETECTION, DRIVER, Event, TICK, World};

/// How long each stage may take. It covers a head's wait for members that died while it was away,
/// and a job's time to stop.
const STAGE_LIMIT: Time = 30 * DETECTION;

/// What holds under any faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    /// Whatever depends on a fault ends, in bounded time.
    WaitsEnd = 1,
    /// A fetch has the published bytes.
    RightBytes,
    /// A call runs in order, and no more often than it asked. One incarnation counts at a time.
    OnceInOrder,
    /// When the refs are gone, so are the memory, the registrations and the processes.
    NothingLeaks,
    /// Nothing dies unless a fault hit it, or its gang.
    NoneDiesOfAnother,
}

/// A promise that was not kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Broken {
    /// Which.
    pub promise: Promise,
    /// When, on the simulated clock.
    pub at_ms: u32,
    /// How.
    pub how: String,
}

impl fmt::Display for Broken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { promise, at_ms, how } = self;
        write!(f, "promise {} ({promise:?}) is broken at {at_ms} ms: {how}", *promise as u8)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Busy,
    /// The faults are over, and every ref is dropped. It began at this time.
    Settling(Time),
    /// The program has ended.
    Ending(Time),
    Over,
}

type Unmet = Option<(Promise, &'static str)>;

fn unless(holds: bool, promise: Promise, how: &'static str) -> Unmet {
    (!holds).then_some((promise, how))
}

impl World {
    pub fn check(&mut self, holds: bool, promise: Promise, how: impl FnOnce() -> String) {
        if !holds && self.broken.is_none() {
            self.broken = Some(Broken { promise, at_ms: self.schedule.now, how: how() });
        }
    }

    pub fn check_progress(&mut self) {
        let now = self.schedule.now;
        self.schedule.after(TICK.max(self.calm_at.saturating_sub(now)), Event::Check);
        let (since, unmet) = match self.stage {
            Stage::Busy if now >= self.calm_at => {
                self.stage = Stage::Settling(now);
                return (0..self.processes.len()).for_each(|process| self.act(process, |_| {}));
            }
            Stage::Settling(since) => (since, self.unsettled()),
            Stage::Ending(since) => (since, self.left_over()),
            Stage::Busy | Stage::Over => return,
        };
        match (unmet, self.stage) {
            (Some((promise, how)), _) => {
                self.check(now < since + STAGE_LIMIT, promise, || how.into())
            }
            (None, Stage::Settling(_)) => {
                self.stage = Stage::Ending(now);
                self.act(DRIVER, |_| {});
                self.act(DRIVER, |world| world.tell_head(DRIVER, ToHead::Finish));
            }
            (None, _) => self.stage = Stage::Over,
        }
    }

    fn unsettled(&mut self) -> Unmet {
        use Promise::{NothingLeaks, WaitsEnd};
        let live = || self.processes.iter().filter(|process| process.is_alive);
        let has_steps = live().any(|it| it.worker.env.port().holdings.steps > 0);
        let is_zombie = live().any(|it| self.members[it.member].is_given_up);
        let has_buffers = live().any(|it| !it.worker.env.port().holdings.buffers.is_empty());
        unless(!has_steps, WaitsEnd, "a call, a fetch or a query has not ended")
            .or(unless(live().all(|it| it.turns.is_idle()), WaitsEnd, "a collective has not ended"))
            .or(unless(!is_zombie, NothingLeaks, "a process that was given up runs on"))
            .or(unless(!has_buffers, NothingLeaks, "memory outlives its refs"))
            .or_else(|| {
                let is_freed = (0..self.processes.len()).all(|process| self.is_empty(process));
                unless(is_freed, NothingLeaks, "an object outlives its refs")
            })
            .or_else(|| {
                let actors = self.processes[DRIVER].worker.env.port().holdings.actors.clone();
                let is_known = |actor: &Arc<Slot>| match actor.process().now_or_never() {
                    Some(Ok(_) | Err(Error::Died { .. })) => true,
                    _ => !self.processes[DRIVER].is_alive,
                };
                unless(actors.iter().all(is_known), WaitsEnd, "an actor neither serves nor is dead")
            })
    }

    fn is_empty(&mut self, process: usize) -> bool {
        let stats = self.inspect(process, Wanted::default()).map(|it| it.stats);
        stats.is_none_or(|it| it.objects + it.views + it.fetches == 0)
    }

    fn left_over(&self) -> Unmet {
        let leak = |holds, how| unless(holds, Promise::NothingLeaks, how);
        leak(self.processes.iter().all(|it| !it.is_alive), "a process outlives its job").or_else(
            || {
                let left = self.head.roll.as_ref().expect("the faults are over").snapshot();
                let is_dead = |state: &_| matches!(state, ProcessState::Dead(_));
                let mut resources = left.nodes.iter().flat_map(|node| &node.resources);
                let nodes = self.members[1..].iter().filter(|node| node.is_alive).count();
                leak(
                    left.processes.iter().all(|it| is_dead(&it.state)),
                    "the head lists a dead process",
                )
                .or(leak(resources.all(|each| each.used == 0.0), "resources are still taken"))
                .or(leak(left.names.is_empty() && left.reservations.is_empty(), "a grant is left"))
                .or(leak(left.nodes.len() == nodes, "the head has other nodes than run"))
            },
        )
    }
}
