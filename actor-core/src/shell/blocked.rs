//! A task that waits lends its CPUs to those that it may be waiting for.

use std::pin::Pin;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::ObjectId;
use tokio::sync::oneshot;

use super::command::{Command, Timer};
use super::runtime::Runtime;

pub struct Blocked(Runtime, Option<ObjectId>);

/// To be kept during any wait that another task or actor may have to end. `call` is the task
/// that waits, if that is known.
pub fn note_blocked(runtime: &Runtime, call: Option<ObjectId>) -> Option<Blocked> {
    (runtime.runs_tasks.get() == Some(&true)).then(|| {
        runtime.submit(Command::Blocked(call, true));
        Blocked(runtime.clone(), call)
    })
}

impl Drop for Blocked {
    fn drop(&mut self) {
        self.0.submit(Command::Blocked(self.1, false));
    }
}

/// The waits in a worker.
#[derive(Default)]
pub struct Waits {
    by_call: FxHashMap<ObjectId, usize>,
    /// Each counts as a task: lending too much is slow, and lending too little could be a deadlock.
    others: usize,
    told: usize,
}

impl Waits {
    pub fn note(&mut self, call: Option<ObjectId>, begins: bool) {
        let waits = call.map_or(&mut self.others, |call| self.by_call.entry(call).or_default());
        *waits = if begins { *waits + 1 } else { *waits - 1 };
        if let (0, Some(call)) = (*waits, call) {
            self.by_call.remove(&call);
        }
    }

    /// How many tasks may be waiting.
    pub fn count(&self) -> usize {
        self.by_call.len() + self.others
    }

    /// What to tell the head, given how many do wait. With `again`, anything but none is news.
    pub fn news(&mut self, count: usize, again: bool) -> Option<u32> {
        let told = std::mem::replace(&mut self.told, count);
        (count != told || (again && count > 0)).then_some(count as u32)
    }
}

/// For a keeper's answer about a finished object. That comes at once, unless the object is being
/// made again.
pub async fn blocked_if_slow<F: Future>(runtime: &Runtime, mut wait: Pin<&mut F>) -> F::Output {
    if runtime.runs_tasks.get() == Some(&true) {
        let (waker, slow) = oneshot::channel();
        runtime.submit(Command::After(runtime.tick_length(), Timer::Wake(waker)));
        tokio::select! {
            biased;
            done = &mut wait => return done,
            _ = slow => {}
        }
    }
    let _blocked = note_blocked(runtime, None);
    wait.await
}
