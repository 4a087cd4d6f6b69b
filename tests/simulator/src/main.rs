//! `simulate --seeds N [--from FIRST]` runs many seeds, and `simulate --seed SEED` shows one.
//! `simulate --weights N` runs that many seeds of weight sync.

use std::io::{Write, stdout};
use std::process::ExitCode;
use std::time::Instant;

use stayput_simulator::{Simulation, Tally, weights};

const USAGE: &str = "usage: simulate --seeds N [--from FIRST], --seed SEED, or --weights N";
/// It stops after this many broken promises.
const BROKEN_LIMIT: usize = 10;

fn main() -> ExitCode {
    // The runs would show the warnings that their faults cause.
    tracing::subscriber::set_global_default(tracing_subscriber::registry())
        .expect("it is the first");
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let arguments: Vec<_> =
        arguments.iter().map(|each| each.to_str().unwrap_or_default()).collect();
    let number = |at: usize| arguments[at].replace([',', '_'], "").parse::<u64>().ok();
    let holds = match arguments[..] {
        ["--seed", _] => number(1).map(show),
        ["--seeds", _] => number(1).map(|count| run(0, count)),
        ["--seeds", _, "--from", _] => number(3).zip(number(1)).map(|(first, n)| run(first, n)),
        ["--weights", _] => number(1).map(sync_weights),
        _ => None,
    };
    match holds {
        Some(true) => ExitCode::SUCCESS,
        Some(false) => ExitCode::FAILURE,
        None => {
            eprintln!("{USAGE}");
            ExitCode::from(2)
        }
    }
}

fn show(seed: u64) -> bool {
    let outcome = Simulation::new(seed).traced().run();
    let verdict =
        outcome.broken.as_ref().map_or("no promise is broken".into(), ToString::to_string);
    let _ = writeln!(stdout(), "{}\n{verdict}", outcome.trace.join("\n"));
    outcome.broken.is_none()
}

fn run(first: u64, count: u64) -> bool {
    let (start, mut tally) = (Instant::now(), Tally::default());
    let broken = (0..count).map(|offset| first.wrapping_add(offset)).filter_map(|seed| {
        let outcome = Simulation::new(seed).run();
        tally += outcome.tally;
        let broken = outcome.broken?;
        eprintln!("seed {seed}: {broken}\nsee it with `simulate --seed {seed}`");
        Some(seed)
    });
    if broken.take(BROKEN_LIMIT).count() > 0 {
        return false;
    }
    let took = start.elapsed();
    let _ = writeln!(stdout(), "{count} seeds in {took:.0?}, and no promise is broken: {tally:#?}");
    true
}

fn sync_weights(count: u64) -> bool {
    let broken = (0..count).filter_map(|seed| Some((seed, weights::run(seed, 1000).err()?)));
    let broken = broken.take(BROKEN_LIMIT).inspect(|(seed, why)| eprintln!("seed {seed}: {why}"));
    let holds = broken.count() == 0;
    if holds {
        let _ = writeln!(stdout(), "{count} seeds of 1,000 syncs, and no promise is broken");
    }
    holds
}
