//! Functions that run on warm workers.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use stayput::cluster::{self, LocalNode};
use stayput::prelude::*;
use stayput::{Error, Needs, Result};

use crate::cast::{Log, MIB, add_nodes, used};
use crate::support::{Gate, eventually, promptly};

#[stayput::task]
fn add(a: u64, b: u64) -> u64 {
    a + b
}

#[stayput::task(cpus = 0.5)]
fn pid() -> u32 {
    std::process::id()
}

#[stayput::task]
fn ones(len: usize) -> Result<(Tensor, usize), stayput::TensorError> {
    Ok((Tensor::full(&[len], 1u8)?, len))
}

#[stayput::task]
fn locate(tensor: &Tensor, _other: Tensor) -> (String, usize) {
    (cluster::this_node().unwrap(), tensor.numel())
}

#[stayput::task]
async fn fibonacci(n: u64) -> Result<u64> {
    if n < 2 {
        return Ok(n);
    }
    add::call_with(
        on_one_cpu(),
        fibonacci::call_with(on_one_cpu(), n - 1),
        fibonacci::call_with(on_one_cpu(), n - 2),
    )
    .await
}

#[stayput::task]
fn misbehave(how: String) -> Result<u64, String> {
    match how.as_str() {
        "panic" => panic!("as asked"),
        "exit" => std::process::exit(7),
        _ => Err(how),
    }
}

#[stayput::task]
fn pass(gate: PathBuf) -> u64 {
    Gate::pass(&gate);
    1
}

fn on_one_cpu() -> Needs {
    Needs::new().on_node("tiny")
}

#[stayput::test]
async fn tasks_chain_by_ref_and_reuse_a_warm_worker() {
    assert_eq!(add(1, 2), 3);
    let sum = (1..=20).fold(add::call(0, 0), add::call);
    assert_eq!(promptly(sum).await, Ok(210));
    let first = pid::call().await.unwrap();
    assert!(first != std::process::id() && pid::call().await == Ok(first));
    let sums = try_join_all((0..500).map(|n| add::call(n, n).into_future())).await.unwrap();
    assert!(sums.into_iter().eq((0..500).map(|n| 2 * n)));
    eventually("the CPUs are given back", async || used("cpu").await == 0.0).await;
}

#[stayput::test]
async fn a_tasks_tensors_go_straight_to_their_consumer_and_are_freed() {
    let log = Log::spawn().await.unwrap();
    let (tensor, len) = ones::call(MIB).split();
    assert_eq!((log.push_len(&tensor).await, len.await), (Ok(MIB as u32), Ok(MIB)));
    let moved = stayput::local_store_stats().await.unwrap().moved;
    assert!(moved.values().all(|moved| moved.received_bytes + moved.sent_bytes == 0), "{moved:?}");

    let buffer = Tensor::zeros(DType::U8, &[MIB]).unwrap();
    assert_eq!(
        tensor.fetch().into_buffers(buffer).await.unwrap(),
        Tensor::full(&[MIB], 1u8).unwrap()
    );
    assert_eq!(ones::call(3).await.unwrap().0.numel(), 3);
    drop(tensor);
    eventually("all is freed", async || stayput::local_store_stats().await.unwrap().objects == 0)
        .await;
}

#[stayput::test]
async fn a_task_runs_near_its_largest_input() {
    add_nodes(2);
    let make = |node, len| ones::call_with(ones::needs().on_node(node), len).split().0;
    for (large, small) in [("a", "b"), ("b", "a")] {
        let large_one = Log::spawn().on_node(large).await.unwrap().ones(MIB);
        assert_eq!(locate::call(make(small, 10), large_one).await, Ok((large.into(), 10)));
        assert_eq!(
            locate::call(make(large, MIB), Tensor::full(&[1], 0u8).unwrap()).await,
            Ok((large.into(), MIB))
        );
    }
}

#[stayput::test]
async fn tasks_that_wait_for_their_own_tasks_do_not_deadlock_a_full_node() {
    LocalNode::new("tiny").cpus(1.0).start().unwrap();
    assert_eq!(promptly(fibonacci::call_with(on_one_cpu(), 5)).await, Ok(5));
}

/// The number, and the processes that have had a part in it.
#[stayput::task]
async fn nested(n: u64, fatal: Option<PathBuf>) -> Result<(u64, BTreeSet<u32>)> {
    let mut pids = BTreeSet::from([std::process::id()]);
    if n < 2 {
        if fatal.is_some_and(|file| std::fs::remove_file(file).is_ok()) {
            std::process::exit(7);
        }
        return Ok((n, pids));
    }
    let [a, b] = [1, 2].map(|less| nested::call_with(on_one_cpu(), n - less, &fatal));
    let (a, b) = (a.await?, b.await?);
    pids.extend(a.1.into_iter().chain(b.1));
    Ok((a.0 + b.0, pids))
}

#[stayput::test]
async fn async_tasks_that_wait_share_as_many_processes_as_there_are_cpus() {
    LocalNode::new("tiny").cpus(2.0).start().unwrap();
    let root = nested::call_with(on_one_cpu(), 12, None::<PathBuf>);
    let (number, pids) = promptly(root).await.unwrap();
    assert_eq!(number, 144);
    // A task that wakes while a worker is being chosen can add one.
    assert!((2..=8).contains(&pids.len()), "{pids:?}");
    eventually("the CPUs are given back", async || used("cpu").await == 0.0).await;
}

#[stayput::test]
async fn the_tasks_of_a_shared_worker_are_retried_when_one_ends_it() {
    LocalNode::new("tiny").cpus(1.0).start().unwrap();
    let fatal = tempfile::NamedTempFile::new().unwrap();
    let root = nested::call_with(on_one_cpu(), 6, Some(fatal.path().to_owned()));
    assert_eq!(promptly(root).await.unwrap().0, 8);
    assert!(!fatal.path().exists());
    eventually("the CPUs are given back", async || used("cpu").await == 0.0).await;
}

#[stayput::task(retries = 0)]
async fn chain(depth: u64) -> Result<BTreeSet<u32>> {
    let mut pids = match depth {
        0 => BTreeSet::new(),
        _ => chain::call_with(on_one_cpu(), depth - 1).await?,
    };
    pids.insert(std::process::id());
    Ok(pids)
}

#[stayput::test]
async fn a_task_with_no_retries_shares_its_process_with_none() {
    LocalNode::new("tiny").cpus(1.0).start().unwrap();
    assert_eq!(promptly(chain::call_with(on_one_cpu(), 3)).await.unwrap().len(), 4);
}

/// How many such tasks its worker has run before it.
#[stayput::task]
fn count_runs() -> usize {
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    RUNS.fetch_add(1, Ordering::Relaxed)
}

#[stayput::test]
async fn like_tasks_start_in_the_order_of_their_calls() {
    LocalNode::new("tiny").cpus(1.0).start().unwrap();
    let runs = (0..500).map(|_| count_runs::call_with(on_one_cpu()).into_future());
    assert_eq!(promptly(try_join_all(runs)).await, Ok(Vec::from_iter(0..500)));
}

/// Works for a millisecond, until the file is there. It says whether it was.
#[stayput::task]
fn work_unless(file: PathBuf) -> bool {
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(1) && !file.exists() {}
    file.exists()
}

#[stayput::test]
async fn a_long_run_of_short_tasks_lets_another_have_its_turn() {
    LocalNode::new("tiny").cpus(1.0).start().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("done");
    let run: Vec<_> = (0..5000).map(|_| work_unless::call_with(on_one_cpu(), &file)).collect();
    assert_eq!(promptly(run[0].clone()).await, Ok(false));
    assert_eq!(promptly(add::call_with(on_one_cpu(), 1, 1)).await, Ok(2));
    std::fs::write(&file, "").unwrap();
    assert_eq!(promptly(run[4999].clone()).await, Ok(true));
}

#[stayput::test]
async fn a_task_waits_for_a_cpu_and_takes_none_before_its_arguments_are_finished() {
    LocalNode::new("tiny").cpus(1.0).start().unwrap();
    let gate = Gate::new();
    let slow = pass::call_with(pass::needs().on_node("local"), gate.path());
    let dependent = add::call_with(on_one_cpu(), &slow, 1);
    gate.until_reached().await;
    assert_eq!(promptly(add::call_with(on_one_cpu(), 2, 2)).await, Ok(4));
    gate.open();
    assert_eq!(dependent.await, Ok(2));
}

#[stayput::test]
async fn a_tasks_failure_is_typed_flows_on_and_stops_no_later_task() {
    let failed = misbehave::call("no luck");
    let error = add::call(&failed, 1).await.unwrap_err();
    assert!(matches!(&error, Error::Method { cause, .. } if cause == "no luck"), "{error}");
    assert!(matches!(misbehave::call("panic").await, Err(Error::Panic { .. })));
    assert!(matches!(misbehave::call("exit").await, Err(Error::Died { .. })));
    let error = promptly(add::call_with(Needs::new().cpus(1e6), 1, 1)).await.unwrap_err();
    assert!(
        error.to_string().contains("cannot start task add")
            && error.to_string().contains("1000000 cpu"),
        "{error}"
    );
    assert_eq!(add::call(1, 1).await, Ok(2));
}

#[test]
fn a_task_with_no_runtime_is_an_error() {
    let error = futures::executor::block_on(add::call(1, 2).into_future()).unwrap_err();
    assert!(error.to_string().contains("no Stayput runtime"), "{error}");
}

#[stayput::task]
fn open(gate: PathBuf, _after: u64) {
    std::fs::write(gate.join("reached"), "").unwrap();
}

#[derive(Default)]
struct Caller;

#[stayput::actor]
impl Caller {
    fn fire_and_forget(&self, gate: PathBuf, after: Vec<ObjectRef<u64>>) {
        open::call(gate, &after[0]);
    }

    fn add_on_one_cpu(&self) -> ObjectRef<u64> {
        add::call_with(on_one_cpu(), 1, 1)
    }

    fn occupy(&self, gate: PathBuf) {
        pass::call_with(on_one_cpu(), gate);
    }
}

#[stayput::test]
async fn a_run_of_short_tasks_gives_its_worker_back_for_another_process() {
    LocalNode::new("tiny").cpus(1.0).start().unwrap();
    let caller = Caller::spawn().await.unwrap();
    let run = async {
        loop {
            count_runs::call_with(on_one_cpu()).await.unwrap();
        }
    };
    let other = async {
        count_runs::call_with(on_one_cpu()).await.unwrap();
        caller.add_on_one_cpu().await.unwrap().await
    };
    tokio::select! {
        sum = promptly(other) => assert_eq!(sum, Ok(2)),
        () = run => unreachable!(),
    }
}

#[stayput::test]
async fn a_task_runs_though_its_ref_is_dropped_and_its_caller_stops() {
    let (first, second) = (Gate::new(), Gate::new());
    let caller = Caller::spawn().await.unwrap();
    caller.fire_and_forget(second.path(), vec![pass::call(first.path())]).await.unwrap();
    drop(caller);
    first.until_reached().await;
    first.open();
    second.until_reached().await;
}

#[stayput::test]
async fn an_actor_that_has_stopped_leaves_its_cpu_to_its_unfinished_tasks() {
    LocalNode::new("tiny").cpus(1.0).start().unwrap();
    let (caller, gate) = (Caller::spawn().cpus(1.0).on_node("tiny").await.unwrap(), Gate::new());
    caller.occupy(gate.path()).await.unwrap();
    drop(caller);
    gate.until_reached().await;
    gate.open();
}

#[stayput::test]
async fn a_task_keeps_its_cpu_after_its_callers_death_until_it_ends() {
    LocalNode::new("tiny").cpus(1.0).start().unwrap();
    let (caller, gate) = (Caller::spawn().await.unwrap(), Gate::new());
    caller.occupy(gate.path());
    gate.until_reached().await;
    stayput::kill(&caller).await;
    assert_eq!(used("cpu").await, 1.0);
    gate.open();
    assert_eq!(promptly(add::call_with(on_one_cpu(), 1, 1)).await, Ok(2));
}

struct Table(u64);

#[stayput::actor]
impl Table {
    fn new(size: u64) -> Self {
        Self(size)
    }

    fn size(&self) -> u64 {
        self.0
    }
}

#[stayput::test]
async fn an_actor_does_not_take_the_cpu_that_its_arguments_task_needs() {
    LocalNode::new("tiny").cpus(1.0).start().unwrap();
    let size = add::call_with(on_one_cpu(), add::call(1, 1), 1);
    let actor = promptly(Table::spawn(size).cpus(1.0).on_node("tiny")).await.unwrap();
    assert_eq!(actor.size().await, Ok(3));
}
