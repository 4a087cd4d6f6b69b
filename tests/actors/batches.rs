//! Methods that take many calls at once.

use std::path::{Path, PathBuf};

use stayput::{Error, ObjectRef, put, try_join_all};

use crate::cast::pass_async;
use crate::support::{Gate, eventually, promptly};

#[derive(Default)]
struct Batcher(Vec<Vec<u32>>);

#[stayput::actor(lane(side, limit = 2))]
impl Batcher {
    /// It would wait for an hour for a batch that is not full.
    #[stayput(batch = 4, batch_wait_ms = 3_600_000)]
    fn divide(&mut self, number: Vec<u32>, by: &[u32]) -> Vec<Result<u32, String>> {
        self.0.push(number.clone());
        number.iter().zip(by).map(|(a, &b)| a.checked_div(b).ok_or(format!("{a} by 0"))).collect()
    }

    #[stayput(batch = 100, batch_wait_ms = 1)]
    fn record(&mut self, number: Vec<u32>) -> Result<Vec<u32>, String> {
        self.0.push(number.clone());
        match number[0] {
            1000 => Err("all fail".into()),
            2000 => Ok(Vec::new()),
            3000 => panic!("a bad batch"),
            _ => Ok(number),
        }
    }

    #[stayput(lane = side, batch = 2, batch_wait_ms = 3_600_000)]
    async fn wait(&self, gate: Vec<PathBuf>) -> Vec<bool> {
        pass_async(gate[0].clone()).await;
        vec![stayput::is_cancelled(); gate.len()]
    }

    fn hold(&mut self, gate: &Path) {
        Gate::pass(gate);
    }

    fn batches(&mut self) -> Vec<Vec<u32>> {
        std::mem::take(&mut self.0)
    }
}

#[stayput::task]
async fn divide_elsewhere(batcher: BatcherHandle, number: u32) -> stayput::Result<u32> {
    batcher.divide(number, 1).await
}

#[stayput::test]
async fn each_caller_gets_its_own_result_or_error() {
    let batcher = Batcher::spawn().await.unwrap();
    let elsewhere = divide_elsewhere::call(&batcher, 9);
    let ours = [batcher.divide(8, 2), batcher.divide(7, 0), batcher.divide(put(6).unwrap(), 3)];
    assert_eq!(promptly(elsewhere).await, Ok(9));
    let [four, failed, two] = ours;
    assert_eq!((four.await, two.await), (Ok(4), Ok(2)));
    assert_eq!(failed.await.unwrap_err().returned(), Some("7 by 0".to_owned()));
    assert_eq!(batcher.batches().await.unwrap().len(), 1);
}

#[stayput::test]
async fn batches_keep_their_limit_and_their_callers_order_and_leave_out_what_was_cancelled() {
    let (batcher, gate) = (Batcher::spawn().await.unwrap(), Gate::new());
    batcher.hold(gate.path());
    let many = Vec::from_iter((0..150).map(|number| batcher.record(number)));
    let (between, cancelled, last) = (batcher.batches(), batcher.record(1), batcher.record(2));
    cancelled.cancel();
    assert!(matches!(cancelled.await, Err(Error::Cancelled { .. })));
    gate.open();
    assert_eq!(promptly(try_join_all(many)).await, Ok(Vec::from_iter(0..150)));
    assert_eq!(between.await, Ok(vec![Vec::from_iter(0..100), Vec::from_iter(100..150)]));
    assert_eq!((last.await, batcher.batches().await), (Ok(2), Ok(vec![vec![2]])));
}

#[stayput::test]
async fn a_fault_of_the_whole_batch_reaches_every_call() {
    let batcher = Batcher::spawn().await.unwrap();
    for (first, text) in
        [(1000, "all fail"), (2000, "0 results for a batch of 2"), (3000, "a bad batch")]
    {
        let gate = Gate::new();
        batcher.hold(gate.path());
        let calls = [batcher.record(first), batcher.record(0)];
        stayput::store_stats(&batcher).await.unwrap();
        gate.open();
        for call in calls {
            let error = promptly(call).await.unwrap_err();
            assert!(error.to_string().contains(text), "{error}");
        }
    }
    assert!(matches!(promptly(batcher.batches()).await, Err(Error::Died { .. })));
}

mod other_build {
    #[stayput::interface]
    pub trait Batcher {
        fn divide(&self, number: String, by: u32) -> u32;
    }
}

#[stayput::test]
async fn an_argument_that_does_not_decode_fails_alone() {
    let batcher = Batcher::spawn().name("it").await.unwrap();
    let other: other_build::BatcherHandle = stayput::named("it").await.unwrap().unwrap();
    let bad = other.divide("one", 1);
    let good: Vec<ObjectRef<u32>> = (1..4).map(|number| batcher.divide(number, 1)).collect();
    assert_eq!(promptly(try_join_all(good)).await, Ok(vec![1, 2, 3]));
    assert!(matches!(bad.await, Err(Error::Codec(_))));
}

#[stayput::test]
async fn a_running_batch_is_dropped_only_when_all_its_calls_are_cancelled() {
    let (batcher, gates) = (Batcher::spawn().await.unwrap(), [Gate::new(), Gate::new()]);
    let [kept, dropped] = gates.each_ref().map(|gate| [(); 2].map(|()| batcher.wait(gate.path())));
    for gate in &gates {
        gate.until_reached().await;
    }
    dropped.iter().chain([&kept[0]]).for_each(ObjectRef::cancel);
    eventually("they have failed", async || (&kept[0]).await.is_err()).await;
    gates[0].open();
    assert_eq!(promptly(&kept[1]).await, Ok(false));
    // It runs alone, so the other batch has ended with its gate still shut.
    assert_eq!(promptly(batcher.batches()).await, Ok(vec![]));
}
