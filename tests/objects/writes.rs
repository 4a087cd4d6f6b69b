//! A published tensor is immutable: who copies, who waits, and who sees what.

use std::time::Duration;

use stayput::TensorError;

use crate::node::{Attachment, LEN_BYTES, nodes, sample};
use crate::support::{PATIENCE, finished, promptly, stats, until_empty, until_stats};

over_each_transport! {
    readers_see_the_published_bytes_after_the_producer_writes,
    a_consumer_that_keeps_each_version_until_the_next_does_not_grow_the_producer,
    a_consumers_write_is_seen_by_nobody_else,
    a_tensor_kept_after_its_ref_is_dropped_stays_valid,
}

async fn readers_see_the_published_bytes_after_the_producer_writes(path: &str) {
    let [producer, early, late] = nodes(path).await;
    drop(producer.keep_sample(1));
    let published = producer.kept();
    early.keep(&published).await.unwrap();
    producer.write(2).await.unwrap();
    assert_eq!(early.keeps_sample(1).await, Ok(true));
    assert_eq!(late.is_sample(&published, 1).await, Ok(true));
    assert_eq!(late.is_sample(producer.kept(), 2).await, Ok(true));
    assert_eq!(stats(&producer).await.copies_on_write, 1);
}

async fn a_consumer_that_keeps_each_version_until_the_next_does_not_grow_the_producer(path: &str) {
    let [producer, consumer] = nodes(path).await;
    drop(producer.keep_sample(0));
    for version in 1..=200 {
        drop(producer.write(version));
        consumer.keep(producer.kept()).await.unwrap();
        assert_eq!(consumer.keeps_sample(version).await, Ok(true));
    }
    until_stats(&producer, |s| s.host_used_bytes / LEN_BYTES == 1).await;
    for node in [&producer, &consumer] {
        let stats = stats(node).await;
        assert!(stats.host_committed_bytes < 20 * LEN_BYTES, "{stats:#?}");
    }
}

async fn a_consumers_write_is_seen_by_nobody_else(path: &str) {
    let [producer, writer, reader] = nodes(path).await;
    drop(producer.keep_sample(1));
    let published = producer.kept();
    drop(writer.hold(Attachment::of(published.clone())));
    writer.keep(&published).await.unwrap();
    reader.keep(&published).await.unwrap();
    writer.write(2).await.unwrap();
    assert_eq!(writer.keeps_sample(2).await, Ok(true));
    assert_eq!(writer.unpack().await, Ok(vec![sample(1)]));
    assert_eq!(reader.keeps_sample(1).await, Ok(true));
    assert_eq!(producer.keeps_sample(1).await, Ok(true));
}

async fn a_tensor_kept_after_its_ref_is_dropped_stays_valid(path: &str) {
    let [producer, consumer] = nodes(path).await;
    consumer.keep(producer.make(1)).await.unwrap();
    until_stats(&producer, |s| (s.objects, s.fetches) == (0, 0)).await;
    producer.scribble().await.unwrap();
    assert_eq!(consumer.keeps_sample(1).await, Ok(true));
    consumer.let_go().await.unwrap();
    until_empty(&producer).await;
}

#[stayput::test]
async fn unique_names_the_holders_then_waits_for_them_and_copies_nothing() {
    let [producer, viewer, holder] = nodes("shm").await;
    drop(producer.keep_sample(1));
    let published = producer.kept();
    finished(&published).await;
    let id = published.id();
    viewer.keep(&published).await.unwrap();
    holder.hold(Attachment::of(published)).await.unwrap();
    let (viewer_name, holder_name) = (stats(&viewer).await.name, stats(&holder).await.name);
    let settled = [(viewer_name.clone(), 1), (holder_name.clone(), 1)].into();
    until_stats(&producer, |s| s.holders == settled && s.fetches == 0).await;

    let error = promptly(producer.own(Duration::from_millis(10))).await.unwrap();
    let Some(TensorError::StillHeld { holders, .. }) = error else { panic!("{error:?}") };
    let mut expected =
        [format!("{viewer_name} (a view)"), format!("{holder_name} (a ref to {id})")];
    expected.sort();
    assert_eq!(holders, expected);

    let owned = producer.own(PATIENCE);
    drop((viewer.let_go(), holder.let_go()));
    assert_eq!(promptly(owned).await, Ok(None));
    producer.write(2).await.unwrap();
    assert_eq!(stats(&producer).await.copies_on_write, 0);
}

#[stayput::test]
async fn unique_copies_a_view_of_another_process_and_lets_its_memory_go() {
    let [producer, consumer] = nodes("shm").await;
    consumer.keep(producer.make(1)).await.unwrap();
    assert_eq!(promptly(consumer.own(Duration::MAX)).await, Ok(None));
    until_empty(&producer).await;
    assert_eq!(consumer.keeps_sample(1).await, Ok(true));
}

#[stayput::test]
async fn unique_can_wait_for_ever() {
    let mut tensor = sample(1);
    let clone = tensor.clone();
    let (owned, ()) = tokio::join!(biased; tensor.unique(Duration::MAX), async { drop(clone) });
    assert_eq!((owned, tensor.is_unique()), (Ok(()), true));
}
