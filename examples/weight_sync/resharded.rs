//! With `--reshard`: each trainer has some rows of every tensor, and each generator takes some columns.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use stayput::prelude::*;
use stayput::reshard::{Move, Piece, Pieces, Plan, Sharded};

use crate::actors::{ends, load, train};
use crate::{Options, Seats};

/// Types of under a byte cannot be cut just anywhere, and a scalar not at all.
fn can_split(dtype: DType, shape: &[usize]) -> bool {
    dtype.bits() >= 8 && !shape.is_empty()
}

/// The first byte of each tensor, which is what a step changes.
fn fingerprint<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Result<Vec<Option<u8>>> {
    let first = |tensor| Ok(ends(tensor)?[0].to_device(Device::CPU)?.as_bytes()?.first().copied());
    tensors.map(first).collect()
}

struct RowTrainer(Pieces);

#[stayput::actor]
impl RowTrainer {
    fn new(model: Option<PathBuf>, rank: usize, ranks: usize) -> Result<Self> {
        let mut pieces = Pieces::new();
        for (name, whole) in load(model)? {
            let mut piece = match can_split(whole.dtype(), whole.shape()) {
                true => Piece::share_of(&whole, 0, rank, ranks)?,
                false => Piece::whole(whole),
            };
            *piece.tensor_mut() = piece.tensor().to_device(Device::current())?;
            pieces.insert(name, piece);
        }
        Ok(Self(pieces))
    }

    async fn step(&mut self) -> Result<()> {
        for piece in self.0.values_mut() {
            train(piece.tensor_mut()).await?;
        }
        Ok(())
    }

    fn pieces(&self) -> Pieces {
        self.0.clone()
    }

    fn fingerprint(&self) -> Result<Vec<Option<u8>>> {
        fingerprint(self.0.values().map(Piece::tensor))
    }
}

struct ColumnGenerator {
    plan: Plan,
    weights: BTreeMap<String, Tensor>,
}

#[stayput::actor]
impl ColumnGenerator {
    /// The plan is made once, from any version.
    async fn new(version: Sharded, rank: usize, ranks: usize) -> Result<Self> {
        let layout = version.layout().await?;
        let mut plan = Plan::new(layout.clone());
        for (name, dtype, shape) in layout.iter() {
            plan.add(match can_split(dtype, shape) {
                true => Move::of(name).share(shape.len() - 1, rank, ranks),
                false => Move::of(name),
            })?;
        }
        Ok(Self { weights: plan.buffers(Device::current())?, plan })
    }

    async fn load(&mut self, version: Sharded) -> Result<Vec<Option<u8>>> {
        self.plan.run(&version, &mut self.weights).await?;
        fingerprint(self.weights.values())
    }

    fn size(&self) -> (usize, usize) {
        (self.weights.len(), self.weights.values().map(Tensor::len_bytes).sum())
    }

    fn save(&self, path: PathBuf) -> Result<()> {
        Ok(stayput::safetensors::save(path, &self.weights)?)
    }
}

pub async fn run(options: &Options, seats: &Seats, model: Option<PathBuf>) -> Result<()> {
    let (rows, columns) = (usize::from(options.trainers), usize::from(options.consumers));
    let trainer = |rank| seats.trainer(RowTrainer::spawn(&model, rank, rows)).into_future();
    let trainers = try_join_all((0..rows).map(trainer)).await?;
    let version = || trainers.iter().map(RowTrainerHandle::pieces).collect::<Sharded>();
    let generator =
        |k| seats.generator(k, ColumnGenerator::spawn(version(), k, columns)).into_future();
    let generators = try_join_all((0..columns).map(generator)).await?;
    let sizes = try_join_all(generators.iter().map(|it| it.size().into_future())).await?;
    let needed_bytes: usize = sizes.iter().map(|size| size.1).sum();
    println!("model: {} tensors, {:.1} MB", sizes[0].0, needed_bytes as f64 / 1e6);

    let mut times = Vec::new();
    for step in 0..=options.steps {
        if step > 0 {
            try_join_all(trainers.iter().map(|it| it.step().into_future())).await?;
        }
        let (start, version) = (Instant::now(), version());
        let loaded =
            try_join_all(generators.iter().map(|it| it.load(&version).into_future())).await?;
        let time = start.elapsed();
        // The first of each has every tensor's first element.
        ensure!(loaded[0] == trainers[0].fingerprint().await?, "a generator has other weights");
        println!(
            "step {step}: resharded from {rows} trainers to {columns} generators in {time:.1?}"
        );
        times.push(time);
    }
    if let Some(folder) = &options.save {
        for (k, generator) in generators.iter().enumerate() {
            generator.save(folder.join(format!("generator-{k}.safetensors"))).await?;
        }
        println!("saved to {}", folder.display());
    }
    let stats = try_join_all(generators.iter().map(stayput::store_stats)).await?;
    let moved = stats.iter().flat_map(|stats| stats.moved.values());
    let moved_bytes = moved.map(|moved| moved.received_bytes).sum::<u64>() / times.len() as u64;
    println!("bytes per sync: {moved_bytes} moved, {needed_bytes} needed");
    crate::report(&trainers, &generators, times).await
}
