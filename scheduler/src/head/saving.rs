//! The head's records, and picking them up after its death.
//!
//! Indexes are made again from them, and timers start again. Output, the list of ended processes,
//! and searches for copies are not kept.

use super::claims::Claims;
use super::deaths::Deaths;
use super::jobs::Jobs;
use super::names::Names;
use super::processes::Kind;
use super::supervisors::Phase;
use super::{Grant, Head};
use crate::records::{Changes, Hashed, Records, Sorted, Table, read};
use crate::{Reply, StoreError};

impl Head {
    /// Adds what has changed since the last call. Every decision must have been taken.
    pub fn save(&mut self, changes: &mut Changes) {
        self.nodes.save(changes);
        self.drained.save(changes);
        self.jobs.live.save(changes);
        self.jobs.outdated.save(changes);
        self.jobs.runs.save(changes);
        self.replacements.save(changes);
        self.version.save(changes);
        self.live.save(changes);
        self.recipes.save(changes);
        self.checkpoints.save(changes);
        self.stranded.save(changes);
        self.grants.save(changes);
        self.deaths.save(changes);
        self.names.save(changes);
        self.claims.save(changes);
        if self.is_stored && !changes.0.is_empty() {
            changes.set(Table::Counts, &(), Some((self.jobs.made, self.claims.made, self.joins)));
        }
    }

    pub fn load(records: &Records) -> Result<Self, StoreError> {
        let counts: Vec<((), (u64, u64, u64))> = read(records, Table::Counts)?;
        let (jobs, claims, joins) = counts.first().map(|counts| counts.1).unwrap_or_default();
        let mut head = Self {
            is_stored: true,
            joins,
            nodes: Sorted::load(records, Table::Nodes)?,
            drained: Sorted::load(records, Table::Drained)?,
            jobs: Jobs::load(records, jobs)?,
            live: Hashed::load(records, Table::Processes)?,
            recipes: Hashed::load(records, Table::Recipes)?,
            checkpoints: Hashed::load(records, Table::Checkpoints)?,
            replacements: Sorted::load(records, Table::Replacements)?,
            version: Sorted::load(records, Table::Version)?,
            stranded: Sorted::load(records, Table::Stranded)?,
            grants: Sorted::load(records, Table::Grants)?,
            deaths: Deaths::load(records)?,
            names: Names::load(records)?,
            ..Self::default()
        };
        let nodes = head.nodes.iter().map(|(&id, it)| (id, it.capacity.clone(), it.is_draining));
        head.claims = Claims::load(records, claims, nodes.collect())?;
        head.index();
        head.resume();
        Ok(head)
    }

    fn index(&mut self) {
        let mut watches = Vec::new();
        for (&id, process) in self.live.iter() {
            if let Some(job) = process.job.filter(|_| !matches!(process.kind, Kind::Driver)) {
                self.jobs.add(job, id, process.is_worker());
            }
            let node = process.node.filter(|_| process.is_worker());
            node.and_then(|node| self.nodes.get_mut(&node)).map(|node| node.workers.insert(id));
            watches.extend(process.watching.iter().map(|&watched| (id, watched)));
        }
        self.index_guests();
        for (watcher, watched) in watches {
            self.live.get_mut(&watched).map(|watched| watched.watchers.insert(watcher));
        }
    }

    fn resume(&mut self) {
        self.keep_ticking();
        self.unpark_all();
        self.resume_jobs();
        let searches = self.grants.iter().filter(|(_, grant)| matches!(grant, Grant::Search(_)));
        for asker in searches.map(|(&asker, _)| asker).collect::<Vec<_>>() {
            self.grants.remove(&asker);
            self.reply(asker, Ok(Reply::Copies(Vec::new())));
        }
        for id in self.live.keys().copied().collect::<Vec<_>>() {
            match self.live.get(&id).map(|process| &process.kind) {
                Some(Kind::Observer) => self.handle_exit(id, crate::DeathCause::Stopped.into()),
                Some(Kind::Tasks(_)) => self.keep_warm(id),
                Some(Kind::Supervisor(it)) if it.phase == Phase::Down => {
                    self.restart_if_down(id, false);
                }
                Some(Kind::Supervisor(it)) if it.phase == Phase::Serving => self.await_steady(id),
                _ => {}
            }
        }
    }
}
