//! Weight sync, as in reinforcement learning: a trainer changes a model each step, and generators
//! take every version by ref.
//!
//! ```text
//! $ cargo run --release --example weight_sync -- --model openai-community/gpt2
//! model: 160 tensors, 548.1 MB
//! step 0: synced to 2 generators in ... ms
//! ...
//! transport: shm
//! time per sync: ... ms
//! bytes through the driver: ... of messages, 0 of tensors
//! objects left alive: 0
//! ```

mod actors;
mod gpt2;
mod model;
mod resharded;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use actors::{Generator, GeneratorHandle, Trainer, TrainerHandle};
use anyhow::{Context, Result, ensure};
use clap::Parser;
use futures::future::try_join_all;
use stayput::cluster::LocalNode;
use stayput::{ActorHandle, Spawn, StoreStats};

/// Syncs a model's weights from a trainer actor to generator actors.
#[derive(Parser)]
struct Options {
    /// A safetensors file or a Hugging Face id [default: seeded weights with GPT-2's shapes]
    #[arg(long)]
    model: Option<String>,
    /// How many times the weights change; with 0 they are delivered once, unchanged
    #[arg(long, default_value_t = 10)]
    steps: u32,
    /// How many generators take them
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=1024))]
    consumers: u16,
    /// Split the weights by rows over the trainers, and by columns over the generators
    #[arg(long)]
    reshard: bool,
    /// How many trainers hold them
    #[arg(long, default_value_t = 1, requires = "reshard")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    trainers: u16,
    /// Where the weights live: cpu, or cuda to put every actor on a share of one GPU
    #[arg(long, default_value = "cpu")]
    device: String,
    /// Fetch with this transport alone: shm, cuda-ipc, nixl or stream [default: the best that works]
    #[arg(long)]
    transport: Option<String>,
    /// Start this many local nodes, which share no memory, and keep the generators off the trainer's
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=64))]
    nodes: Option<u8>,
    /// After each sync, compare every byte at each generator with the model
    #[arg(long, conflicts_with = "reshard")]
    check: bool,
    /// Have generator K write its weights to DIR/generator-K.safetensors
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
}

#[stayput::main]
async fn main() -> ExitCode {
    match run(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Gives each actor its node, its share of the device and its transport.
struct Seats {
    nodes: Vec<String>,
    device: String,
    share: f64,
    transport: Option<String>,
}

impl Seats {
    fn new(options: &Options) -> Result<Self> {
        let mut nodes = Vec::from_iter(options.nodes.and_then(|_| stayput::cluster::this_node()));
        while nodes.len() < options.nodes.unwrap_or(0).into() {
            nodes.push(LocalNode::new(&format!("node-{}", nodes.len())).start()?);
        }
        let share = 1.0 / f64::from(options.consumers + options.trainers);
        Ok(Self {
            nodes,
            device: options.device.clone(),
            share,
            transport: options.transport.clone(),
        })
    }

    fn trainer<H: ActorHandle>(&self, spawn: Spawn<H>) -> Spawn<H> {
        let spawn = spawn.accelerator(&self.device, self.share);
        self.nodes.iter().take(1).fold(spawn, Spawn::on_node)
    }

    fn generator<H: ActorHandle>(&self, k: usize, spawn: Spawn<H>) -> Spawn<H> {
        let mut spawn = spawn.accelerator(&self.device, self.share);
        if let [_trainers, others @ ..] = &self.nodes[..]
            && !others.is_empty()
        {
            spawn = spawn.on_node(&others[k % others.len()]);
        }
        self.transport.iter().fold(spawn, Spawn::transport)
    }
}

async fn run(options: Options) -> Result<()> {
    if let Some(folder) = &options.save {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot save to {folder:?}"))?;
    }
    let seats = Seats::new(&options)?;
    let locate = async || match &options.model {
        Some(model) => model::locate(model).await.map(Some),
        None => Ok(None),
    };
    if options.reshard {
        return resharded::run(&options, &seats, locate().await?).await;
    }
    let generator = |k| seats.generator(k, Generator::spawn()).into_future();
    let generators = try_join_all((0..options.consumers.into()).map(generator)).await?;
    let model = locate().await?;
    let trainer = seats.trainer(Trainer::spawn(&model)).await?;
    let (tensors, bytes) = trainer.size().await?;
    println!("model: {tensors} tensors, {:.1} MB", bytes as f64 / 1e6);

    let mut times = Vec::new();
    for step in 0..=options.steps {
        if step > 0 {
            trainer.step().await?;
        }
        if options.check {
            try_join_all(generators.iter().map(|g| g.erase().into_future())).await?;
        }
        let time = sync(&trainer, &generators).await?;
        println!("step {step}: synced to {} generators in {time:.1?}", generators.len());
        times.push(time);
        if options.check {
            try_join_all(generators.iter().map(|g| g.check(&model).into_future())).await?;
        }
    }
    if options.check {
        println!("checked: every byte of {} versions at each generator", times.len());
    }
    if let Some(folder) = &options.save {
        for (k, generator) in generators.iter().enumerate() {
            generator.save(folder.join(format!("generator-{k}.safetensors"))).await?;
        }
        println!("saved to {}", folder.display());
    }
    report(&[trainer], &generators, times).await
}

/// Delivers the trainer's current weights to every generator, and checks that they arrived.
async fn sync(trainer: &TrainerHandle, generators: &[GeneratorHandle]) -> Result<Duration> {
    let start = Instant::now();
    let weights = trainer.weights(); // only this ref passes through the driver
    let loaded = try_join_all(generators.iter().map(|g| g.load(&weights).into_future())).await?;
    let time = start.elapsed();
    let expected = trainer.fingerprint().await?;
    ensure!(loaded.iter().all(|version| *version == expected), "a generator has other weights");
    Ok(time)
}

async fn report(
    trainers: &[impl ActorHandle],
    generators: &[impl ActorHandle],
    mut times: Vec<Duration>,
) -> Result<()> {
    times.sort();
    let median = times[(times.len() - 1) / 2];
    // Releases travel in batches, so the last ones may take a moment.
    let deadline = Instant::now() + Duration::from_secs(10);
    let (stats, alive) = loop {
        let mut stats = try_join_all(generators.iter().map(stayput::store_stats)).await?;
        stats.extend(try_join_all(trainers.iter().map(stayput::store_stats)).await?);
        let alive: usize = stats.iter().map(|s| s.objects + s.views).sum();
        if alive == 0 || Instant::now() > deadline {
            break (stats, alive);
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    };
    let used: BTreeSet<_> = stats.iter().flat_map(|s| s.moved.keys().cloned()).collect();
    let used =
        if used.is_empty() { "none was needed".into() } else { Vec::from_iter(used).join(", ") };
    let StoreStats { moved, link_sent_bytes, link_received_bytes, .. } =
        stayput::local_store_stats().await?;
    let tensor_bytes: u64 =
        moved.values().map(|moved| moved.sent_bytes + moved.received_bytes).sum();

    println!("transport: {used}");
    println!("time per sync: {median:.1?} (median)");
    let message_bytes = link_sent_bytes + link_received_bytes;
    println!("bytes through the driver: {message_bytes} of messages, {tensor_bytes} of tensors");
    println!("objects left alive: {alive}");
    ensure!(alive == 0, "objects were not freed");
    Ok(())
}
