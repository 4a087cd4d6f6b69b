//! The rows that several commands show. Their fields are the JSON that scripts rely on.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use serde::Serialize;
use stayput_actor_core::console::{ObjectInfo, ObjectState};
use stayput_scheduler::placement::ResourceUsage;
use stayput_scheduler::{NodeInfo, ProcessInfo};

use crate::survey::Survey;
use crate::text::{bytes, table};

#[derive(Clone, Copy, Default, Serialize)]
pub struct Amount {
    used: f64,
    total: f64,
}

/// By name. `memory` is in bytes.
#[derive(Default, Serialize)]
pub struct Resources(BTreeMap<String, Amount>);

impl Resources {
    pub fn sum<'a>(usages: impl IntoIterator<Item = &'a ResourceUsage>) -> Self {
        let mut sum = Self::default();
        for usage in usages {
            let amount = sum.0.entry(usage.name.clone()).or_default();
            *amount = Amount { used: amount.used + usage.used, total: amount.total + usage.total };
        }
        sum
    }

    /// Such as `0.5/4 cpu, 0 B/8.0 GiB memory`.
    pub fn describe(&self) -> String {
        let round = |amount: f64| (amount * 1e4).round() / 1e4;
        let describe = |(name, &Amount { used, total }): (&String, &Amount)| match name.as_str() {
            "memory" => format!("{}/{} memory", bytes(used as u64), bytes(total as u64)),
            _ => format!("{}/{} {name}", round(used), round(total)),
        };
        let present = self.0.iter().filter(|(name, amount)| amount.total > 0.0 || *name == "cpu");
        present.map(describe).collect::<Vec<_>>().join(", ")
    }
}

#[derive(Serialize)]
pub struct Node {
    name: String,
    address: IpAddr,
    state: &'static str,
    workers: usize,
    resources: Resources,
    labels: BTreeMap<String, String>,
}

impl Node {
    pub fn new(node: &NodeInfo) -> Self {
        Self {
            name: node.name.clone(),
            address: node.address,
            state: if node.is_draining { "draining" } else { "ready" },
            workers: node.workers,
            resources: Resources::sum(&node.resources),
            labels: node.labels.clone(),
        }
    }

    pub fn print(nodes: &[Self]) -> io::Result<()> {
        let cells = |node: &Self| {
            let labels: Vec<_> = node.labels.iter().map(|(k, v)| format!("{k}={v}")).collect();
            [
                node.name.clone(),
                node.address.to_string(),
                node.state.into(),
                node.workers.to_string(),
                node.resources.describe(),
                labels.join(","),
            ]
        };
        let titles = ["NODE", "ADDRESS", "STATE", "WORKERS", "USED/TOTAL", "LABELS"];
        table(titles, nodes.iter().map(cells))
    }
}

/// Names a process.
#[derive(Serialize)]
pub struct Process {
    pub id: String,
    pub name: String,
    pub job: u64,
    pub node: Option<String>,
}

impl Process {
    pub fn new(process: &ProcessInfo) -> Self {
        let ProcessInfo { id, name, job, node, .. } = process;
        Self { id: id.to_string(), name: name.clone(), job: job.0, node: node.clone() }
    }
}

#[derive(Serialize)]
pub struct Holder {
    id: String,
    pub name: String,
}

#[derive(Serialize)]
pub struct Object {
    pub id: String,
    pub state: &'static str,
    /// Why its call failed.
    pub error: Option<String>,
    pub size_bytes: u64,
    pub keeper: Process,
    pub made_by: String,
    pub holders: Vec<Holder>,
}

impl Object {
    pub fn new(keeper: &ProcessInfo, object: &ObjectInfo) -> Self {
        let (state, error) = match &object.state {
            ObjectState::Unfinished => ("unfinished", None),
            ObjectState::Ready => ("ready", None),
            ObjectState::Failed(error) => ("failed", Some(error.clone())),
            ObjectState::View => ("view", None),
        };
        let holders = object.holders.iter();
        Self {
            id: object.id.to_string(),
            state,
            error,
            size_bytes: object.len_bytes,
            keeper: Process::new(keeper),
            made_by: object.made_by.clone(),
            holders: holders
                .map(|(id, name)| Holder { id: id.to_string(), name: name.clone() })
                .collect(),
        }
    }

    /// The largest of a survey, largest first, and how many more there are.
    pub fn largest(survey: &Survey, limit: usize) -> (Vec<Self>, usize) {
        let (mut objects, mut total) = (Vec::new(), 0);
        for (keeper, answer) in survey.answered() {
            objects.extend(answer.objects.iter().map(|object| (keeper, object)));
            total += answer.stats.objects + answer.stats.views;
        }
        objects.sort_by_key(|(_, object)| (Reverse(object.len_bytes), object.id));
        objects.truncate(limit);
        let more = total.saturating_sub(objects.len());
        (objects.into_iter().map(|(keeper, object)| Self::new(keeper, object)).collect(), more)
    }
}
