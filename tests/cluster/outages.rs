//! Outages under the detection time, and connections that are reset: neither loses anything.

use std::time::Duration;

use rustix::process::Signal;
use stayput::prelude::*;
use stayput::{DeathCause, Error};

use crate::harness::{Cluster, Process, hear, until};
use crate::hosts::Hosts;
use crate::proxy::Proxy;
use crate::support::is_running;
use crate::tally::Tally;

#[derive(Default)]
struct Worker(u64);

#[stayput::actor]
impl Worker {
    fn make(&self) -> stayput::Result<Tensor> {
        Ok(Tensor::full(&[100_000], 1u8)?)
    }

    fn recite(&self, lines: usize) {
        (1..=lines).for_each(|number| println!("verse {number}"));
    }

    /// The ballast fills QUIC's window, so that no probe gets past it.
    fn step(&mut self, tensor: Tensor, ballast: String) -> stayput::Result<(u64, usize)> {
        self.0 += 1;
        println!("step {}", self.0);
        stayput::checkpoint(&self.0)?;
        Ok((self.0, tensor.len_bytes() + ballast.len()))
    }
}

program! {
    async fn busy() {
        let near = Worker::spawn().on_node("a").await.unwrap();
        let far = Worker::spawn().on_node("b").max_restarts(1).await.unwrap();
        let (mut heard, mut steps) = (tokio::spawn(hear()), 0);
        loop {
            // What it is asked about began after the question.
            let is_asked = heard.is_finished();
            steps += 1;
            let ballast = "x".repeat(200_000);
            let both = (far.step(near.make(), ballast.clone()), near.step(far.make(), ballast));
            assert_eq!((both.0.await, both.1.await), (Ok((steps, 300_000)), Ok((steps, 300_000))));
            if is_asked {
                let word = (&mut heard).await.unwrap();
                if word.is_empty() {
                    break println!("steps in all: {steps}");
                }
                println!("{word} has passed");
                heard = tokio::spawn(hear());
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

fn await_step(driver: &mut Process, after: &str) {
    driver.send(after);
    driver.line_with(&format!("{after} has passed"));
}

/// Each step has run once, and its line has come once.
fn assert_whole(driver: &mut Process) {
    let output = driver.succeeds();
    let steps: u64 = driver.value_of("steps in all:").parse().unwrap();
    for name in ["Worker#0", "Worker#1"] {
        let lines = output.lines().filter(|line| line.contains(name));
        let numbers: Vec<u64> =
            lines.map(|it| it.rsplit(' ').next().unwrap().parse().unwrap()).collect();
        assert_eq!(numbers, Vec::from_iter(1..=steps), "{name}");
    }
}

/// Nodes `a` and `b`, of which the second is behind a proxy.
fn behind_a_proxy(flags: &[&str]) -> (Cluster, Proxy) {
    let mut cluster = Cluster::start(flags);
    let proxy = Proxy::to(&cluster.address);
    cluster.add_node(&["--node-name", "a"]);
    let mut node = cluster.spawn(&[
        "start",
        "--block",
        "--json",
        "--node-name",
        "b",
        "--address",
        &proxy.address,
    ]);
    node.joined();
    cluster.nodes.push(node);
    (cluster, proxy)
}

#[test]
fn a_node_and_a_driver_lose_nothing_to_a_proxy_that_resets_closes_or_restarts() {
    let (cluster, proxy) = behind_a_proxy(&["--detection-ms", "2000"]);
    let mut driver = cluster.run(&["--address", &proxy.address], "outages::busy");
    await_step(&mut driver, "the start");
    for (round, down_ms) in [0, 0, 0, 0, 30, 170, 1800].into_iter().enumerate() {
        proxy.cut(round % 2 == 0, Duration::from_millis(down_ms));
        await_step(&mut driver, &format!("cut {round}"));
    }
    assert_whole(&mut driver);
    assert!(cluster.head.stderr().matches("\"b\" has come back").count() >= 7);
    assert!(
        !cluster.head.stderr().contains("has left") && !cluster.head.stderr().contains("refused")
    );
}

program! {
    async fn diarist() {
        let actor = Worker::spawn().on_node("a").await.unwrap();
        println!("spawned");
        hear().await;
        actor.recite(LINES).await.unwrap();
        println!("recited");
        hear().await;
    }
}

/// More than a pipe holds, so some were read while the head was away.
const LINES: usize = 10_000;

#[test]
fn what_is_printed_while_the_head_is_away_shows_when_it_is_back() {
    let mut cluster = Cluster::start_at_a_fixed_address(&["--detection-ms", "1000"]);
    cluster.add_node(&["--node-name", "a"]);
    let mut driver = cluster.run(&[], "outages::diarist");
    driver.line_with("spawned");
    cluster.kill_head();
    cluster.nodes[0].line_with("the head is away");
    driver.send("go on");
    driver.line_with("recited");
    cluster.restart_head();
    driver.line_with(&format!("verse {LINES}"));
    assert_eq!(driver.succeeds().matches("verse").count(), LINES);
}

program! {
    async fn mourner() {
        let (lost, orphan) = (Tally::spawn().on_node("b").await.unwrap(), Tally::spawn().on_node("a").await.unwrap());
        println!("the orphan is {}", orphan.pid().await.unwrap());
        let death = stayput::watch(&lost).await;
        assert!(matches!(death, Error::Died { cause: DeathCause::NodeLost(_), .. }), "{death}");
        println!("mourned");
        hear().await;
    }
}

#[test]
fn a_node_or_a_driver_that_is_killed_is_known_at_once() {
    let (mut cluster, proxy) = behind_a_proxy(&["--detection-ms", "3600000"]);
    let mut driver = cluster.run(&["--address", &proxy.address], "outages::mourner");
    let orphan = driver.value_of("the orphan is").parse().unwrap();
    cluster.nodes[1].signal(Signal::KILL);
    driver.line_with("mourned");
    driver.signal(Signal::KILL);
    until("its actor has ended", || (!is_running(orphan)).then_some(()));
}

/// With the default detection time. The driver is on the last host, and the head on the first.
fn pull_cables(hosts_in_turn: impl Iterator<Item = usize>) {
    let hosts = Hosts::start(false, &[("STAYPUT_DETECTION_MS", "5000")]);
    if !hosts.has_network() {
        return;
    }
    let mut driver = hosts.run(&[], "outages::busy");
    await_step(&mut driver, "the start");
    for (round, host) in hosts_in_turn.enumerate() {
        // Each begins at another moment of the heartbeat.
        hosts.pull_cable(
            host,
            Duration::from_millis(round as u64 * 37),
            Duration::from_millis(4500),
        );
        await_step(&mut driver, &format!("cut {round}"));
    }
    assert_whole(&mut driver);
    assert!(!hosts.head().stderr().contains("has left"));
}

#[test]
fn a_cable_that_is_out_for_nine_tenths_of_the_detection_time_loses_nothing() {
    pull_cables([0].into_iter());
}

#[test]
#[ignore = "it takes two minutes"]
fn no_cable_loses_anything_at_any_moment_of_the_heartbeat() {
    pull_cables((0..15).map(|round| round % 3));
}
