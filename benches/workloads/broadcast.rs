//! One object to every other node of the cluster that `benches/broadcast` makes, beside one copy.

use std::time::Instant;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use stayput::prelude::*;

use crate::actors::{PAGE_BYTES, Worker, WorkerHandle};
use crate::measure::warm_repeat;
use crate::wire::Wire;

const LEN_BYTES: usize = 256 << 20;

async fn seconds(producer: &WorkerHandle, consumers: &[WorkerHandle]) -> Result<f64> {
    let object: ObjectRef<Tensor> = producer.produce(LEN_BYTES, 1.0);
    stayput::wait([object.clone()], 1, None).await;
    let start = Instant::now();
    let sums = try_join_all(consumers.iter().map(|it| it.consume(&object).into_future())).await?;
    ensure!(sums.iter().all(|&sum| sum == (LEN_BYTES / PAGE_BYTES) as f64), "wrong sums {sums:?}");
    Ok(start.elapsed().as_secs_f64())
}

pub async fn run() -> Result<()> {
    let nodes = stayput::cluster::nodes().await?;
    ensure!(nodes.len() > 1, "run benches/broadcast, which makes the cluster");
    let workers = nodes.iter().map(|node| Worker::spawn().on_node(&node.name).into_future());
    let workers = try_join_all(workers).await?;
    let (producer, consumers) = (&workers[0], &workers[1..]);
    let meter = Wire::spawn().on_node(&nodes[0].name).await?;

    let one = warm_repeat(async || seconds(producer, &consumers[..1]).await).await?.median();
    let mut most_bytes = 0;
    let all = warm_repeat(async || {
        let before = meter.bytes().await?.sent;
        let seconds = seconds(producer, consumers).await?;
        most_bytes = most_bytes.max(meter.bytes().await?.sent - before);
        Ok(seconds)
    });
    let all = all.await?.median();
    let (version, sent) = (env!("CARGO_PKG_VERSION"), most_bytes as f64 / LEN_BYTES as f64);
    for (workload, value, unit) in [
        ("one_copy_256m", one, "s"),
        ("broadcast_256m", all, "s"),
        ("broadcast_sent", sent, "copies"),
    ] {
        println!(
            r#"{{"system": "stayput", "version": "{version}", "workload": "{workload}", "value": {value:.4}, "unit": "{unit}"}}"#
        );
    }
    Ok(())
}
