//! One end dies.

use stayput::Error;

use super::LARGE_BYTES;
use crate::Sample;
use crate::actors::Verdict;
use crate::rig::{FrozenRead, Rig, hand_over, until_all_is_freed, until_empty};

pub async fn a_producer_that_dies_before_a_read_gives_an_error(rig: Rig) {
    let (producer, consumer) = rig.pair().await;
    let samples = vec![Sample::bytes(4096, 1)];
    hand_over(&producer, &consumer, &samples).await;
    let object = producer.make(&samples);
    stayput::wait([object.clone()], 1, None).await;
    stayput::kill(&producer).await;

    let verdict = consumer.read(&object, &samples).await.unwrap();
    assert!(matches!(verdict, Verdict::Failed(Error::Died { .. })), "{verdict:?}");
    hand_over(&rig.end().await, &consumer, &samples).await;
}

pub async fn a_producer_that_dies_during_a_read_gives_the_bytes_or_an_error(rig: Rig) {
    let consumer = rig.end().await;
    for thawed_first in [false, true] {
        let producer = rig.end().await;
        let read = FrozenRead::start(&producer, &consumer, &[Sample::bytes(LARGE_BYTES, 1)]).await;
        if thawed_first {
            read.thaw();
        }
        stayput::kill(&producer).await;
        read.thaw();
        let verdict = read.verdict.await.unwrap();
        let is_right = matches!(verdict, Verdict::Exact | Verdict::Failed(Error::Died { .. }));
        assert!(is_right, "{verdict:?}");
    }
    hand_over(&rig.end().await, &consumer, &[Sample::bytes(4096, 2)]).await;
    until_all_is_freed(&consumer).await;
}

pub async fn a_consumer_that_dies_during_a_read_leaves_nothing_pinned(rig: Rig) {
    let producer = rig.end().await;
    let samples = vec![Sample::bytes(LARGE_BYTES, 1)];
    for thawed_first in [false, true] {
        let consumer = rig.end().await;
        let read = FrozenRead::start(&producer, &consumer, &samples).await;
        if thawed_first {
            read.thaw();
        }
        stayput::kill(&consumer).await;
        assert_eq!(rig.end().await.take(&read.object, &samples).await, Ok(Verdict::Exact));
    }
    until_empty(&producer).await;
    until_all_is_freed(&producer).await;
}
