//! Runs a seeded workload under a seeded schedule of faults, and checks the five promises of
//! `docs/reference/failure.md`. It exits with 1 if one is broken.
//!
//! ```text
//! $ cargo run --release --example chaos -- --seed 1 --seconds 30
//! ...
//! no promise was broken
//! ```
//!
//! The script `on-hosts` runs it on a cluster whose cables, connections and head can fail too.
//!
//! The seed fixes what is asked for, and in what order; the machine decides how that interleaves.

mod cast;
mod check;
mod faults;
mod journal;
mod round;
mod stage;
mod syncs;
mod weights;
mod wires;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Parser;
use round::Tally;
use stage::Stage;
use wires::Wires;

/// Kills, freezes and cuts off actors and nodes while they work, and checks what they did.
#[derive(Parser)]
struct Options {
    /// Picks the work and the faults
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Start no round after this long
    #[arg(long, default_value_t = 30)]
    seconds: u64,
    /// Go on, however long it takes, until there have been this many faults
    #[arg(long, default_value_t = 0)]
    faults: u64,
    /// Sync weights this many times under the faults, in place of the other work
    #[arg(long, conflicts_with_all = ["seconds", "faults"])]
    syncs: Option<u64>,
    /// How long a silent node or process is waited for
    #[arg(long, default_value_t = 250)]
    detection_ms: u64,
    /// Have the workers fetch with this transport alone: stream or nixl [default: the best]
    #[arg(long)]
    transport: Option<String>,
    /// The machine has no other work, so no job may fail between the storms, even for a silence
    #[arg(long)]
    quiet_machine: bool,
    /// The file with the head's process id, which the script on-hosts gives
    #[arg(long)]
    head_pid: Option<PathBuf>,
}

#[stayput::main]
async fn main() -> ExitCode {
    let options = Options::parse();
    match run(&options).await {
        Ok(()) => {
            println!("no promise was broken");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error with --seed {}: {error:#}", options.seed);
            ExitCode::FAILURE
        }
    }
}

async fn run(options: &Options) -> Result<()> {
    let detection = Duration::from_millis(options.detection_ms);
    let wires = options.head_pid.clone().map(Wires::new);
    let stage = Stage::set(detection, options.transport.clone(), wires).await?;
    let (mut seeds, mut tally) = (fastrand::Rng::with_seed(options.seed), Tally::default());
    if let Some(syncs) = options.syncs {
        return syncs::run(&stage, syncs, seeds).await;
    }
    let start = Instant::now();
    loop {
        round::run(&stage, seeds.fork(), &mut tally, options.quiet_machine).await?;
        if start.elapsed().as_secs() >= options.seconds && tally.faults() >= options.faults {
            println!("{tally}");
            return Ok(());
        }
    }
}
