//! Workers that leave a live node: off a drained one, or by the kernel's out-of-memory killer.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use stayput::{DeathCause, Error};

use crate::harness::{Cluster, Machine, Process, assert_has, hear};
use crate::support::{eventually, signal, skip, skip_on_this_machine};
use crate::tally::Tally;

program! {
    async fn mover() {
        let movable = Tally::spawn().max_restarts(1).label("side", "far").await.unwrap();
        let pinned = Tally::spawn().max_restarts(1).on_node("old").await.unwrap();
        let plain = Tally::spawn().on_node("old").await.unwrap();
        movable.add(5);
        movable.save().await.unwrap();
        println!("placed");
        hear().await;
        eventually("it has moved", async || movable.place().await.unwrap() == ("new".into(), 1)).await;
        assert_eq!(movable.add(1).await, Ok(6));
        for stays in [pinned, plain] {
            assert_eq!(stays.place().await, Ok(("old".into(), 0)));
        }
        // A move is no restart.
        stayput::chaos::Process::of(&movable).crash().await.unwrap();
        assert_eq!(movable.place().await, Ok(("new".into(), 2)));
    }
}

#[test]
fn a_drained_nodes_restartable_actors_move_once_there_is_room() {
    let mut cluster = Cluster::start(&[]);
    cluster.add_node(&["--node-name", "old", "--labels", "side=far"]);
    let mut driver = cluster.run(&[], "departures::mover");
    driver.line_with("placed");
    cluster.ok(&["drain", "old"]);
    driver.send("go on");
    cluster.add_node(&["--node-name", "new", "--labels", "side=far"]);
    driver.succeeds();
}

#[derive(Default)]
struct Glutton(Vec<Vec<u8>>);

#[stayput::actor]
impl Glutton {
    /// With a file, it does what the kernel would: it counts a kill there, and is killed.
    fn eat(&mut self, counter: Option<PathBuf>) {
        eprintln!("eating");
        if let Some(counter) = counter {
            fs::write(counter, "oom_kill 1\n").unwrap();
            signal(std::process::id(), Signal::KILL);
        }
        self.0.extend((0..64).map(|_| vec![1; 16 << 20]));
    }
}

program! {
    async fn feeder() {
        let counter = Some(hear().await).filter(|line| !line.is_empty()).map(PathBuf::from);
        let (glutton, other) = (Glutton::spawn().await.unwrap(), Tally::spawn().await.unwrap());
        let error = glutton.eat(counter).await.unwrap_err();
        assert!(matches!(&error, Error::Died { cause: DeathCause::OutOfMemory, .. }), "{error}");
        assert_has(&error.to_string(), "eating");
        signal(other.pid().await.unwrap(), Signal::KILL);
        let error = stayput::watch(&other).await;
        assert!(matches!(&error, Error::Died { cause: DeathCause::Signal(9), .. }), "{error}");
    }
}

/// Runs `feeder` on a head that `launcher` starts, after `script`.
fn feed(launcher: &[&str], script: &str, counter: &str) {
    let machine = Machine::new();
    let plain = machine.command(&["start", "--head", "--block", "--json"]);
    let mut command = Command::new("env");
    command.args(launcher).args(["sh", "-c", &format!(r#"{script} && exec "$@""#), "sh"]);
    command.arg(plain.get_program()).args(plain.get_args()).env_clear();
    command.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let mut head = Process::start(&mut command);
    head.joined();
    let mut driver = machine.run(&[], "departures::feeder");
    driver.send(counter);
    driver.succeeds();
    head.signal(Signal::TERM);
    head.succeeds();
}

#[test]
fn a_kill_that_the_cgroup_has_counted_is_told_from_another() {
    let unshare = ["unshare", "--map-root-user", "--mount"];
    // An empty folder hides the real one, in this namespace alone.
    let script =
        "mount -t tmpfs tmpfs /sys/fs/cgroup && echo oom_kill 0 >/sys/fs/cgroup/memory.events";
    let can = Command::new("env").args(unshare).args(["sh", "-c", script]).output();
    if !can.is_ok_and(|output| output.status.success()) {
        return skip("no mount namespace can be made");
    }
    feed(&unshare, script, "/sys/fs/cgroup/memory.events");
}

#[test]
fn the_kernels_out_of_memory_killer_is_told_from_another_kill() {
    let Some(parent) = std::env::var_os("STAYPUT_TEST_CGROUP") else {
        return skip_on_this_machine(
            "STAYPUT_TEST_CGROUP names no memory cgroup in which this test may make one",
        );
    };
    let group = Path::new(&parent).join(format!("stayput-test-{}", std::process::id()));
    fs::create_dir(&group).unwrap();
    let set = |file: &str, value: &str| fs::write(group.join(file), value);
    set("memory.max", "400M").or_else(|_| set("memory.limit_in_bytes", "400M")).unwrap();
    // A machine with no swap may lack these.
    let _ = set("memory.swap.max", "0").or_else(|_| set("memory.swappiness", "0"));
    let fed =
        std::panic::catch_unwind(|| feed(&[], &format!("echo $$ >{group:?}/cgroup.procs"), ""));
    crate::harness::until("the cgroup is empty", || fs::remove_dir(&group).ok());
    fed.unwrap();
}
