//! Weight sync across machines: a trainer on one node, and a generator on each of the others.
//!
//! Start a cluster, with the head's secret file copied to each machine, and run this anywhere:
//!
//! ```text
//! a$ stayput start --head --host 0.0.0.0
//! b$ stayput start --address a:7463
//! c$ stayput start --address a:7463
//! a$ cargo build --release --example multi_node
//! a$ stayput run --nodes 3 target/release/examples/multi_node
//! trainer on a: 148 tensors, 497.8 MB
//! generator on b: the same weights in ... ms, by stream
//! generator on c: the same weights in ... ms, by stream
//! ```
//!
//! Run by itself, it makes two more nodes on this machine.

mod actors;
#[path = "../weight_sync/gpt2.rs"]
mod gpt2;
#[path = "../weight_sync/seeded.rs"]
mod seeded;

use std::path::PathBuf;
use std::time::Instant;

use actors::{Generator, Trainer};
use anyhow::{Context, Result, ensure};
use clap::Parser;
use stayput::cluster::{self, LocalNode};

/// Syncs a model's weights from one node to all others.
#[derive(Parser)]
struct Options {
    /// A safetensors file on the first node [default: made-up weights with GPT-2's shapes]
    #[arg(long)]
    model: Option<PathBuf>,
    /// Where the weights live: cpu, or cuda to take a GPU on each node
    #[arg(long, default_value = "cpu")]
    device: String,
}

#[stayput::main]
async fn main() -> Result<()> {
    let Options { model, device } = Options::parse();
    if cluster::this_node().is_some() {
        LocalNode::new("b").start()?;
        LocalNode::new("c").start()?;
    }
    let nodes = cluster::nodes().await?;
    let (first, others) = nodes.split_first().context("the cluster has no node")?;
    let trainer = Trainer::spawn(model).accelerator(&device, 1.0).on_node(&first.name).await?;
    let (tensors, bytes) = trainer.size().await?;
    println!("trainer on {}: {tensors} tensors, {:.1} MB", first.name, bytes as f64 / 1e6);

    let (weights, expected) = (trainer.weights(), trainer.fingerprint().await?);
    for node in others {
        let generator = Generator::spawn().accelerator(&device, 1.0).on_node(&node.name).await?;
        let start = Instant::now();
        ensure!(generator.load(&weights).await? == expected, "{} has other weights", node.name);
        let (time, moved) = (start.elapsed(), stayput::store_stats(&generator).await?.moved);
        let transports = Vec::from_iter(moved.into_keys()).join(" and ");
        println!("generator on {}: the same weights in {time:.1?}, by {transports}", node.name);
    }
    Ok(())
}
