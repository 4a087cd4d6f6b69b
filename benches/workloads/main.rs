//! Stayput's side of the benchmarks. `benches/run` runs it beside the peers.

mod actors;
mod broadcast;
mod cluster;
mod collectives;
mod crowd;
mod cuda;
mod footprint;
mod gather;
#[path = "../../examples/weight_sync/gpt2.rs"]
mod gpt2;
mod growth;
#[path = "../../tests/gpu/kernels.rs"]
mod kernels;
mod measure;
mod micro;
mod pipeline;
mod ranks;
mod tasks;
mod wire;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use actors::{PAGE_BYTES, Worker, WorkerHandle};
use anyhow::{Context, Result, bail, ensure};
use measure::{Samples, is_brief, repeat, seconds_per_round, warm_repeat};
use ranks::Collective;
use rustix::process::{Pid, Signal, kill_process};
use stayput::pipeline::Backend;
use stayput_scheduler::config::Config;
use tokio::time::sleep;

/// The argument that makes this the program whose start `startup` times.
const FIRST_REPLY: &str = "--first-reply";

#[stayput::main]
async fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    if args == [FIRST_REPLY] {
        let worker = Worker::spawn().await?;
        worker.nothing().await?;
        println!("replied");
        return Ok(());
    }
    if args == ["broadcast"] {
        return broadcast::run().await;
    }
    // A process of its own for each workload, so that none inherits another's memory.
    if let [workload] = &args[..] {
        if let Some(count) = cluster::nodes_needed(workload)
            && stayput::cluster::this_node().is_some()
        {
            return cluster::run_on_nodes(workload, count);
        }
        if workload.ends_with("_cuda") {
            return cuda::run(workload).await.with_context(|| format!("{workload} failed"));
        }
        let (samples, unit) = run(workload).await.with_context(|| format!("{workload} failed"))?;
        let config = Config::load(&[]).map_err(anyhow::Error::msg)?.process;
        let system = match config.transport {
            Some(name) if name.eq_ignore_ascii_case("nixl") => "stayput-nixl",
            _ if config.quic_only => "stayput-quic",
            _ if !config.spin => "stayput-nospin",
            _ => "stayput",
        };
        samples.print(system, workload, unit);
        return Ok(());
    }
    let mut failed = Vec::new();
    for workload in &args {
        if !Command::new(std::env::current_exe()?).arg(workload).status()?.success() {
            failed.push(workload.as_str());
        }
    }
    ensure!(failed.is_empty(), "failed: {}", failed.join(" "));
    Ok(())
}

async fn run(workload: &str) -> Result<(Samples, &'static str)> {
    let ms = |seconds: Samples| (seconds * 1e3, "ms");
    let us = |seconds: Samples| (seconds * 1e6, "us");
    if let Some(row) = workload.strip_prefix("micro_") {
        return Ok(us(micro::run(row).await?));
    }
    if let Some(collective) = Collective::named(workload) {
        return Ok(if collective.counts_bytes {
            (collective.copies().await?, "copies")
        } else {
            us(collective.seconds().await?)
        });
    }
    Ok(match workload {
        "startup" => ms(warm_repeat(async || startup()).await?),
        "spawn" => ms(warm_repeat(spawn).await?),
        "recover" => ms(warm_repeat(recover).await?),
        "call_sync" => us(calls(1).await?),
        "spawned_call" => us(spawned_calls().await?),
        "call_async" => us(calls(1000).await?),
        "tasks" => us(tasks::flood().await?),
        "first_512m" => ms(warm_repeat(async || first_tensor(512 << 20).await).await?),
        "handoff_4k" => us(handoff(4 << 10).await?),
        "handoff_1m" => us(handoff(1 << 20).await?),
        "handoff_64m" => us(handoff(64 << 20).await?),
        "handoff_512m" => us(handoff(512 << 20).await?),
        "weight_sync" => ms(weight_sync().await?),
        "crossnode_512m" | "crossnode_512m_tls" => {
            us(hand_over(cluster::pair().await?, 512 << 20).await?)
        }
        "crowd_work" => us(crowd::short_calls().await?),
        "crowd_call" => us(crowd::call_beside().await?),
        "tensors_10k" => ms(growth::tensors(10_000).await?),
        "tensors_100k" => ms(growth::tensors(100_000).await?),
        "refs_10k" => ms(growth::refs(10_000).await?),
        "refs_100k" => ms(growth::refs(100_000).await?),
        "queued_10k" => ms(growth::queued(10_000).await?),
        "queued_100k" => ms(growth::queued(100_000).await?),
        "actors_50" => ms(cluster::actors(50).await?),
        "actors_500" => ms(cluster::actors(500).await?),
        "packed_10k" => ms(cluster::packed(10_000).await?),
        "packed_100k" => ms(cluster::packed(100_000).await?),
        "scale_rss" => (cluster::scale_memory_mib().await?, "MiB"),
        "sendrecv_4k" => us(collectives::sendrecv(4 << 10).await?),
        "sendrecv_64m" => us(collectives::sendrecv(64 << 20).await?),
        "allreduce_4k" => us(collectives::allreduce(4 << 10).await?),
        "allreduce_64m" => us(collectives::allreduce(64 << 20).await?),
        "hop_4k" => us(pipeline::hop(Backend::Calls, 4 << 10).await?),
        "hop_4k_group" => us(pipeline::hop(Backend::Group, 4 << 10).await?),
        "gather_1k" => us(gather::gather(1000).await?),
        "gather_100k" => us(gather::gather(100_000).await?),
        "idle_rss" => (idle(async |pids| footprint::memory_mib(pids)).await?, "MiB"),
        "idle_cpu" => (idle(cpu_percent).await?, "%"),
        _ => bail!("no such workload; see benches/run --help"),
    })
}

fn startup() -> Result<f64> {
    let start = Instant::now();
    let mut program =
        Command::new(std::env::current_exe()?).arg(FIRST_REPLY).stdout(Stdio::piped()).spawn()?;
    let mut line = String::new();
    BufReader::new(program.stdout.as_mut().context("it was piped")?).read_line(&mut line)?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(program.wait()?.success() && line == "replied\n", "the program did not reply");
    Ok(seconds)
}

async fn spawn() -> Result<f64> {
    let (start, mut workers) = (Instant::now(), Vec::new());
    for _ in 0..if is_brief() { 5 } else { 20 } {
        let worker = Worker::spawn().await?;
        worker.nothing().await?;
        workers.push(worker);
    }
    let seconds = start.elapsed().as_secs_f64() / workers.len() as f64;
    for worker in &workers {
        stayput::kill(worker).await;
    }
    Ok(seconds)
}

async fn recover() -> Result<f64> {
    let worker = Worker::spawn().max_restarts(1).await?;
    let before = worker.pid().await?;
    let pid = Pid::from_raw(before.try_into()?).context("it has no process id")?;
    let start = Instant::now();
    kill_process(pid, Signal::KILL)?;
    let after = worker.pid().await?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(after != before, "the old process replied");
    stayput::kill(&worker).await;
    Ok(seconds)
}

async fn calls(at_once: u32) -> Result<Samples> {
    let worker = Worker::spawn().await?;
    let round = async |_| {
        for call in (0..at_once).map(|_| worker.nothing()).collect::<Vec<_>>() {
            call.await?;
        }
        Ok(())
    };
    Ok(seconds_per_round(round).await? / f64::from(at_once))
}

/// Calls from a tokio task, which leaves the system lane's turns to that lane's own thread.
async fn spawned_calls() -> Result<Samples> {
    const CALLS: u32 = 1000;
    let worker = Worker::spawn().await?;
    let round = async |_| {
        let worker = worker.clone();
        let calls = async move {
            for _ in 0..CALLS {
                worker.nothing().await?;
            }
            Ok(())
        };
        tokio::spawn(calls).await?
    };
    Ok(seconds_per_round(round).await? / f64::from(CALLS))
}

/// A new actor allocates and fills a tensor, with no warm memory to take.
async fn first_tensor(len_bytes: usize) -> Result<f64> {
    let worker = Worker::spawn().await?;
    let (seconds, sum) = worker.time_produce(len_bytes, 1.0).await?;
    ensure!(sum == (len_bytes / PAGE_BYTES) as f64, "wrong sum {sum}");
    stayput::kill(&worker).await;
    Ok(seconds)
}

async fn handoff(len_bytes: usize) -> Result<Samples> {
    hand_over((Worker::spawn().await?, Worker::spawn().await?), len_bytes).await
}

async fn hand_over(
    (producer, consumer): (WorkerHandle, WorkerHandle),
    len_bytes: usize,
) -> Result<Samples> {
    seconds_per_round(async |round| {
        let sum = consumer.consume(producer.produce(len_bytes, round as f32)).await?;
        ensure!(sum == f64::from(round) * (len_bytes / PAGE_BYTES) as f64, "wrong sum {sum}");
        Ok(())
    })
    .await
}

async fn weight_sync() -> Result<Samples> {
    let (trainer, consumers) =
        (Worker::spawn().await?, [Worker::spawn().await?, Worker::spawn().await?]);
    let tensors = trainer.make_weights(1.0).await?;
    for consumer in &consumers {
        consumer.make_weights(0.0).await?;
    }
    seconds_per_round(async |round| {
        let weights = trainer.step();
        for sum in consumers.each_ref().map(|consumer| consumer.load(&weights)) {
            let sum = sum.await?;
            ensure!(sum == tensors as f64 * f64::from(round + 2), "wrong sum {sum}");
        }
        Ok(())
    })
    .await
}

/// Samples a driver and four idle actors.
async fn idle(sample: impl AsyncFn(&[u32]) -> Result<f64>) -> Result<Samples> {
    let (mut workers, mut pids) = (Vec::new(), vec![std::process::id()]);
    for _ in 0..4 {
        let worker = Worker::spawn().await?;
        worker.nothing().await?;
        pids.push(stayput::store_stats(&worker).await?.pid);
        workers.push(worker);
    }
    sleep(Duration::from_secs(3)).await;
    repeat(async || sample(&pids).await).await
}

async fn cpu_percent(pids: &[u32]) -> Result<f64> {
    let (start, before) = (Instant::now(), footprint::cpu_seconds(pids)?);
    sleep(Duration::from_secs(2)).await;
    Ok((footprint::cpu_seconds(pids)? - before) / start.elapsed().as_secs_f64() * 100.0)
}
