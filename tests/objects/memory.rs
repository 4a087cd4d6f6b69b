//! Very large tensors, and arenas over time.

use std::collections::VecDeque;
use std::fs;

use stayput::TensorError;
use stayput::prelude::*;
use stayput_conformance::Sample;

use crate::node::Node;
use crate::support::{
    finished, promptly, size_bytes, skip, stats, status_bytes, until_empty, until_stats,
};

const ROW_BYTES: usize = 1 << 20;
const ROWS: usize = 4097;

#[derive(Default)]
struct Giant;

#[stayput::actor]
impl Giant {
    /// Every row is the same sample, but for its number at its start.
    fn make(&self) -> Result<Tensor, TensorError> {
        let mut tensor = Sample::bytes(ROW_BYTES, 1).tensor().broadcast_to(&[ROWS, ROW_BYTES])?;
        for (number, row) in tensor.make_mut_bytes()?.chunks_mut(ROW_BYTES).enumerate() {
            row[..8].copy_from_slice(&number.to_le_bytes());
        }
        Ok(tensor)
    }

    fn right_rows(&self, tensor: Tensor) -> Result<usize, TensorError> {
        let sample = Sample::bytes(ROW_BYTES, 1).tensor();
        let rest = &sample.as_bytes()?[8..];
        let rows = tensor.as_bytes()?.chunks(ROW_BYTES).enumerate();
        Ok(rows.filter(|(n, row)| row[..8] == n.to_le_bytes() && row[8..] == *rest).count())
    }
}

#[stayput::test]
async fn a_tensor_over_4_gib_arrives_whole() {
    let needed_bytes = 5 * (ROWS * ROW_BYTES) as u64 / 2;
    let available_bytes = status_bytes("/proc/meminfo", "MemAvailable:");
    if available_bytes < needed_bytes {
        return skip(&format!("it needs {needed_bytes} bytes, and {available_bytes} are free"));
    }
    let is_short = || status_bytes("/proc/meminfo", "MemAvailable:") < (ROWS * ROW_BYTES) as u64;
    let producer = Giant::spawn().await.unwrap();
    let object = producer.make();
    for path in ["shm", "stream"] {
        let consumer = Giant::spawn().transport(path).await.unwrap();
        match consumer.right_rows(&object).await {
            Err(error) if error.to_string().contains("out of memory") && is_short() => {
                return skip(&format!("over {path}: {error}"));
            }
            rows => assert_eq!(rows, Ok(ROWS)),
        }
        assert_eq!(stats(&consumer).await.moved[path].received_bytes, (ROWS * ROW_BYTES) as u64);
    }
}

#[stayput::test]
async fn arenas_stop_growing_as_sizes_change_and_give_memory_back_when_idle() {
    const LIVE: usize = 8;
    const LARGEST_BYTES: u64 = 4 << 20;
    let node = Node::spawn().env("STAYPUT_ARENA_IDLE_MS", "200").await.unwrap();
    let pid = stats(&node).await.pid;
    let mut live = VecDeque::new();
    for round in 1..=600u64 {
        let scatter = round.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let len_bytes = 1 + scatter % (LARGEST_BYTES >> (round % 5));
        live.push_back(node.make_all(vec![Sample::bytes(len_bytes as usize, round)]));
        promptly(finished(&live[live.len() - 1])).await;
        if live.len() > LIVE {
            live.remove(scatter as usize % LIVE);
        }
        let stats = stats(&node).await;
        assert!(stats.host_committed_bytes <= LIVE as u64 * LARGEST_BYTES, "{stats:#?}");
    }
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    assert_eq!(maps.matches("stayput-arena").count(), 1);

    let shared_bytes = || {
        let smaps = fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
        size_bytes(smaps.split_once("stayput-arena").unwrap().1, "Rss:")
    };
    assert!(shared_bytes() > 0);
    live.clear();
    until_empty(&node).await;
    until_stats(&node, |s| s.host_committed_bytes == 0).await;
    assert_eq!(shared_bytes(), 0);
}
