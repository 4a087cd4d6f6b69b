//! One rank of the trainer. It has some rows of every tensor, and publishes them after each step.

use std::path::PathBuf;

use anyhow::{Context, Result};
use stayput::prelude::*;
use stayput::reshard::{Move, Pieces, Plan, Sharded};
use stayput::safetensors::{Checkpoint, Save};
use stayput::versions::ShardPublisher;

use super::training::Training;

/// What the weights are published as.
pub const NAME: &str = "policy";

pub struct Trainer {
    training: Training,
    pieces: Pieces,
    step: u64,
    publisher: Option<ShardPublisher>,
}

#[stayput::actor]
impl Trainer {
    pub async fn new(training: Training, rank: usize, ranks: usize) -> Result<Self> {
        let mut pieces = training.load(rank, ranks)?;
        for piece in pieces.values_mut() {
            *piece.tensor_mut() = piece.tensor().to_device(Device::current())?;
        }
        let publisher = Some(ShardPublisher::open(NAME, rank, ranks).await?);
        Ok(Self { training, pieces, step: 0, publisher })
    }

    pub fn step(&mut self) -> Result<()> {
        for (name, piece) in &mut self.pieces {
            self.training.train(name, piece, self.step..self.step + 1)?;
        }
        self.step += 1;
        Ok(())
    }

    /// No tensor moves. The step becomes a version once every rank has done this.
    pub async fn publish(&mut self) -> Result<()> {
        self.publisher.as_mut().context("it is closed")?.publish(self.step, &self.pieces).await?;
        Ok(())
    }

    pub fn pieces(&self) -> Pieces {
        self.pieces.clone()
    }

    /// Joins all ranks' pieces in one file.
    pub async fn save(&self, all: Sharded, path: PathBuf) -> Result<()> {
        let layout = all.layout().await?;
        let mut plan = Plan::new(layout.clone());
        layout.iter().try_for_each(|(name, ..)| plan.add(Move::of(name)))?;
        let mut tensors = plan.buffers(Device::CPU)?;
        plan.run(&all, &mut tensors).await?;
        let model = self.training.model.as_ref().map(Checkpoint::open).transpose()?;
        let metadata = model.map(|model| model.metadata().clone()).unwrap_or_default();
        Ok(Save::new().metadata(metadata).write(path, &tensors)?)
    }

    pub fn close(&mut self) {
        self.publisher = None;
    }
}
