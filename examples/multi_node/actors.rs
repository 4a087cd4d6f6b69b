//! The trainer, which owns the weights, and the generators, which take them by ref.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use stayput::prelude::*;

use super::seeded;

#[derive(Clone, Serialize, Deserialize)]
pub struct Weights {
    layers: BTreeMap<String, Tensor>,
}

/// Each tensor's first and last bytes.
pub type Fingerprint = Vec<u8>;

impl Weights {
    fn fingerprint(&self) -> Result<Fingerprint> {
        let mut bytes = Vec::new();
        for tensor in self.layers.values() {
            let [first, last] = ends(tensor)?;
            bytes.extend(first.to_device(Device::CPU)?.as_bytes()?);
            bytes.extend(last.to_device(Device::CPU)?.as_bytes()?);
        }
        Ok(bytes)
    }
}

/// Four elements from each end, which is a whole number of bytes for every type.
fn ends(tensor: &Tensor) -> Result<[Tensor; 2]> {
    let (len, flat) = (tensor.numel(), tensor.reshape(&[tensor.numel()])?);
    Ok([flat.slice(0, ..len.min(4))?, flat.slice(0, len.saturating_sub(4)..)?])
}

pub struct Trainer {
    weights: Weights,
}

#[stayput::actor]
impl Trainer {
    pub fn new(model: Option<PathBuf>) -> Result<Self> {
        let mut layers = match model {
            Some(path) => stayput::safetensors::load(path)?,
            None => seeded::tensors().collect::<Result<_, _>>()?,
        };
        for tensor in layers.values_mut() {
            *tensor = tensor.to_device(Device::current())?;
        }
        Ok(Self { weights: Weights { layers } })
    }

    /// How many tensors there are, and their bytes.
    pub fn size(&self) -> (usize, usize) {
        (self.weights.layers.len(), self.weights.layers.values().map(Tensor::len_bytes).sum())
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
pub struct Generator;

#[stayput::actor]
impl Generator {
    /// The caller passes a ref, and the weights come straight from the trainer.
    pub fn load(&self, weights: Weights) -> Result<Fingerprint> {
        weights.fingerprint()
    }
}
