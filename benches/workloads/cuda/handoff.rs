//! One actor's GPU tensor reaches another on the same GPU, by a ref that the driver passes on.

use anyhow::{Result, ensure};
use stayput::prelude::*;

use super::{check_bytes, check_path, pattern, time};
use crate::kernels;

/// How many tensors the producer takes turns with.
const TENSORS: usize = 2;

#[derive(Default)]
struct HandoffEnd {
    tensors: Vec<Tensor>,
}

#[stayput::actor]
impl HandoffEnd {
    fn make(&mut self, len: usize) -> Result<()> {
        for number in 0..TENSORS {
            self.tensors.push(pattern(&[len], number, |x| x)?.to_device(Device::current())?);
        }
        Ok(())
    }

    fn give(&self, number: usize) -> Tensor {
        self.tensors[number].clone()
    }

    /// Gives its length once a kernel could read it.
    fn take(&self, tensor: Tensor) -> Result<usize> {
        tensor.device_address()?;
        Ok(tensor.numel())
    }

    fn check(&self, tensor: Tensor, len: usize, number: usize) -> Result<()> {
        check_bytes(&tensor, &pattern(&[len], number, |x| x)?)
    }

    fn fill(&self, len: usize, value: f32) -> Result<Tensor> {
        Ok(kernels::filled(len, value)?)
    }

    fn read(&self, tensor: Tensor, value: f32) -> Result<()> {
        ensure!(tensor.to_vec::<f32>()?.iter().all(|&found| found == value), "wrong bytes");
        Ok(())
    }
}

async fn ends() -> Result<(HandoffEndHandle, HandoffEndHandle)> {
    let end = || HandoffEnd::spawn().gpus(0.25).into_future();
    Ok(tokio::try_join!(end(), end())?)
}

/// The hand-off alone: the tensor is finished before, and its bytes are checked after the timing.
pub async fn finished(len_bytes: usize) -> Result<f64> {
    let ((producer, consumer), len) = (ends().await?, len_bytes / 4);
    producer.make(len).await?;
    let seconds = time(async |round| {
        let found = consumer.take(producer.give(round as usize % TENSORS)).await?;
        ensure!(found == len, "wrong length {found}");
        Ok(())
    })
    .await?;
    for number in 0..TENSORS {
        consumer.check(producer.give(number), len, number).await?;
    }
    check_path(&consumer).await?;
    Ok(seconds)
}

/// With a kernel that fills a new tensor before, and a copy to the host after. So the GPU changes
/// between the two processes twice in each round.
pub async fn filled_and_read(len_bytes: usize) -> Result<f64> {
    let (producer, consumer) = ends().await?;
    let seconds = time(async |round| {
        Ok(consumer.read(producer.fill(len_bytes / 4, round as f32), round as f32).await?)
    })
    .await?;
    check_path(&consumer).await?;
    Ok(seconds)
}
