//! Feature lookup for a graph network: samplers pick neighbourhoods, and gather their nodes'
//! features from one unified tensor, which they all share.
//!
//! The graph is made up, and so are the features unless `--features` names a file.
//!
//! ```text
//! $ cargo run --release --example graph_features
//! table: 2400000 rows of 100, 960 MB; 2400000 rows on cpu
//! sampler 0: 1699840 rows at ... GB/s, and its last batch is right
//! ...
//! ```

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use futures::future::try_join_all;
use stayput::UnifiedTensor;
use stayput::cluster::LocalNode;
use stayput::prelude::*;

const WIDTH: usize = 100;
const SEEDS: usize = 512;
/// How many neighbours are drawn for each node, at each hop.
const FAN_OUT: [usize; 2] = [15, 10];

/// Gathers node features from a table that several actors share.
#[derive(Parser)]
struct Options {
    /// A safetensors file whose one tensor has a row for each node, the busiest nodes first
    #[arg(long)]
    features: Option<PathBuf>,
    /// How many nodes to make up
    #[arg(long, default_value_t = 2_400_000, conflicts_with = "features")]
    rows: usize,
    /// How many actors sample
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..))]
    samplers: u8,
    /// How many batches each gathers
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    batches: u32,
    /// Where the hottest rows and the batches live: cpu, or cuda for a share of one GPU each
    #[arg(long, default_value = "cpu")]
    device: String,
    /// How much of the table goes on that GPU
    #[arg(long, default_value_t = 256)]
    budget_mib: u32,
    /// Put the samplers on another local node, which shares no memory with the table's
    #[arg(long)]
    remote: bool,
}

struct Features(Tensor);

#[stayput::actor]
impl Features {
    fn new(file: Option<PathBuf>, rows: usize) -> Result<Self> {
        if let Some(file) = file {
            let tensors = stayput::safetensors::load(&file)?;
            ensure!(tensors.len() == 1, "{file:?} has {} tensors, not one", tensors.len());
            return Ok(Self(tensors.into_values().next().expect("it has one")));
        }
        let mut features = Tensor::allocate(Device::CPU, DType::F32, &[rows, WIDTH])?;
        let common: [f32; WIDTH] = std::array::from_fn(|column| column as f32);
        for (node, row) in features.make_mut()?.chunks_exact_mut(WIDTH).enumerate() {
            row.copy_from_slice(&common);
            row[node % WIDTH] = -(node as f32);
        }
        Ok(Self(features))
    }

    fn table(&self, budget_bytes: u64) -> Result<UnifiedTensor> {
        let budgets: Vec<_> = Device::assigned().iter().map(|&gpu| (gpu, budget_bytes)).collect();
        Ok(UnifiedTensor::split(&self.0, &budgets)?)
    }

    /// Compares a batch with the features themselves.
    fn check(&self, report: Report) -> Result<()> {
        let (all, rows) = (self.0.as_bytes()?, report.last_rows.to_device(Device::CPU)?);
        let row_bytes = all.len() / self.0.shape()[0];
        for (&node, row) in report.last_nodes.iter().zip(rows.as_bytes()?.chunks(row_bytes)) {
            ensure!(all[node as usize * row_bytes..][..row_bytes] == *row, "row {node} is wrong");
        }
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct Report {
    last_nodes: Vec<i64>,
    last_rows: Tensor,
}

struct Sampler {
    table: UnifiedTensor,
    random: u64,
}

#[stayput::actor]
impl Sampler {
    fn new(table: UnifiedTensor, seed: u64) -> Self {
        Self { table, random: seed }
    }

    /// Gives the time spent gathering, and the last batch.
    async fn run(&mut self, batches: u32) -> Result<(Duration, Report)> {
        let (mut time, mut last) = (Duration::ZERO, None);
        for _ in 0..batches {
            let (nodes, start) = (self.neighbourhood(), Instant::now());
            let rows = self.table.gather(&nodes).await?;
            time += start.elapsed();
            last = Some(Report { last_nodes: nodes, last_rows: rows });
        }
        Ok((time, last.context("there was no batch")?))
    }
}

impl Sampler {
    /// Seeds from anywhere, then their neighbours, among which low numbers are the likeliest.
    fn neighbourhood(&mut self) -> Vec<i64> {
        let rows = self.table.shape()[0] as f64;
        let mut draw = |skew: i32| {
            self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (((self.random >> 11) as f64 / (1u64 << 53) as f64).powi(skew) * rows) as i64
        };
        let (mut nodes, mut frontier) = (Vec::from_iter((0..SEEDS).map(|_| draw(1))), SEEDS);
        for fan_out in FAN_OUT {
            frontier *= fan_out;
            nodes.extend((0..frontier).map(|_| draw(3)));
        }
        nodes
    }
}

#[stayput::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let share = 1.0 / (f64::from(options.samplers) + 1.0);
    let features = Features::spawn(options.features, options.rows);
    let features = features.accelerator(&options.device, share).await?;
    let table = features.table(u64::from(options.budget_mib) << 20).await?;
    ensure!(table.numel() > 0, "the table is empty");
    let (rows, row_len) = (table.shape()[0], table.numel() / table.shape()[0]);
    let row_bytes = row_len * table.dtype().bits() / 8;
    let shards =
        table.shards().iter().map(|shard| format!("{} rows on {}", shard.rows(), shard.device()));
    let (shards, megabytes) = (Vec::from_iter(shards).join(", "), rows * row_bytes / 1_000_000);
    println!("table: {rows} rows of {row_len}, {megabytes} MB; {shards}");

    let node = options.remote.then(|| LocalNode::new("samplers").start()).transpose()?;
    let sampler = |seed: u8| {
        let spawn = Sampler::spawn(&table, u64::from(seed)).accelerator(&options.device, share);
        node.iter().fold(spawn, |spawn, node| spawn.on_node(node)).into_future()
    };
    let samplers = try_join_all((0..options.samplers).map(sampler)).await?;
    let runs: Vec<_> =
        samplers.iter().map(|sampler| sampler.run(options.batches).split()).collect();
    for (k, (time, report)) in runs.into_iter().enumerate() {
        features.check(report).await?;
        let gathered = SEEDS * (1 + FAN_OUT[0] * (1 + FAN_OUT[1])) * options.batches as usize;
        let speed = (gathered * row_bytes) as f64 / time.await?.as_secs_f64() / 1e9;
        println!("sampler {k}: {gathered} rows at {speed:.1} GB/s, and its last batch is right");
    }
    Ok(())
}
