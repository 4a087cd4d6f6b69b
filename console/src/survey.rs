//! Gathering: the head's snapshot, and what the processes say of themselves.
//!
//! Many processes are asked at once, and each has a time to answer in, so a frozen one delays a
//! survey by that time and no more. The futures run on any executor, and are cancel safe.

use std::collections::HashMap;
use std::pin::pin;
use std::time::Duration;

use futures::future::{Either, select};
use futures::{Stream, StreamExt, stream};
use futures_timer::Delay;
use stayput_actor_core::console::{Console, Inspection, Wanted};
use stayput_gpu_objects::ProcessId;
use stayput_scheduler::{ProcessInfo, ProcessState, Snapshot};

const ASKED_AT_ONCE: usize = 256;

/// A cluster at about one moment.
pub struct Survey {
    pub snapshot: Snapshot,
    /// For each process that was asked, what it said in time.
    answers: HashMap<ProcessId, Option<Inspection>>,
}

impl Survey {
    /// Asks those running processes of `snapshot` that are `chosen`.
    pub async fn take(
        console: &Console,
        snapshot: Snapshot,
        wanted: Wanted,
        timeout: Duration,
        chosen: impl Fn(&ProcessInfo) -> bool,
    ) -> Self {
        let processes = snapshot.processes.iter().filter(|process| chosen(process)).collect();
        let answers = inspect(console, processes, wanted, timeout).collect().await;
        Self { snapshot, answers }
    }

    pub fn answer(&self, process: ProcessId) -> Option<&Inspection> {
        self.answers.get(&process)?.as_ref()
    }

    /// The processes that answered, in the snapshot's order.
    pub fn answered(&self) -> impl Iterator<Item = (&ProcessInfo, &Inspection)> {
        self.snapshot.processes.iter().filter_map(|each| Some((each, self.answer(each.id)?)))
    }

    /// Whether a process was asked and gave no answer: it is frozen, cut off, or has just ended.
    fn is_silent(&self, process: ProcessId) -> bool {
        matches!(self.answers.get(&process), Some(None))
    }

    /// The word for a process's state, and why it waits or how it ended.
    pub fn state_of(&self, process: &ProcessInfo) -> (&'static str, Option<String>) {
        match &process.state {
            ProcessState::Waiting(reason) => ("waiting", Some(reason.clone())),
            ProcessState::Starting => ("starting", None),
            ProcessState::Running if self.is_silent(process.id) => ("no_answer", None),
            ProcessState::Running => ("running", None),
            ProcessState::Dead(cause) => ("dead", Some(cause.to_string())),
        }
    }

    pub fn silent(&self) -> impl Iterator<Item = &ProcessInfo> {
        self.snapshot.processes.iter().filter(|process| self.is_silent(process.id))
    }
}

/// The answers of those `processes` that run, as they come.
pub fn inspect<'a>(
    console: &'a Console,
    processes: Vec<&'a ProcessInfo>,
    wanted: Wanted,
    timeout: Duration,
) -> impl Stream<Item = (ProcessId, Option<Inspection>)> + 'a {
    let peers = processes.into_iter().filter_map(|process| process.peer.clone());
    let asks: Vec<_> = (peers.map(|peer| {
        let wanted = wanted.clone();
        async move {
            let answer =
                match select(pin!(console.inspect(&peer, wanted)), Delay::new(timeout)).await {
                    Either::Left((answer, _)) => answer.ok(),
                    Either::Right(_) => None,
                };
            (peer.id, answer)
        }
    }))
    .collect();
    stream::iter(asks).buffer_unordered(ASKED_AT_ONCE)
}
