//! What `/api/state` says. The page and the metrics are both made from it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::UNIX_EPOCH;

use serde::Serialize;
use stayput_scheduler::{JobInfo, Mishap, NodeInfo, ProcessInfo, Role, Snapshot};

use super::history::{Counts, History, Point, Transfer};
use crate::actors::{self, spelled};
use crate::survey::Survey;

/// Of the flows between processes, and of those between nodes, the busiest are listed.
const FLOW_LIMIT: usize = 100;

#[derive(Serialize)]
pub struct State<'a> {
    pub nodes: &'a [NodeInfo],
    pub jobs: Vec<Job<'a>>,
    /// Newest first.
    failures: Vec<Failure<'a>>,
    /// The head's clock, in seconds since 1970.
    now: u64,
    trend: &'a VecDeque<Point>,
    actors: Vec<Actor>,
    /// The live actors by state, with the packed ones that are not listed.
    pub actor_counts: BTreeMap<&'static str, usize>,
    pub waiting_tasks: usize,
    /// Why the first of them wait, and how many for each reason.
    waiting_task_reasons: BTreeMap<&'a str, usize>,
    /// Those that answered.
    pub processes: Vec<Process<'a>>,
    pub silent_processes: usize,
    silent: Vec<End<'a>>,
    pub counts: &'a Counts,
    /// By transport.
    bytes_per_second: BTreeMap<&'a str, f64>,
    process_flows: Flows<'a>,
    node_flows: Flows<'a>,
}

#[derive(Serialize)]
pub struct Job<'a> {
    #[serde(flatten)]
    pub info: &'a JobInfo,
    status: Option<&'static str>,
    /// The process that has its output.
    process: Option<String>,
}

#[derive(Serialize)]
struct Failure<'a> {
    at: u64,
    name: &'a str,
    job: Option<u64>,
    process: Option<String>,
    reason: String,
}

impl<'a> Failure<'a> {
    fn all(snapshot: &'a Snapshot) -> Vec<Self> {
        let of_process = |it: &'a Mishap| {
            let (job, process) = it.process.map(|(job, id)| (job.0, id.to_string())).unzip();
            Self { at: it.at, name: &it.name, job, process, reason: it.reason.clone() }
        };
        let of_job = |it: &'a JobInfo| {
            let (at, reason, process) =
                (it.ended_at?, it.failure()?, it.submitted.map(|id| id.to_string()));
            Some(Self { at, name: &it.name, job: Some(it.id.0), process, reason })
        };
        let mut all = Vec::from_iter(snapshot.mishaps.iter().map(of_process));
        all.extend(snapshot.jobs.iter().filter_map(of_job));
        all.sort_by_key(|failure| failure.at);
        all.reverse();
        all
    }
}

#[derive(Serialize)]
struct Actor {
    name: String,
    registered: Option<String>,
    process: String,
    job: u64,
    node: Option<String>,
    state: &'static str,
    /// Why it waits, or how it ended.
    reason: Option<String>,
    /// Whether it has ended, and neither in good order nor on request.
    has_failed: bool,
    restarts: Option<u32>,
    demand: String,
    unfinished_calls: Option<usize>,
}

#[derive(Serialize)]
pub struct Process<'a> {
    id: String,
    name: &'a str,
    job: u64,
    pub node: Option<&'a str>,
    pub unfinished_calls: u64,
    pub objects: usize,
    pub pinned_bytes: u64,
    pub resident_bytes: u64,
    pub devices: Vec<Device<'a>>,
}

#[derive(Serialize)]
pub struct Device<'a> {
    /// In that process. The host is `cpu`.
    pub name: &'a str,
    pub used_bytes: u64,
    pub reserved_bytes: u64,
}

#[derive(Serialize)]
struct Flows<'a> {
    busiest: Vec<Flow<'a>>,
    count: usize,
}

#[derive(Serialize)]
struct Flow<'a> {
    from: End<'a>,
    to: End<'a>,
    transport: &'a str,
    len_bytes: u64,
    bytes_per_second: f64,
}

/// A process, or a whole node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct End<'a> {
    node: Option<&'a str>,
    job: Option<u64>,
    name: Option<&'a str>,
}

impl<'a> State<'a> {
    pub fn new(survey: &'a Survey, history: &'a History, transfers: &[Transfer<'a>]) -> Self {
        let snapshot = &survey.snapshot;
        let mut actor_counts =
            BTreeMap::from(["waiting", "starting", "running", "no_answer"].map(|state| (state, 0)));
        for process in snapshot.processes.iter().filter(|process| process.role == Role::Actor) {
            let hosted = survey.answer(process.id).map_or(1, |answer| answer.actor_count);
            actor_counts.entry(survey.state_of(process).0).and_modify(|count| *count += hosted);
        }
        let mut waiting_task_reasons = BTreeMap::new();
        for line in &snapshot.waiting_tasks {
            *waiting_task_reasons.entry(line.reason.as_str()).or_default() += line.count;
        }
        let mut bytes_per_second = BTreeMap::new();
        for transfer in transfers {
            *bytes_per_second.entry(transfer.transport).or_default() += transfer.bytes_per_second;
        }
        let node = |of: &'a ProcessInfo| End { node: of.node.as_deref(), job: None, name: None };
        let process =
            |of: &'a ProcessInfo| End { job: Some(of.job.0), name: Some(&of.name), ..node(of) };
        let job = |info: &'a JobInfo| Job {
            info,
            status: info.status(),
            process: info.submitted.map(|id| id.to_string()),
        };
        Self {
            nodes: &snapshot.nodes,
            jobs: snapshot.jobs.iter().map(job).collect(),
            failures: Failure::all(snapshot),
            now: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            trend: history.trend(),
            actors: actors::list(survey).into_iter().map(|each| Actor::new(survey, each)).collect(),
            actor_counts,
            waiting_tasks: snapshot.waiting_task_count,
            waiting_task_reasons,
            processes: Process::all(survey),
            silent_processes: survey.silent().count(),
            silent: survey.silent().map(process).collect(),
            counts: history.counts(),
            bytes_per_second,
            process_flows: Flows::between(survey, transfers, process),
            node_flows: Flows::between(survey, transfers, node),
        }
    }
}

impl Actor {
    fn new(survey: &Survey, actor: actors::Actor) -> Self {
        let (state, reason) = survey.state_of(&actor.process);
        let is_it = |it: &Mishap| it.process.is_some_and(|(_, id)| id == actor.process.id);
        Self {
            has_failed: survey.snapshot.mishaps.iter().any(is_it),
            restarts: actor.process.restarts,
            name: actor.name().into(),
            registered: actor.registered.as_ref().map(spelled),
            process: actor.process.id.to_string(),
            job: actor.process.job.0,
            node: actor.process.node,
            state,
            reason,
            demand: actor.process.demand,
            unfinished_calls: actor.info.map(|info| info.unfinished_calls),
        }
    }
}

impl<'a> Process<'a> {
    fn all(survey: &'a Survey) -> Vec<Self> {
        let mut all = Vec::new();
        for (process, answer) in survey.answered() {
            let stats = &answer.stats;
            let host = ("cpu", stats.host_used_bytes, stats.host_committed_bytes);
            let others = stats.devices.iter().map(|d| (&*d.device, d.used_bytes, d.reserved_bytes));
            let device =
                |(name, used_bytes, reserved_bytes)| Device { name, used_bytes, reserved_bytes };
            all.push(Self {
                id: process.id.to_string(),
                name: &process.name,
                job: process.job.0,
                node: process.node.as_deref(),
                unfinished_calls: answer.totals.unfinished_calls,
                objects: stats.objects,
                pinned_bytes: stats.pinned_bytes,
                resident_bytes: answer.resident_bytes,
                devices: others.chain([host]).map(device).collect(),
            });
        }
        all
    }
}

impl<'a> Flows<'a> {
    fn between(
        survey: &'a Survey,
        transfers: &[Transfer<'a>],
        end: impl Fn(&'a ProcessInfo) -> End<'a>,
    ) -> Self {
        let ends: HashMap<_, _> =
            survey.snapshot.processes.iter().map(|process| (process.id, end(process))).collect();
        let mut sums = BTreeMap::new();
        for &Transfer { from, to, transport, len_bytes, bytes_per_second } in transfers {
            let Some((&from, &to)) = ends.get(&from).zip(ends.get(&to)) else { continue };
            let none = Flow { from, to, transport, len_bytes: 0, bytes_per_second: 0.0 };
            let sum = sums.entry((from, to, transport)).or_insert(none);
            sum.len_bytes += len_bytes;
            sum.bytes_per_second += bytes_per_second;
        }
        let (count, mut busiest) = (sums.len(), Vec::from_iter(sums.into_values()));
        busiest.sort_by(|a, b| {
            b.bytes_per_second.total_cmp(&a.bytes_per_second).then(b.len_bytes.cmp(&a.len_bytes))
        });
        busiest.truncate(FLOW_LIMIT);
        Self { busiest, count }
    }
}
