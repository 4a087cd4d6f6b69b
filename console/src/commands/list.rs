//! `stayput list`: actors, nodes, objects or jobs.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use serde::Serialize;
use stayput_actor_core::console::{Console, Wanted};
use stayput_scheduler::{DeathCause, JobInfo, Role, Snapshot};

use super::rows::{Node, Object};
use super::{Format, Scope, note_silent};
use crate::actors::{self, every_actor};
use crate::survey::Survey;
use crate::text::{bytes, count, json, note, optional, span, table};

#[derive(clap::Args)]
pub struct Options {
    what: What,
    /// Include the actors and jobs that have ended lately
    #[arg(long, short)]
    all: bool,
    /// List at most this many objects, largest first
    #[arg(long, value_name = "N", default_value = "1000")]
    limit: usize,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum What {
    Actors,
    Nodes,
    Objects,
    Jobs,
}

pub async fn run(options: Options, console: &Console) -> Result<()> {
    let snapshot = options.scope.snapshot(console).await?;
    match options.what {
        What::Actors => list_actors(&options, console, snapshot).await,
        What::Objects => list_objects(&options, console, snapshot).await,
        What::Jobs => list_jobs(&options, &snapshot),
        What::Nodes => {
            let nodes: Vec<_> = snapshot.nodes.iter().map(Node::new).collect();
            Ok(if options.format.json { json(&nodes) } else { Node::print(&nodes) }?)
        }
    }
}

#[derive(Serialize)]
struct Actor {
    id: String,
    name: String,
    registered_name: Option<String>,
    namespace: Option<String>,
    job: u64,
    /// `waiting`, `starting`, `running`, `no_answer`, `stopped` or `dead`.
    state: &'static str,
    /// Why it waits, or has ended.
    reason: Option<String>,
    node: Option<String>,
    pid: Option<u32>,
    /// The name of the process that it is a guest in.
    packed_into: Option<String>,
    is_detached: bool,
    /// For one that may be restarted, how often it was before this process.
    restarts: Option<u32>,
    /// What its process asked for, in words.
    resources: Option<String>,
    unfinished_calls: Option<usize>,
}

impl Actor {
    fn new(actor: &actors::Actor, survey: &Survey) -> Self {
        let process = &actor.process;
        let lingers = actor.info.is_none()
            && survey.answer(process.id).is_some_and(|answer| {
                answer.actor_count + answer.stats.objects + answer.stats.views > 0
            });
        let (state, reason) = match survey.state_of(process) {
            ("running", _) if lingers => {
                ("stopped", Some("its process stays for its objects, or for packed actors".into()))
            }
            other => other,
        };
        let (namespace, registered_name) =
            actor.registered.clone().map(|n| (n.namespace, n.name)).unzip();
        Self {
            id: actor.id(),
            name: actor.name().into(),
            registered_name,
            namespace,
            job: process.job.0,
            state,
            reason,
            node: process.node.clone(),
            pid: process.pid,
            packed_into: actor.packed().map(|_| process.name.clone()),
            is_detached: process.is_detached,
            restarts: process.restarts.filter(|_| actor.packed().is_none()),
            resources: actor.packed().is_none().then(|| process.demand.clone()),
            unfinished_calls: actor.info.as_ref().map(|info| info.unfinished_calls),
        }
    }

    fn cells(&self) -> [String; 9] {
        let registered = self.namespace.as_ref().zip(self.registered_name.as_ref());
        let resources = self.resources.as_deref().filter(|&words| words != "no resources");
        let restarts = self.restarts.filter(|&n| n > 0).map(|n| count(n as usize, "restart"));
        let notes = [
            self.is_detached.then_some("detached"),
            restarts.as_deref(),
            self.reason.as_deref().or(resources),
        ];
        [
            self.name.clone(),
            registered.map(|(namespace, name)| format!("{namespace}/{name}")).unwrap_or_default(),
            self.job.to_string(),
            self.state.replace('_', " "),
            optional(&self.node),
            optional(&self.pid),
            optional(&self.unfinished_calls),
            self.id.clone(),
            notes.into_iter().flatten().collect::<Vec<_>>().join("; "),
        ]
    }
}

async fn list_actors(options: &Options, console: &Console, mut snapshot: Snapshot) -> Result<()> {
    let Options { all, scope, format, .. } = options;
    snapshot.processes.retain(|process| process.role == Role::Actor && scope.has(process));
    let survey = Survey::take(console, snapshot, every_actor(), scope.timeout, |_| true).await;
    let listed = actors::list(&survey).into_iter().filter(|actor| *all || !actor.is_dead());
    let rows: Vec<_> = listed.map(|actor| Actor::new(&actor, &survey)).collect();
    let titles = ["ACTOR", "REGISTERED", "JOB", "STATE", "NODE", "PID", "CALLS", "ID", "NOTES"];
    if format.json { json(&rows) } else { table(titles, rows.iter().map(Actor::cells)) }?;
    let unlisted = survey.answered().map(|(_, it)| it.actor_count.saturating_sub(it.actors.len()));
    if let more @ 1.. = unlisted.sum::<usize>() {
        note(format_args!(
            "{more} more packed actors are not listed, since a process lists only its oldest"
        ));
    }
    Ok(())
}

async fn list_objects(options: &Options, console: &Console, snapshot: Snapshot) -> Result<()> {
    let Options { limit, scope, format, .. } = options;
    let wanted = Wanted { objects: *limit, ..Wanted::default() };
    let survey = Survey::take(console, snapshot, wanted, scope.timeout, |p| scope.has(p)).await;
    let (objects, more) = Object::largest(&survey, *limit);
    let cells = |object: &Object| {
        [
            object.id.clone(),
            object.state.into(),
            bytes(object.size_bytes),
            object.keeper.name.clone(),
            object.keeper.job.to_string(),
            optional(&object.keeper.node),
            object.holders.len().to_string(),
        ]
    };
    let titles = ["OBJECT", "STATE", "SIZE", "KEPT BY", "JOB", "NODE", "HOLDERS"];
    if format.json { json(&objects) } else { table(titles, objects.iter().map(cells)) }?;
    if more > 0 {
        note(format_args!("{more} more are not listed; raise --limit"));
    }
    note_silent(survey.silent());
    Ok(())
}

#[derive(Serialize)]
struct Job<'a> {
    id: u64,
    name: &'a str,
    namespace: &'a str,
    /// `running`; `detached` once only actors are left; or `ended`.
    state: &'static str,
    workers: usize,
    /// How its program has ended.
    status: Option<&'static str>,
    exit_code: Option<i32>,
    reason: Option<String>,
    started_at: Option<u64>,
    ended_at: Option<u64>,
}

impl<'a> Job<'a> {
    fn new(job: &'a JobInfo) -> Self {
        let state = match (job.is_running, job.has_ended) {
            (true, _) => "running",
            (false, false) => "detached",
            (false, true) => "ended",
        };
        Self {
            id: job.id.0,
            name: &job.name,
            namespace: &job.namespace,
            state,
            workers: job.workers,
            status: job.status(),
            exit_code: if let Some(DeathCause::Exited(code)) = job.end { Some(code) } else { None },
            reason: job.failure(),
            started_at: job.started_at,
            ended_at: job.ended_at,
        }
    }
}

fn list_jobs(options: &Options, snapshot: &Snapshot) -> Result<()> {
    let mut jobs: Vec<_> = snapshot.jobs.iter().map(Job::new).collect();
    jobs.retain(|job| {
        options.scope.job.map_or(options.all || job.state != "ended", |id| id == job.id)
    });
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let ago = |at: Option<u64>| {
        optional(&at.map(|at| span(Duration::from_secs(now.saturating_sub(at))) + " ago"))
    };
    let cells = |job: &Job| {
        let Job { id, name, namespace, state, workers, status, .. } = *job;
        let reason = job.reason.as_ref().map(|reason| format!(": {reason}"));
        [
            id.to_string(),
            name.into(),
            state.into(),
            workers.to_string(),
            namespace.into(),
            ago(job.started_at),
            ago(job.ended_at),
            optional(&status) + &optional(&reason),
        ]
    };
    let titles = ["JOB", "PROGRAM", "STATE", "WORKERS", "NAMESPACE", "STARTED", "ENDED", "STATUS"];
    Ok(if options.format.json { json(&jobs) } else { table(titles, jobs.iter().map(cells)) }?)
}
