//! Nodes that the head has given up, whose processes run on.

use std::path::PathBuf;
use std::time::Duration;

use rustix::process::Signal;
use stayput::DeathCause;
use stayput::chaos::{Effect, Point, Process, cut_node, freeze_node};
use stayput::cluster::LocalNode;
use stayput::prelude::*;

use crate::cast::{
    DETECTION, FOR_GOOD, Record, Worker, WorkerHandle, cause, detect_quickly, sample,
};
use crate::support::{
    Gate, eventually, is_running, promptly, signal, stats, until_empty, until_gone, until_stats,
};

/// What it finds goes to the record, since nobody listens to the dead.
struct Ghost(PathBuf);

#[stayput::actor]
impl Ghost {
    fn new(record: PathBuf) -> Self {
        Self(record)
    }

    async fn call_later(&self, gate: PathBuf, other: WorkerHandle) {
        other.incarnation().await.unwrap();
        Gate::pass(&gate);
        let answer = other.once("ghost".to_owned()).await;
        Record::write(&self.0, if answer.is_ok() { "heard" } else { "unheard" });
    }

    async fn read(&self, object: ObjectRef<Tensor>, seed: u64) {
        let verdict = object.await.map(|tensor| tensor == sample(seed));
        Record::write(&self.0, verdict.map_or("error", |is| if is { "exact" } else { "wrong" }));
    }

    fn look_later(&self, gate: PathBuf, view: Tensor, seed: u64) {
        Gate::pass(&gate);
        Record::write(&self.0, if view == sample(seed) { "exact" } else { "wrong" });
    }

    fn incarnation(&self) -> u32 {
        stayput::incarnation()
    }
}

fn node(name: &str) -> String {
    LocalNode::new(name).resource("room", 1.0).start().unwrap()
}

/// Both share memory, as two nodes of one machine do.
async fn pair(record: &Record, transport: &str) -> (WorkerHandle, GhostHandle) {
    let domain = "STAYPUT_MEMORY_DOMAIN";
    let producer = Worker::spawn(record.path()).on_node("local").env(domain, "one");
    let ghost = Ghost::spawn(record.path()).on_node(node("far")).env(domain, "one");
    (producer.await.unwrap(), ghost.transport(transport).await.unwrap())
}

#[stayput::test]
async fn nobody_who_knows_a_successor_takes_the_old_incarnations_calls() {
    detect_quickly();
    let (record, gate, far) = (Record::new(), Gate::new(), node("far"));
    let ghost = Ghost::spawn(record.path()).resource("room", 1.0).max_restarts(1).await.unwrap();
    let other = Worker::spawn(record.path()).on_node(node("near")).await.unwrap();
    let call = ghost.call_later(gate.path(), &other);
    gate.until_reached().await;
    cut_node(&far, FOR_GOOD).await.unwrap();

    assert_eq!(cause(promptly(call).await), DeathCause::NodeLost(far));
    assert_eq!(promptly(ghost.incarnation()).await, Ok(1));
    gate.open();
    assert_eq!(record.until(1).await, ["unheard"]);
}

#[stayput::test]
async fn a_node_that_comes_back_has_its_workers_killed_and_joins_again() {
    detect_quickly();
    let record = Record::new();
    let far = node("far");
    let worker = Worker::spawn(record.path()).on_node(&far).await.unwrap();
    let pid = stats(&worker).await.pid;
    freeze_node(&far, DETECTION * 2).await.unwrap();
    let death = promptly(stayput::watch(&worker)).await;
    assert_eq!(cause::<()>(Err(death)), DeathCause::NodeLost(far.clone()));
    until_gone(pid).await;
    let spawn = async || Worker::spawn(record.path()).on_node(&far).await;
    eventually("the node takes work", async || spawn().await.is_ok()).await;
}

#[stayput::test]
async fn a_node_that_is_silent_for_less_than_the_detection_time_loses_nothing() {
    let record = Record::new();
    let worker = Worker::spawn(record.path()).on_node(node("far")).await.unwrap();
    freeze_node("far", Duration::from_millis(300)).await.unwrap();
    assert_eq!(promptly(worker.once("a".to_owned())).await, Ok(0));
}

#[stayput::test]
async fn a_view_on_a_lost_node_is_released_only_once_its_process_is_reaped() {
    detect_quickly();
    let (record, gate) = (Record::new(), Gate::new());
    let (producer, ghost) = pair(&record, "shm").await;
    let (pid, call) = (stats(&ghost).await.pid, ghost.look_later(gate.path(), producer.make(1), 1));
    gate.until_reached().await;
    cut_node("far", DETECTION * 5).await.unwrap();
    promptly(call).await.unwrap_err();
    until_stats(&producer, |s| (s.objects, s.fetches) == (0, 0)).await;
    producer.scribble().await.unwrap();
    let is_pinned = stats(&producer).await.host_used_bytes > 0;
    assert!(is_pinned || !is_running(pid));

    gate.open();
    until_stats(&producer, |s| s.host_used_bytes == 0).await;
    assert!(!is_running(pid));
    assert!(record.lines().iter().all(|verdict| verdict == "exact"), "{:?}", record.lines());
}

#[stayput::test]
async fn a_view_is_released_when_its_process_ends_though_the_head_never_hears_of_that() {
    detect_quickly();
    let (record, gate) = (Record::new(), Gate::new());
    let (producer, ghost) = pair(&record, "shm").await;
    let (pid, call) = (stats(&ghost).await.pid, ghost.look_later(gate.path(), producer.make(1), 1));
    gate.until_reached().await;
    cut_node("far", FOR_GOOD).await.unwrap();
    promptly(call).await.unwrap_err();
    until_stats(&producer, |s| s.holders.is_empty() && s.views > 0).await;
    signal(pid, Signal::KILL);
    until_stats(&producer, |s| (s.views, s.host_used_bytes) == (0, 0)).await;
}

async fn a_reader_that_is_given_up_in_mid_read_never_takes_reused_bytes(transport: &str) {
    detect_quickly();
    let record = Record::new();
    let (producer, ghost) = pair(&record, transport).await;
    ghost.read(producer.make(0), 0).await.unwrap();
    until_empty(&producer).await;
    Process::of(&ghost).fail_at(Point::Receive, Effect::Stall(DETECTION * 3)).await.unwrap();
    let call = ghost.read(producer.make(1), 1);
    until_stats(&ghost, |s| s.faults_pending == 0).await;
    cut_node("far", FOR_GOOD).await.unwrap();
    drop(promptly(call).await);
    until_stats(&producer, |s| (s.objects, s.fetches) == (0, 0)).await;
    producer.scribble().await.unwrap();
    assert_ne!(record.until(2).await[1], "wrong");
}

mod a_reader_that_is_given_up_in_mid_read_never_takes_reused_bytes {
    use super::a_reader_that_is_given_up_in_mid_read_never_takes_reused_bytes as case;

    #[stayput::test]
    async fn over_shm() {
        case("shm").await;
    }

    #[stayput::test]
    async fn over_stream() {
        case("stream").await;
    }

    #[stayput::test]
    async fn over_nixl() {
        if crate::support::has_nixl() {
            case("nixl").await;
        }
    }
}
