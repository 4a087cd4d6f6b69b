//! What a sync is set beside: one copy of the model, bare TCP, and a fetch of it all into buffers.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use stayput::prelude::*;

use crate::measure::warm_repeat;
use crate::wire::Wire;

type Weights = BTreeMap<String, Tensor>;

pub struct Plain {
    pub len_bytes: usize,
    pub memcpy_ms: f64,
    pub tcp_ms: f64,
    pub transfer_ms: f64,
}

struct Holder(Option<Weights>);

#[stayput::actor]
impl Holder {
    fn new(model: PathBuf) -> Result<Self> {
        Ok(Self(Some(stayput::safetensors::load(model)?)))
    }

    fn weights(&self) -> Option<Weights> {
        self.0.clone()
    }

    fn erase(&mut self) -> Result<()> {
        let mut tensors = self.0.iter_mut().flat_map(Weights::values_mut);
        Ok(tensors.try_for_each(|tensor| tensor.make_mut_bytes().map(|bytes| bytes.fill(0)))?)
    }

    async fn load(&mut self, weights: ObjectRef<Option<Weights>>) -> Result<()> {
        self.0 = weights.fetch().into_buffers(self.0.take()).await?;
        Ok(())
    }

    fn has(&self, model: PathBuf) -> Result<bool> {
        Ok(self.0 == Some(stayput::safetensors::load(model)?))
    }
}

async fn ms(work: impl IntoFuture<Output = Result<()>>) -> Result<f64> {
    let start = Instant::now();
    work.await?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

pub async fn measure(model: &Path) -> Result<Plain> {
    let len_bytes = stayput::safetensors::load(model)?.values().map(Tensor::len_bytes).sum();
    // In the memory that a generator's buffers have.
    let (from, mut to) = (Tensor::full(&[len_bytes], 1u8)?, Tensor::full(&[len_bytes], 2u8)?);
    let mut copy = async || {
        black_box(to.make_mut_bytes()?).copy_from_slice(from.as_bytes()?);
        Ok(())
    };
    let memcpy_ms = warm_repeat(async || ms(copy()).await).await?.median();

    let (sender, receiver) =
        (Wire::spawn().on_node("node1").await?, Wire::spawn().on_node("node2").await?);
    receiver.connect("10.7.0.2", sender.listen(len_bytes), len_bytes).await?;
    let send = async || {
        let (sent, last) = (sender.send(), receiver.receive());
        ensure!(last.await?.context("the model is empty")? == 1, "the bytes did not arrive");
        Ok(sent.await?)
    };
    let tcp_ms = warm_repeat(async || ms(send()).await).await?.median();

    let holder = |node| Holder::spawn(model.to_owned()).on_node(node);
    let (trainer, generator) = (holder("node1").await?, holder("node2").await?);
    generator.erase().await?;
    let transfer = async || Ok(generator.load(trainer.weights()).await?);
    let transfer_ms = warm_repeat(async || ms(transfer()).await).await?.median();
    ensure!(generator.has(model.to_owned()).await?, "the generator has other weights");
    Ok(Plain { len_bytes, memcpy_ms, tcp_ms, transfer_ms })
}
