//! Each job's program: when it ran and how it ended, and running one that is submitted.
//!
//! A submitted program is placed and reaped like a detached actor's worker, but never says a word. The
//! driver that it starts, which may be itself, takes its job over.

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;

use super::Head;
use super::claims::Claimant;
use super::processes::{Kind, Process};
use crate::{Claim, DeathCause, JobId, JobInfo, JobSpec, Place, Refusal, SpawnSpec};

/// How many jobs that have ended stay on record.
const ENDED_KEPT: usize = 100;

/// It outlasts its job. The times are seconds since 1970.
#[derive(Serialize, Deserialize)]
pub(super) struct Run {
    name: String,
    namespace: String,
    submitted: Option<ProcessId>,
    started_at: Option<u64>,
    ended_at: Option<u64>,
    end: Option<DeathCause>,
}

impl Run {
    pub fn new(spec: &JobSpec, started_at: Option<u64>) -> Self {
        let (name, namespace) = (spec.name.clone(), spec.namespace.clone());
        Self { name, namespace, submitted: None, started_at, ended_at: None, end: None }
    }
}

impl Head {
    /// Has a node run `spec`'s binary, or else the command of its name, with its workers' arguments.
    pub(super) fn submit(
        &mut self,
        from: ProcessId,
        spec: JobSpec,
        node: Option<String>,
    ) -> Result<JobId, Refusal> {
        if self.is_cluster_stopping() {
            return Err("the cluster is stopping".into());
        }
        node.iter().try_for_each(|name| self.find_node(name).map(drop))?;
        let job = self.open_job(spec, None);
        let id = self.unused(from.derive(job.0));
        self.jobs.runs.get_mut(&job).expect("it was just opened").submitted = Some(id);
        let claim = Claim { place: node.map_or(Place::Any, Place::OnNode), ..Claim::default() };
        let kind = Kind::Actor {
            spawner: id,
            claim: self.claim(Claimant::Actor(id), from, &claim),
            spec: Box::new(SpawnSpec { claim, env: Vec::new(), is_detached: true }),
            restarts: None,
        };
        let process = Process::new(kind, "program".into(), Some(job));
        self.add_process(id, Process { is_detached: true, ..process });
        Ok(job)
    }

    /// The process of a job's program, if that was submitted.
    pub(super) fn submitted(&self, job: JobId) -> Option<ProcessId> {
        self.jobs.runs.get(&job)?.submitted
    }

    /// What a driver says of its program's end. A node knows better how one has ended that it ran.
    pub(super) fn note_status(&mut self, job: JobId, code: u8) {
        if let Some(run) = self.jobs.runs.get_mut(&job).filter(|run| run.submitted.is_none()) {
            run.end = Some(DeathCause::Exited(code.into()));
        }
    }

    /// Any process of the job has ended.
    pub(super) fn note_end(&mut self, job: JobId, id: ProcessId, cause: &DeathCause) {
        let driver = || self.jobs.live.contains_key(&job).then(|| self.jobs.driver(job)).flatten();
        if self.submitted(job).or_else(driver) == Some(id) {
            let run = self.jobs.runs.get_mut(&job).expect("a live job has one");
            run.end.get_or_insert(cause.clone());
            run.ended_at = Some(self.now_seconds);
        }
    }

    pub(super) fn forget_old_runs(&mut self) {
        let (live, runs) = (&self.jobs.live, &mut self.jobs.runs);
        if runs.len() > live.len() + ENDED_KEPT {
            let ended = runs.iter().filter(|(id, _)| !live.contains_key(id));
            let oldest = ended.min_by_key(|(_, run)| run.ended_at).map(|(&id, _)| id);
            oldest.and_then(|id| runs.remove(&id));
        }
    }

    pub(super) fn job_infos(&self) -> Vec<JobInfo> {
        let info = |(&id, run): (&JobId, &Run)| {
            let is_live = self.jobs.live.contains_key(&id);
            let runs_program = run.submitted.is_some_and(|it| self.live.contains_key(&it));
            let is_running = runs_program || (is_live && self.jobs.driver(id).is_some());
            let workers = if is_live { self.jobs.workers(id).len() } else { 0 };
            JobInfo {
                id,
                name: run.name.clone(),
                namespace: run.namespace.clone(),
                is_running,
                has_ended: !is_live,
                workers: workers - usize::from(runs_program),
                submitted: run.submitted,
                started_at: run.started_at,
                ended_at: run.ended_at,
                end: run.end.clone().filter(|_| !is_running),
            }
        };
        self.jobs.runs.iter().map(info).collect()
    }
}
