//! Objects that outlive their producer: copies, replicas and rebuilds.

use std::path::PathBuf;

use rustix::process::Signal;
use stayput::cluster::LocalNode;
use stayput::prelude::*;
use stayput::{DeathCause, Error};
use tokio::time::timeout;

use crate::cast::{DETECTION, Record, Worker, block, cause, crash, detect_quickly, sample};
use crate::support::{
    Gate, eventually, finished, is_running, promptly, signal, stats, until_empty, until_gone,
};

#[stayput::test]
async fn a_consumers_copy_becomes_a_source_for_others() {
    for transport in ["shm", "stream"] {
        let record = Record::new();
        let spawn = async || Worker::spawn(record.path()).transport(transport).await.unwrap();
        let (producer, first, second, third) =
            (spawn().await, spawn().await, spawn().await, spawn().await);
        let object = producer.make(1);
        first.hold(&object).await.unwrap();
        second.hold(&object).await.unwrap();
        assert_eq!(first.read(1).await, Ok(true));
        stayput::kill(&producer).await;

        assert_eq!(promptly(second.read(1)).await, Ok(true));
        first.let_go().await.unwrap();
        assert_eq!(promptly(third.is_sample(&object, 1)).await, Ok(true));
        drop((object, second.let_go()));
        for worker in [first, second, third] {
            until_empty(&worker).await;
        }
    }
}

#[stayput::test]
async fn a_fetch_into_buffers_turns_to_a_replica() {
    let record = Record::new();
    let (producer, keeper) = (record.worker().await, record.worker().await);
    let object = producer.make(1);
    promptly(object.replicate_to(&keeper)).await.unwrap();
    stayput::kill(&producer).await;
    assert_eq!(promptly(object.fetch().into_buffers(sample(2))).await.unwrap(), sample(1));
    drop(object);
    until_empty(&keeper).await;
}

#[stayput::test]
async fn replicas_on_other_nodes_outlive_the_producers_node_and_one_of_their_own() {
    let record = Record::new();
    let nodes = ["a", "b"].map(|name| LocalNode::new(name).start().unwrap());
    let producer = Worker::spawn(record.path()).on_node("a").await.unwrap();
    let object = producer.make(1);
    promptly(object.replicate(2)).await.unwrap();
    for node in &nodes {
        stayput::chaos::crash_node(node).await.unwrap();
    }
    promptly(stayput::watch(&producer)).await;
    assert_eq!(promptly(record.worker().await.is_sample(&object, 1)).await, Ok(true));

    let error = object.replicate(9).await.unwrap_err();
    assert!(error.to_string().contains("at most 8"), "{error}");
}

#[stayput::test]
async fn with_no_copy_the_error_names_the_object_its_producer_and_the_cause() {
    let record = Record::new();
    let (producer, consumer) = (record.worker().await, record.worker().await);
    let object = producer.make(1);
    finished(&object).await;
    crash(&producer).await;
    let error = promptly(consumer.is_sample(&object, 1)).await.unwrap_err().to_string();
    for part in [&object.id().to_string(), "Worker#0", "signal 9"] {
        assert!(error.contains(part), "{error}");
    }
}

/// Each run notes its process.
#[stayput::task]
fn next(record: PathBuf, before: Option<Tensor>, seed: u64) -> Option<Tensor> {
    Record::write(&record, std::process::id());
    assert_eq!(before, seed.checked_sub(1).map(sample));
    Some(sample(seed))
}

#[stayput::task]
fn slow(record: PathBuf, gate: PathBuf) -> u32 {
    Record::write(&record, std::process::id());
    Gate::pass(&gate);
    7
}

#[stayput::task(retries = 0)]
fn unsafe_to_repeat(record: PathBuf) -> Tensor {
    Record::write(&record, std::process::id());
    sample(1)
}

async fn kill_workers(record: &Record) {
    for pid in record.lines().iter().map(|pid| pid.parse().unwrap()) {
        if is_running(pid) {
            signal(pid, Signal::KILL);
        }
        until_gone(pid).await;
    }
}

#[stayput::test]
async fn a_tasks_lost_result_is_rebuilt_from_inputs_that_were_freed_long_ago() {
    let record = Record::new();
    let first = next::call(record.path(), None, 0);
    let last = (1..4).fold(first, |before, seed| next::call(record.path(), before, seed));
    finished(&last).await;
    kill_workers(&record).await;
    assert_eq!(promptly(last).await, Ok(Some(sample(3))));
    assert_eq!(record.lines().len(), 8);
}

#[stayput::test]
async fn a_task_leaves_the_only_cpu_to_the_rebuild_of_its_argument() {
    LocalNode::new("tiny").cpus(1.0).label("size", "tiny").start().unwrap();
    let (record, needs) = (Record::new(), || next::needs().label("size", "tiny"));
    let first = next::call_with(needs(), record.path(), None, 0);
    finished(&first).await;
    kill_workers(&record).await;
    let second = next::call_with(needs(), record.path(), &first, 1);
    assert_eq!(promptly(second).await, Ok(Some(sample(1))));
    assert_eq!(record.lines().len(), 3);
}

#[stayput::test]
async fn an_actor_moves_although_its_call_waits_for_what_its_successor_must_rebuild() {
    detect_quickly();
    let add_node = |name| LocalNode::new(name).cpus(1.0).label("for", "it").start().unwrap();
    add_node("old");
    let record = Record::new();
    let mover = Worker::spawn(record.path()).max_restarts(1).label("for", "it").await.unwrap();
    let (reader, lost) = (record.worker().await, mover.derive(1));
    finished(&lost).await;
    reader.hold(lost).await.unwrap();
    crash(&mover).await;
    assert_eq!(promptly(mover.again("back".to_owned())).await, Ok(1));

    let gate = block(&reader).await;
    let call = mover.again_after(reader.read(1));
    add_node("new");
    stayput::cluster::drain("old").await.unwrap();
    eventually("it is away", async || timeout(DETECTION, stats(&mover)).await.is_err()).await;
    gate.open();
    promptly(call).await.unwrap();
    assert_eq!(promptly(stats(&mover)).await.node.unwrap(), "new");
}

#[stayput::test]
async fn a_call_that_has_run_is_not_said_otherwise_when_its_retry_finds_no_actor() {
    let record = Record::new();
    let worker = Worker::spawn(record.path()).max_restarts(1).await.unwrap();
    let ended = promptly(worker.abort()).await;
    assert!(matches!(ended, Err(Error::Died { may_have_run: true, .. })), "{ended:?}");
    assert_eq!(record.lines(), ["abort@0", "abort@1"]);
}

#[stayput::test]
async fn a_task_whose_worker_dies_runs_again_unless_it_has_no_retries() {
    let (record, gate) = (Record::new(), Gate::new());
    let result = slow::call(record.path(), gate.path());
    gate.until_reached().await;
    kill_workers(&record).await;
    gate.open();
    assert_eq!(promptly(result).await, Ok(7));

    let record = Record::new();
    let result = unsafe_to_repeat::call(record.path());
    finished(&result).await;
    kill_workers(&record).await;
    assert_eq!(cause(promptly(result).await), DeathCause::Signal(9));
    assert_eq!(record.lines().len(), 1);
}

#[stayput::test]
async fn a_retried_calls_result_outlives_the_process_that_asked_for_it() {
    let record = Record::new();
    let (producer, caller) = (record.restartable().await, record.worker().await);
    let object = caller.order(&producer, 1).await.unwrap();
    finished(&object).await;
    stayput::kill(&caller).await;
    assert_eq!(promptly(object).await, Ok(sample(1)));
    until_empty(&producer).await;
}

#[stayput::test]
async fn a_ref_outlives_a_sender_that_is_killed_before_its_keeper_has_heard_of_it() {
    use stayput::chaos::Process;
    let record = Record::new();
    let (producer, caller) = (record.worker().await, record.worker().await);
    finished(&caller.order(&producer, 0).await.unwrap()).await;
    let deafness = std::time::Duration::from_millis(200);
    Process::of(&producer).cut_from(&Process::this(), deafness).await.unwrap();
    let object = caller.order(&producer, 1).await.unwrap();
    stayput::kill(&caller).await;
    assert_eq!(promptly(object).await, Ok(sample(1)));
}

#[derive(Default)]
struct Patron;

#[stayput::actor]
impl Patron {
    fn order(&self, record: PathBuf) -> ObjectRef<Tensor> {
        unsafe_to_repeat::call(record)
    }
}

#[stayput::test]
async fn a_tasks_result_outlives_the_process_that_asked_for_it() {
    let (record, caller) = (Record::new(), Patron::spawn().await.unwrap());
    let object = caller.order(record.path()).await.unwrap();
    finished(&object).await;
    stayput::kill(&caller).await;
    assert_eq!(promptly(object).await, Ok(sample(1)));
}

#[stayput::test]
async fn a_failed_transfer_takes_another_path_and_kills_neither_end() {
    use stayput::chaos::{Effect, Point, Process};
    let record = Record::new();
    let (producer, consumer) = (record.worker().await, record.worker().await);
    Process::of(&consumer).fail_at(Point::Land, Effect::Error).await.unwrap();
    assert_eq!(promptly(consumer.is_sample(producer.make(1), 1)).await, Ok(true));
    let moved = stats(&consumer).await.moved;
    assert!(moved.iter().any(|(path, moved)| path != "shm" && moved.received_bytes > 0));

    let refused = Process::of(&consumer).fail_at(Point::Free, Effect::Error).await;
    assert!(matches!(refused, Err(Error::Usage { .. })), "{refused:?}");
}
