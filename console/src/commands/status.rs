//! `stayput status`: the nodes, their resources, and what waits. It asks only the head.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use stayput_actor_core::console::Console;
use stayput_scheduler::{ProcessState, Role, Snapshot};

use super::Format;
use super::rows::{Node, Resources};
use crate::text::{count, escaped, json, optional, say, some_of, table};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Status {
    nodes: Vec<Node>,
    resources: Resources,
    running_jobs: usize,
    actor_processes: usize,
    task_workers: usize,
    placement_groups: usize,
    waiting: Vec<Waiting>,
    absent_drained_nodes: Vec<String>,
    store_error: Option<String>,
}

#[derive(Serialize)]
struct Waiting {
    /// `actor`, `task` or `placement_group`.
    kind: &'static str,
    /// The actor's, or that of the process that asked.
    name: Option<String>,
    job: Option<u64>,
    count: usize,
    reason: String,
}

fn waiting(snapshot: &Snapshot) -> Vec<Waiting> {
    let mut all = Vec::new();
    for process in &snapshot.processes {
        if let ProcessState::Waiting(reason) = &process.state {
            let (name, job) = (Some(process.name.clone()), Some(process.job.0));
            all.push(Waiting { kind: "actor", name, job, count: 1, reason: reason.clone() });
        }
    }
    for group in &snapshot.reservations {
        if let Err(reason) = &group.nodes {
            let (name, reason) = (Some(group.owner.clone()), reason.clone());
            all.push(Waiting { kind: "placement_group", name, job: None, count: 1, reason });
        }
    }
    let mut tasks = BTreeMap::<_, usize>::new();
    for line in &snapshot.waiting_tasks {
        *tasks.entry((line.asker, &line.reason)).or_default() += line.count;
    }
    let explained = tasks.values().sum();
    for ((asker, reason), count) in tasks {
        let asker = snapshot.processes.iter().find(|process| process.id == asker);
        let (name, job) = asker.map(|asker| (asker.name.clone(), asker.job.0)).unzip();
        all.push(Waiting { kind: "task", name, job, count, reason: reason.clone() });
    }
    if let count @ 1.. = snapshot.waiting_task_count.saturating_sub(explained) {
        let reason = "the head explains only the first tasks".into();
        all.push(Waiting { kind: "task", name: None, job: None, count, reason });
    }
    all
}

pub async fn run(options: Options, console: &Console) -> Result<()> {
    let snapshot = console.snapshot().await?;
    let placed = |role| {
        let has_role = snapshot.processes.iter().filter(|process| process.role == role);
        has_role
            .filter(|p| matches!(p.state, ProcessState::Starting | ProcessState::Running))
            .count()
    };
    let status = Status {
        nodes: snapshot.nodes.iter().map(Node::new).collect(),
        resources: Resources::sum(snapshot.nodes.iter().flat_map(|node| &node.resources)),
        running_jobs: snapshot.jobs.iter().filter(|job| job.is_running).count(),
        actor_processes: placed(Role::Actor),
        task_workers: placed(Role::Tasks),
        placement_groups: snapshot.reservations.iter().filter(|group| group.nodes.is_ok()).count(),
        waiting: waiting(&snapshot),
        absent_drained_nodes: snapshot.absent_drained.clone(),
        store_error: snapshot.store_error.clone(),
    };
    if options.format.json {
        return Ok(json(&status)?);
    }
    say(format_args!(
        "{}, {}, {} for actors and {} for tasks, {}",
        count(status.nodes.len(), "node"),
        count(status.running_jobs, "running job"),
        count(status.actor_processes, "worker"),
        status.task_workers,
        count(status.placement_groups, "placement group"),
    ))?;
    if let Some(error) = &status.store_error {
        say(format_args!("Error: {}.", escaped(error)))?;
    }
    if !status.absent_drained_nodes.is_empty() {
        let names = some_of(status.absent_drained_nodes.iter().cloned());
        say(format_args!("Absent, and drained when they return: {}", escaped(&names)))?;
    }
    if !status.nodes.is_empty() {
        say(format_args!("In use: {}", status.resources.describe()))?;
        say("")?;
        Node::print(&status.nodes)?;
    }
    say("")?;
    if status.waiting.is_empty() {
        return Ok(say("Nothing waits for resources.")?);
    }
    let cells = |each: &Waiting| {
        let owner = each.name.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        let what = match each.kind {
            "actor" => optional(&each.name),
            kind => count(each.count, &kind.replace('_', " ")) + &owner,
        };
        [what, optional(&each.job), each.reason.clone()]
    };
    Ok(table(["WAITING", "JOB", "WHY"], status.waiting.iter().map(cells))?)
}
