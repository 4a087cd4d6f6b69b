//! Each fuzz target takes its samples, and survives seeded changes to them.

use stayput_parsers::{CONFIG, ENVELOPE, HEAD, LINK, Target};

fn survives(target: Target) {
    let file = format!("{}/../../fuzz/fuzz_targets/{}.rs", env!("CARGO_MANIFEST_DIR"), target.name);
    assert!(std::fs::read_to_string(file).unwrap().contains(&target.name.to_uppercase()));
    let (samples, mut rng) = ((target.samples)(), fastrand::Rng::with_seed(1));
    assert!(samples.iter().all(|sample| (target.run)(sample)));
    let mutant = |_| {
        let mut bytes = rng.choice(&samples).unwrap().clone();
        for _ in 0..rng.u8(1..4) {
            let (at, from) = (rng.usize(..bytes.len()), rng.usize(..bytes.len()));
            match rng.u8(..4) {
                0 => bytes[at] = rng.u8(..),
                1 => bytes[at] = rng.u8(..8),
                2 => bytes.truncate(at + 1),
                _ => bytes = [&bytes[..=at], &bytes[from..]].concat(),
            }
        }
        bytes
    };
    let taken = (0..1000).map(mutant).filter(|bytes| (target.run)(bytes)).count();
    assert!((1..1000).contains(&taken), "{taken} of 1,000 were taken");
}

#[test]
fn the_links_frames_are_taken_or_refused() {
    survives(LINK);
}

#[test]
fn the_heads_frames_are_taken_or_refused() {
    survives(HEAD);
}

#[test]
fn envelopes_are_taken_or_refused() {
    survives(ENVELOPE);
}

#[test]
fn settings_are_taken_or_refused() {
    survives(CONFIG);
}
