//! Very large tensors, and arenas over time.

use std::collections::VecDeque;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use stayput::TensorError;
use stayput::prelude::*;
use stayput_conformance::Sample;

use crate::node::{LEN_BYTES, Node, nodes};
use crate::support::{
    eventually, finished, promptly, size_bytes, skip_on_this_machine, stats, status_bytes,
    until_empty, until_stats,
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
        return skip_on_this_machine(&format!(
            "it needs {needed_bytes} bytes, and {available_bytes} are free"
        ));
    }
    let is_short = || status_bytes("/proc/meminfo", "MemAvailable:") < (ROWS * ROW_BYTES) as u64;
    let producer = Giant::spawn().await.unwrap();
    let object = producer.make();
    for path in ["shm", "stream"] {
        let consumer = Giant::spawn().transport(path).await.unwrap();
        match consumer.right_rows(&object).await {
            Err(error) if error.to_string().contains("out of memory") && is_short() => {
                return skip_on_this_machine(&format!("over {path}: {error}"));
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

#[stayput::test]
async fn a_reader_has_no_descriptor_that_can_write_to_an_arena() {
    let [producer, forwarder, reader] = nodes("shm").await;
    let forwarded = forwarder.echo(producer.make(1));
    reader.keep(&forwarded).await.unwrap();
    for node in [&forwarder, &reader] {
        let open = fs::read_dir(format!("/proc/{}/fd", stats(node).await.pid)).unwrap().flatten();
        let is_arena = |link: &fs::DirEntry| {
            fs::read_link(link.path())
                .is_ok_and(|it| it.to_string_lossy().contains("stayput-arena"))
        };
        // A link has its descriptor's access.
        let is_read_only = |link: fs::DirEntry| link.metadata().unwrap().permissions().readonly();
        assert_eq!(Vec::from_iter(open.filter(is_arena).map(is_read_only)), [true]);
    }
}

/// The memory that the one arena which a process has mapped takes of the machine's.
fn arena_bytes(pid: u32) -> u64 {
    let is_arena = |link: &PathBuf| {
        fs::read_link(link).is_ok_and(|it| it.to_string_lossy().contains("stayput-arena"))
    };
    let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().map(|it| it.path());
    links.filter(is_arena).find_map(|link| fs::metadata(link).ok()).unwrap().blocks() * 512
}

#[stayput::test]
async fn of_a_dead_producers_arena_only_what_some_process_views_stays() {
    let [producer, first, second, third, bystander] = nodes("shm").await;
    let rest = producer.make_all(vec![Sample::bytes(8 << 20, 0)]);
    first.keep(producer.make(1)).await.unwrap();
    // The second has a view that was only forwarded to it, and the bystander has none left.
    second.keep(bystander.echo(producer.make(2))).await.unwrap();
    let pid = stats(&first).await.pid;
    assert!(arena_bytes(pid) > 8 << 20);

    stayput::kill(&producer).await;
    let shrinks_to = async |views: u64| {
        let is_small = async || arena_bytes(pid) < views * LEN_BYTES + LEN_BYTES / 2;
        eventually("the rest is given back", is_small).await
    };
    shrinks_to(2).await;
    third.keep(second.kept()).await.unwrap();
    second.let_go().await.unwrap();
    until_empty(&second).await;
    assert_eq!(third.keeps_sample(2).await, Ok(true));
    third.let_go().await.unwrap();
    shrinks_to(1).await;
    assert_eq!(first.keeps_sample(1).await, Ok(true));
    drop(rest);
}
