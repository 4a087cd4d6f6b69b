//! Who is given up for silent and who never is, and what becomes of one that comes back.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::fs::{CWD, Mode, OFlags, mkfifoat, open};
use rustix::process::Signal;
use stayput::chaos::{self, crash_node, cut_node, freeze_node};
use stayput::{DeathCause, Error};

use crate::harness::{Cluster, Machine, Process, assert_has, hear, program_line, until};
use crate::support::{eventually, is_running, signal, skip};
use crate::tally::Tally;

/// The shortest that a machine which runs other tests too can be held to.
const DETECTION: [&str; 2] = ["--detection-ms", "1000"];

program! {
    async fn fencer() {
        let actor = Tally::spawn().max_restarts(1).label("side", "far").await.unwrap();
        actor.add(5);
        actor.save().await.unwrap();
        assert_eq!(actor.add(1).await, Ok(6));
        println!("the first is {}", actor.pid().await.unwrap());
        eventually("it has a successor", async || actor.place().await == Ok(("spare".into(), 1))).await;
        println!("succeeded");
        hear().await;
        assert_eq!(actor.add(2).await, Ok(7));
    }
}

#[test]
fn a_frozen_node_is_given_up_and_when_it_wakes_kills_what_it_had() {
    let mut cluster = Cluster::start(&DETECTION);
    cluster.add_node(&["--node-name", "frozen", "--labels", "side=far"]);
    let mut driver = cluster.run(&[], "silence::fencer");
    let first = driver.value_of("the first is").parse().unwrap();
    cluster.add_node(&["--node-name", "spare", "--labels", "side=far"]);

    // Its worker runs on, and would go on answering.
    cluster.nodes[0].signal(Signal::STOP);
    driver.line_with("succeeded");
    assert_has(&cluster.head.line_with("\"frozen\" has left"), "silent");
    assert!(is_running(first));
    cluster.nodes[0].signal(Signal::CONT);
    assert_has(&cluster.nodes[0].line_with("workers were killed"), "detection_ms");
    assert!(!is_running(first));
    until("it has joined anew", || (cluster.list(&["nodes"]).len() == 3).then_some(()));
    driver.succeeds();
}

program! {
    async fn mayfly() {
        signal(std::process::id(), Signal::KILL);
    }
}

#[test]
fn a_member_that_dies_as_it_joins_is_not_waited_for() {
    let mut cluster = Cluster::start(&["--detection-ms", "3600000"]);
    // The node's output is a full pipe, so it gets no further than saying that it has joined.
    mkfifoat(CWD, cluster.path("full"), Mode::RWXU).unwrap();
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let mut pipe = File::from(open(cluster.path("full"), flags, Mode::empty()).unwrap());
    while pipe.write(&[0; 4096]).is_ok() {}
    let start = ["start", "--block", "--json", "--address", &cluster.address, "--node-name", "b"];
    let mut node =
        Process::start(&mut cluster.wrapped(&["sh", "-c", r#"exec "$0" "$@" >full"#], &start));
    cluster.head.line_with("\"b\" has joined");
    node.signal(Signal::KILL);
    cluster.head.line_with("\"b\" has left");

    cluster.run(&[], "silence::mayfly").wait();
    until("its job has ended", || cluster.list(&["jobs"]).is_empty().then_some(()));
    assert_eq!(cluster.list(&["jobs", "--all"]).len(), 1);
}

program! {
    async fn steady() {
        let actor = Tally::spawn().on_node("a").await.unwrap();
        println!("its pid is {}", actor.pid().await.unwrap());
        let mut sum = 0;
        while let Ok(millis) = hear().await.parse() {
            let (start, before) = (Instant::now(), sum);
            while start.elapsed() < Duration::from_millis(millis) || sum == before {
                sum += 1;
                assert_eq!(actor.add(1).await, Ok(sum));
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            println!("called for {millis} ms at {:?}", std::time::UNIX_EPOCH.elapsed().unwrap().as_secs());
        }
        assert_eq!(Tally::spawn().on_node("a").await.unwrap().add(1).await, Ok(1));
    }
}

/// Has the `steady` program make calls for this long, and returns its wall clock's time.
fn call_for(driver: &mut Process, millis: u64) -> i64 {
    driver.send(&millis.to_string());
    let said = format!("called for {millis} ms at");
    driver.value_of(&said).parse().unwrap()
}

fn steady_cluster() -> (Cluster, Process) {
    let mut cluster = Cluster::start(&DETECTION);
    cluster.add_node(&["--node-name", "a"]);
    let mut driver = cluster.run(&[], "silence::steady");
    driver.line_with("its pid is");
    (cluster, driver)
}

#[track_caller]
fn assert_none_is_lost(head: &Process, driver: &mut Process) {
    driver.succeeds();
    assert!(!head.stderr().contains("has left"));
}

#[test]
fn a_head_that_was_paused_gives_nobody_up() {
    let (mut cluster, mut driver) = steady_cluster();
    cluster.head.signal(Signal::STOP);
    driver.line_with("the head is away");
    call_for(&mut driver, 1000);
    cluster.head.signal(Signal::CONT);
    assert_none_is_lost(&cluster.head, &mut driver);
}

#[test]
fn a_driver_that_was_given_up_loses_its_job_and_is_told() {
    let (_cluster, mut driver) = steady_cluster();
    let pid = driver.value_of("its pid is").parse().unwrap();
    driver.signal(Signal::STOP);
    until("its actor is gone", || (!is_running(pid)).then_some(()));
    signal(driver.pid(), Signal::CONT);
    assert_has(&driver.line_with("lost the head"), "detection_ms");
}

fn keep_every_core_busy(seconds: u64) {
    let (cluster, mut driver) = steady_cluster();
    let cores = std::thread::available_parallelism().unwrap().get();
    let spin = |_| Process::start(Command::new("sh").args(["-c", "while :; do :; done"]));
    let spinners: Vec<_> = (0..4 * cores).map(spin).collect();
    (0..seconds).for_each(|second| _ = call_for(&mut driver, 1000 + second));
    drop(spinners);
    assert_none_is_lost(&cluster.head, &mut driver);
}

#[test]
fn nobody_is_given_up_while_every_core_is_busy() {
    keep_every_core_busy(3);
}

#[test]
#[ignore = "it takes a minute"]
fn nobody_is_given_up_while_every_core_is_busy_for_a_minute() {
    keep_every_core_busy(60);
}

/// Adds the seconds in a file to the wall clock of whatever process loads it.
const CLOCK_SHIM: &str = r#"
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE) {
        char text[32] = {0};
        int file = open(getenv("CLOCK_OFFSET_FILE"), O_RDONLY | O_CLOEXEC);
        if (read(file, text, sizeof text - 1) > 0) now->tv_sec += atoll(text);
        close(file);
    }
    return result;
}
"#;

#[test]
fn a_jump_of_the_wall_clock_changes_nothing() {
    const YEAR: i64 = 365 * 24 * 3600;
    let machine = Machine::new();
    let [source, shim, offset] = ["shim.c", "shim.so", "offset"].map(|name| machine.path(name));
    fs::write(&source, CLOCK_SHIM).and(fs::write(&offset, "0")).unwrap();
    let compiled =
        Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&shim, &source]).status();
    let Ok(compiled) = compiled else {
        return skip("there is no C compiler");
    };
    assert!(compiled.success());
    let start = |args: &[&str], more: &[String]| {
        let variables = [("LD_PRELOAD", &shim), ("CLOCK_OFFSET_FILE", &offset)];
        Process::start(machine.command(args).args(more).envs(variables))
    };
    let flags = ["start", "--head", "--block", "--json", "--node-name", "a"];
    let mut head = start(&[&flags[..], &DETECTION].concat(), &[]);
    head.joined();
    let mut driver = start(&["run"], &program_line("silence::steady"));
    let now = call_for(&mut driver, 0);
    for (years, millis) in [(10, 1200), (-20, 1201)] {
        fs::write(&offset, (years * YEAR).to_string()).unwrap();
        assert!((call_for(&mut driver, millis) - now - years * YEAR).abs() < 3600);
    }
    assert_none_is_lost(&head, &mut driver);
}

program! {
    async fn saboteur() {
        let (brief, long) = (Duration::from_millis(100), Duration::from_secs(2));
        let mut actors = Vec::new();
        for node in ["crashed", "frozen", "cut"] {
            let actor = Tally::spawn().on_node(node).await.unwrap();
            chaos::Process::of(&actor).freeze(brief).await.unwrap();
            freeze_node(node, brief).await.and(cut_node(node, brief).await).unwrap();
            // This one is started after those are over.
            drop(Tally::spawn().on_node(node).await.unwrap());
            actors.push((node, actor.pid().await.unwrap(), actor));
        }
        crash_node("crashed").await.unwrap();
        freeze_node("frozen", long).await.and(cut_node("cut", long).await).unwrap();
        for (node, pid, actor) in actors {
            let death = stayput::watch(&actor).await;
            assert!(matches!(&death, Error::Died { cause: DeathCause::NodeLost(lost), .. } if lost == node), "{death}");
            eventually("its node is back", async || Tally::spawn().on_node(node).await.is_ok()).await;
            assert!(!is_running(pid));
        }
        let actor = Tally::spawn().await.unwrap();
        chaos::Process::of(&actor).crash().await.unwrap();
        assert!(matches!(actor.pid().await, Err(Error::Died { cause: DeathCause::Signal(9), .. })));
    }
}

#[test]
fn faults_on_request_work_on_real_nodes() {
    let mut cluster = Cluster::start(&DETECTION);
    for name in ["crashed", "frozen", "cut"] {
        cluster.add_node(&["--node-name", name]);
    }
    cluster.run(&[], "silence::saboteur").succeeds();
}
