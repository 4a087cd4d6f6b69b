//! Weight sync of a real model, on the cluster that `benches/sync` makes. The trainers are on node 1,
//! and a generator is on each later node. They are the actors of the `weight_sync` example.
//!
//! It is apart from `workloads`, whose processes would otherwise each load an HTTP client as they start.

#[path = "../../examples/weight_sync/generator.rs"]
#[allow(dead_code, reason = "the example uses the rest")]
mod generator;
#[path = "../../examples/weight_sync/gpt2.rs"]
mod gpt2;
#[path = "../workloads/measure.rs"]
#[allow(dead_code, reason = "the workloads use the rest")]
mod measure;
#[path = "../../examples/weight_sync/model.rs"]
mod model;
mod plain;
#[path = "../../examples/weight_sync/seeded.rs"]
mod seeded;
#[path = "../../examples/weight_sync/trainer.rs"]
#[allow(dead_code, reason = "the example uses the rest")]
mod trainer;
#[path = "../../examples/weight_sync/training.rs"]
mod training;
#[path = "../workloads/wire.rs"]
mod wire;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, bail};
use generator::{Generator, GeneratorHandle, Part};
use measure::{REPEATS, middle, print_figure};
use stayput::try_join_all;
use trainer::{Trainer, TrainerHandle};
use training::Training;
use wire::Wire;

/// The figures of one kind of sync, each a median.
struct Figures {
    ms: f64,
    pause_ms: f64,
    /// Both ways, on the link of the generator that has most.
    generator_bytes: f64,
    /// What the trainers' node sends.
    trainers_bytes: f64,
}

#[stayput::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let (link, model) = match &arguments[..] {
        [] => {
            eprintln!("skipped: benches/sync runs this, on a cluster that it makes");
            return Ok(());
        }
        [model] => {
            println!("{}", model::locate(model).await?.display());
            return Ok(());
        }
        [link, model] => (link, PathBuf::from(model)),
        _ => bail!("run benches/sync, which makes the cluster"),
    };
    let print = |system, name: &str, value, unit| {
        print_figure(system, &format!("sync_{name}_{link}"), value, unit, None);
    };
    let plain = plain::measure(&model).await?;
    print("limit", "model", plain.len_bytes as f64, "bytes");
    print("limit", "memcpy", plain.memcpy_ms, "ms");
    print("limit", "tcp", plain.tcp_ms, "ms");
    print("stayput", "full", plain.transfer_ms, "ms");
    let mut needed_bytes = 0.0;
    for (name, changed) in [("all", 1.0), ("none", 0.0), ("1pct", 0.01)] {
        let figures = measure(&model, changed, 1, 1).await?;
        print("stayput", name, figures.ms, "ms");
        print("stayput", &format!("{name}_pause"), figures.pause_ms, "ms");
        print("stayput", &format!("{name}_wire"), figures.generator_bytes, "bytes");
        needed_bytes = figures.trainers_bytes;
    }
    let many = measure(&model, 0.01, 4, 8).await?;
    print("stayput", "1pct_4_to_8", many.ms, "ms");
    print("stayput", "1pct_4_to_8_sent", many.trainers_bytes / needed_bytes, "copies");
    Ok(())
}

/// A sync lasts from the publishing of a step until every generator has applied it.
async fn measure(model: &Path, changed: f64, ranks: usize, readers: usize) -> Result<Figures> {
    let training = Training { model: Some(model.to_owned()), changed: Some(changed) };
    let node = |number: usize| format!("node{number}");
    let trainer = |rank| Trainer::spawn(&training, rank, ranks).on_node(node(1));
    let trainers = try_join_all((0..ranks).map(trainer)).await?;
    let generator = |k| Generator::spawn(Part { rank: None, cast: None }).on_node(node(2 + k));
    let generators = try_join_all((0..readers).map(generator)).await?;
    let wires = try_join_all((1..2 + readers).map(|at| Wire::spawn().on_node(node(at)))).await?;
    try_join_all(trainers.iter().map(TrainerHandle::publish)).await?;
    try_join_all(generators.iter().map(GeneratorHandle::open)).await?;

    let mut samples = Vec::new();
    // The first is whole, and the second warms up.
    for step in 0..2 + REPEATS {
        let stepping = if step == 0 { &[][..] } else { &trainers };
        try_join_all(stepping.iter().map(TrainerHandle::step)).await?;
        let (before, start) =
            (try_join_all(wires.iter().map(|it| it.bytes())).await?, Instant::now());
        try_join_all(stepping.iter().map(TrainerHandle::publish)).await?;
        let versions = try_join_all(generators.iter().map(GeneratorHandle::fetch)).await?;
        let pauses = try_join_all(generators.iter().map(|it| it.apply(versions[0]))).await?;
        let ms = start.elapsed().as_secs_f64() * 1e3;
        let after = try_join_all(wires.iter().map(|it| it.bytes())).await?;
        let both_ways =
            |at: usize| after[at].sent + after[at].received - before[at].sent - before[at].received;
        samples.push(Figures {
            ms,
            pause_ms: pauses.iter().map(|it| it.as_secs_f64() * 1e3).fold(0.0, f64::max),
            generator_bytes: (1..=readers).map(both_ways).max().unwrap_or(0) as f64,
            trainers_bytes: (after[0].sent - before[0].sent) as f64,
        });
    }
    for generator in &generators {
        generator.check(&training).await?;
        stayput::stop(generator).await;
    }
    for trainer in &trainers {
        stayput::stop(trainer).await;
    }
    let of = |figure: fn(&Figures) -> f64| middle(samples[2..].iter().map(figure).collect());
    Ok(Figures {
        ms: of(|it| it.ms),
        pause_ms: of(|it| it.pause_ms),
        generator_bytes: of(|it| it.generator_bytes),
        trainers_bytes: of(|it| it.trainers_bytes),
    })
}
