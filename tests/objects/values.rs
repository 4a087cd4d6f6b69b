//! What arrives, for each kind of value, and how many bytes that takes.

use std::collections::BTreeMap;

use stayput::prelude::*;
use stayput::{TensorError, bf16, local_store_stats, put};
use stayput_conformance::Sample;

use crate::node::{LEN_BYTES, Node, NodeHandle, nodes, received_bytes, sample};
use crate::support::{finished, stats, until_empty, until_stats};

over_each_transport! {
    values_with_nothing_to_move_and_scalars_arrive_as_they_were,
    tensors_of_mixed_types_arrive_exact_and_aligned,
    every_dtype_arrives_exact,
    tensors_are_found_anywhere_in_a_value,
    transposed_sliced_and_broadcast_views_arrive_with_their_values,
    a_small_view_of_a_large_tensor_moves_only_its_own_bytes,
    a_tensor_that_is_twice_in_a_value_moves_once_and_arrives_shared,
    a_tensor_in_two_objects_is_pinned_once_and_outlives_either,
    ten_thousand_tiny_tensors_cost_no_more_each_than_a_thousand,
    the_link_carries_no_tensor_bytes,
}

/// Sends tensors to a new actor and back, and returns them with the bytes that it received.
async fn round_trip(path: &str, tensors: &[Tensor]) -> (Vec<Tensor>, u64) {
    let [node] = nodes(path).await;
    let back = node.echo_all(tensors).fetch().transport(path).await.unwrap();
    assert_eq!(back, tensors);
    (back, received_bytes(&node).await)
}

async fn values_with_nothing_to_move_and_scalars_arrive_as_they_were(path: &str) {
    assert_eq!(round_trip(path, &[]).await.1, 0);
    let empty = [
        Tensor::zeros(DType::F32, &[0]).unwrap(),
        Tensor::zeros(DType::I64, &[3, 0, 2]).unwrap(),
        sample(1).slice(0, 5..5).unwrap(),
    ];
    assert_eq!(round_trip(path, &empty).await.1, 0);
    let (back, bytes) =
        round_trip(path, &[empty[0].clone(), Tensor::full(&[], 2.5).unwrap()]).await;
    assert_eq!((back[1].shape(), back[1].as_slice(), bytes), (&[][..], Ok(&[2.5][..]), 8));
}

async fn tensors_of_mixed_types_arrive_exact_and_aligned(path: &str) {
    let halves = [bf16::ONE, bf16::MIN];
    let tensors = [
        Tensor::from_slice(&[3], &[1u8, 2, 3]).unwrap(),
        Tensor::from_slice(&[2], &[0.1f64, -7.0]).unwrap(),
        Tensor::from_slice(&[1], &[true]).unwrap(),
        Tensor::from_slice(&[2], &halves).unwrap(),
    ];
    let (back, bytes) = round_trip(path, &tensors).await;
    assert_eq!(bytes, 3 + 16 + 1 + 4);
    assert_eq!(back[0].as_slice(), Ok(&[1u8, 2, 3][..]));
    assert_eq!(back[1].as_slice(), Ok(&[0.1f64, -7.0][..]));
    assert_eq!(back[2].as_slice(), Ok(&[true][..]));
    assert_eq!(back[3].as_slice(), Ok(&halves[..]));
    assert!(back[1].as_bytes().unwrap().as_ptr().cast::<f64>().is_aligned());
}

async fn every_dtype_arrives_exact(path: &str) {
    let tensor = |(seed, &dtype)| Sample::new(dtype, &[3, 4], seed).tensor();
    let tensors: Vec<_> = (0..).zip(DType::ALL).map(tensor).collect();
    let bits: usize = DType::ALL.iter().map(|dtype| dtype.bits()).sum();
    assert_eq!(round_trip(path, &tensors).await.1, (12 * bits / 8) as u64);
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Leaf(Option<Tensor>),
    Named { children: BTreeMap<String, Tree>, plain: Vec<u64> },
    Pair(Box<Tree>, [Tensor; 2]),
}

#[derive(Default)]
struct Mirror;

#[stayput::actor]
impl Mirror {
    fn echo(&self, tree: Tree) -> Tree {
        tree
    }
}

async fn tensors_are_found_anywhere_in_a_value(path: &str) {
    let mirror = Mirror::spawn().transport(path).await.unwrap();
    let pair = Tree::Pair(Box::new(Tree::Leaf(Some(sample(1)))), [sample(2), sample(3)]);
    let children = BTreeMap::from([("a".to_owned(), Tree::Leaf(None)), ("b".to_owned(), pair)]);
    // The longer list is too large to ride in a message.
    for len in [3, 30_000] {
        let tree = Tree::Named { children: children.clone(), plain: (0..len).collect() };
        assert_eq!(mirror.echo(&tree).fetch().transport(path).await, Ok(tree));
    }
    until_empty(&mirror).await;
}

fn matrix() -> Tensor {
    Tensor::from_fn(&[300, 200], |i| i as u32).unwrap()
}

async fn transposed_sliced_and_broadcast_views_arrive_with_their_values(path: &str) {
    let corner = matrix().slice(0, 1..3).unwrap().slice(1, 5..8).unwrap();
    let views = [
        matrix().transpose(0, 1).unwrap(),
        corner.transpose(0, 1).unwrap(),
        corner.slice(1, ..1).unwrap().broadcast_to(&[2, 2, 2]).unwrap(),
    ];
    let (back, _) = round_trip(path, &views).await;
    assert_eq!(back[0].to_vec::<u32>().unwrap()[..3], [0, 200, 400]);
    assert_eq!(back[1].to_vec(), Ok(vec![205u32, 405, 206, 406, 207, 407]));
    assert_eq!(back[2].to_vec(), Ok(vec![205u32, 205, 405, 405, 205, 205, 405, 405]));
}

async fn a_small_view_of_a_large_tensor_moves_only_its_own_bytes(path: &str) {
    let (row, column) = (matrix().slice(0, 7..8).unwrap(), matrix().slice(1, 7..8).unwrap());
    let views = [
        (row.broadcast_to(&[50, 200]).unwrap(), 200),
        (column.broadcast_to(&[300, 50]).unwrap(), 300),
        (row, 200),
        (column, 300),
    ];
    for (view, elements) in views {
        assert_eq!(round_trip(path, &[view]).await.1, elements * 4);
    }
}

async fn a_tensor_that_is_twice_in_a_value_moves_once_and_arrives_shared(path: &str) {
    let (whole, column) = (matrix(), matrix().slice(1, 0..1).unwrap());
    let tensors = [whole.clone(), whole.transpose(0, 1).unwrap(), whole, column.clone(), column];
    let (back, bytes) = round_trip(path, &tensors).await;
    assert_eq!(bytes, (300 * 200 + 300) * 4);
    assert!(back[0].shares_storage(&back[1]) && back[0].shares_storage(&back[2]));
    assert!(back[3].shares_storage(&back[4]));
}

async fn a_tensor_in_two_objects_is_pinned_once_and_outlives_either(path: &str) {
    let [producer, consumer] = nodes(path).await;
    drop(producer.keep_sample(1));
    let (first, second) = (producer.kept(), producer.kept());
    producer.let_go().await.unwrap();
    assert_eq!(stats(&producer).await.pinned_bytes, LEN_BYTES);
    assert_eq!(consumer.is_sample(first, 1).await, Ok(true));
    until_stats(&producer, |s| (s.objects, s.views) == (1, 0)).await;
    producer.scribble().await.unwrap();
    assert_eq!(consumer.is_sample(second, 1).await, Ok(true));
    until_stats(&producer, |s| s.host_used_bytes == 0).await;
}

/// The bytes on the link, and of host memory, that each of `count` tensors costs its producer.
async fn cost_each(path: &str, count: u64) -> (u64, u64) {
    let [producer] = nodes(path).await;
    let samples: Vec<_> = (0..count).map(|seed| Sample::bytes(8, seed)).collect();
    let expected: Vec<_> = samples.iter().map(Sample::tensor).collect();
    let object = producer.make_all(samples);
    finished(&object).await;
    let before = stats(&producer).await;
    assert!(object.fetch().transport(path).await.unwrap() == expected);
    let link_bytes = stats(&producer).await.link_sent_bytes - before.link_sent_bytes;
    drop(object);
    until_empty(&producer).await;
    (link_bytes / count, before.host_used_bytes / count)
}

async fn ten_thousand_tiny_tensors_cost_no_more_each_than_a_thousand(path: &str) {
    let (few, many) = (cost_each(path, 1000).await, cost_each(path, 10_000).await);
    assert!(many.0 <= few.0 * 2 && many.1 <= few.1 * 2, "{few:?} grew to {many:?}");
}

async fn link_bytes(node: &NodeHandle) -> u64 {
    let stats = stats(node).await;
    stats.link_sent_bytes + stats.link_received_bytes
}

#[stayput::test]
async fn processes_of_one_host_use_quic_only_when_told_to() {
    let spawn = |link| Node::spawn().env("STAYPUT_LINK", link);
    let [a, b, quic] =
        [spawn("auto").await, spawn("auto").await, spawn("QUIC").await].map(Result::unwrap);
    quic.echo(a.make(1)).await.unwrap();
    b.echo(a.make(1)).await.unwrap();
    let s = stats(&b).await;
    // The driver too may have been told to.
    let driver = local_store_stats().await.unwrap();
    let is_driver_on_quic =
        driver.link_quic_bytes >= driver.link_sent_bytes + driver.link_received_bytes;
    assert!(s.link_quic_bytes < s.link_sent_bytes + s.link_received_bytes);
    assert_eq!(s.link_quic_bytes > 0, is_driver_on_quic);
    let s = stats(&quic).await;
    assert_eq!(s.link_quic_bytes, s.link_sent_bytes + s.link_received_bytes);
}

async fn the_link_carries_no_tensor_bytes(path: &str) {
    const TENSOR_BYTES: usize = 32 << 20;
    const LINK_LIMIT_BYTES: u64 = 100_000;
    let [producer, consumer] = nodes(path).await;
    let echoed = consumer.echo_all(producer.make_all(vec![Sample::bytes(TENSOR_BYTES, 1)]));
    finished(&echoed).await;
    assert_eq!(received_bytes(&consumer).await, TENSOR_BYTES as u64);
    assert!(local_store_stats().await.unwrap().moved.is_empty());

    let by_value = consumer.echo(Sample::bytes(TENSOR_BYTES, 2).tensor());
    assert_eq!(by_value.fetch().transport(path).await.unwrap().len_bytes(), TENSOR_BYTES);
    let driver = local_store_stats().await.unwrap();
    let driver_bytes = driver.link_sent_bytes + driver.link_received_bytes;
    for bytes in [driver_bytes, link_bytes(&producer).await, link_bytes(&consumer).await] {
        assert!((1..LINK_LIMIT_BYTES).contains(&bytes), "a link carried {bytes} bytes");
    }
}

#[stayput::test]
async fn a_shape_that_overflows_or_disagrees_with_the_byte_length_is_an_error() {
    let one = Tensor::full(&[1], 1f32).unwrap();
    let refused = [
        Tensor::zeros(DType::F32, &[usize::MAX, 2]),
        Tensor::zeros(DType::F32, &[1 << 62]),
        Tensor::zeros(DType::U8, &[1 << 32, 1 << 32]),
        Tensor::zeros(DType::U8, &[1; 17]),
        Tensor::zeros(DType::F4, &[3]),
        Tensor::from_bytes(DType::F32, &[2], &[0; 7]),
        Tensor::from_slice(&[2, 2], &[1u8; 5]),
        one.reshape(&[2]),
        one.broadcast_to(&[usize::MAX, usize::MAX]),
        one.slice(0, ..=usize::MAX),
        one.transpose(0, 1),
    ];
    for (case, result) in refused.into_iter().enumerate() {
        assert!(matches!(result, Err(TensorError::Shape { .. })), "case {case}: {result:?}");
    }
    let vast = one.broadcast_to(&[1 << 50]).unwrap();
    assert!(matches!(vast.contiguous(), Err(TensorError::OutOfMemory { .. })));
    assert_eq!(put(vast).unwrap().await.unwrap().numel(), 1 << 50);
}
