//! The workloads on one GPU, which `benches/gpu` runs and judges.
//!
//! Each checks every byte of its result, and those between actors check the transport too. On the
//! driver double, whose timings mean nothing, they use little memory and few rounds.

mod bare;
mod handoff;
mod kernel;
mod weight_sync;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use stayput::prelude::*;
use stayput::{ActorHandle, Element};

use crate::measure::{print_figure, seconds_per_round_over};

/// The length of the pattern in every tensor. It is a prime, so a misplaced row shows.
const PERIOD: usize = 65_521;

/// Runs a workload and prints its figure, and that of the bare copy if it has one.
pub async fn run(workload: &str) -> Result<()> {
    let name = workload.trim_end_matches("_cuda");
    let (seconds, bare_seconds) = match name {
        "handoff_4k" => (handoff::finished(4 << 10).await?, None),
        "handoff_1m" => (handoff::finished(1 << 20).await?, None),
        "handoff_64m" => (handoff::finished(scaled(64 << 20)?).await?, None),
        "handoff_512m" => (handoff::finished(scaled(512 << 20)?).await?, None),
        "handoff_read_4k" => (handoff::filled_and_read(4 << 10).await?, None),
        "weight_sync" => weight_sync::run().await.map(|(own, bare)| (own, Some(bare)))?,
        _ if kernel::NAMES.contains(&name) => {
            kernel::run(name).await.map(|(own, bare)| (own, Some(bare)))?
        }
        _ => bail!("no such workload; see benches/gpu --help"),
    };
    for (system, seconds) in [("stayput", Some(seconds)), ("limit", bare_seconds)] {
        if let Some(seconds) = seconds {
            print_figure(system, workload, seconds * 1e6, "us", Some(gpu_name()?));
        }
    }
    Ok(())
}

fn gpu_name() -> Result<&'static str> {
    Ok("cuda".parse::<Device>()?.info().context("there is no GPU")?.name())
}

fn is_double() -> Result<bool> {
    Ok(gpu_name()? == "Stayput test double")
}

/// A size, or a 256th of it on the double.
fn scaled(size: usize) -> Result<usize> {
    Ok(if is_double()? { size.div_ceil(256) } else { size })
}

async fn time(round: impl AsyncFnMut(u32) -> Result<()>) -> Result<f64> {
    let repeat = Duration::from_millis(if is_double()? { 1 } else { 100 });
    Ok(seconds_per_round_over(2 * repeat, repeat, round).await?.median())
}

/// Element `index` of the pattern. Most of its values need rounding in `bf16` and `f16`.
fn element(index: usize) -> f32 {
    (index % PERIOD) as f32 / 7.0 - 4000.0
}

/// A host tensor of the pattern, from element `start` on.
fn pattern<T: Element>(shape: &[usize], start: usize, from: impl Fn(f32) -> T) -> Result<Tensor> {
    let len: usize = shape.iter().product();
    let period = Vec::from_iter((start..start + PERIOD.min(len)).map(|index| from(element(index))));
    Ok(Tensor::from_slice(shape, &period.repeat(len.div_ceil(PERIOD))[..len])?)
}

fn check_bytes(found: &Tensor, expected: &Tensor) -> Result<()> {
    ensure!(found.device() == Device::current(), "the result is on {}", found.device());
    ensure!(found.shape() == expected.shape(), "the result has shape {:?}", found.shape());
    ensure!(found.to_device(Device::CPU)?.as_bytes()? == expected.as_bytes()?, "wrong bytes");
    Ok(())
}

/// A fallback to another transport would otherwise pass for a slow run.
async fn check_path(consumer: &impl ActorHandle) -> Result<()> {
    let moved = stayput::store_stats(consumer).await?.moved;
    let used = Vec::from_iter(moved.keys().map(String::as_str));
    ensure!(used == ["cuda-ipc"], "the tensors came by {used:?}, and not by cuda-ipc alone");
    Ok(())
}
