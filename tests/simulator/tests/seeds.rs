//! The seeds that every change must pass, and that a failure can be replayed.

use std::process::Command;

use stayput_simulator::{Simulation, Tally, weights};

#[test]
fn a_thousand_seeds_break_no_promise() {
    let mut tally = Tally::default();
    for seed in 0..1000 {
        let outcome = Simulation::new(seed).run();
        assert_eq!(outcome.broken, None, "see it with `simulate --seed {seed}`");
        tally += outcome.tally;
    }
    assert!(tally.least() >= 10, "the seeds exercise too little: {tally:#?}");
    let Tally { head_restarts, members_given_up, actor_restarts, retries, fetches, .. } = tally;
    let counts =
        [head_restarts, members_given_up, actor_restarts, retries, fetches, tally.collectives];
    assert!(counts.iter().all(|&count| count >= 100), "the seeds exercise too little: {tally:#?}");
}

#[test]
fn a_failing_seed_replays_exactly() {
    let unsound = |seed| Simulation::new(seed).with_unsound_link(5);
    let failing: Vec<_> = (0..40).filter(|&seed| unsound(seed).run().broken.is_some()).collect();
    assert!(failing.len() >= 5, "a lost frame was noticed only in {failing:?}");
    for seed in failing {
        let (first, traced) = (unsound(seed).run(), unsound(seed).traced().run());
        assert_eq!((&first.broken, first.digest), (&traced.broken, traced.digest));
        assert_eq!(traced, unsound(seed).traced().run());
    }
}

#[test]
fn a_seed_has_the_same_events_in_another_process_and_another_seed_has_others() {
    let simulate = |seed: u64| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_simulate"));
        String::from_utf8(command.args(["--seed", &seed.to_string()]).output().unwrap().stdout)
            .unwrap()
    };
    for seed in 0..20 {
        let trace = Simulation::new(seed).traced().run().trace.join("\n");
        assert!(simulate(seed).starts_with(&trace) && !simulate(seed + 1).starts_with(&trace));
    }
}

#[test]
fn through_a_thousand_syncs_for_each_seed_no_generator_shows_a_mix() {
    for seed in 0..20 {
        let tally =
            weights::run(seed, 1000).unwrap_or_else(|broken| panic!("seed {seed}: {broken}"));
        let weights::Tally { kills, freezes, relayed, answered, refused, .. } = tally;
        let counts = [kills, freezes, relayed, answered, refused];
        assert!(counts.iter().all(|&count| count >= 20), "it exercises too little: {tally:?}");
    }
}
