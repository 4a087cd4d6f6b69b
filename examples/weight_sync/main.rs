//! Weight sync, as in reinforcement learning: a trainer changes a model each step, and generators
//! take every version. Between nodes only what has changed moves.
//!
//! ```text
//! $ cargo run --release --example weight_sync -- --model HuggingFaceTB/SmolLM2-135M --nodes 3 --changed 0.01
//! model: 272 tensors, 269.0 MB
//! step 0: synced to 2 generators in ... ms; ... bytes moved and ... of messages, at most ... for one; paused ... ms
//! ...
//! transport: stream
//! time per sync: ... ms (median)
//! pause per sync: ... ms (median)
//! bytes through the driver: ... of messages, 0 of tensors
//! objects left alive: 0
//! ```

mod generator;
mod gpt2;
mod model;
mod seeded;
mod trainer;
mod training;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use generator::{Cast, Generator, GeneratorHandle, Part};
use stayput::cluster::LocalNode;
use stayput::reshard::Sharded;
use stayput::{ActorHandle, Spawn, StoreStats, try_join_all};
use trainer::{Trainer, TrainerHandle};
use training::Training;

/// Syncs a model's weights from trainer actors to generator actors.
#[derive(Parser)]
struct Options {
    /// A safetensors file, a folder or a Hugging Face id [default: seeded weights with GPT-2's shapes]
    #[arg(long)]
    model: Option<String>,
    /// How many times the weights change; with 0 they are delivered once, unchanged
    #[arg(long, default_value_t = 10)]
    steps: u32,
    /// How many generators take them
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=1024))]
    consumers: u16,
    /// Change this share of every tensor's elements in each step, at random places [default: the first]
    #[arg(long, value_name = "FRACTION", value_parser = fraction)]
    changed: Option<f64>,
    /// Give the generators another type than the trainer's
    #[arg(long)]
    cast: Option<Cast>,
    /// Make the consumers the ranks of one generator, each with some columns of every tensor
    #[arg(long)]
    reshard: bool,
    /// How many trainers hold the weights, each some rows of every tensor
    #[arg(long, default_value_t = 1)]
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
    #[arg(long)]
    check: bool,
    /// Write generator K's last weights to DIR/generator-K.safetensors, and the trainer's to
    /// DIR/trainer.safetensors
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
}

fn fraction(text: &str) -> Result<f64> {
    let number = text.parse().ok().filter(|number| (0.0..=1.0).contains(number));
    number.context("give a number from 0 to 1, such as 0.01")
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
    let (ranks, consumers) = (usize::from(options.trainers), usize::from(options.consumers));
    let generator = |k| {
        let part = Part { rank: options.reshard.then_some((k, consumers)), cast: options.cast };
        seats.generator(k, Generator::spawn(part))
    };
    let generators = try_join_all((0..consumers).map(generator)).await?;
    let model = match &options.model {
        Some(model) => Some(model::locate(model).await?),
        None => None,
    };
    let training = Training { model, changed: options.changed };
    let trainer = |rank| seats.trainer(Trainer::spawn(&training, rank, ranks));
    let trainers = try_join_all((0..ranks).map(trainer)).await?;

    try_join_all(trainers.iter().map(TrainerHandle::publish)).await?;
    let sizes = try_join_all(generators.iter().map(GeneratorHandle::open)).await?;
    println!("model: {} tensors, {:.1} MB", sizes[0].0, sizes[0].1 as f64 / 1e6);
    println!("the generators hold {} bytes", sizes.iter().map(|size| size.2).sum::<u64>());

    let (mut times, mut pauses) = (Vec::new(), Vec::new());
    for step in 0..=options.steps {
        let stepping = if step == 0 { &[][..] } else { &trainers };
        try_join_all(stepping.iter().map(TrainerHandle::step)).await?;
        let (before, start) = (traffic(&generators).await?, Instant::now());
        try_join_all(stepping.iter().map(TrainerHandle::publish)).await?;
        let versions = try_join_all(generators.iter().map(GeneratorHandle::fetch)).await?;
        let applied = generators.iter().zip(&versions).map(|(it, version)| it.apply(version));
        let pause = try_join_all(applied).await?.into_iter().max().unwrap_or_default();
        let time = start.elapsed();

        ensure!(
            versions.iter().all(|it| it.step == u64::from(step)),
            "a generator has other weights"
        );
        let after = traffic(&generators).await?;
        let moved =
            || after.iter().zip(&before).map(|(now, then)| [now[0] - then[0], now[1] - then[1]]);
        let [tensors, messages] = [0, 1].map(|kind| moved().map(|it| it[kind]).sum::<u64>());
        let most = moved().map(|[tensors, messages]| tensors + messages).max().unwrap_or(0);
        println!(
            "step {step}: synced to {consumers} generators in {time:.1?}; {tensors} bytes moved and \
             {messages} of messages, at most {most} for one; paused {pause:.1?}"
        );
        times.push(time);
        pauses.push(pause);
        if options.check {
            try_join_all(generators.iter().map(|it| it.check(&training))).await?;
        }
    }
    if options.check {
        println!("checked: every byte of {} versions at each generator", times.len());
    }
    let stats = try_join_all(generators.iter().map(stayput::store_stats)).await?;
    if let Some(folder) = &options.save {
        for (k, generator) in generators.iter().enumerate() {
            generator.save(folder.join(format!("generator-{k}.safetensors"))).await?;
        }
        let all = trainers.iter().map(TrainerHandle::pieces).collect::<Sharded>();
        trainers[0].save(all, folder.join("trainer.safetensors")).await?;
        println!("saved to {}", folder.display());
    }
    let used: BTreeSet<_> = stats.iter().flat_map(|it| it.moved.keys().cloned()).collect();
    let used =
        if used.is_empty() { "none was needed".into() } else { Vec::from_iter(used).join(", ") };
    println!("transport: {used}");
    println!("time per sync: {:.1?} (median)", median(times));
    println!("pause per sync: {:.1?} (median)", median(pauses));
    close(&trainers, &generators).await
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[(times.len() - 1) / 2]
}

/// For each generator, the bytes of the tensors that it has received, and of its messages both ways.
async fn traffic(generators: &[GeneratorHandle]) -> Result<Vec<[u64; 2]>> {
    let bytes = |stats: StoreStats| {
        let tensor_bytes: u64 = stats.moved.values().map(|moved| moved.received_bytes).sum();
        [tensor_bytes, stats.link_sent_bytes + stats.link_received_bytes]
    };
    Ok(try_join_all(generators.iter().map(stayput::store_stats))
        .await?
        .into_iter()
        .map(bytes)
        .collect())
}

/// Checks that nothing is left once the weights' name is closed.
async fn close(trainers: &[TrainerHandle], generators: &[GeneratorHandle]) -> Result<()> {
    try_join_all(generators.iter().map(GeneratorHandle::close)).await?;
    try_join_all(trainers.iter().map(TrainerHandle::close)).await?;
    // Releases travel in batches, so the last ones may take a moment.
    let deadline = Instant::now() + Duration::from_secs(10);
    let alive = loop {
        let mut stats = try_join_all(generators.iter().map(stayput::store_stats)).await?;
        stats.extend(try_join_all(trainers.iter().map(stayput::store_stats)).await?);
        let alive: usize = stats.iter().map(|s| s.objects + s.views).sum();
        if alive == 0 || Instant::now() > deadline {
            break alive;
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    };
    let StoreStats { moved, link_sent_bytes, link_received_bytes, .. } =
        stayput::local_store_stats().await?;
    let tensor_bytes: u64 =
        moved.values().map(|moved| moved.sent_bytes + moved.received_bytes).sum();
    let message_bytes = link_sent_bytes + link_received_bytes;
    println!("bytes through the driver: {message_bytes} of messages, {tensor_bytes} of tensors");
    println!("objects left alive: {alive}");
    ensure!(alive == 0, "objects were not freed");
    Ok(())
}
