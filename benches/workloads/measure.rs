//! Timing and its output, by the same method as the peers'.

use std::time::{Duration, Instant};

use anyhow::Result;

pub const REPEATS: usize = 5;

pub async fn median(mut sample: impl AsyncFnMut() -> Result<f64>) -> Result<f64> {
    let mut samples = Vec::new();
    for _ in 0..REPEATS {
        samples.push(sample().await?);
    }
    Ok(middle(samples))
}

pub fn middle(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The median, after a sample that is thrown away.
pub async fn warm_median(mut sample: impl AsyncFnMut() -> Result<f64>) -> Result<f64> {
    sample().await?;
    median(sample).await
}

/// The median over repeats of a round's mean time. `round` is given 1, 2, 3 and so on.
pub async fn seconds_per_round(round: impl AsyncFnMut(u32) -> Result<()>) -> Result<f64> {
    seconds_per_round_over(Duration::from_millis(500), Duration::from_millis(300), round).await
}

/// Likewise, with the least time for the warm-up and for each repeat.
pub async fn seconds_per_round_over(
    warm_up: Duration,
    each: Duration,
    mut round: impl AsyncFnMut(u32) -> Result<()>,
) -> Result<f64> {
    let mut number = 0;
    let mut repeat = async |at_least: Duration, min_rounds: u32| {
        let (start, first) = (Instant::now(), number);
        while number - first < min_rounds || start.elapsed() < at_least {
            number += 1;
            round(number).await?;
        }
        Ok(start.elapsed().as_secs_f64() / f64::from(number - first))
    };
    repeat(warm_up, 3).await?;
    median(async || repeat(each, 1).await).await
}

/// A GPU's model goes with its figures, so that the driver double's are never taken for real.
pub fn print_figure(system: &str, workload: &str, value: f64, unit: &str, gpu: Option<&str>) {
    let version = env!("CARGO_PKG_VERSION");
    let gpu = gpu.map_or_else(String::new, |name| format!(r#", "device": {name:?}"#));
    println!(
        r#"{{"system": "{system}", "version": "{version}", "workload": "{workload}", "value": {value:.4}, "unit": "{unit}"{gpu}}}"#
    );
}
