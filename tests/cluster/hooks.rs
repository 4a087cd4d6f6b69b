//! `stayput stop` lets actors run their `on_stop` hooks.

use std::fs;
use std::path::Path;
use std::time::Duration;

use rustix::process::Signal;
use stayput::{Gang, named};

use crate::harness::{Cluster, Process, assert_has, hear, until};

/// Only its hook saves its count. That begins by making the file `begun`, and waits for `go`.
struct Saver {
    count: u64,
    folder: String,
}

#[stayput::actor]
impl Saver {
    fn new() -> stayput::Result<Self> {
        let folder = std::env::var("HOME").unwrap();
        Ok(Self { count: stayput::restored()?.unwrap_or(0), folder })
    }

    fn add(&mut self, amount: u64) -> u64 {
        self.count += amount;
        self.count
    }

    /// In the first incarnation it never ends.
    #[stayput(retries = 1)]
    async fn toil(&self) -> u64 {
        println!("toiling");
        if stayput::incarnation() == 0 {
            std::future::pending::<()>().await;
        }
        self.count
    }

    #[stayput(on_stop)]
    async fn save(&mut self) -> stayput::Result<()> {
        let folder = Path::new(&self.folder);
        fs::write(folder.join("begun"), "").unwrap();
        while !folder.join("go").exists() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        stayput::checkpoint(&self.count)
    }
}

program! {
    async fn adder() {
        let spawn = Saver::spawn().get_or_create("kept").detached().max_restarts(1).on_node("a");
        println!("it has {}", spawn.await.unwrap().add(1).await.unwrap());
    }
}

fn add(cluster: &Cluster, flags: &[&str]) -> String {
    let mut driver = cluster.run(flags, "hooks::adder");
    driver.succeeds();
    driver.value_of("it has")
}

fn founded(head_flags: &[&str], job_flags: &[&str]) -> Cluster {
    let mut cluster = Cluster::start_at_a_fixed_address(head_flags);
    cluster.add_node(&["--node-name", "a"]);
    assert_eq!(add(&cluster, job_flags), "1");
    cluster
}

/// Returns once the hook has begun.
fn begin(cluster: &Cluster, args: &[&str]) -> Process {
    let mut stop = cluster.spawn(args);
    stop.line_with("waiting for on_stop hooks");
    until("the hook has begun", || cluster.path("begun").exists().then_some(()));
    stop
}

#[test]
fn a_stop_waits_for_hooks_and_keeps_the_checkpoints_that_they_write() {
    let mut cluster = founded(&[], &[]);
    let mut stop = begin(&cluster, &["stop"]);
    assert_has(&cluster.error(&["stop"]), "--now");
    fs::write(cluster.path("go"), "").unwrap();
    let said = stop.succeeds();
    assert_has(&said, "Saver#0 of job 1");
    assert_has(&said, "picks up its store");
    // Its one restart would not do for both.
    for count in ["2", "3"] {
        cluster.head.succeeds();
        cluster.restart_head();
        cluster.add_node(&["--node-name", "a"]);
        assert_eq!(add(&cluster, &[]), count);
        cluster.ok(&["stop", if count == "2" { "--keep" } else { "--forget" }]);
    }
    assert!(!cluster.store().exists());
}

program! {
    async fn toiler() {
        let kept: SaverHandle = named("kept").await.unwrap().unwrap();
        assert_eq!(kept.toil().await, Ok(1));
    }
}

#[test]
fn a_busy_actor_of_a_stopped_node_runs_its_hook_and_its_call_is_retried() {
    let mut cluster = founded(&[], &[]);
    let mut driver = cluster.run(&[], "hooks::toiler");
    until("it toils", || cluster.ok(&["logs", "kept"]).contains("toiling").then_some(()));
    // The stop goes on without its command.
    drop(begin(&cluster, &["stop", "--node", "a"]));
    assert_has(&cluster.error(&["drain", "--undo", "a"]), "is stopping");
    fs::write(cluster.path("go"), "").unwrap();
    cluster.nodes[0].succeeds();
    assert_eq!(cluster.add_node(&["--node-name", "a"]), "a");
    driver.succeeds();
}

#[test]
fn a_hook_that_runs_out_of_time_is_reported() {
    let mut cluster = founded(&[], &["--stop-timeout-ms", "100"]);
    let error = cluster.error(&["stop", "--node", "a"]);
    assert_has(&error, "Saver#0 of job 1");
    assert_has(&error, "raise stop_timeout_ms");
    cluster.nodes[0].succeeds();
}

#[test]
fn a_stop_with_now_ends_the_wait() {
    let mut cluster = founded(&[], &[]);
    let mut stop = begin(&cluster, &["stop"]);
    cluster.ok(&["stop", "--now"]);
    assert_has(&stop.fails(), "Saver#0 of job 1");
    cluster.head.succeeds();
}

#[test]
fn a_node_that_falls_silent_ends_the_wait() {
    let mut cluster = founded(&["--detection-ms", "3000"], &[]);
    let mut stop = begin(&cluster, &["stop", "--node", "a"]);
    cluster.nodes[0].signal(Signal::STOP);
    assert_has(&stop.fails(), "Saver#0 of job 1: its node a was lost");
}

program! {
    async fn ganger() {
        let gang = Gang::spawn(2, |rank| Saver::spawn().on_node(["a", "head"][rank])).max_restarts(1).await.unwrap();
        for round in 1..=2 {
            assert_eq!(gang.all(|member| member.add(1)).await, Ok(vec![round; 2]));
            println!("round {round} is over");
            hear().await;
        }
        assert_eq!(gang.all(|member| member.add(0)).await, Ok(vec![2; 2]));
    }
}

#[test]
fn a_gang_that_loses_a_node_to_a_stop_runs_all_its_hooks_and_uses_up_no_restart() {
    let mut cluster = Cluster::start(&[]);
    cluster.add_node(&["--node-name", "a"]);
    fs::write(cluster.path("go"), "").unwrap();
    let mut driver = cluster.run(&[], "hooks::ganger");
    for round in 1..=2 {
        driver.line_with(&format!("round {round} is over"));
        cluster.ok(&["stop", "--node", "a"]);
        cluster.add_node(&["--node-name", "a"]);
        driver.send("go on");
    }
    driver.succeeds();
}

#[test]
fn a_hook_that_fails_is_reported() {
    let cluster = founded(&[], &[]);
    fs::create_dir(cluster.path("begun")).unwrap();
    let error = cluster.error(&["stop"]);
    assert_has(&error, "Saver#0 of job 1");
    assert_has(&error, "Is a directory");
}
