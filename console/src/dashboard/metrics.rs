//! The state in Prometheus's text format.
//!
//! No label names a job, a process or an actor, so the series grow only with the nodes.

use std::collections::BTreeMap;

use super::state::{Device, Process, State};
use crate::text::escaped;

pub fn render(state: &State) -> String {
    let mut out = Families::default();
    cluster(&mut out, state);
    work(&mut out, state);
    memory(&mut out, state);
    out.0
}

fn cluster(out: &mut Families, state: &State) {
    let draining = state.nodes.iter().filter(|node| node.is_draining).count();
    let nodes = [("ready", state.nodes.len() - draining), ("draining", draining)];
    out.add("nodes", "Nodes in the cluster.", ["state"], nodes.map(|(s, n)| ([s], n as f64)));

    let usages = state.nodes.iter().flat_map(|node| {
        node.resources.iter().map(|usage| ([node.name.as_str(), usage.name.as_str()], usage))
    });
    let (labels, help) = (["node", "resource"], "What a node has. Memory is in bytes.");
    out.add("resource_capacity", help, labels, usages.clone().map(|(of, it)| (of, it.total)));
    let help = "How much of a node's resource is taken.";
    out.add("resource_used", help, labels, usages.map(|(of, it)| (of, it.used)));

    let jobs = state.jobs.iter().filter(|job| job.info.is_running).count();
    out.single("jobs", "Jobs whose driver lives.", jobs as f64);
    let actors = state.actor_counts.iter().map(|(&state, &count)| ([state], count as f64));
    out.add("actors", "Actors that have not ended.", ["state"], actors);
    out.single("waiting_tasks", "Tasks that wait for a worker.", state.waiting_tasks as f64);
    let help = "Processes that gave no answer in time, and are missing from the gauges.";
    out.single("silent_processes", help, state.silent_processes as f64);
}

fn work(out: &mut Families, state: &State) {
    let counts = state.counts;
    out.single("calls_total", "Calls that have run.", counts.calls as f64);
    out.single("failed_calls_total", "Calls that have run and failed.", counts.failed_calls as f64);
    out.single("call_seconds_total", "Time that calls ran for.", counts.call_micros as f64 / 1e6);
    let received = counts.received_bytes.iter().map(|(by, &len)| ([by.as_str()], len as f64));
    out.add("transferred_bytes_total", "Tensor bytes received.", ["transport"], received);
}

fn memory(out: &mut Families, state: &State) {
    let mut by_node = |name, help, value: fn(&Process) -> u64| {
        let samples = state.processes.iter().map(|p| ([p.node.unwrap_or("")], value(p) as f64));
        out.add(name, help, ["node"], samples);
    };
    by_node("unfinished_calls", "Calls that run or wait.", |process| process.unfinished_calls);
    by_node("objects", "Objects kept, finished or not.", |process| process.objects as u64);
    by_node("pinned_bytes", "Tensor memory that objects and views pin.", |p| p.pinned_bytes);
    by_node("resident_bytes", "Host memory that processes have in RAM.", |p| p.resident_bytes);

    // One process's `cuda:0` is not another's, so the sums are by kind.
    let mut by_device = |name, help, value: fn(&Device) -> u64| {
        let samples = state.processes.iter().flat_map(|process| {
            process.devices.iter().map(move |device| {
                let kind = device.name.split(':').next().unwrap_or_default();
                ([process.node.unwrap_or(""), kind], value(device) as f64)
            })
        });
        out.add(name, help, ["node", "device"], samples);
    };
    by_device("memory_used_bytes", "Memory in live tensors.", |device| device.used_bytes);
    by_device("memory_reserved_bytes", "Memory in tensors or pooled.", |it| it.reserved_bytes);
}

#[derive(Default)]
struct Families(String);

impl Families {
    fn single(&mut self, name: &str, help: &str, value: f64) {
        self.add(name, help, [], [([], value)]);
    }

    /// Samples with the same labels are summed. A name that ends in `_total` is a counter's.
    fn add<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&str; N],
        samples: impl IntoIterator<Item = ([&'a str; N], f64)>,
    ) {
        let mut sums = BTreeMap::<_, f64>::new();
        for (values, sample) in samples {
            // The format has no escape for most control codes, so they are spelled out first.
            let quote = |value| escaped(value).replace('\\', r"\\").replace('"', "\\\"");
            let pair = |(label, value)| format!("{label}=\"{}\"", quote(value));
            let pairs: Vec<_> = labels.into_iter().zip(values).map(pair).collect();
            let set = if N == 0 { String::new() } else { format!("{{{}}}", pairs.join(",")) };
            *sums.entry(set).or_default() += sample;
        }
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.0 += &format!("# HELP stayput_{name} {help}\n# TYPE stayput_{name} {kind}\n");
        self.0.extend(sums.iter().map(|(set, sum)| format!("stayput_{name}{set} {sum}\n")));
    }
}
