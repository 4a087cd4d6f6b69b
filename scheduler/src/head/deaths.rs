//! The end of a process, and the record of it.
//!
//! A process that was only given up for silent is dead to the head, which takes nothing more from
//! it. But it may still run, so its watchers are told once more when it is known to be gone.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;

use super::Head;
use super::processes::{Kind, Process};
use crate::placement::NodeId;
use crate::records::{Changes, Hashed, Records, Table};
use crate::{Death, DeathCause, FromHead, JobId, Mishap, ProcessInfo, QueryId, StoreError};

/// How many deaths stay on record, and how many of those are listed and keep their last lines.
const KEPT: usize = 10_000;
const LISTED: usize = 200;
const MISHAPS_KEPT: usize = 100;

#[derive(Serialize, Deserialize)]
pub(super) struct Unreaped {
    pub node: Option<NodeId>,
    pub watchers: FxHashSet<ProcessId>,
}

#[derive(Default)]
pub(super) struct Deaths {
    /// Each with its place in the order of all.
    kept: Hashed<ProcessId, (u64, Death)>,
    count: u64,
    oldest_first: VecDeque<ProcessId>,
    pub unreaped: Hashed<ProcessId, Unreaped>,
    pub listed: VecDeque<ProcessInfo>,
    /// Apart from those, so that no number of good ends can hide one.
    pub mishaps: VecDeque<Mishap>,
}

impl Deaths {
    pub fn save(&mut self, changes: &mut Changes) {
        self.kept.save(changes);
        self.unreaped.save(changes);
    }

    pub fn load(records: &Records) -> Result<Self, StoreError> {
        let kept: Hashed<_, (u64, Death)> = Hashed::load(records, Table::Deaths)?;
        let mut ids: Vec<ProcessId> = kept.keys().copied().collect();
        ids.sort_by_key(|id| kept[id].0);
        Ok(Self {
            count: ids.last().map_or(0, |id| kept[id].0),
            kept,
            oldest_first: ids.into(),
            unreaped: Hashed::load(records, Table::Unreaped)?,
            ..Self::default()
        })
    }

    pub fn find(&self, id: ProcessId) -> Option<&Death> {
        self.kept.get(&id).map(|(_, death)| death)
    }

    pub fn of(&self, id: ProcessId) -> Death {
        self.find(id).cloned().unwrap_or_else(|| DeathCause::Unknown.into())
    }

    fn keep(&mut self, id: ProcessId, death: Death, node: Option<NodeId>) {
        if !death.is_reaped {
            self.unreaped.insert(id, Unreaped { node, watchers: FxHashSet::default() });
        }
        self.count += 1;
        self.kept.insert(id, (self.count, death));
        self.oldest_first.push_back(id);
        if let Some(unlisted) = self.oldest_first.iter().nth_back(LISTED) {
            self.kept.get_mut(unlisted).into_iter().for_each(|it| it.1.stderr = Vec::new());
        }
        while self.oldest_first.len() > KEPT
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            if self.unreaped.contains_key(&oldest) && self.unreaped.len() < KEPT / 2 {
                self.oldest_first.push_back(oldest);
            } else {
                self.unreaped.remove(&oldest);
                self.kept.remove(&oldest);
            }
        }
    }
}

impl Head {
    /// A worker has been reaped, or never started; or another process is known to have exited; or
    /// either has been given up for silent.
    pub fn handle_exit(&mut self, id: ProcessId, mut death: Death) {
        let cause = self.live.get(&id).and_then(|process| process.cause.clone());
        self.note_failed_cleanup(id, cause.as_ref().unwrap_or(&death.cause));
        let (supervisor, replaced) = (self.supervisor_of(id), self.candidate_for(id));
        let Some(mut process) = self.live.remove(&id) else { return };
        self.backlogs.remove(&id);
        death.cause = process.cause.take().unwrap_or(death.cause);
        let is_abrupt = death.cause != DeathCause::Stopped && process.role().is_some();
        if is_abrupt {
            self.open_handover(id, &mut process);
        }
        for watcher in &process.watchers {
            self.live.get_mut(watcher).map(|watcher| watcher.watching.remove(&id));
            self.tell(*watcher, FromHead::Died(id, death.clone()));
        }
        let mut orphans = Vec::new();
        for other in &process.watching {
            let Some(watched) = self.live.get_mut(other) else { continue };
            watched.watchers.remove(&id);
            let is_its = matches!(watched.kind, Kind::Actor { spawner, .. } if spawner == id);
            orphans.extend((is_its && watched.node.is_none()).then_some(*other));
        }
        self.record_death(id, &process, &death);
        if is_abrupt {
            self.open_search(id, process.watchers);
        }
        self.names.forget(id);
        self.stranded.remove(&id);
        if let Some(node) = process.node.and_then(|node| self.nodes.get_mut(&node)) {
            node.workers.remove(&id);
        }
        match process.kind {
            Kind::Actor { claim, .. } => self.claims.release(claim),
            Kind::Tasks(runner) => self.lose_runner(id, runner, &death.cause),
            Kind::Supervisor(supervisor) => self.lose_supervisor(id, &process.name, *supervisor),
            Kind::Driver | Kind::Observer => {}
        }
        supervisor
            .into_iter()
            .for_each(|supervisor| self.lose_incarnation(supervisor, death.clone()));
        replaced.into_iter().for_each(|it| self.give_up_replacement(it, death.cause.clone()));

        let its_queries = (id, QueryId(0))..=(id, QueryId(u64::MAX));
        while let Some((&asker, _)) = self.grants.range(its_queries.clone()).next_back() {
            self.end(asker);
        }
        self.leave_handovers(id, None);
        process.searches.into_iter().for_each(|keeper| self.leave_search(keeper, id));
        orphans.into_iter().for_each(|orphan| self.handle_exit(orphan, DeathCause::Stopped.into()));
        if let Some(job) = process.job {
            self.note_end(job, id, &death.cause);
            self.leave_job(job, id);
        }
    }

    /// A process that was given up for silent is now known to be gone.
    pub fn handle_reaped(&mut self, id: ProcessId) {
        let Some(Unreaped { watchers, .. }) = self.deaths.unreaped.remove(&id) else { return };
        self.deaths.kept.get_mut(&id).into_iter().for_each(|it| it.1.is_reaped = true);
        for watcher in watchers {
            self.tell(watcher, FromHead::Died(id, self.deaths.of(id)));
        }
    }

    /// The same, for all the workers of a node.
    pub fn handle_node_reaped(&mut self, node: NodeId) {
        let its = self.deaths.unreaped.iter().filter(|(_, each)| each.node == Some(node));
        for id in its.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.handle_reaped(id);
        }
    }

    pub(super) fn note_mishap(
        &mut self,
        name: String,
        process: Option<(JobId, ProcessId)>,
        reason: String,
    ) {
        let mishaps = &mut self.deaths.mishaps;
        mishaps.push_back(Mishap { at: self.now_seconds, name, process, reason });
        mishaps.drain(..mishaps.len().saturating_sub(MISHAPS_KEPT));
    }

    fn record_death(&mut self, id: ProcessId, process: &Process, death: &Death) {
        let is_meant = matches!(death.cause, DeathCause::Stopped | DeathCause::Killed);
        // A job tells of its own program, and its workers are meant to end with it.
        if let Some(job) = process.job.filter(|_| process.is_worker() && !is_meant)
            && self.submitted(job) != Some(id)
            && (process.is_detached || self.jobs.takes_workers(job))
        {
            self.note_mishap(process.name.clone(), Some((job, id)), death.cause.to_string());
        }
        if let Some(info) = self.describe(id, process, Some(&death.cause)) {
            self.deaths.listed.push_back(info);
        }
        if self.deaths.listed.len() > LISTED
            && let Some(oldest) = self.deaths.listed.pop_front()
        {
            self.logs.forget(oldest.id);
        }
        self.deaths.keep(id, death.clone(), process.node);
        if let Some(unreaped) = self.deaths.unreaped.get_mut(&id) {
            unreaped.watchers.clone_from(&process.watchers);
        }
    }
}
