//! A detached actor outlives its build: it is replaced, its binary is lost, or Stayput is upgraded.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use stayput::prelude::*;

use crate::harness::{Cluster, Process, assert_has, column, hear, program_line, row, until};

/// As the release that wrote `store-0.1.0.tar.gz` had it, with a step of 41.
#[derive(Serialize, Deserialize)]
struct Saved {
    step: u64,
    phase: Phase,
    weights: Tensor,
}

#[derive(Debug, Serialize, Deserialize)]
enum Phase {
    Warmup,
    Steady { rate: f32 },
}

struct Trainer(Saved);

#[stayput::actor]
impl Trainer {
    fn new() -> stayput::Result<Self> {
        let fresh = Saved { step: 0, phase: Phase::Warmup, weights: Tensor::full(&[1], 0f32)? };
        Ok(Self(stayput::restored()?.unwrap_or(fresh)))
    }

    fn step(&mut self) -> stayput::Result<String> {
        self.0.step += 1;
        stayput::checkpoint(&self.0)?;
        let Saved { step, phase, weights } = &self.0;
        Ok(format!("{step} {phase:?} {:?}", weights.to_vec::<f32>()?))
    }

    fn binary_len(&self) -> u64 {
        fs::metadata("/proc/self/exe").unwrap().len()
    }
}

program! {
    async fn client() {
        let spawn = || Trainer::spawn().get_or_create("trainer").detached().max_restarts(1);
        let (trainer, same) = tokio::try_join!(spawn(), spawn()).unwrap();
        assert_eq!(trainer, same);
        println!("step {}", trainer.step().await.unwrap());
        let first = trainer.binary_len().await.unwrap();
        println!("ready");
        if !hear().await.is_empty() {
            println!("grew by {}", trainer.binary_len().await.unwrap() - first);
        }
    }
}

program! {
    async fn deployer() {
        Trainer::spawn().replace("trainer").await.unwrap();
    }
}

program! {
    async fn crasher() {
        let trainer: TrainerHandle = stayput::named("trainer").await.unwrap().unwrap();
        stayput::chaos::Process::of(&trainer).crash().await.unwrap();
    }
}

/// Runs a program from a binary that is a byte longer.
fn run_second_build(cluster: &Cluster, path: &str) -> Process {
    let (mut line, copy) = (program_line(path), cluster.path("second-build"));
    // This process must not have it open for writing while another test forks.
    let script = r#"[ -e "$1" ] || { cp "$0" "$1" && echo >>"$1"; }"#;
    assert!(
        Command::new("sh").args(["-c", script, &line[0]]).arg(&copy).status().unwrap().success()
    );
    line[0] = copy.to_str().unwrap().to_owned();
    Process::start(cluster.command(&["run"]).args(line))
}

fn until_it_waits(cluster: &Cluster, why: &str) {
    let listed = until("it waits", || {
        Some(row(&cluster.list(&["actors"]), "name", "Trainer#0").to_string())
            .filter(|it| it.contains(why))
    });
    assert_has(&listed, "get_or_create");
}

#[test]
fn another_job_replaces_it_and_the_new_build_is_what_a_later_head_restarts() {
    let mut cluster = Cluster::start_at_a_fixed_address(&[]);
    let mut client = cluster.run(&[], "upgrading::client");
    client.line_with("ready");
    run_second_build(&cluster, "upgrading::deployer").succeeds();
    client.send("go on");
    assert_has(&client.succeeds(), "grew by 1");
    until("only the new build is left", || {
        (column(&cluster.list(&["actors"]), "job") == ["2"]).then_some(())
    });

    cluster.ok(&["stop", "--keep"]);
    cluster.head.succeeds();
    cluster.restart_head();
    assert_has(&cluster.run(&[], "upgrading::client").succeeds(), "step 2 ");
    assert_eq!(column(&cluster.list(&["actors"]), "job"), ["2"]);
}

fn delete_binaries(folder: &Path) {
    for entry in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        match entry.ends_with("programs-v1") {
            true => fs::remove_dir_all(entry).unwrap(),
            false if entry.is_dir() => delete_binaries(&entry),
            false => {}
        }
    }
}

#[test]
fn with_its_binary_gone_it_waits_and_the_next_get_or_create_starts_from_its_checkpoint() {
    let mut cluster = Cluster::start_at_a_fixed_address(&[]);
    cluster.run(&[], "upgrading::client").succeeds();
    // With no restart left, one more failure would end it.
    cluster.run(&[], "upgrading::crasher").succeeds();
    assert_has(&cluster.run(&[], "upgrading::client").succeeds(), "step 2 ");
    cluster.ok(&["stop", "--keep"]);
    cluster.head.succeeds();
    delete_binaries(&cluster.state_dir());
    cluster.restart_head();
    until_it_waits(&cluster, "deleted from the head's state_dir");

    let mut waiting = run_second_build(&cluster, "upgrading::crasher");
    assert_has(&waiting.line_with("Trainer#0 waits"), "get_or_create");
    drop(waiting);
    assert_has(&run_second_build(&cluster, "upgrading::client").succeeds(), "step 3 ");
}

/// The archive has the store of a head of release 0.1.0, which was killed while its actor served.
#[test]
fn from_the_store_of_the_last_release_it_waits_and_then_goes_on_with_its_checkpoint() {
    let mut cluster = Cluster::start_at_a_fixed_address(&[]);
    cluster.kill_head();
    fs::remove_dir_all(cluster.store()).unwrap();
    fs::create_dir(cluster.store()).unwrap();
    let mut tar = Command::new("tar");
    let mut tar =
        tar.arg("-xzC").arg(cluster.store()).stdin(std::process::Stdio::piped()).spawn().unwrap();
    tar.stdin.take().unwrap().write_all(include_bytes!("store-0.1.0.tar.gz")).unwrap();
    assert!(tar.wait().unwrap().success());

    for _ in 0..2 {
        cluster.restart_head();
        until_it_waits(&cluster, "another release");
        cluster.kill_head();
    }
    cluster.restart_head();
    for step in [42, 43] {
        let expected = format!("step {step} Steady {{ rate: 0.5 }} [1.0, 2.0, 3.0]");
        assert_has(&cluster.run(&[], "upgrading::client").succeeds(), &expected);
        cluster.run(&[], "upgrading::crasher").succeeds();
    }
}
