//! `cancel`, `cancel_upstream` and deadlines.

use std::path::PathBuf;
use std::time::Duration;

use stayput::chaos::Process;
use stayput::prelude::*;
use stayput::{Error, Result};

use crate::cast::{FOR_GOOD, Record, block, sample};
use crate::support::{finished, promptly, until_empty, until_stats};

#[track_caller]
fn assert_cancelled<T: std::fmt::Debug>(result: Result<T>) {
    assert!(matches!(result, Err(Error::Cancelled { .. })), "{result:?}");
}

struct Noted(PathBuf, String);

impl Drop for Noted {
    fn drop(&mut self) {
        Record::write(&self.0, format!("{} ended", self.1));
    }
}

fn begin(record: PathBuf, name: String) -> Noted {
    Record::write(&record, format!("{name} began"));
    Noted(record, name)
}

struct Slow(PathBuf);

#[stayput::actor]
impl Slow {
    fn new(record: PathBuf) -> Self {
        Self(record)
    }

    #[stayput(retries = 1)]
    async fn wait(&self, name: String) -> u32 {
        let _noted = begin(self.0.clone(), name);
        std::future::pending().await
    }

    fn spin(&self) {
        let _noted = begin(self.0.clone(), "spin".into());
        while !stayput::is_cancelled() {
            std::thread::yield_now();
        }
    }

    fn add_one(&self, number: u32) -> u32 {
        number + 1
    }

    async fn delegate(&self, other: SlowHandle) -> Result<u32> {
        other.wait("inner".to_owned()).await
    }
}

#[stayput::task]
async fn wait(record: PathBuf) -> u32 {
    let _noted = begin(record, "task".into());
    std::future::pending().await
}

#[stayput::test]
async fn a_cancelled_call_that_has_not_started_never_does_and_fails_its_dependents() {
    let record = Record::new();
    let (worker, consumer) = (record.worker().await, record.worker().await);
    let gate = block(&worker).await;
    let (dropped, object) = (worker.once("dropped".to_owned()), worker.make(1));
    let (dependent, kept) = (consumer.is_sample(&object, 1), worker.once("kept".to_owned()));
    dropped.cancel();
    object.cancel();
    assert_cancelled(promptly(dropped).await);
    assert_cancelled(promptly(dependent).await);
    gate.open();
    assert_eq!(promptly(kept).await, Ok(0));
    assert_eq!(record.lines(), ["kept@0"]);
    drop(object);
    until_empty(&worker).await;
}

#[stayput::test]
async fn a_running_call_is_dropped_at_its_await_or_can_ask() {
    for restarts in [0, 1] {
        let record = Record::new();
        let slow = Slow::spawn(record.path()).max_restarts(restarts).await.unwrap();
        let waiting = slow.wait("wait".to_owned());
        record.until(1).await;
        waiting.cancel();
        assert_cancelled(promptly(waiting).await);
        let spinning = slow.spin();
        record.until(3).await;
        spinning.cancel();
        assert_cancelled(promptly(spinning).await);
        assert_eq!(promptly(slow.add_one(1)).await, Ok(2));
        assert_eq!(record.lines(), ["wait began", "wait ended", "spin began", "spin ended"]);
    }
}

#[stayput::test]
async fn cancelling_a_finished_call_changes_nothing() {
    let worker = Record::new().worker().await;
    let object = worker.make(1);
    finished(&object).await;
    object.cancel_upstream();
    assert_eq!(promptly(object.deadline(Duration::ZERO)).await, Ok(sample(1)));
}

#[stayput::test]
async fn cancel_upstream_reaches_the_calls_that_nobody_else_needs() {
    let record = Record::new();
    let spawn = async || Slow::spawn(record.path()).await.unwrap();
    let (source, middle, sink) = (spawn().await, spawn().await, spawn().await);

    let last = sink.add_one(middle.add_one(source.wait("alone".to_owned())));
    record.until(1).await;
    last.cancel_upstream();
    assert_eq!(record.until(2).await[1], "alone ended");

    let last = sink.delegate(&source);
    record.until(3).await;
    last.cancel_upstream();
    assert_eq!(record.until(4).await[3], "inner ended");

    let last = sink.add_one(wait::call(record.path()));
    record.until(5).await;
    last.cancel_upstream();
    assert_eq!(record.until(6).await[5], "task ended");

    let shared = source.wait("shared".to_owned());
    let last = sink.add_one(&shared);
    record.until(7).await;
    last.cancel_upstream();
    assert_cancelled(promptly(last).await);
    until_stats(&source, |s| s.holders.keys().eq(["driver"])).await;
    let wait = shared.fetch().timeout(Duration::from_millis(100)).await;
    assert!(matches!(wait, Err(Error::Timeout { .. })), "{wait:?}");
    drop(shared);
    assert_eq!(record.until(8).await[7], "shared ended");
}

#[stayput::test]
async fn a_deadline_ends_the_call_for_everyone_and_even_if_the_actor_is_frozen() {
    let record = Record::new();
    let (slow, other) =
        (Slow::spawn(record.path()).await.unwrap(), Slow::spawn(record.path()).await.unwrap());
    let is_late = |result| matches!(result, Err(Error::Deadline { .. }));
    let call: ObjectRef<u32> = slow.wait("late".to_owned()).deadline(Duration::from_millis(50));
    assert!(is_late(promptly(other.add_one(&call)).await) && is_late(promptly(call).await));
    assert_eq!(promptly(slow.add_one(1).deadline(FOR_GOOD)).await, Ok(2));
    assert_eq!(promptly(slow.add_one(1).deadline(Duration::MAX)).await, Ok(2));

    Process::of(&slow).freeze(FOR_GOOD).await.unwrap();
    assert!(is_late(
        promptly(slow.wait("frozen".to_owned()).deadline(Duration::from_millis(50))).await
    ));
}
