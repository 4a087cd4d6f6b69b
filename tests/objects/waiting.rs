//! Waiting for unfinished objects, and giving up.

use std::time::Duration;

use stayput::prelude::*;
use stayput::{Error, local_store_stats, wait};
use stayput_conformance::Sample;

use crate::node::{Frozen, Node, block, nodes, sample};
use crate::support::{finished, promptly, stats, until_empty, until_stats};

const BRIEF: Duration = Duration::from_millis(20);

over_each_transport! {
    a_consumer_waits_for_a_slow_producer_past_every_timeout_of_the_runtime,
    a_thousand_waiting_fetches_do_not_keep_other_objects_from_being_served,
    a_fetch_that_times_out_leaks_nothing_and_a_new_one_works,
    a_fetch_dropped_halfway_leaks_nothing_and_a_new_one_works,
}

async fn a_consumer_waits_for_a_slow_producer_past_every_timeout_of_the_runtime(path: &str) {
    let stall = Duration::from_millis(1000);
    stayput::chaos::set_detection(stall).unwrap();
    let [producer] = nodes(path).await;
    let consumer = Node::spawn().transport(path);
    let consumer = consumer.env("STAYPUT_STALL_TIMEOUT_MS", stall.as_millis().to_string());
    let consumer = consumer.await.unwrap();
    let gate = block(&producer).await;
    let verdict = consumer.is_sample(consumer.resolve(producer.make(1)), 1);
    until_stats(&producer, |s| s.fetches == 1).await;
    let (done, _) = wait([verdict.clone()], 1, stall * 5 / 2).await;
    assert!(done.is_empty());
    gate.open();
    assert_eq!(verdict.await, Ok(true));
}

#[derive(Default)]
struct Crowd;

#[stayput::actor]
impl Crowd {
    /// Fetches into buffers are not shared, so each waits at the producer on its own.
    async fn count_exact(&self, object: ObjectRef<Vec<Tensor>>, fetches: usize) -> usize {
        let tensors = |seed| vec![Sample::bytes(16, seed).tensor()];
        let all = (0..fetches).map(|_| object.fetch().into_buffers(tensors(0)));
        let all = futures::future::join_all(all).await;
        all.into_iter().flatten().filter(|value| *value == tensors(1)).count()
    }
}

async fn a_thousand_waiting_fetches_do_not_keep_other_objects_from_being_served(path: &str) {
    let [producer, consumer] = nodes(path).await;
    let ready = producer.make(2);
    let gate = block(&producer).await;
    let unfinished = producer.make_all(vec![Sample::bytes(16, 1)]);
    let mut counts = Vec::new();
    for _ in 0..4 {
        counts.push(Crowd::spawn().transport(path).await.unwrap().count_exact(&unfinished, 250));
    }
    until_stats(&producer, |s| s.fetches == 1000).await;
    let threads = std::fs::read_dir(format!("/proc/{}/task", stats(&producer).await.pid));
    assert!(threads.unwrap().count() < 20, "a wait takes no thread");
    assert_eq!(consumer.is_sample(ready, 2).await, Ok(true));
    gate.open();
    for count in counts {
        assert_eq!(count.await, Ok(250));
    }
}

async fn a_fetch_that_times_out_leaks_nothing_and_a_new_one_works(path: &str) {
    let [producer] = nodes(path).await;
    let gate = block(&producer).await;
    let object = producer.make(1);
    let error = object.fetch().transport(path).timeout(BRIEF).await.unwrap_err();
    assert!(matches!(error, Error::Timeout { timeout: BRIEF, .. }), "{error}");
    gate.open();
    assert_eq!(object.fetch().transport(path).timeout(Duration::MAX).await, Ok(sample(1)));
    drop(object);
    until_empty(&producer).await;
}

async fn a_fetch_dropped_halfway_leaks_nothing_and_a_new_one_works(path: &str) {
    let [producer] = nodes(path).await;
    // After this, the producer's answer to a fetch comes with a transfer, and holds for its views.
    producer.make(0).fetch().transport(path).await.unwrap();
    let object = producer.make(1);
    finished(&object).await;
    let frozen = Frozen::new(&producer).await;
    assert!(tokio::time::timeout(BRIEF, object.fetch().transport(path)).await.is_err());
    frozen.thaw();
    until_stats(&producer, |s| (s.objects, s.views, s.fetches) == (1, 0, 0)).await;
    assert_eq!(object.fetch().transport(path).await, Ok(sample(1)));
    drop(object);
    until_empty(&producer).await;
}

#[stayput::test]
async fn wait_returns_the_finished_refs_in_order_and_moves_no_tensor() {
    let [quick, slow] = nodes("auto").await;
    let gate = block(&slow).await;
    let refs = [slow.make(0), quick.make(1), slow.make(2), quick.fail().split().0];
    let (done, rest) = promptly(wait(refs.clone(), 2, None)).await;
    assert_eq!(done, [refs[1].clone(), refs[3].clone()]);
    assert_eq!(rest, [refs[0].clone(), refs[2].clone()]);
    assert_eq!(promptly(wait(refs.clone(), 3, BRIEF)).await, (done, rest.clone()));
    assert_eq!(promptly(wait(rest.clone(), 0, None)).await, (Vec::new(), rest));
    gate.open();
    assert_eq!(promptly(wait(refs.clone(), 99, None)).await, (refs.into(), Vec::new()));
    assert!(local_store_stats().await.unwrap().moved.is_empty());
}

#[stayput::test]
async fn wait_counts_a_ref_whose_producer_died_as_finished() {
    let [producer] = nodes("auto").await;
    let _gate = block(&producer).await;
    let waiting = wait([producer.make(1)], 1, None);
    let ((mut done, _), ()) = tokio::join!(promptly(waiting), stayput::kill(&producer));
    assert!(matches!(done.remove(0).await, Err(Error::Died { .. })));
}
