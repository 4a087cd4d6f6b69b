//! One transfer at a time: what arrives, and what is left behind.

use stayput::{DType, StoreStats};

use crate::Sample;
use crate::actors::Verdict;
use crate::rig::{Rig, hand_over, stats, until, until_all_is_freed, until_empty};

pub async fn every_size_arrives_exactly(rig: Rig) {
    let (producer, consumer) = rig.pair().await;
    for power in [0, 3, 6, 12, 16, 20, 22, 24] {
        for len_bytes in [(1 << power) - 1, 1 << power, (1 << power) + 1] {
            hand_over(&producer, &consumer, &[Sample::bytes(len_bytes, len_bytes as u64)]).await;
        }
    }
}

pub async fn every_dtype_arrives_exactly(rig: Rig) {
    let (producer, consumer) = rig.pair().await;
    let mut samples = Vec::new();
    for (seed, &dtype) in (0..).zip(DType::ALL) {
        samples.push(Sample::bytes(3, seed));
        samples.extend([&[3, 4][..], &[0, 4], &[5, 1, 412]].map(|s| Sample::new(dtype, s, seed)));
    }
    samples.push(Sample::new(DType::F64, &[], 1));
    hand_over(&producer, &consumer, &samples).await;
}

pub async fn one_read_of_15_000_ranges_arrives(rig: Rig) {
    let (producer, consumer) = rig.pair().await;
    let samples: Vec<_> = (0..15_000).map(|i| Sample::bytes(1 + i % 23, i as u64)).collect();
    let sent = |s: &StoreStats| s.moved.values().map(|moved| moved.sent_bytes).sum::<u64>();
    // The list itself is too long for a message. As many empty tensors show what it takes.
    let empty = vec![Sample::bytes(0, 0); samples.len()];
    assert_eq!(consumer.read(producer.make(&empty), &empty).await, Ok(Verdict::Exact));
    until(&producer, |s| sent(s) > 0 && s.fetches == 0).await;
    let list_bytes = sent(&stats(&producer).await);

    let object = producer.make(&samples);
    let verdict = consumer.read(&object, &samples);
    let len_bytes: usize = samples.iter().map(Sample::len_bytes).sum();
    until(&producer, |s| sent(s) == 2 * list_bytes + len_bytes as u64).await;
    assert_eq!(verdict.await, Ok(Verdict::Exact));
}

pub async fn a_read_fills_the_consumers_own_buffers(rig: Rig) {
    let (producer, consumer) = rig.pair().await;
    let samples = vec![
        Sample::bytes(3, 1),
        Sample::new(DType::F64, &[7, 9], 2),
        Sample::bytes(0, 3),
        Sample::new(DType::BF16, &[9 << 20 | 1], 4),
    ];
    for _ in 0..2 {
        let verdict = consumer.read_into(producer.make(&samples), &samples);
        assert_eq!(verdict.await, Ok(Verdict::Exact));
    }
}

pub async fn an_arena_added_after_the_peers_have_met_is_read(rig: Rig) {
    let (producer, consumer) = rig.pair().await;
    let small = vec![Sample::bytes(4096, 1)];
    let first = producer.make(&small);
    assert_eq!(consumer.take(&first, &small).await, Ok(Verdict::Exact));
    // The first arena has 64 MiB.
    hand_over(&producer, &consumer, &[Sample::bytes(65 << 20, 2), Sample::bytes(5, 3)]).await;
    assert_eq!(consumer.read_into(&first, &small).await, Ok(Verdict::Exact));
}

pub async fn nothing_is_left_in_either_store(rig: Rig) {
    let (producer, consumer) = rig.pair().await;
    for seed in 0..50 {
        hand_over(&producer, &consumer, &[Sample::bytes(70_000, seed), Sample::bytes(1, seed)])
            .await;
    }
    for end in [&producer, &consumer] {
        until_empty(end).await;
        until_all_is_freed(end).await;
        assert!(stats(end).await.holders.is_empty());
    }
}

pub async fn the_statistics_name_the_transport(rig: Rig) {
    let (producer, consumer) = rig.pair().await;
    hand_over(&producer, &consumer, &[Sample::bytes(1000, 1), Sample::bytes(234, 2)]).await;
    until_empty(&producer).await;
    let (sent, received) = (stats(&producer).await, stats(&consumer).await);
    assert_eq!(sent.moved.keys().collect::<Vec<_>>(), [rig.transport]);
    assert_eq!(sent.moved[rig.transport].sent_bytes, 1234);
    assert_eq!(received.moved.keys().collect::<Vec<_>>(), [rig.transport]);
    assert_eq!(received.moved[rig.transport].received_bytes, 1234);
    let paths: Vec<_> = received.paths.iter().map(|p| (&*p.producer, &*p.transport)).collect();
    assert_eq!(paths, [(&*sent.name, rig.transport)]);
}
