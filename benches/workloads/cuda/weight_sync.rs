//! Two consumers fetch GPT-2's weights into tensors of their own, as `examples/weight_sync` does.

use anyhow::Result;
use futures::future::try_join_all;
use stayput::prelude::*;

use super::{bare, check_bytes, check_path, pattern, scaled, time};
use crate::gpt2;

const CONSUMERS: u32 = 2;

/// Each tensor of each version has another part of the pattern.
fn on_host(version: usize) -> impl Iterator<Item = Result<Tensor>> {
    gpt2::shapes().into_iter().enumerate().map(move |(index, (_, shape))| {
        pattern(&[scaled(shape.iter().product())?], 1000 * version + index, |x| x)
    })
}

#[derive(Default)]
struct WeightHolder {
    weights: Vec<Tensor>,
}

#[stayput::actor]
impl WeightHolder {
    fn make(&mut self, version: usize) -> Result<()> {
        let upload = |tensor: Result<Tensor>| Ok(tensor?.to_device(Device::current())?);
        self.weights = on_host(version).map(upload).collect::<Result<_>>()?;
        Ok(())
    }

    fn weights(&self) -> Vec<Tensor> {
        self.weights.clone()
    }

    /// Returns once the copies have ended.
    async fn load(&mut self, latest: ObjectRef<Vec<Tensor>>) -> Result<()> {
        self.weights = latest.fetch().into_buffers(std::mem::take(&mut self.weights)).await?;
        bare::wait()
    }

    fn check(&self, version: usize) -> Result<()> {
        (on_host(version).zip(&self.weights))
            .try_for_each(|(expected, found)| check_bytes(found, &expected?))
    }

    async fn bare_copy_seconds(&self) -> Result<f64> {
        bare::copy_seconds(self.weights.iter().map(Tensor::len_bytes).sum(), CONSUMERS).await
    }
}

/// The time of a sync, and that of one bare copy of all the bytes for each consumer.
pub async fn run() -> Result<(f64, f64)> {
    let start = async |version: usize| {
        let holder = WeightHolder::spawn().gpus(0.25).await?;
        holder.make(version).await.map(|()| holder)
    };
    let consumers = try_join_all((0..CONSUMERS).map(|_| start(0)));
    let (trainer, consumers) = tokio::try_join!(start(1), consumers)?;
    let sync = async |_| {
        let weights = trainer.weights();
        try_join_all(consumers.iter().map(|it| it.load(&weights).into_future())).await?;
        Ok(())
    };
    let seconds = time(&sync).await?;
    // A sync like the timed ones must change every tensor, so none of them can have been skipped.
    trainer.make(2usize).await?;
    sync(0).await?;
    for consumer in &consumers {
        consumer.check(2usize).await?;
        check_path(consumer).await?;
    }
    Ok((seconds, trainer.bare_copy_seconds().await? * f64::from(CONSUMERS)))
}
