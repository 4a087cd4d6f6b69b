//! Timing and its output, by the same method as the peers'.

use std::ops::{Div, Mul};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use stayput::prelude::*;

pub const REPEATS: usize = 5;
/// Set in a round of a longer run, to the number of short repeats that the round takes.
const BRIEF: &str = "STAYPUT_BENCH_BRIEF";

/// One value for each repeat.
#[derive(Serialize, Deserialize)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn median(&self) -> f64 {
        middle(self.0.clone())
    }

    pub fn print(&self, system: &str, workload: &str, unit: &str) {
        let more = format!(r#", "samples": {:.4?}"#, self.0);
        print_line(system, workload, self.median(), unit, &more);
    }
}

impl Mul<f64> for Samples {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self(self.0.into_iter().map(|value| value * factor).collect())
    }
}

impl Div<f64> for Samples {
    type Output = Self;

    fn div(self, divisor: f64) -> Self {
        Self(self.0.into_iter().map(|value| value / divisor).collect())
    }
}

pub fn is_brief() -> bool {
    std::env::var_os(BRIEF).is_some()
}

pub async fn repeat(mut sample: impl AsyncFnMut() -> Result<f64>) -> Result<Samples> {
    let repeats = match std::env::var(BRIEF) {
        Ok(count) => count.parse::<std::num::NonZero<usize>>().context(BRIEF)?.get(),
        Err(_) => REPEATS,
    };
    let mut samples = Vec::new();
    for _ in 0..repeats {
        samples.push(sample().await?);
    }
    Ok(Samples(samples))
}

pub fn middle(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The repeats, after a sample that is thrown away.
pub async fn warm_repeat(mut sample: impl AsyncFnMut() -> Result<f64>) -> Result<Samples> {
    sample().await?;
    repeat(sample).await
}

/// The least time for the warm-up, and for each repeat.
fn least_times() -> (Duration, Duration) {
    let (warm_up, each) = if is_brief() { (150, 150) } else { (500, 300) };
    (Duration::from_millis(warm_up), Duration::from_millis(each))
}

/// A round's mean time in each repeat. `round` is given 1, 2, 3 and so on.
pub async fn seconds_per_round(round: impl AsyncFnMut(u32) -> Result<()>) -> Result<Samples> {
    let (warm_up, each) = least_times();
    seconds_per_round_over(warm_up, each, round).await
}

/// Likewise, with the least time for the warm-up and for each repeat.
pub async fn seconds_per_round_over(
    warm_up: Duration,
    each: Duration,
    mut round: impl AsyncFnMut(u32) -> Result<()>,
) -> Result<Samples> {
    let mut number = 0;
    let mut next = async || {
        number += 1;
        round(number).await
    };
    mean_seconds(warm_up, 3, &mut next).await?;
    repeat(async || mean_seconds(each, 1, &mut next).await).await
}

/// Plays rounds for at least so long and so many times, and gives their mean time.
async fn mean_seconds(
    at_least: Duration,
    min_rounds: u32,
    mut round: impl AsyncFnMut() -> Result<()>,
) -> Result<f64> {
    let (start, mut rounds) = (Instant::now(), 0);
    while rounds < min_rounds || start.elapsed() < at_least {
        round().await?;
        rounds += 1;
    }
    Ok(start.elapsed().as_secs_f64() / f64::from(rounds))
}

/// A GPU's model goes with its figures, so that the driver double's are never taken for real.
pub fn print_figure(system: &str, workload: &str, value: f64, unit: &str, gpu: Option<&str>) {
    let gpu = gpu.map_or_else(String::new, |name| format!(r#", "device": {name:?}"#));
    print_line(system, workload, value, unit, &gpu);
}

fn print_line(system: &str, workload: &str, value: f64, unit: &str, more: &str) {
    let version = env!("CARGO_PKG_VERSION");
    println!(
        r#"{{"system": "{system}", "version": "{version}", "workload": "{workload}", "value": {value:.4}, "unit": "{unit}"{more}}}"#
    );
}
