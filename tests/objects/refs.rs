//! Passing, nesting, splitting and dropping refs, while every process lives.

use std::process::{ExitCode, Termination};
use std::thread;

use rustix::process::Signal;
use stayput::prelude::*;
use stayput::{Error, Result, local_store_stats, put};

use crate::node::{Attachment, LEN_BYTES, NodeHandle, block, nodes, received_bytes, sample};
use crate::support::{eventually, freeze, promptly, signal, stats, until_empty, until_stats};

over_each_transport! {
    a_ref_passed_on_before_it_is_ready_and_dropped_at_once_is_read_then_freed,
    a_ref_that_goes_through_three_actors_in_a_struct_lives_until_the_last_drops_it,
    an_inner_object_lives_as_long_as_the_outer,
    one_ref_as_two_arguments_moves_once,
    one_ref_in_ten_queued_calls_moves_once,
    an_actor_given_its_own_object_copies_nothing,
    ten_thousand_refs_are_arguments_of_one_call,
    a_value_that_is_put_is_served_by_its_process_and_freed,
    each_part_of_a_split_tuple_is_fetched_and_freed_on_its_own,
}

async fn a_ref_passed_on_before_it_is_ready_and_dropped_at_once_is_read_then_freed(path: &str) {
    let [producer, consumer] = nodes(path).await;
    let gate = block(&producer).await;
    let verdict = consumer.is_sample(producer.make(1), 1);
    let name = stats(&consumer).await.name;
    until_stats(&producer, |s| s.holders.keys().eq([&name])).await;
    gate.open();
    assert_eq!(verdict.await, Ok(true));
    until_empty(&producer).await;
}

#[stayput::test]
async fn a_call_whose_ref_is_dropped_before_it_runs_still_runs_and_its_result_is_freed() {
    let [node] = nodes("auto").await;
    let gate = block(&node).await;
    drop((node.make(1), node.keep_sample(2)));
    until_empty(&node).await;
    gate.open();
    assert_eq!(node.keeps_sample(2).await, Ok(true));
    let stats = stats(&node).await;
    assert_eq!(stats.pinned_bytes, 0);
    assert_eq!(stats.host_used_bytes / LEN_BYTES, 1, "only the kept tensor is left");
}

async fn a_ref_that_goes_through_three_actors_in_a_struct_lives_until_the_last_drops_it(
    path: &str,
) {
    let [producer, a, b, c] = nodes(path).await;
    a.hold(Attachment::of(producer.make(1))).await.unwrap();
    a.pass_on(&b).await.unwrap().await.unwrap();
    b.pass_on(&c).await.unwrap().await.unwrap();
    let name = stats(&c).await.name;
    until_stats(&producer, |s| s.holders.keys().eq([&name])).await;
    producer.scribble().await.unwrap();
    assert_eq!(c.unpack().await, Ok(vec![sample(1)]));
    assert_eq!((received_bytes(&a).await, received_bytes(&b).await), (0, 0));
    c.let_go().await.unwrap();
    until_empty(&producer).await;
}

async fn an_inner_object_lives_as_long_as_the_outer(path: &str) {
    let [producer, caller, consumer] = nodes(path).await;
    let outer = caller.order(&producer, 1);
    let inner = outer.await.unwrap();
    let outer = put(Attachment::of(inner)).unwrap();
    let nested_at_its_keeper = producer.pack(2);
    until_empty(&caller).await;
    producer.scribble().await.unwrap();

    for (outer, seed) in [(&outer, 1), (&nested_at_its_keeper, 2)] {
        consumer.hold(outer).await.unwrap();
        assert_eq!(consumer.unpack().await, Ok(vec![sample(seed)]));
    }
    consumer.let_go().await.unwrap();
    until_stats(&producer, |s| (s.objects, s.pinned_bytes) == (3, 2 * LEN_BYTES)).await;
    drop((outer, nested_at_its_keeper));
    until_empty(&producer).await;
}

#[derive(Serialize, Deserialize)]
struct Chain(Option<ObjectRef<Chain>>);

impl Chain {
    fn long() -> Self {
        (0..20_000).fold(Self(None), |next, _| Self(Some(put(next).unwrap())))
    }
}

/// The test's result is dropped after its runtime has shut down.
impl std::process::Termination for Chain {
    fn report(self) -> std::process::ExitCode {
        assert!(self.0.is_some());
        drop(self);
        std::process::ExitCode::SUCCESS
    }
}

#[stayput::test]
async fn a_long_chain_of_nested_refs_is_dropped_after_shutdown_without_recursion() -> Chain {
    Chain::long()
}

#[stayput::test]
async fn a_long_chain_of_nested_refs_is_freed_without_recursion() {
    let head = Chain::long();
    assert_eq!(local_store_stats().await.unwrap().objects, 20_000);
    drop(head);
    eventually("all are freed", async || local_store_stats().await.unwrap().objects == 0).await;
}

#[derive(Default)]
struct Smith;

#[stayput::actor]
impl Smith {
    fn link(&self, next: Chain) -> ObjectRef<Chain> {
        put(next).unwrap()
    }
}

/// If it waited for a ride, a chain through two actors would take that wait for each level.
#[stayput::test]
async fn a_keeper_has_released_the_refs_in_an_object_by_the_time_that_it_has_freed_that() {
    let (near, far) = (Smith::spawn().await.unwrap(), Smith::spawn().await.unwrap());
    let name = stats(&near).await.name;
    for _ in 0..30 {
        let outer = near.link(Chain(Some(far.link(Chain(None)).await.unwrap()))).await.unwrap();
        until_stats(&far, |s| s.objects == 1 && s.holders.keys().eq([&name])).await;
        until_stats(&near, |s| s.objects == 1 && s.holders.keys().eq(["driver"])).await;
        drop(outer);
        while stats(&near).await.objects > 0 {}
        let pid = stats(&near).await.pid;
        freeze(pid).await;
        until_empty(&far).await;
        signal(pid, Signal::CONT);
    }
}

async fn one_ref_as_two_arguments_moves_once(path: &str) {
    let [producer, consumer] = nodes(path).await;
    let object = producer.make(1);
    assert_eq!(consumer.share_storage(&object, &object).await, Ok(true));
    assert_eq!(received_bytes(&consumer).await, LEN_BYTES);
}

async fn one_ref_in_ten_queued_calls_moves_once(path: &str) {
    let [producer, consumer] = nodes(path).await;
    let gate = block(&consumer).await;
    let object = producer.make(1);
    let verdicts: Vec<_> = (0..10).map(|_| consumer.is_sample(&object, 1)).collect();
    until_stats(&consumer, |s| s.objects >= 10).await;
    gate.open();
    for verdict in verdicts {
        assert_eq!(verdict.await, Ok(true));
    }
    assert_eq!(received_bytes(&consumer).await, LEN_BYTES);
}

async fn an_actor_given_its_own_object_copies_nothing(path: &str) {
    let [node] = nodes(path).await;
    drop(node.keep_sample(1));
    assert_eq!(node.keeps_storage_of(node.kept()).await, Ok(true));
    assert_eq!(node.keeps_storage_of(node.resolve(node.kept())).await, Ok(true));
    assert!(stats(&node).await.moved.is_empty());
    until_empty(&node).await;
}

type Parts = ((Tensor, ObjectRef<u8>), (String, (Tensor, Tensor)), Vec<u32>);

#[derive(Default)]
struct Packer;

#[stayput::actor]
impl Packer {
    fn put_numbers(&self, count: u64) -> Result<Vec<ObjectRef<Tensor>>> {
        (0..count).map(|number| put(Tensor::full(&[], number)?)).collect()
    }

    async fn numbers(&self, objects: Vec<ObjectRef<Tensor>>) -> Result<Vec<u64>> {
        let tensors = futures::future::try_join_all(objects.into_iter().map(|o| o.into_future()));
        tensors.await?.iter().map(|tensor| Ok(tensor.as_slice::<u64>()?[0])).collect()
    }

    fn parts(&self) -> Parts {
        let text = "text".to_owned();
        ((sample(1), put(7).unwrap()), (text, (sample(2), sample(3))), (0..50_000).collect())
    }
}

async fn ten_thousand_refs_are_arguments_of_one_call(path: &str) {
    let producer = Packer::spawn().await.unwrap();
    let consumer = Packer::spawn().transport(path).await.unwrap();
    let objects = producer.put_numbers(10_000).await.unwrap();
    assert_eq!(consumer.numbers(objects).await, Ok((0..10_000).collect()));
    until_empty(&producer).await;
}

async fn a_value_that_is_put_is_served_by_its_process_and_freed(path: &str) {
    let [consumer] = nodes(path).await;
    let tensor = sample(1);
    let object = put(tensor.clone()).unwrap();
    assert!((&object).await.unwrap().shares_storage(&tensor));
    assert_eq!(consumer.is_sample(&object, 1).await, Ok(true));
    assert_eq!(local_store_stats().await.unwrap().pinned_bytes, LEN_BYTES);
    drop(object);
    eventually("the tensor is let go", async || tensor.is_unique()).await;
}

async fn each_part_of_a_split_tuple_is_fetched_and_freed_on_its_own(path: &str) {
    let producer = Packer::spawn().await.unwrap();
    let (first, second, numbers) = producer.parts().split();
    assert_eq!(numbers.fetch().transport(path).await, Ok((0..50_000).collect()));
    drop(numbers);
    until_stats(&producer, |s| s.pinned_bytes == 3 * LEN_BYTES).await;
    let value = second.fetch().transport(path).await;
    assert_eq!(value, Ok(("text".to_owned(), (sample(2), sample(3)))));
    drop((value, second));
    until_stats(&producer, |s| s.pinned_bytes == LEN_BYTES).await;
    let (tensor, inner) = first.fetch().transport(path).await.unwrap();
    assert_eq!((tensor, inner.await), (sample(1), Ok(7)));
    drop(first);
    until_empty(&producer).await;
}

#[stayput::test]
async fn a_part_that_is_a_tuple_splits_again() {
    let producer = Packer::spawn().await.unwrap();
    let (first, second, _) = producer.parts().split();
    let ((one, inner), (text, pair)) = (first.split(), second.split());
    let (two, three) = pair.split();
    assert_eq!(promptly(inner).await.unwrap().await, Ok(7));
    assert_eq!(text.await.unwrap(), "text");
    for (part, seed) in [(one, 1), (three, 3), (two, 2)] {
        assert_eq!(part.await, Ok(sample(seed)));
    }
    until_empty(&producer).await;
}

#[stayput::test]
async fn every_part_of_a_failed_tuple_has_its_error() {
    let [node] = nodes("auto").await;
    let (a, b) = node.fail().split();
    for error in [promptly(a).await.unwrap_err(), promptly(node.echo(b)).await.unwrap_err()] {
        assert!(matches!(&error, Error::Method { cause, .. } if cause == "no luck"), "{error}");
    }
    until_empty(&node).await;
}

#[stayput::test]
async fn a_ref_dropped_on_a_plain_thread_or_in_a_panic_is_released() {
    let [producer] = nodes("auto").await;
    let (calm, doomed) = (producer.make(1), producer.make(2));
    let view = (&doomed).await.unwrap();
    thread::spawn(move || drop(calm)).join().unwrap();
    let panics = thread::spawn(move || {
        let _held = (doomed, view);
        panic!("on purpose");
    });
    assert!(panics.join().is_err());
    until_empty(&producer).await;
}

/// A test's result, which the harness looks at once the cluster has shut down.
struct Survivors(NodeHandle, ObjectRef<Tensor>, Tensor);

impl Termination for Survivors {
    fn report(self) -> ExitCode {
        let Self(producer, unfetched, fetched) = self;
        for object in [unfetched, producer.make(3)] {
            assert_eq!(futures::executor::block_on(object.into_future()), Err(Error::Shutdown));
        }
        assert_eq!(fetched, sample(2));
        ExitCode::SUCCESS
    }
}

#[stayput::test]
async fn a_ref_used_or_dropped_after_shutdown_neither_blocks_nor_panics() -> Survivors {
    let [producer] = nodes("auto").await;
    let (unfetched, fetched) = (producer.make(1), producer.make(2).await.unwrap());
    Survivors(producer, unfetched, fetched)
}

#[stayput::test]
async fn a_ref_serialized_outside_the_runtime_says_that_it_would_not_be_counted() {
    let attachment = Attachment::of(put(sample(1)).unwrap());
    let written = serde_json::to_string(&attachment).unwrap_err();
    let read = serde_json::from_str::<ObjectRef<Tensor>>("0").unwrap_err();
    for error in [written, read] {
        assert!(error.to_string().contains("would not be counted"), "{error}");
    }
    let error = serde_json::to_string(&sample(1)).unwrap_err();
    assert!(error.to_string().contains("safetensors::save"), "{error}");
}
