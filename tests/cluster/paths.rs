//! The network between hosts: its MTU, the doctor's checks of it, and a head that moves.

use serde_json::Value;

use crate::harness::{Process, assert_has, column, hear};
use crate::hosts::Hosts;

#[derive(Default)]
struct Counter(u32);

#[stayput::actor]
impl Counter {
    fn next(&mut self) -> u32 {
        self.0 += 1;
        self.0
    }
}

#[test]
fn the_doctor_checks_each_node_and_the_path_to_the_next() {
    let hosts = Hosts::start(false, &[]);
    let mut doctor = hosts.command(2, &["doctor", "--cluster", "--json", "--timeout", "600"]);
    let report: Value = serde_json::from_str(&Process::start(&mut doctor).succeeds()).unwrap();
    let [nodes, paths] = ["nodes", "paths"].map(|part| report[part].as_array().unwrap());
    assert_eq!(column(nodes, "name"), ["a", "b", "c"]);
    assert_eq!(column(paths, "to"), ["b", "c", "a"]);
    assert!(nodes.iter().all(|node| node["found"]["dev_shm_free_bytes"].is_u64()), "{report}");
    for path in paths.iter().map(|path| &path["found"]) {
        assert!(
            path["path"] == "stream" && path["bytes_per_second"].as_f64() > Some(0.0),
            "{path}"
        );
    }
}

program! {
    async fn spawns_on_b() {
        println!("spawned: {}", Counter::spawn().on_node("b").await.err().unwrap());
    }
}

#[test]
fn a_switch_that_drops_large_frames_is_named_and_a_spawn_behind_it_fails() {
    let Some(mut hosts) = Hosts::idle() else { return };
    // Left to the kernel, a run of segments would cross the switch as one, whatever its size.
    hosts.shell(0, "ip link set wire gso_max_segs 1");
    hosts.shell(Hosts::SWITCH, "ip link set port2 mtu 1400");
    let _head = hosts.start_head(0, &[]);
    let args = ["start", "--block", "--json", "--address", "10.7.0.1", "--node-name", "b"];
    let mut node = Process::start(hosts.command(1, &args).env("STAYPUT_STALL_TIMEOUT_MS", "300"));
    let mtu: usize = node.value_of("set the MTU to").split(' ').next().unwrap().parse().unwrap();
    assert!((1360..=1404).contains(&mtu), "{mtu}");
    node.joined();
    assert_has(&hosts.run(&[], "paths::spawns_on_b").value_of("spawned:"), "check the MTU");

    hosts.shell(2, "ip link set wire mtu 1200");
    assert_has(&Process::start(&mut hosts.command(2, &args)).fails(), "has an MTU of 1200");
}

program! {
    async fn counts() {
        let counter = Counter::spawn().on_node("c").await.unwrap();
        println!("before: {}", counter.next().await.unwrap());
        hear().await;
        let another = Counter::spawn().on_node("c").await.unwrap();
        println!("after: {} {}", counter.next().await.unwrap(), another.next().await.unwrap());
    }
}

#[test]
fn a_head_comes_back_on_another_host_under_its_name() {
    let Some(mut hosts) = Hosts::idle() else { return };
    let shared = tempfile::tempdir().unwrap();
    let names = shared.path().join("hosts");
    std::fs::write(&names, "10.7.0.1 the-head\n").unwrap();
    hosts.shell(2, &format!("mount --bind {names:?} /etc/hosts"));
    let flags = ["--node-name", "head", "--state-dir", shared.path().to_str().unwrap()];
    let head = hosts.start_head(0, &flags);
    hosts.address = "the-head:7463".into();
    let args = ["start", "--block", "--json", "--address", "the-head", "--node-name", "c"];
    let mut node = Process::start(&mut hosts.command(2, &args));
    node.joined();
    let mut driver = hosts.run(&[], "paths::counts");
    assert_eq!(driver.value_of("before:"), "1");

    let second = [&["start", "--head", "--port", "7463"][..], &flags].concat();
    assert_has(
        &Process::start(&mut hosts.command(1, &second)).fails(),
        "another head has the store",
    );
    drop(head);
    std::fs::write(&names, "10.7.0.2 the-head\n").unwrap();
    let _head = hosts.start_head(1, &flags);
    driver.send("go on");
    assert_eq!(driver.value_of("after:"), "2 1");
    driver.succeeds();
}
