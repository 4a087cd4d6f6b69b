//! What follows from one survey and the one before: rates, counts that never fall, and their trend.
//!
//! A process counts from its own start, so a plain sum would fall whenever one ended or was silent.
//! The cluster's counts grow by the differences instead.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::time::{Instant, UNIX_EPOCH};

use serde::Serialize;
use stayput_actor_core::console::{Inspection, Totals};
use stayput_gpu_objects::ProcessId;

use crate::survey::Survey;

/// For how many seconds a point of the trend is kept.
const TREND_SECONDS: f64 = 300.0;

/// The cluster at one survey.
#[derive(Serialize)]
pub struct Point {
    /// In seconds since 1970.
    at: f64,
    calls: u64,
    received_bytes: u64,
    resident_bytes: u64,
}

/// Everything that the surveys so far have seen.
#[derive(Default, Serialize)]
pub struct Counts {
    pub calls: u64,
    pub failed_calls: u64,
    pub call_micros: u64,
    /// By transport.
    pub received_bytes: BTreeMap<String, u64>,
}

/// What one live process has fetched from another by one transport.
pub struct Transfer<'a> {
    pub from: ProcessId,
    pub to: ProcessId,
    pub transport: &'a str,
    pub len_bytes: u64,
    /// Since the consumer's previous answer, or 0 if this is its first.
    pub bytes_per_second: f64,
}

#[derive(Default)]
pub struct History {
    counts: Counts,
    trend: VecDeque<Point>,
    last: HashMap<ProcessId, Seen>,
}

#[derive(Default)]
struct Seen {
    at: Option<Instant>,
    totals: Totals,
    resident_bytes: u64,
    received_bytes: HashMap<String, u64>,
    flows: HashMap<(ProcessId, String), u64>,
}

impl History {
    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    pub fn trend(&self) -> &VecDeque<Point> {
        &self.trend
    }

    pub fn advance<'a>(&mut self, survey: &'a Survey, now: Instant) -> Vec<Transfer<'a>> {
        let known: HashSet<_> = survey.snapshot.processes.iter().map(|each| each.id).collect();
        self.last.retain(|process, _| known.contains(process));
        let mut transfers = Vec::new();
        for (process, answer) in survey.answered() {
            let seen = self.last.entry(process.id).or_default();
            self.counts.add(seen, answer);
            seen.resident_bytes = answer.resident_bytes;
            let seconds = seen.at.replace(now).map(|before| (now - before).as_secs_f64());
            let before = std::mem::take(&mut seen.flows);
            for flow in &answer.flows {
                let key = (flow.from, flow.transport.clone());
                let moved = flow.len_bytes.saturating_sub(*before.get(&key).unwrap_or(&0));
                seen.flows.insert(key, flow.len_bytes);
                transfers.push(Transfer {
                    from: flow.from,
                    to: process.id,
                    transport: &flow.transport,
                    len_bytes: flow.len_bytes,
                    bytes_per_second: seconds.map_or(0.0, |seconds| moved as f64 / seconds),
                });
            }
        }
        // A silent process counts with what it last had.
        let running = survey.snapshot.processes.iter().filter(|process| process.peer.is_some());
        let resident_bytes =
            running.filter_map(|it| Some(self.last.get(&it.id)?.resident_bytes)).sum();
        let (calls, received_bytes) =
            (self.counts.calls, self.counts.received_bytes.values().sum());
        let at = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        self.trend.retain(|point| (at - TREND_SECONDS..at).contains(&point.at));
        self.trend.push_back(Point { at, calls, received_bytes, resident_bytes });
        transfers
    }
}

impl Counts {
    fn add(&mut self, seen: &mut Seen, answer: &Inspection) {
        let growth = |seen: &mut u64, now: u64| now.saturating_sub(std::mem::replace(seen, now));
        self.calls += growth(&mut seen.totals.calls, answer.totals.calls);
        self.failed_calls += growth(&mut seen.totals.failed_calls, answer.totals.failed_calls);
        self.call_micros += growth(&mut seen.totals.call_micros, answer.totals.call_micros);
        for (transport, moved) in &answer.stats.moved {
            let seen = seen.received_bytes.entry(transport.clone()).or_default();
            *self.received_bytes.entry(transport.clone()).or_default() +=
                growth(seen, moved.received_bytes);
        }
    }
}
