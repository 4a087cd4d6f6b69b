//! Jobs: a driver and the workers that it has led to. Those end with it, unless they are detached.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;

use super::Head;
use super::cleanups::Cleanups;
use super::processes::{Kind, Process};
use super::runs::Run;
use super::tasks::Idle;
use crate::placement::NodeId;
use crate::records::{Records, Sorted, Table};
use crate::{Channel, DeathCause, FromHead, JobId, JobSpec, Refusal, StoreError};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Stage {
    Running,
    /// Its program has ended, and its workers are stopping.
    Ending,
    /// Those that are not detached have been killed, or are gone.
    Over,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    spec: Arc<JobSpec>,
    stage: Stage,
    driver: Option<ProcessId>,
    /// Whether the driver waits to hear that the workers are gone.
    is_awaited: bool,
    #[serde(skip)]
    workers: FxHashSet<ProcessId>,
    #[serde(skip)]
    supervisors: FxHashSet<ProcessId>,
    #[serde(skip)]
    is_advised: bool,
    #[serde(skip)]
    pub cleanups: Cleanups,
    spawned_by_label: FxHashMap<String, u64>,
    pub idle: Idle,
}

#[derive(Default)]
pub(super) struct Jobs {
    pub live: Sorted<JobId, Job>,
    /// Those whose program is of another release.
    pub outdated: Sorted<JobId, ()>,
    pub made: u64,
    /// Of those, and of the last that have ended.
    pub runs: Sorted<JobId, Run>,
}

impl Jobs {
    pub fn load(records: &Records, made: u64) -> Result<Self, StoreError> {
        let live: Sorted<JobId, Job> = Sorted::load(records, Table::Jobs)?;
        let mut runs = Sorted::load(records, Table::Runs)?;
        // A store before format 4 has none.
        for (&id, job) in live.iter() {
            if !runs.contains_key(&id) {
                runs.insert(id, Run::new(&job.spec, None));
            }
        }
        Ok(Self { live, outdated: Sorted::load(records, Table::Outdated)?, made, runs })
    }

    pub fn spec(&self, job: JobId) -> Arc<JobSpec> {
        self.live[&job].spec.clone()
    }

    pub fn takes_workers(&self, job: JobId) -> bool {
        self.live[&job].stage != Stage::Over
    }

    pub fn is_running(&self, job: JobId) -> bool {
        self.live[&job].stage == Stage::Running
    }

    pub fn driver(&self, job: JobId) -> Option<ProcessId> {
        self.live[&job].driver
    }

    pub fn workers(&self, job: JobId) -> Vec<ProcessId> {
        self.live[&job].workers.iter().copied().collect()
    }

    /// Adds a worker, or else a supervisor.
    pub fn add(&mut self, job: JobId, id: ProcessId, is_worker: bool) {
        let job = self.live.get_mut(&job).expect("a job outlives its processes");
        if is_worker { &mut job.workers } else { &mut job.supervisors }.insert(id);
    }

    /// The next name with this label.
    pub fn number(&mut self, job: JobId, label: &str) -> String {
        let job = self.live.get_mut(&job).expect("a job outlives its processes");
        let number = job.spawned_by_label.entry(label.to_owned()).or_default();
        *number += 1;
        format!("{label}#{}", *number - 1)
    }
}

impl Head {
    /// A driver has joined. It is on a node only if that is embedded in it.
    pub fn handle_driver(&mut self, id: ProcessId, spec: JobSpec, node: Option<NodeId>) {
        let job = self.open_job(spec, Some(id));
        self.live
            .insert(id, Process { node, ..Process::new(Kind::Driver, "driver".into(), Some(job)) });
    }

    /// The first driver that a submitted program starts gets its job, and any other a new one.
    pub fn handle_submitted_driver(&mut self, id: ProcessId, spec: JobSpec, job: JobId) {
        let is_submitted = self.submitted(job).is_some();
        match self.jobs.live.get_mut(&job).filter(|_| is_submitted) {
            Some(its @ Job { stage: Stage::Running, driver: None, .. }) => {
                (its.spec, its.driver) = (Arc::new(spec), Some(id));
                self.live.insert(id, Process::new(Kind::Driver, "driver".into(), Some(job)));
            }
            _ => self.handle_driver(id, spec, None),
        }
    }

    pub(super) fn open_job(&mut self, spec: JobSpec, driver: Option<ProcessId>) -> JobId {
        self.jobs.made += 1;
        let id = JobId(self.jobs.made);
        self.jobs.runs.insert(id, Run::new(&spec, Some(self.now_seconds)));
        let job = Job {
            spec: Arc::new(spec),
            stage: Stage::Running,
            driver,
            is_awaited: false,
            workers: FxHashSet::default(),
            supervisors: FxHashSet::default(),
            is_advised: false,
            cleanups: Cleanups::default(),
            spawned_by_label: FxHashMap::default(),
            idle: Idle::default(),
        };
        self.jobs.live.insert(id, job);
        id
    }

    /// The jobs that may still start workers.
    pub fn job_specs(&self) -> impl Iterator<Item = &JobSpec> {
        self.jobs.live.values().map(|job| &*job.spec)
    }

    /// Shows a line at the driver of a process's job.
    pub(super) fn show(&mut self, about: ProcessId, name: String, channel: Channel, line: String) {
        let job = self.live.get(&about).and_then(|process| process.job);
        // A submitted program's output is that very driver's.
        let job = job.filter(|&job| self.submitted(job) != Some(about));
        if let Some(driver) = job.and_then(|job| self.jobs.live[&job].driver) {
            self.tell(driver, FromHead::Output(name, channel, line));
        }
    }

    pub(super) fn warn(&mut self, about: ProcessId, text: String) {
        self.show(about, "stayput".into(), Channel::Stderr, text);
    }

    /// Shows the first advice that any process of a job gives.
    pub(super) fn advise(&mut self, from: ProcessId, advice: String) {
        let job = self.live.get(&from).and_then(|process| self.jobs.live.get_mut(&process.job?));
        if job.is_some_and(|job| !std::mem::replace(&mut job.is_advised, true)) {
            self.warn(from, advice);
        }
    }

    pub(super) fn finish(&mut self, driver: ProcessId) {
        let Process { kind: Kind::Driver, job: Some(id), .. } = self.live[&driver] else { return };
        self.jobs.live.get_mut(&id).expect("its driver lives").is_awaited = true;
        self.wind_down(id);
        self.settle_job(id);
    }

    fn wind_down(&mut self, id: JobId) {
        let job = self.jobs.live.get_mut(&id).expect("only a live job ends");
        if job.stage == Stage::Running {
            job.stage = Stage::Ending;
            let (workers, supervisors) = (job.workers.clone(), job.supervisors.clone());
            workers.into_iter().for_each(|worker| self.retire_idle(worker));
            for supervisor in supervisors {
                if self.live.get(&supervisor).is_some_and(|supervisor| !supervisor.is_detached) {
                    self.end_supervisor(supervisor, DeathCause::Stopped);
                }
            }
            self.await_cleanups(id);
        }
    }

    /// Gives the jobs that were ending their time again.
    pub(super) fn resume_jobs(&mut self) {
        let ending = self.jobs.live.iter().filter(|(_, job)| job.stage == Stage::Ending);
        Vec::from_iter(ending.map(|(&id, _)| id))
            .into_iter()
            .for_each(|id| self.await_cleanups(id));
    }

    pub(super) fn kill_workers(&mut self, id: JobId, detached_too: bool) {
        let Some(job) = self.jobs.live.get_mut(&id) else { return };
        job.stage = Stage::Over;
        let cause = match detached_too {
            true => DeathCause::Killed,
            false => DeathCause::Crashed("its job has ended".into()),
        };
        // Supervisors come first, so that none restarts its worker.
        for worker in job.supervisors.iter().chain(&job.workers).copied().collect::<Vec<_>>() {
            if let Some(process) = self.live.get_mut(&worker) {
                process.is_detached &= !detached_too;
                if !process.is_detached {
                    self.kill_for(worker, cause.clone());
                }
            }
        }
    }

    pub(super) fn kill_job(&mut self, id: JobId) -> Result<(), Refusal> {
        let job = self.jobs.live.get(&id).ok_or_else(|| format!("job {id} does not run"))?;
        job.driver.into_iter().for_each(|driver| self.kill(driver));
        self.kill_workers(id, true);
        Ok(())
    }

    pub(super) fn leave_job(&mut self, id: JobId, process: ProcessId) {
        let Some(job) = self.jobs.live.get_mut(&id) else { return };
        job.workers.remove(&process);
        job.cleanups.forget(process);
        job.supervisors.remove(&process);
        if job.driver.take_if(|driver| *driver == process).is_some() {
            self.wind_down(id);
        }
        self.settle_job(id);
    }

    fn settle_job(&mut self, id: JobId) {
        let Some(job) = self.jobs.live.get_mut(&id) else { return };
        let is_detached = |worker| self.live.get(worker).is_some_and(|worker| worker.is_detached);
        match job.driver {
            Some(driver) if job.is_awaited && job.workers.iter().all(is_detached) => {
                job.is_awaited = false;
                self.tell(driver, FromHead::Finished);
            }
            None if job.workers.is_empty() && job.supervisors.is_empty() => {
                self.jobs.live.remove(&id);
                self.jobs.outdated.remove(&id);
                self.forget_old_runs();
            }
            _ => {}
        }
    }
}
