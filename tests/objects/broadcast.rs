//! One large object that many nodes want at once.

use std::time::Duration;

use futures::future::try_join_all;
use stayput::Result;
use stayput::chaos::{Effect, Point, Process};
use stayput::cluster::LocalNode;
use stayput::prelude::*;
use stayput_conformance::Sample;

use crate::support::{eventually, promptly, stats, until_stats};

const LEN_BYTES: u64 = 24_000_003;

/// Chunks end inside its tensors and between them.
fn weights(seed: u64) -> Vec<Tensor> {
    [9_000_000, 0, 3, 15_000_000].map(|len| Sample::bytes(len, seed).tensor()).into()
}

#[derive(Default)]
struct Peer(Option<ObjectRef<Vec<Tensor>>>);

#[stayput::actor]
impl Peer {
    fn make(&self) -> Vec<Tensor> {
        weights(1)
    }

    fn hold(&mut self, object: ObjectRef<Vec<Tensor>>) {
        self.0 = Some(object);
    }

    async fn read(&self, into_buffers: bool) -> Result<bool> {
        let fetch = self.0.as_ref().unwrap().fetch();
        let fetched =
            if into_buffers { fetch.into_buffers(weights(2)).await? } else { fetch.await? };
        Ok(fetched == weights(1))
    }

    fn let_go(&mut self) {
        self.0 = None;
    }
}

/// A producer, and a consumer on each of the named nodes, which all hold its object.
async fn cast(nodes: &[&str], transport: &str) -> (PeerHandle, Vec<PeerHandle>) {
    let producer = Peer::spawn().await.unwrap();
    let (object, mut consumers) = (producer.make(), Vec::new());
    for (at, node) in nodes.iter().enumerate() {
        if !nodes[..at].contains(node) {
            LocalNode::new(node).start().unwrap();
        }
        let consumer = Peer::spawn().on_node(*node).transport(transport).await.unwrap();
        consumer.hold(&object).await.unwrap();
        consumers.push(consumer);
    }
    (producer, consumers)
}

/// Has a consumer begin, and stand still for `stall` before its first byte.
async fn begin(consumer: &PeerHandle, into_buffers: bool, stall: Duration) -> ObjectRef<bool> {
    Process::of(consumer).fail_at(Point::Receive, Effect::Stall(stall)).await.unwrap();
    let read = consumer.read(into_buffers);
    until_stats(consumer, |s| s.faults_pending == 0).await;
    read
}

async fn sent_bytes(peer: &PeerHandle) -> u64 {
    stats(peer).await.moved.values().map(|moved| moved.sent_bytes).sum()
}

async fn all_end_empty(producer: &PeerHandle, consumers: &[PeerHandle]) {
    consumers.iter().for_each(|consumer| drop(consumer.let_go()));
    for peer in consumers.iter().chain([producer]) {
        until_stats(peer, |s| (s.objects, s.views, s.fetches, s.host_used_bytes) == (0, 0, 0, 0))
            .await;
    }
}

#[stayput::test]
async fn nodes_pass_the_object_on_so_that_the_producer_sends_it_at_most_twice() {
    let (producer, consumers) = cast(&["a", "b", "c", "d", "e"], "stream").await;
    let reads = consumers.iter().map(|consumer| consumer.read(false).into_future());
    assert_eq!(promptly(try_join_all(reads)).await, Ok(vec![true; 5]));
    all_end_empty(&producer, &consumers).await;
    assert!((LEN_BYTES..=2 * LEN_BYTES).contains(&sent_bytes(&producer).await));
}

#[stayput::test]
async fn it_crosses_to_a_node_once_and_fills_buffers_on_the_way() {
    let (producer, consumers) = cast(&["a", "a", "a"], "auto").await;
    let first = begin(&consumers[0], false, Duration::from_millis(500)).await;
    let others = [consumers[1].read(true), consumers[2].read(false)];
    for read in others.into_iter().chain([first]) {
        assert_eq!(promptly(read).await, Ok(true));
    }
    for neighbour in &consumers[1..] {
        let moved = stats(neighbour).await.moved;
        assert!(moved.keys().eq(["shm"]) && moved["shm"].received_bytes == LEN_BYTES, "{moved:?}");
    }
    all_end_empty(&producer, &consumers).await;
}

#[stayput::test]
async fn a_later_node_reads_from_one_that_has_the_object() {
    let (producer, consumers) = cast(&["a", "b"], "stream").await;
    for consumer in &consumers {
        assert_eq!(promptly(consumer.read(false)).await, Ok(true));
        until_stats(&producer, |s| s.fetches == 0).await;
    }
    assert_eq!(sent_bytes(&producer).await, LEN_BYTES);
    eventually("the first has passed it on", async || sent_bytes(&consumers[0]).await == LEN_BYTES)
        .await;
}

#[stayput::test]
async fn a_relay_that_dies_is_routed_around() {
    let (producer, consumers) = cast(&["a", "b", "c"], "stream").await;
    assert_eq!(promptly(consumers[0].read(false)).await, Ok(true));
    // It has served a chunk when its first lease ends.
    Process::of(&consumers[0]).fail_at(Point::Close, Effect::Crash).await.unwrap();
    for read in [consumers[1].read(true), consumers[2].read(false)] {
        assert_eq!(promptly(read).await, Ok(true));
    }
    promptly(stayput::watch(&consumers[0])).await;
    all_end_empty(&producer, &consumers[1..]).await;
}
