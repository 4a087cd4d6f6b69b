//! What a process has done lately: its calls and its transfers.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_scheduler::ToHead;
use stayput_transports::Path;

use super::command::Command;
use super::runtime::Runtime;
use crate::proto::inspection::{CallRecord, Flow, Period, Records, Totals, TransferRecord};
use crate::proto::message::Lineage;

const CALLS_KEPT: usize = 4096;
const TRANSFERS_KEPT: usize = 1024;

/// A call that has run, in a form that costs no allocation.
pub struct Ran {
    pub call: ObjectId,
    pub lineage: Option<Lineage>,
    pub actor: Arc<str>,
    pub method: &'static str,
    pub lane: &'static str,
    pub start: Instant,
    pub end: Instant,
    pub failed: bool,
}

struct Fetched {
    object: ObjectId,
    from: ProcessId,
    transport: &'static str,
    len_bytes: u64,
    start: Instant,
    end: Instant,
}

#[derive(Default)]
pub struct Journal {
    pub totals: Totals,
    calls: VecDeque<Ran>,
    transfers: VecDeque<Fetched>,
    flows: BTreeMap<(ProcessId, &'static str), u64>,
}

fn keep<T>(latest: &mut VecDeque<T>, limit: usize, new: T) {
    if latest.len() == limit {
        latest.pop_front();
    }
    latest.push_back(new);
}

impl Journal {
    pub fn note_call(&mut self, ran: Ran) {
        self.totals.calls += 1;
        self.totals.failed_calls += u64::from(ran.failed);
        self.totals.call_micros += (ran.end - ran.start).as_micros() as u64;
        keep(&mut self.calls, CALLS_KEPT, ran);
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.flows.retain(|(from, _), _| *from != process);
    }

    pub fn flows(&self) -> Vec<Flow> {
        let flow = |(&(from, transport), &len_bytes): (&(_, &str), _)| Flow {
            from,
            transport: transport.to_owned(),
            len_bytes,
        };
        self.flows.iter().map(flow).collect()
    }
}

/// Counts bytes that have just arrived.
pub fn note_transfer(
    runtime: &Runtime,
    path: &Path,
    object: ObjectId,
    from: ProcessId,
    len_bytes: u64,
    start: Instant,
) {
    runtime.transports.count(path, 0, len_bytes);
    let (transport, mut journal) = (path.name(), runtime.journal.lock());
    *journal.flows.entry((from, transport)).or_default() += len_bytes;
    let fetched = Fetched { object, from, transport, len_bytes, start, end: Instant::now() };
    keep(&mut journal.transfers, TRANSFERS_KEPT, fetched);
}

pub fn records(runtime: &Runtime) -> Records {
    let journal = runtime.journal.lock();
    let (now, wall) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    let period = |start: Instant, end: Instant| Period {
        start_micros: wall.saturating_sub(now - start).as_micros() as u64,
        micros: (end - start).as_micros() as u64,
    };
    let call = |ran: &Ran| CallRecord {
        call: ran.call,
        parent: ran.lineage.map(|lineage| lineage.parent),
        trace: ran.lineage.map_or(ran.call, |lineage| lineage.trace),
        actor: ran.actor.to_string(),
        method: ran.method.to_owned(),
        lane: ran.lane.to_owned(),
        period: period(ran.start, ran.end),
        failed: ran.failed,
    };
    let transfer =
        |&Fetched { object, from, transport, len_bytes, start, end }: &Fetched| TransferRecord {
            object,
            from,
            transport: transport.to_owned(),
            len_bytes,
            period: period(start, end),
        };
    Records {
        process: Some((runtime.me.id, runtime.me.name.clone(), runtime.context.node.clone())),
        calls: journal.calls.iter().map(call).collect(),
        transfers: journal.transfers.iter().map(transfer).collect(),
    }
}

/// The records, for a head that keeps them after this process has gone.
pub fn last_words(runtime: &Runtime) -> Option<ToHead> {
    let records = runtime.context.leaves_records.then(|| records(runtime))?;
    Some(ToHead::Leave(postcard::to_stdvec(&records).expect("records encode").into()))
}

pub fn leave_records(runtime: &Runtime) {
    last_words(runtime).into_iter().for_each(|words| runtime.submit(Command::Head(words)));
}
