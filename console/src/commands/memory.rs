//! `stayput memory`: who holds each object and which call made it, and each process's totals.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use stayput_actor_core::console::{Console, Inspection, Wanted};
use stayput_scheduler::ProcessInfo;

use super::rows::{Object, Process};
use super::{Format, Scope, note_silent};
use crate::survey::Survey;
use crate::text::{bytes, count, json, optional, say, some_of, table};

#[derive(clap::Args)]
pub struct Options {
    /// Show at most this many objects, largest first
    #[arg(long, value_name = "N", default_value = "50")]
    limit: usize,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Memory {
    objects: Vec<Object>,
    /// How many objects are beyond the limit.
    more_objects: usize,
    processes: Vec<Store>,
    no_answer: Vec<Process>,
}

#[derive(Serialize)]
struct Store {
    #[serde(flatten)]
    process: Process,
    objects: usize,
    views: usize,
    pinned_bytes: u64,
    resident_bytes: u64,
    /// By their names in that process. The host is `cpu`.
    devices: BTreeMap<String, Device>,
}

#[derive(Serialize)]
struct Device {
    used_bytes: u64,
    reserved_bytes: u64,
}

impl Store {
    fn new(process: &ProcessInfo, Inspection { stats, resident_bytes, .. }: &Inspection) -> Self {
        let host = ("cpu".into(), stats.host_used_bytes, stats.host_committed_bytes);
        let others =
            stats.devices.iter().map(|d| (d.device.clone(), d.used_bytes, d.reserved_bytes));
        let device =
            |(name, used_bytes, reserved_bytes)| (name, Device { used_bytes, reserved_bytes });
        Self {
            process: Process::new(process),
            objects: stats.objects,
            views: stats.views,
            pinned_bytes: stats.pinned_bytes,
            resident_bytes: *resident_bytes,
            devices: others.chain([host]).map(device).collect(),
        }
    }

    fn cells(&self) -> [String; 8] {
        let devices = self.devices.iter().map(|(name, device)| device.describe(name));
        [
            self.process.name.clone(),
            self.process.job.to_string(),
            optional(&self.process.node),
            self.objects.to_string(),
            self.views.to_string(),
            bytes(self.resident_bytes),
            bytes(self.pinned_bytes),
            devices.collect::<Vec<_>>().join(", "),
        ]
    }
}

impl Device {
    fn describe(&self, name: &str) -> String {
        format!("{name} {}/{}", bytes(self.used_bytes), bytes(self.reserved_bytes))
    }
}

pub async fn run(Options { limit, scope, format }: Options, console: &Console) -> Result<()> {
    let snapshot = scope.snapshot(console).await?;
    let wanted = Wanted { objects: limit, ..Wanted::default() };
    let survey = Survey::take(console, snapshot, wanted, scope.timeout, |p| scope.has(p)).await;
    let (objects, more_objects) = Object::largest(&survey, limit);
    let mut processes: Vec<_> =
        survey.answered().map(|(p, answer)| Store::new(p, answer)).collect();
    processes
        .sort_by_key(|store| Reverse(store.devices.values().map(|d| d.used_bytes).sum::<u64>()));
    let no_answer = survey.silent().map(Process::new).collect();
    let memory = Memory { objects, more_objects, processes, no_answer };
    if format.json {
        return Ok(json(&memory)?);
    }
    print(&memory)?;
    note_silent(survey.silent());
    Ok(())
}

fn print(memory: &Memory) -> std::io::Result<()> {
    let cells = |object: &Object| {
        [
            object.id.clone(),
            bytes(object.size_bytes),
            object.state.into(),
            object.keeper.job.to_string(),
            object.keeper.name.clone(),
            object.made_by.clone(),
            some_of(object.holders.iter().map(|holder| &holder.name)),
        ]
    };
    let titles = ["OBJECT", "SIZE", "STATE", "JOB", "KEPT BY", "MADE BY", "HELD BY"];
    table(titles, memory.objects.iter().map(cells))?;
    if memory.more_objects > 0 {
        say(format_args!("and {} more; --limit shows them", memory.more_objects))?;
    }
    say("")?;
    let titles =
        ["PROCESS", "JOB", "NODE", "OBJECTS", "VIEWS", "RESIDENT", "PINNED", "USED/RESERVED"];
    table(titles, memory.processes.iter().map(Store::cells))?;

    // One process's `cuda:0` is not another's, so the totals are by kind.
    let mut kinds = BTreeMap::new();
    for (name, device) in memory.processes.iter().flat_map(|store| &store.devices) {
        let kind = name.split(':').next().unwrap_or(name);
        let total = kinds.entry(kind).or_insert(Device { used_bytes: 0, reserved_bytes: 0 });
        total.used_bytes += device.used_bytes;
        total.reserved_bytes += device.reserved_bytes;
    }
    let objects = count(memory.processes.iter().map(|store| store.objects).sum(), "object");
    let pinned = bytes(memory.processes.iter().map(|store| store.pinned_bytes).sum());
    let kinds: String =
        kinds.iter().map(|(kind, total)| format!(", {}", total.describe(kind))).collect();
    say("")?;
    say(format_args!("In all: {objects}, {pinned} pinned{kinds}"))
}
