//! Trainers that publish what the test gives them, and generators that take what it says.

#![allow(dead_code, reason = "each suite uses a part")]

use std::collections::BTreeMap;
use std::path::PathBuf;

use fastrand::Rng;
use stayput::prelude::*;
use stayput::reshard::{Move, Piece, Pieces, Plan, Scales, share};
use stayput::versions::{self, Replica, ShardPublisher, VersionError, VersionId};
use stayput::{ActorHandle, Spawn, try_join_all};

use crate::support::{promptly, stats};

type Result<T> = std::result::Result<T, VersionError>;

pub type Model = BTreeMap<String, Tensor>;

/// For each dimension, a rank and how many there are.
pub type Grid = Vec<(usize, usize)>;

/// One rank's part of a tensor, and where that starts. Dimensions past the grid's are not split.
pub fn cell(tensor: &Tensor, grid: &Grid) -> (Tensor, Vec<usize>) {
    let (mut part, mut offsets) = (tensor.clone(), vec![0; tensor.shape().len()]);
    for (dim, &(rank, ranks)) in grid.iter().enumerate() {
        let range = share(tensor.shape()[dim], rank, ranks);
        offsets[dim] = range.start;
        part = part.slice(dim, range).unwrap();
    }
    (part, offsets)
}

/// Every rank of a split with so many along each dimension.
pub fn cells(ranks: &[usize]) -> Vec<Grid> {
    ranks.iter().fold(vec![Vec::new()], |cells, &ranks| {
        let extend =
            |cell: Grid| (0..ranks).map(move |rank| [&cell[..], &[(rank, ranks)]].concat());
        cells.into_iter().flat_map(extend).collect()
    })
}

pub fn noise(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let mut tensor = Tensor::zeros(dtype, shape).unwrap();
    rng.fill(tensor.make_mut_bytes().unwrap());
    tensor
}

/// A copy in which about this share of the elements has another highest byte.
pub fn changed(rng: &mut Rng, tensor: &Tensor, share: f64) -> Tensor {
    let (mut copy, width) = (tensor.copy().unwrap(), tensor.dtype().bits() / 8);
    let (bytes, numel) = (copy.make_mut_bytes().unwrap(), tensor.numel());
    for at in 0..(numel as f64 * share) as usize {
        bytes[(if share == 1.0 { at } else { rng.usize(..numel) } + 1) * width - 1] ^= 1;
    }
    copy
}

pub fn pieces(model: &Model, grid: &Grid) -> Pieces {
    let piece = |(name, whole): (&String, &Tensor)| {
        let (part, offsets) = cell(whole, grid);
        (name.clone(), Piece::new(part, whole.shape(), &offsets).unwrap())
    };
    model.iter().map(piece).collect()
}

/// The kind of device that the actors get.
#[derive(Clone, Copy)]
pub struct Rig(pub &'static str);

impl Rig {
    fn seat<H: ActorHandle>(self, spawn: Spawn<H>) -> Spawn<H> {
        spawn.accelerator(self.0, 0.125)
    }

    pub async fn trainers(self, ranks: usize) -> Vec<TrainerHandle> {
        try_join_all((0..ranks).map(|_| self.seat(Trainer::spawn()))).await.unwrap()
    }

    pub async fn generator(self) -> GeneratorHandle {
        self.seat(Generator::spawn()).await.unwrap()
    }

    /// One that maps no memory of the trainers', and so takes deltas.
    pub async fn far_generator(self) -> GeneratorHandle {
        self.seat(Generator::spawn()).transport("stream").await.unwrap()
    }
}

pub async fn open_all(trainers: &[TrainerHandle], name: &str) {
    let ranks = trainers.iter().enumerate().map(|(rank, it)| it.open(name, rank, trainers.len()));
    promptly(try_join_all(ranks)).await.unwrap();
}

pub async fn publish(trainers: &[TrainerHandle], grids: &[Grid], step: u64, model: &Model) {
    let ranks = trainers.iter().zip(grids).map(|(it, grid)| it.publish(step, pieces(model, grid)));
    let versions = promptly(try_join_all(ranks)).await.unwrap();
    assert_eq!(versions.iter().flatten().count(), 1);
}

#[derive(Default)]
pub struct Trainer(Option<ShardPublisher>);

#[stayput::actor]
impl Trainer {
    pub async fn open(&mut self, name: String, rank: usize, ranks: usize) -> Result<()> {
        self.0 = Some(ShardPublisher::open(&name, rank, ranks).await?);
        Ok(())
    }

    /// It publishes copies of its own.
    pub async fn publish(&mut self, step: u64, mut pieces: Pieces) -> Result<Option<VersionId>> {
        for piece in pieces.values_mut() {
            *piece.tensor_mut() = piece.tensor().copy()?.to_device(Device::current())?;
        }
        self.0.as_mut().unwrap().publish(step, &pieces).await
    }
}

/// A move that can be sent.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Take {
    pub source: String,
    pub buffer: String,
    pub grid: Grid,
    pub at: Vec<usize>,
    pub cast: Option<DType>,
    pub scales: Option<Scales>,
}

impl Take {
    pub fn of(name: &str) -> Self {
        Self { source: name.into(), buffer: name.into(), ..Self::default() }
    }

    pub fn all(model: &Model) -> Vec<Self> {
        model.keys().map(|name| Self::of(name)).collect()
    }

    pub fn to_move(&self) -> Move {
        let mut step = Move::of(&self.source).to(&self.buffer);
        step = self.grid.iter().enumerate().fold(step, |it, (dim, &(k, of))| it.share(dim, k, of));
        step = self.at.iter().enumerate().fold(step, |it, (dim, &offset)| it.at(dim, offset));
        step = self.cast.into_iter().fold(step, Move::cast);
        self.scales.into_iter().fold(step, Move::quantize)
    }
}

#[derive(Default)]
pub struct Generator(Option<Replica>);

impl Generator {
    fn replica(&self) -> &Replica {
        self.0.as_ref().unwrap()
    }
}

#[stayput::actor(lane(fetches, limit = 8))]
impl Generator {
    /// With a rank, and how many there are, it is part of the generator "g".
    pub async fn open(
        &mut self,
        name: String,
        takes: Vec<Take>,
        rank: Option<(usize, usize)>,
    ) -> Result<()> {
        let mut plan = Plan::with_scratch(versions::layout(&name).await?, 16 << 20);
        takes.iter().try_for_each(|take| plan.add(take.to_move()))?;
        let buffers = plan.buffers(Device::current())?;
        self.0 = Some(match rank {
            Some((rank, ranks)) => {
                Replica::open_rank(&name, plan, buffers, "g", rank, ranks).await?
            }
            None => Replica::open(&name, plan, buffers).await?,
        });
        Ok(())
    }

    #[stayput(lane = fetches)]
    pub async fn fetch(&self) -> Result<VersionId> {
        self.replica().fetch().await
    }

    pub async fn apply(&self, version: VersionId) -> Result<()> {
        self.replica().apply(version).await
    }

    pub async fn suspend(&self) {
        self.replica().suspend().await;
    }

    /// Copies, so that the buffers stay the replica's alone.
    pub async fn weights(&self) -> Result<Model> {
        let weights = self.replica().weights().await?;
        weights.iter().map(|(name, it)| Ok((name.clone(), it.copy()?))).collect()
    }

    /// Whether it serves this step, and has this file's bytes in "w". It takes no tensor for that.
    pub async fn has(&self, step: u64, expected: PathBuf) -> Result<bool> {
        let weights = self.replica().weights().await?;
        let bytes = std::fs::read(expected).unwrap();
        Ok(weights.version().step == step && weights["w"].as_bytes()? == bytes)
    }

    pub async fn addresses(&self) -> Vec<u64> {
        let address = |it: &Tensor| {
            it.device_address().unwrap_or_else(|_| it.as_bytes().unwrap().as_ptr() as u64)
        };
        match self.replica().weights().await {
            Ok(weights) => weights.values().map(address).collect(),
            Err(_) => self.replica().buffers_mut().await.values().map(address).collect(),
        }
    }

    pub async fn flip_a_bit(&self, name: String, byte: usize) -> Result<()> {
        let mut buffers = self.replica().buffers_mut().await;
        let old = buffers[&name].to_device(Device::CPU)?.as_bytes()?[byte];
        Ok(buffers.get_mut(&name).unwrap().write_bytes(byte, &[old ^ 1])?)
    }
}

impl GeneratorHandle {
    pub async fn sync(&self) -> VersionId {
        let version = promptly(self.fetch()).await.unwrap();
        promptly(self.apply(version)).await.unwrap();
        version
    }

    /// The bytes of the tensors that a sync takes.
    pub async fn bytes_to_sync(&self) -> u64 {
        let received =
            async || stats(self).await.moved.values().map(|it| it.received_bytes).sum::<u64>();
        let before = received().await;
        self.sync().await;
        received().await - before
    }
}
