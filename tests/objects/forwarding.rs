//! A consumer returns what it received, so that a third process reads the first one's memory.

use stayput::{Error, kill};

use crate::node::{Frozen, LEN_BYTES, block, nodes, sample};
use crate::support::{finished, promptly, stats, until_empty, until_stats};

over_each_transport! {
    what_a_consumer_returns_is_forwarded_without_a_copy_where_it_can_be,
    a_forwarded_tensor_stays_right_when_the_forwarder_is_killed,
    a_forwarded_tensor_stays_right_when_the_owner_is_killed,
    a_tensor_forwarded_back_to_its_owner_stays_right_and_is_freed,
}

async fn what_a_consumer_returns_is_forwarded_without_a_copy_where_it_can_be(path: &str) {
    let [owner, forwarder, reader] = nodes(path).await;
    let forwarded = forwarder.echo(owner.make(1));
    finished(&forwarded).await;
    until_stats(&owner, |s| s.objects == 0).await;
    owner.scribble().await.unwrap();
    reader.keep(&forwarded).await.unwrap();
    let copies = u64::from(path == "stream");
    for node in [&forwarder, &reader] {
        assert_eq!(stats(node).await.host_used_bytes / LEN_BYTES, copies);
    }
    drop(forwarded);
    until_empty(&forwarder).await;
    drop((owner.scribble().await, forwarder.scribble().await));
    assert_eq!(reader.keeps_sample(1).await, Ok(true));
    reader.let_go().await.unwrap();
    until_empty(&owner).await;
}

async fn a_forwarded_tensor_stays_right_when_the_forwarder_is_killed(path: &str) {
    let [owner, forwarder, reader] = nodes(path).await;
    reader.keep(forwarder.echo(owner.make(1))).await.unwrap();
    let name = stats(&forwarder).await.name;
    kill(&forwarder).await;
    until_stats(&owner, |s| s.objects == 0 && s.holders.keys().all(|holder| *holder != name)).await;
    owner.scribble().await.unwrap();
    assert_eq!(reader.keeps_sample(1).await, Ok(true));
    reader.let_go().await.unwrap();
    until_empty(&owner).await;
}

async fn a_forwarded_tensor_stays_right_when_the_owner_is_killed(path: &str) {
    let [owner, forwarder, early, late] = nodes(path).await;
    let forwarded = forwarder.echo(owner.make(1));
    early.keep(&forwarded).await.unwrap();
    kill(&owner).await;
    assert_eq!(early.keeps_sample(1).await, Ok(true));
    assert_eq!(late.is_sample(&forwarded, 1).await, Ok(true));
    assert_eq!(forwarded.fetch().transport(path).into_buffers(sample(0)).await.unwrap(), sample(1));
}

async fn a_tensor_forwarded_back_to_its_owner_stays_right_and_is_freed(path: &str) {
    let [owner, forwarder] = nodes(path).await;
    owner.keep(forwarder.echo(owner.make(1))).await.unwrap();
    until_empty(&forwarder).await;
    owner.scribble().await.unwrap();
    assert_eq!(forwarder.is_sample(owner.kept(), 1).await, Ok(true));
    owner.let_go().await.unwrap();
    until_empty(&owner).await;
    until_stats(&owner, |s| s.host_used_bytes == 0).await;
}

#[stayput::test]
async fn a_reader_that_wakes_after_the_forwarder_died_gets_an_error_and_then_the_memory_is_freed() {
    let [owner, forwarder, reader] = nodes("shm").await;
    // The reader maps the owner's arena, so it could read on with no help from anyone.
    reader.keep(forwarder.echo(owner.make(0))).await.unwrap();
    forwarder.keep(owner.make(1)).await.unwrap();
    until_stats(&forwarder, |s| s.fetches == 0).await;
    let gate = block(&forwarder).await;
    let forwarded = forwarder.kept();
    let read = reader.resolve(&forwarded);
    until_stats(&forwarder, |s| s.fetches == 1).await;
    let frozen = Frozen::new(&reader).await;
    gate.open();
    finished(&forwarded).await;
    let name = stats(&forwarder).await.name;
    kill(&forwarder).await;
    until_stats(&owner, |s| !s.holders.contains_key(&name)).await;
    owner.scribble().await.unwrap();
    frozen.thaw();
    let error = promptly(read).await.unwrap_err();
    assert!(matches!(&error, Error::Method { cause, .. } if cause.contains("is gone")), "{error}");
    until_stats(&owner, |s| (s.objects, s.views) == (0, 1)).await;
    owner.scribble().await.unwrap();
    assert_eq!(reader.keeps_sample(0).await, Ok(true));
}
