//! Times workloads and prints their figures, by the same method as the peers.

use std::io::{self, Write};
use std::num::NonZero;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

const REPEATS: usize = 5;
const WARM_UP_ROUNDS: u32 = 3;
/// Set in a round of a longer run, to the number of short repeats that the round takes.
const BRIEF: &str = "STAYPUT_BENCH_BRIEF";

/// The result of a workload: a value for each repeat.
pub struct Figure {
    samples: Vec<f64>,
    unit: &'static str,
}

impl Figure {
    pub fn millis(seconds: Vec<f64>) -> Self {
        Self { samples: seconds, unit: "ms" }.times(1e3)
    }

    pub fn micros(seconds: Vec<f64>) -> Self {
        Self { samples: seconds, unit: "us" }.times(1e6)
    }

    pub fn per(self, count: u32) -> Self {
        self.times(f64::from(count).recip())
    }

    pub fn or_lower(self, other: Self) -> Self {
        if self.median() <= other.median() { self } else { other }
    }

    fn times(mut self, factor: f64) -> Self {
        self.samples.iter_mut().for_each(|sample| *sample *= factor);
        self
    }

    fn median(&self) -> f64 {
        let mut sorted = self.samples.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[sorted.len() / 2]
    }

    /// Prints the figure as one JSON line.
    pub fn report(&self, system: &str, workload: &str) -> io::Result<()> {
        let (Self { samples, unit }, value) = (self, self.median());
        let version = env!("CARGO_PKG_VERSION");
        writeln!(
            io::stdout(),
            r#"{{"system": "{system}", "version": "{version}", "workload": "{workload}", "value": {value:.4}, "unit": "{unit}", "samples": {samples:.4?}}}"#
        )
    }
}

pub fn is_brief() -> bool {
    std::env::var_os(BRIEF).is_some()
}

/// The repeats, after a sample that is thrown away.
pub fn warm_repeat(mut sample: impl FnMut() -> Result<f64>) -> Result<Vec<f64>> {
    sample()?;
    repeat(sample)
}

/// The mean seconds of a round in each repeat. `round` is given the numbers 1, 2, 3 and so on.
pub fn seconds_per_round(mut round: impl FnMut(u32) -> Result<()>) -> Result<Vec<f64>> {
    let mut number = 0;
    let mut mean = |min_millis, min_rounds| {
        let start = Instant::now();
        let mut rounds = 0;
        while rounds < min_rounds || start.elapsed() < Duration::from_millis(min_millis) {
            number += 1;
            rounds += 1;
            round(number)?;
        }
        Ok(start.elapsed().as_secs_f64() / f64::from(rounds))
    };
    let (warm_up_millis, repeat_millis) = if is_brief() { (150, 150) } else { (500, 300) };
    mean(warm_up_millis, WARM_UP_ROUNDS)?;
    repeat(|| mean(repeat_millis, 1))
}

fn repeat(mut sample: impl FnMut() -> Result<f64>) -> Result<Vec<f64>> {
    let repeats = match std::env::var(BRIEF) {
        Ok(count) => count.parse::<NonZero<usize>>().context(BRIEF)?.get(),
        Err(_) => REPEATS,
    };
    (0..repeats).map(|_| sample()).collect()
}
