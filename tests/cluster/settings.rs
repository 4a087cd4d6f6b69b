//! Every setting reaches a driver and its workers, whichever way it is given.

use std::process::Command;

use serde_json::{Value, json};
use stayput_scheduler::config::Config;

use crate::harness::{Cluster, Machine, Process, assert_has, program_line};

/// Whom a setting that is given to a driver reaches, once that has joined a cluster.
#[derive(Clone, Copy, PartialEq)]
enum Reaches {
    Job,
    Driver,
}

/// Each setting of a process: a value that is not the default, and where and how it shows.
/// A path that starts with `@` is in the machine's folder.
fn samples() -> Vec<(&'static str, &'static str, &'static str, Value, Reaches)> {
    use Reaches::*;
    let seconds = |secs: u64| json!({"secs": secs, "nanos": 0});
    vec![
        ("transport", "stream", "/0/transport", json!("stream"), Job),
        ("link", "quic", "/0/quic_only", json!(true), Job),
        ("spin", "false", "/0/spin", json!(false), Job),
        ("memory_limit_bytes", "70000000", "/0/memory_limit_bytes", json!(70_000_000), Job),
        ("device_memory_limit_bytes", "80", "/0/device_memory_limit_bytes", json!(80), Job),
        ("spill_dir", "@spill", "/0/spill_dir", json!("@spill"), Job),
        ("memory_wait_ms", "3000", "/0/memory_wait", seconds(3), Job),
        ("arena_idle_ms", "4000", "/0/arena_idle", seconds(4), Job),
        ("stall_timeout_ms", "50000", "/0/stall_timeout", seconds(50), Job),
        ("stop_timeout_ms", "7000", "/0/stop_timeout", seconds(7), Job),
        ("grace_ms", "8000", "/0/grace", seconds(8), Job),
        ("net_devices", "lo", "/1/net_devices", json!({"Only": ["lo"]}), Job),
        ("nixl_library", "@nixl", "/0/libraries/nixl", json!("@nixl"), Job),
        ("nccl_library", "@nccl", "/0/libraries/nccl", json!("@nccl"), Job),
        ("encrypt", "false", "/1/encrypt", json!(false), Driver),
        ("ports", "23000-23999", "/1/ports", json!({"start": 23000, "end": 23999}), Driver),
        ("memory_domain", "apart", "/0/memory_domain", json!("apart"), Driver),
    ]
}

fn own_settings() -> String {
    serde_json::to_string(&stayput_actor_core::internal::settings().unwrap()).unwrap()
}

#[derive(Default)]
struct Reporter;

#[stayput::actor]
impl Reporter {
    fn settings(&self) -> String {
        own_settings()
    }
}

#[stayput::task]
fn settings_of_task() -> String {
    own_settings()
}

program! {
    async fn report() {
        println!("driver: {}", own_settings());
        println!("actor: {}", Reporter::spawn().await.unwrap().settings().await.unwrap());
        println!("task: {}", settings_of_task::call().await.unwrap());
        let chosen = Reporter::spawn()
            .transport("shm")
            .memory_limit_bytes(90_000_000)
            .device_memory_limit_bytes(91)
            .spill_to("/elsewhere")
            .memory_wait(std::time::Duration::from_secs(2))
            .net_devices(["all"])
            .env("STAYPUT_SPIN", "true")
            .env("STAYPUT_NCCL_LIBRARY", "");
        println!("chosen: {}", chosen.await.unwrap().settings().await.unwrap());
    }
}

#[derive(Clone, Copy, Debug)]
enum Source {
    File,
    Variable,
    Flag,
}

fn locate(machine: &Machine, text: &str) -> String {
    let Some(name) = text.strip_prefix('@') else { return text.to_owned() };
    std::fs::create_dir_all(machine.path(name)).unwrap();
    machine.path(name).to_str().unwrap().to_owned()
}

/// Gives a command of `stayput`, or a program, these settings.
fn give(command: &mut Command, machine: &Machine, source: Source, settings: &[(&str, &str)]) {
    let mut lines = String::new();
    command.env_remove("STAYPUT_GRACE_MS");
    for (key, text) in settings.iter().filter(|(_, text)| !text.is_empty()) {
        let text = locate(machine, text);
        match source {
            Source::File => lines += &format!("{key} = {text:?}\n"),
            Source::Variable => _ = command.env(format!("STAYPUT_{}", key.to_uppercase()), text),
            Source::Flag => _ = command.args([format!("--{}", key.replace('_', "-")), text]),
        }
    }
    std::fs::write(machine.path("settings.toml"), lines).unwrap();
    command.env("STAYPUT_CONFIG", machine.path("settings.toml"));
}

/// Starts [`report`]. Flags need a command, which starts a head too if no address is given.
/// Otherwise the driver must read the settings itself.
fn start(machine: &Machine, source: Source, settings: &[(&str, &str)]) -> Process {
    let is_alone = settings.contains(&("address", ""));
    let mut run = machine.command(if is_alone { &["start", "--head"] } else { &["run"] });
    give(&mut run, machine, source, settings);
    let [program, args @ ..] = program_line("settings::report");
    if let Source::Flag = source {
        return Process::start(run.args(["--", &program]).args(args));
    }
    let variables = run.get_envs().filter_map(|(name, value)| Some((name, value?)));
    Process::start(Command::new(program).args(args).env_clear().envs(variables))
}

fn reported(job: &mut Process, process: &str) -> Value {
    serde_json::from_str(&job.value_of(&format!("{process}: "))).unwrap()
}

fn all_given() -> Vec<(&'static str, &'static str)> {
    samples().into_iter().map(|(key, text, ..)| (key, text)).collect()
}

#[track_caller]
fn check(machine: &Machine, found: &Value, has_it: impl Fn(Reaches) -> bool, what: &str) {
    for (key, _, place, value, reaches) in samples() {
        let value = value.as_str().map_or(value.clone(), |text| json!(locate(machine, text)));
        let is_there = found.pointer(place).unwrap() == &value;
        assert_eq!(is_there, has_it(reaches), "{key} at {what}: {found}");
    }
}

#[test]
fn the_samples_cover_every_setting_of_a_process() {
    let of_others = "config host advertise address port secret_file state_dir namespace node_name \
        cpus memory_bytes resources labels accelerators dashboard detection_ms head_timeout_ms store";
    let mut keys = Vec::from_iter(Config::settings().iter().map(|setting| setting.key));
    keys.retain(|key| !of_others.split(' ').any(|other| other == *key));
    assert_eq!(keys, Vec::from_iter(all_given().into_iter().map(|(key, _)| key)));
}

#[test]
fn a_drivers_settings_reach_it_and_its_workers_alone_and_in_a_cluster() {
    let cluster = Cluster::start(&[]);
    for source in [Source::File, Source::Variable, Source::Flag] {
        for (machine, address) in [(&Machine::new(), ""), (&*cluster, cluster.address.as_str())] {
            let settings = [all_given(), vec![("address", address)]].concat();
            let mut job = start(machine, source, &settings);
            let what = format!("{source:?}, address {address:?}");
            check(machine, &reported(&mut job, "driver"), |_| true, &what);
            for worker in ["actor", "task"] {
                let has_it = |reaches| address.is_empty() || reaches == Reaches::Job;
                check(machine, &reported(&mut job, worker), has_it, &format!("{worker}, {what}"));
            }
            let chosen = reported(&mut job, "chosen");
            for (place, value) in [
                ("/0/transport", json!("shm")),
                ("/0/memory_limit_bytes", json!(90_000_000)),
                ("/0/device_memory_limit_bytes", json!(91)),
                ("/0/spill_dir", json!("/elsewhere")),
                ("/0/memory_wait/secs", json!(2)),
                ("/1/net_devices", json!("All")),
                ("/0/spin", json!(true)),
                ("/0/libraries/nccl", Value::Null),
                ("/0/quic_only", json!(true)),
            ] {
                assert_eq!(chosen.pointer(place), Some(&value), "{place}, {what}");
            }
            job.succeeds();
        }
    }
}

#[test]
fn a_nodes_settings_reach_its_workers_and_its_paths_win_over_the_drivers() {
    for source in [Source::File, Source::Variable, Source::Flag] {
        let machine = Machine::new();
        let mut head = machine.command(&["start", "--head", "--block", "--json"]);
        give(&mut head, &machine, source, &all_given());
        let mut head = Process::start(&mut head);
        let address = head.joined()["address"].as_str().unwrap().to_owned();
        let settings = [("address", address.as_str()), ("nccl_library", "@another")];
        let mut job = start(&machine, Source::Variable, &settings);
        check(&machine, &reported(&mut job, "actor"), |_| true, &format!("{source:?}"));
        job.succeeds();
    }
}

#[test]
fn a_network_device_that_the_machine_lacks_is_an_error() {
    let (cluster, lacking) = (Cluster::start(&[]), ("net_devices", "lo,wire9"));
    for source in [Source::File, Source::Variable, Source::Flag] {
        for (machine, address) in [(&Machine::new(), ""), (&*cluster, cluster.address.as_str())] {
            let mut job = start(machine, source, &[lacking, ("address", address)]);
            assert!(!job.wait().success());
            assert_has(&job.stderr(), "net_devices names");
            assert_has(&job.stderr(), "wire9");
        }
    }
    let node = ["start", "--block", "--address", &cluster.address, "--net-devices", "wire9"];
    assert_has(&cluster.error(&node), r#"net_devices names "wire9""#);
}
