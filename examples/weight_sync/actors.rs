//! The trainer, which owns the weights, and the generators, which take each version.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use stayput::prelude::*;

use super::gpt2;

#[derive(Clone, Serialize, Deserialize)]
pub struct Weights {
    step: u64,
    layers: BTreeMap<String, Tensor>,
}

/// Enough of a version to tell it from any other: its step, and each tensor's first and last bytes.
pub type Fingerprint = (u64, Vec<u8>);

impl Weights {
    fn fingerprint(&self) -> Result<Fingerprint> {
        let mut bytes = Vec::new();
        for tensor in self.layers.values() {
            let [first, last] = ends(tensor)?;
            bytes.extend(first.to_device(Device::CPU)?.as_bytes()?);
            bytes.extend(last.to_device(Device::CPU)?.as_bytes()?);
        }
        Ok((self.step, bytes))
    }
}

/// Four elements from each end, which is a whole number of bytes for every type.
pub fn ends(tensor: &Tensor) -> Result<[Tensor; 2]> {
    let (len, flat) = (tensor.numel(), tensor.reshape(&[tensor.numel()])?);
    Ok([flat.slice(0, ..len.min(4))?, flat.slice(0, len.saturating_sub(4)..)?])
}

/// A number from 0 to 1 that differs with each tensor and each place in it.
fn seeded(seed: u32, index: usize) -> f32 {
    let mixed = (index as u32 ^ seed.wrapping_mul(0x85eb_ca6b)).wrapping_mul(0x9e37_79b1);
    (mixed >> 8) as f32 / 16_777_216.0
}

/// A file's tensors, or seeded ones with GPT-2's shapes.
pub fn load(model: Option<PathBuf>) -> Result<BTreeMap<String, Tensor>> {
    let made_up = |((name, shape), seed): ((String, Vec<usize>), u32)| {
        Ok((name, Tensor::from_fn(&shape, |i| seeded(seed, i))?))
    };
    match model {
        Some(path) => Ok(stayput::safetensors::load(path)?),
        None => gpt2::shapes().into_iter().zip(1..).map(made_up).collect(),
    }
}

/// Stands in for an optimizer: it changes the lowest bit of the first element.
pub async fn train(tensor: &mut Tensor) -> Result<()> {
    if tensor.numel() > 0 {
        // Once the last version's readers are done, the write needs no copy.
        tensor.unique(Duration::from_secs(60)).await?;
        let first = ends(tensor)?[0].to_device(Device::CPU)?.as_bytes()?[0];
        tensor.write_bytes(0, &[first ^ 1])?;
    }
    Ok(())
}

pub struct Trainer {
    weights: Weights,
}

#[stayput::actor]
impl Trainer {
    pub fn new(model: Option<PathBuf>) -> Result<Self> {
        let mut layers = load(model)?;
        for tensor in layers.values_mut() {
            *tensor = tensor.to_device(Device::current())?;
        }
        Ok(Self { weights: Weights { step: 0, layers } })
    }

    /// How many tensors there are, and their bytes.
    pub fn size(&self) -> (usize, usize) {
        (self.weights.layers.len(), self.weights.layers.values().map(Tensor::len_bytes).sum())
    }

    pub async fn step(&mut self) -> Result<()> {
        for tensor in self.weights.layers.values_mut() {
            train(tensor).await?;
        }
        self.weights.step += 1;
        Ok(())
    }

    /// The clone shares the tensors, and they stay in this process.
    pub fn weights(&self) -> Weights {
        self.weights.clone()
    }

    pub fn fingerprint(&self) -> Result<Fingerprint> {
        self.weights.fingerprint()
    }
}

#[derive(Default)]
pub struct Generator {
    weights: Option<Weights>,
}

#[stayput::actor]
impl Generator {
    /// Takes a version into tensors of its own, so that the trainer is free to change its.
    pub async fn load(&mut self, latest: ObjectRef<Weights>) -> Result<Fingerprint> {
        let weights = match self.weights.take() {
            Some(previous) => latest.fetch().into_buffers(previous).await?,
            None => {
                let mut weights = latest.await?;
                for tensor in weights.layers.values_mut() {
                    *tensor = tensor.copy()?;
                }
                weights
            }
        };
        self.weights.insert(weights).fingerprint()
    }

    /// Compares every byte with what the model must be by now, which it works out for itself.
    pub async fn check(&self, model: Option<PathBuf>) -> Result<()> {
        let Weights { step, layers } = self.weights.as_ref().context("no weights have arrived")?;
        let expected = load(model)?;
        ensure!(layers.keys().eq(expected.keys()), "the model has other tensors");
        for (name, mut tensor) in expected {
            // A second step undoes the first.
            if step % 2 == 1 {
                train(&mut tensor).await?;
            }
            ensure!(layers[&name] == tensor, "{name} differs at step {step}");
        }
        Ok(())
    }

    /// Overwrites the weights, so that whatever the next version leaves out is seen to be wrong.
    pub fn erase(&mut self) -> Result<()> {
        for tensor in self.weights.iter_mut().flat_map(|weights| weights.layers.values_mut()) {
            tensor.write_bytes(0, &vec![0; tensor.len_bytes()])?;
        }
        Ok(())
    }

    pub fn save(&self, path: PathBuf) -> Result<()> {
        let weights = self.weights.as_ref().context("no weights have arrived")?;
        Ok(stayput::safetensors::save(path, &weights.layers)?)
    }
}
