//! Nothing grows with the number of hand-offs.
//!
//! The caller is an actor too, since the test's own process is shared with other tests.

use std::fs;

use stayput::Result;
use stayput::prelude::*;

use crate::support::{stats, status_bytes, until_empty};

/// How many hand-offs are under way at once.
const BATCH: u64 = 50;
/// Room for the allocator's and QUIC's buffers to reach their peaks.
const SLACK_BYTES: u64 = 2 << 20;

#[derive(Default)]
struct Runner;

#[stayput::actor]
impl Runner {
    fn make(&self, number: u64) -> Result<Tensor> {
        Ok(Tensor::from_slice(&[512], &[number; 512])?)
    }

    fn last(&self, tensor: Tensor) -> Result<u64> {
        Ok(tensor.as_slice::<u64>()?[511])
    }

    async fn run(&self, producer: RunnerHandle, consumer: RunnerHandle, count: u64) -> Result<()> {
        for first in (0..count).step_by(BATCH as usize) {
            let batch = (first..first + BATCH).map(|n| (n, consumer.last(producer.make(n))));
            for (number, answer) in batch.collect::<Vec<_>>() {
                assert_eq!(answer.await?, number);
            }
        }
        Ok(())
    }
}

/// Each actor's resident bytes and open descriptors, once it is at rest.
async fn footprints(actors: [&RunnerHandle; 3]) -> Vec<(u64, usize)> {
    let mut footprints = Vec::new();
    for actor in actors {
        until_empty(actor).await;
        let pid = stats(actor).await.pid;
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
        footprints.push((status_bytes(&format!("/proc/{pid}/status"), "VmRSS:"), descriptors));
    }
    footprints
}

async fn soak(path: &str, hand_offs: u64) {
    let spawn = async || Runner::spawn().transport(path).await.unwrap();
    let (caller, producer, consumer) = (spawn().await, spawn().await, spawn().await);
    caller.run(&producer, &consumer, 1000).await.unwrap();
    let early = footprints([&caller, &producer, &consumer]).await;
    caller.run(&producer, &consumer, hand_offs - 1000).await.unwrap();
    let late = footprints([&caller, &producer, &consumer]).await;
    println!("{path}: (resident bytes, descriptors) went from {early:?} to {late:?}");
    assert_eq!(stats(&consumer).await.moved[path].received_bytes, hand_offs * 4096);
    for (early, late) in early.into_iter().zip(late) {
        assert!(late.0 <= early.0 + SLACK_BYTES && late.1 == early.1, "{early:?} grew to {late:?}");
    }
}

#[stayput::test]
async fn memory_and_descriptors_after_100_000_hand_offs_over_shm_are_as_after_1_000() {
    soak("shm", 100_000).await;
}

#[stayput::test]
async fn memory_and_descriptors_after_10_000_hand_offs_over_stream_are_as_after_1_000() {
    soak("stream", 10_000).await;
}

#[stayput::test]
#[ignore = "it takes 100 s of CPU in a debug build"]
async fn memory_and_descriptors_after_100_000_hand_offs_over_stream_are_as_after_1_000() {
    soak("stream", 100_000).await;
}
