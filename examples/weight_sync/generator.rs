//! A generator, or one rank of one. It keeps its own copy of the weights at the latest version.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use stayput::prelude::*;
use stayput::reshard::{Layout, Move, Plan, Scales, Sharded, share};
use stayput::versions::{self, Replica, VersionId};

use super::trainer::NAME;
use super::training::{Training, can_split};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Cast {
    /// Every tensor of floats
    Bf16,
    /// Every matrix of floats, with a scale for each block of 128 by 128
    Fp8,
}

/// What a generator takes of the model.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Part {
    /// With these it is a rank of the one generator, and takes some columns of every tensor.
    pub rank: Option<(usize, usize)>,
    pub cast: Option<Cast>,
}

fn is_float(dtype: DType) -> bool {
    [DType::F16, DType::BF16, DType::F32, DType::F64].contains(&dtype)
}

impl Part {
    fn plan(self, layout: Layout) -> Result<Plan> {
        let mut plan = Plan::new(layout.clone());
        for (name, dtype, shape) in layout.iter() {
            let mut step = Move::of(name);
            if let Some((rank, ranks)) = self.rank.filter(|_| can_split(dtype, shape)) {
                step = step.share(shape.len() - 1, rank, ranks);
            }
            plan.add(match self.cast.filter(|_| is_float(dtype)) {
                Some(Cast::Bf16) => step.cast(DType::BF16),
                Some(Cast::Fp8) if shape.len() == 2 => step.quantize(Scales::PerBlock),
                _ => step,
            })?;
        }
        Ok(plan)
    }

    /// The same for one tensor with no plan, and no quantising.
    fn of(self, whole: &Tensor) -> Result<Tensor> {
        let (mut tensor, shape) = (whole.clone(), whole.shape());
        if let Some((rank, ranks)) = self.rank.filter(|_| can_split(whole.dtype(), shape)) {
            tensor = tensor.slice(shape.len() - 1, share(shape[shape.len() - 1], rank, ranks))?;
        }
        let is_cast = self.cast == Some(Cast::Bf16) && is_float(whole.dtype());
        Ok(if is_cast { tensor.to_dtype(DType::BF16)? } else { tensor })
    }
}

pub struct Generator {
    part: Part,
    replica: Option<Replica>,
}

impl Generator {
    fn replica(&self) -> Result<&Replica> {
        self.replica.as_ref().context("it is closed")
    }
}

#[stayput::actor]
impl Generator {
    pub fn new(part: Part) -> Self {
        Self { part, replica: None }
    }

    /// Makes the plan and the buffers, and gives the model's tensors and bytes, and its own bytes.
    pub async fn open(&mut self) -> Result<(usize, usize, u64)> {
        let layout = versions::layout(NAME).await?;
        let size = |(_, dtype, shape): (_, DType, &[usize])| {
            shape.iter().product::<usize>() * dtype.bits() / 8
        };
        let (tensors, bytes) = (layout.iter().len(), layout.iter().map(size).sum());
        let plan = self.part.plan(layout)?;
        let (buffers, needed_bytes) = (plan.buffers(Device::current())?, plan.len_bytes());
        self.replica = Some(match self.part.rank {
            Some((rank, ranks)) => {
                Replica::open_rank(NAME, plan, buffers, "generator", rank, ranks).await?
            }
            None => Replica::open(NAME, plan, buffers).await?,
        });
        Ok((tensors, bytes, needed_bytes))
    }

    /// A generator that serves would do this on a lane of its own, or in a task.
    pub async fn fetch(&self) -> Result<VersionId> {
        Ok(self.replica()?.fetch().await?)
    }

    /// Gives how long no request could have run.
    pub async fn apply(&self, version: VersionId) -> Result<Duration> {
        let start = Instant::now();
        self.replica()?.apply(version).await?;
        // On a GPU the writes are only queued, and a copy to the host waits for them.
        Tensor::allocate(Device::current(), DType::U8, &[1])?.to_device(Device::CPU)?;
        Ok(start.elapsed())
    }

    /// Compares every byte with what the model must be by now, which it works out for itself.
    pub async fn check(&self, training: Training) -> Result<()> {
        let weights = self.replica()?.weights().await?;
        let (step, mut model) = (weights.version().step, training.load(0, 1)?);
        for (name, piece) in &mut model {
            training.train(name, piece, 0..step)?;
        }
        let expected = if self.part.cast == Some(Cast::Fp8) {
            let model = Sharded::from_iter([stayput::put(model)?]);
            let plan = self.part.plan(model.layout().await?)?;
            let mut buffers = plan.buffers(Device::CPU)?;
            plan.run(&model, &mut buffers).await?;
            buffers
        } else {
            let parts = model.into_iter().map(|(name, it)| Ok((name, self.part.of(it.tensor())?)));
            parts.collect::<Result<_>>()?
        };
        ensure!(weights.keys().eq(expected.keys()), "the model has other tensors");
        for (name, tensor) in expected {
            ensure!(weights[&name] == tensor, "{name} differs at step {step}");
        }
        Ok(())
    }

    pub async fn save(&self, path: PathBuf) -> Result<()> {
        Ok(stayput::safetensors::save(path, &*self.replica()?.weights().await?)?)
    }

    pub fn close(&mut self) {
        self.replica = None;
    }
}
