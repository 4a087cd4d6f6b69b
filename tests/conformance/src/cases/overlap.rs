//! Transfers that overlap with each other, with frees and with their own cancellation.

use futures::future::join_all;

use super::LARGE_BYTES;
use crate::Sample;
use crate::actors::{EndHandle, Verdict};
use crate::rig::{FrozenRead, Rig, hand_over, until, until_all_is_freed, until_empty};

pub async fn concurrent_transfers_over_one_pair_each_arrive_where_they_should(rig: Rig) {
    let (producer, consumer) = rig.pair().await;
    let one = async |seed| hand_over(&producer, &consumer, &[Sample::bytes(300_000, seed)]).await;
    join_all((0..48).map(one)).await;
}

pub async fn one_object_goes_to_several_consumers_at_once(rig: Rig) {
    let producer = rig.end().await;
    let samples = vec![Sample::bytes(5 << 20, 1)];
    let object = producer.make(&samples);
    let consumers = join_all((0..3).map(|_| rig.end())).await;
    for verdict in consumers.iter().map(|end| end.take(&object, &samples)).collect::<Vec<_>>() {
        assert_eq!(verdict.await, Ok(Verdict::Exact));
    }
}

/// Every end reads from the one before it, all at once.
async fn pass_around(ends: &[EndHandle]) {
    for round in 0..2 {
        let samples = |i: usize| vec![Sample::bytes(LARGE_BYTES, (round * 10 + i) as u64)];
        let objects: Vec<_> = (0..ends.len()).map(|i| ends[i].make(samples(i))).collect();
        stayput::wait(objects.clone(), ends.len(), None).await;
        let read = |i: usize| ends[(i + 1) % ends.len()].read(&objects[i], samples(i));
        for verdict in (0..ends.len()).map(read).collect::<Vec<_>>() {
            assert_eq!(verdict.await, Ok(Verdict::Exact));
        }
    }
}

pub async fn crossing_transfers_both_complete(rig: Rig) {
    pass_around(&[rig.end().await, rig.end().await]).await;
}

pub async fn a_ring_of_three_completes(rig: Rig) {
    pass_around(&[rig.end().await, rig.end().await, rig.end().await]).await;
}

pub async fn the_pair_stays_in_step_after_dropped_fetches(rig: Rig) {
    let (producer, consumer) = rig.pair().await;
    let mut dropped = 0;
    // The first round also drops fetches in the middle of the probe.
    for seed in 0..3 {
        let samples = vec![Sample::bytes(LARGE_BYTES, seed), Sample::bytes(7, seed)];
        let object = producer.make(&samples);
        let (count, verdict) = consumer.read_impatiently(object, samples).await.unwrap();
        assert_eq!(verdict, Verdict::Exact);
        dropped += count;
        hand_over(&producer, &consumer, &[Sample::bytes(100, seed)]).await;
    }
    assert!(dropped > 0);
    until_empty(&producer).await;
    until_all_is_freed(&consumer).await;
}

pub async fn freeing_and_reusing_memory_does_not_disturb_a_read(rig: Rig) {
    let (producer, consumer) = rig.pair().await;
    let before = vec![Sample::bytes(LARGE_BYTES, 1)];
    let other = producer.make(&before);
    assert_eq!(consumer.take(&other, &before).await, Ok(Verdict::Exact));

    let read = FrozenRead::start(&producer, &consumer, &[Sample::bytes(LARGE_BYTES, 2)]).await;
    drop(other);
    until(&producer, |s| s.objects == 1).await;
    let reuse = |seed| producer.make(vec![Sample::bytes(LARGE_BYTES, seed)]);
    stayput::wait([reuse(3)], 1, None).await;
    read.thaw();
    drop(reuse(4));
    assert_eq!(read.verdict.await, Ok(Verdict::Exact));
}
