//! Workloads that are run at two sizes, to see that cost grows in line with the work.

use anyhow::{Result, ensure};

use crate::actors::Worker;
use crate::measure::{Samples, seconds_per_round};

/// One object of this many tensors is made, handed over and freed.
pub async fn tensors(count: usize) -> Result<Samples> {
    let (producer, consumer) = (Worker::spawn().await?, Worker::spawn().await?);
    seconds_per_round(async |round| {
        let sum = consumer.consume_many(producer.produce_many(count, round as f32)).await?;
        ensure!(sum == f64::from(round) * count as f64, "wrong sum {sum}");
        Ok(())
    })
    .await
}

/// This many objects are made, and live until a second actor has fetched each.
pub async fn refs(count: usize) -> Result<Samples> {
    let (producer, consumer) =
        (Worker::spawn().mailbox_limit(count).await?, Worker::spawn().await?);
    seconds_per_round(async |round| {
        let refs: Vec<_> = (0..count).map(|_| producer.produce(64, round as f32)).collect();
        let sum = consumer.consume_refs(refs).await?;
        ensure!(sum == f64::from(round) * count as f64, "wrong sum {sum}");
        // The room comes back with the replies, and this one is the last.
        stayput::room(&producer).await;
        Ok(producer.nothing().await?)
    })
    .await
}

/// This many calls queue up behind one that lacks its argument, and then run.
pub async fn queued(count: usize) -> Result<Samples> {
    let (slow, actor) = (Worker::spawn().await?, Worker::spawn().mailbox_limit(count + 1).await?);
    seconds_per_round(async |_| {
        let holdup = slow.wait_for_ever();
        let first = actor.accept(&holdup);
        let calls: Vec<_> = (0..count).map(|_| actor.nothing()).collect();
        // This is answered after the calls have arrived.
        stayput::store_stats(&actor).await?;
        holdup.cancel();
        ensure!(first.await.is_err(), "the first call ran");
        for call in calls {
            call.await?;
        }
        Ok(())
    })
    .await
}
