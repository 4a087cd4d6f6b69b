//! `stayput doctor`, with no driver, with the test doubles and with libraries that are broken.

#[path = "support/mod.rs"]
mod support;

use std::os::unix::fs::symlink;
use std::process::{Command, Output};

use serde_json::Value;
use stayput::{Device, Error};

use crate::support::{RDMA_CARD, after_mounts, skip, skip_on_this_machine};

type Settings<'a> = &'a [(&'a str, &'a str)];

const CUDA: (&str, &str) = ("cuda", "libcuda.so.1");
const NCCL: (&str, &str) = ("nccl", "libnccl.so.2");
const FLAG: &str = "`--net-devices all`";
const NO_GPUS: (&str, &str) = ("CUDA_VISIBLE_DEVICES", "");

/// A folder of libraries, which is also the home of the user.
struct Machine(tempfile::TempDir);

impl Machine {
    fn new(doubles: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (double, file) in doubles {
            let name = format!("libstayput_{double}_double.so");
            let built = std::env::current_exe().unwrap().with_file_name(name);
            symlink(built.canonicalize().unwrap(), folder.path().join(file)).unwrap();
        }
        Self(folder)
    }

    fn command(&self, args: &[&str], settings: Settings) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_stayput"));
        command.arg("doctor").args(args).env_clear().env("STAYPUT_NIXL_LIBRARY", "/no/nixl.so");
        command.env("HOME", self.0.path()).env("LD_LIBRARY_PATH", self.0.path());
        command.envs(settings.iter().copied());
        command
    }

    fn doctor(&self, args: &[&str], settings: Settings) -> Output {
        self.command(args, settings).output().unwrap()
    }

    fn text(&self, args: &[&str], settings: Settings) -> String {
        let output = self.doctor(args, settings);
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn json(&self, settings: Settings) -> Value {
        serde_json::from_str(&self.text(&["--json"], settings)).unwrap()
    }
}

/// Each pair with its path, or with what it has instead.
fn paths(report: &Value) -> Vec<String> {
    let describe = |row: &Value| {
        let instead = if row["failed"].is_string() { "failed" } else { "skipped" };
        let path = row["found"]["path"].as_str().unwrap_or(instead);
        format!("{} {path}", row["pair"].as_str().unwrap())
    };
    report["pairs"].as_array().unwrap().iter().map(describe).collect()
}

/// The lines about CUDA, on the double.
fn cuda(settings: Settings) -> Vec<String> {
    let text = Machine::new(&[CUDA]).text(&["--no-transfers"], settings);
    text.lines().filter(|line| line.starts_with("cuda:")).map(str::to_owned).collect()
}

fn ids(settings: Settings) -> Vec<String> {
    cuda(settings)[1..].iter().map(|line| line.rsplit(", ").next().unwrap().to_owned()).collect()
}

#[test]
fn gpus_are_known_by_uuid_and_chosen_by_index_or_uuid() {
    let (all, lines) = (ids(&[]), cuda(&[]));
    assert_eq!(lines[0], "cuda: a driver for CUDA 13.0");
    assert!(lines[2].starts_with("cuda:1: Stayput test double, 8.0 GiB, GPU-"));
    assert_ne!(all[0], all[1]);
    assert_eq!(ids(&[("CUDA_VISIBLE_DEVICES", "1,0")]), [all[1].clone(), all[0].clone()]);
    assert_eq!(ids(&[("CUDA_VISIBLE_DEVICES", &all[1])]), all[1..]);
}

#[test]
fn an_old_driver_or_an_empty_visibility_variable_means_no_gpus_and_says_so() {
    let old = "cuda: none: the driver is for CUDA 11.8; upgrade it to 12.0 or later";
    assert_eq!(cuda(&[("STAYPUT_DOUBLE_DRIVER_VERSION", "11080")]), [old]);
    let hidden = r#"cuda: none: CUDA_VISIBLE_DEVICES is "", which names no GPU of this machine"#;
    assert_eq!(cuda(&[NO_GPUS]), [hidden]);
}

#[test]
fn a_fall_to_tcp_is_called_out_with_its_reason() {
    let text = Machine::new(&[]).text(&[], &[NO_GPUS]);
    let row = |title| text.split_once(title).unwrap().1.trim_start().lines().collect::<Vec<_>>();
    let (near, far) =
        (row("host to host, on one machine"), row("host to host, as between machines"));
    assert!(near[0].starts_with("shm") && near[1].ends_with("the best there is"), "{text}");
    assert!(far[0].starts_with("stream") && far[1].contains("memory domain"), "{text}");
    assert_eq!(far[2], "    warning: the bytes go over TCP");
    assert!(text.contains("\nnixl: none: ") && text.contains("still stay on this"), "{text}");
}

#[test]
fn every_kind_of_pair_gets_its_path_on_two_gpus() {
    let report = Machine::new(&[CUDA, NCCL]).json(&[("STAYPUT_NET_DEVICES", "lo")]);
    assert!(report["advice"].is_null(), "{report}");
    assert!(report["accelerators"][0]["collectives"]["version"]["found"].is_string(), "{report}");
    let expected = [
        "host shm",
        "host_apart stream",
        "one_gpu cuda-ipc",
        "two_gpus cuda-ipc",
        "gpus_apart stream",
        "group_apart nccl",
        "broadcast nccl",
    ];
    assert_eq!(paths(&report), expected, "{report}");
    for row in report["pairs"].as_array().unwrap() {
        assert!(row["found"]["bytes_per_second"].as_f64().unwrap() > 0.0, "{row}");
        assert_eq!(row["warning"].is_string(), row["found"]["path"] == "stream", "{row}");
    }
}

#[test]
fn with_no_network_named_a_group_between_machines_streams_and_the_flag_is_given_once() {
    let output = Machine::new(&[CUDA, NCCL]).doctor(&["--json"], &[]);
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(paths(&report)[5..], ["group_apart stream", "broadcast nccl"], "{report}");
    let advice = report["advice"].as_str().unwrap();
    assert!(advice.contains("nccl would be faster") && advice.contains(FLAG), "{advice}");
    assert!(!String::from_utf8_lossy(&output.stderr).contains(FLAG), "{output:?}");
}

#[test]
fn too_little_shared_memory_for_nccl_is_called_out() {
    let machine = Machine::new(&[CUDA, NCCL]);
    for (size, is_short) in [("64m", true), ("1g", false)] {
        let mount = format!("mount -t tmpfs -o size={size} none /dev/shm");
        let doctor = machine.command(&["--no-transfers"], &[]);
        let Some(mut doctor) = after_mounts(&mount, &doctor) else { return };
        let text = String::from_utf8(doctor.output().unwrap().stdout).unwrap();
        let warning = "\nwarning: /dev/shm has 67 MB free, and nccl needs 140 MB";
        assert!(
            text.contains("\nnccl: 2.") && text.contains("warning: /dev") == is_short,
            "{text}"
        );
        assert_eq!(text.contains(warning), is_short, "{text}");
    }
}

#[test]
fn a_failed_row_is_reported_and_the_others_go_on() {
    // Half of a tensor fits on the one GPU.
    let settings = [("STAYPUT_DOUBLE_DEVICES", "1"), ("STAYPUT_DOUBLE_MEMORY_BYTES", "33554432")];
    let output = Machine::new(&[CUDA]).doctor(&["--json"], &settings);
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let expected = ["host_apart stream", "one_gpu failed", "two_gpus skipped", "gpus_apart failed"];
    assert_eq!(paths(&report)[1..5], expected, "{report}");
    assert!(report["pairs"][2]["failed"].as_str().unwrap().contains("memory"), "{report}");
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_library_that_hangs_or_crashes_costs_one_line() {
    let machine = Machine::new(&[CUDA]);
    // Loading it waits for a writer that never comes.
    let pipe = machine.0.path().join("hangs.so");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    let settings =
        [("STAYPUT_NCCL_LIBRARY", pipe.to_str().unwrap()), ("STAYPUT_DOUBLE_DEVICES", "aborts")];
    let output = machine.doctor(&["--no-transfers", "--timeout=5"], &settings);
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("\ncuda: FAILED: the check ended with signal: 6"), "{text}");
    assert!(text.contains("\nnccl: FAILED: the check hung"), "{text}");
    assert!(text.contains("\nnixl: none: "), "{text}");
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn the_users_settings_count_but_no_cluster_is_joined() {
    let machine = Machine::new(&[]);
    let head = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (file, address) = (machine.0.path().join("a.toml"), head.local_addr().unwrap().to_string());
    std::fs::write(&file, format!("address = '{address}'\ntransport = 'stream'")).unwrap();
    let file = ("STAYPUT_CONFIG", file.to_str().unwrap());
    let report = machine.json(&[NO_GPUS, file, ("STAYPUT_ADDRESS", &address)]);
    assert_eq!(paths(&report), ["host stream", "host_apart stream"]);
    assert_eq!(report["pairs"][0]["found"]["reason"], "forced");
}

fn nixl_library() -> Option<String> {
    let library = support::nixl_status().ok().and(std::env::var("STAYPUT_NIXL_LIBRARY").ok());
    if library.is_none() {
        assert!(!cfg!(feature = "nixl") || std::env::var_os("CI").is_none(), "CI must have NIXL");
        skip("it needs NIXL; use tests/run");
    }
    library
}

#[test]
fn nixl_is_shown_with_its_versions_and_with_having_only_tcp() {
    let Some(library) = nixl_library() else { return };
    let settings = [NO_GPUS, ("STAYPUT_NIXL_LIBRARY", &library), ("STAYPUT_NET_DEVICES", "lo")];
    let report = Machine::new(&[]).json(&settings);
    assert!(report["nixl"]["found"]["ucx_version"].as_str().unwrap().starts_with("1."), "{report}");
    assert_eq!(paths(&report), ["host shm", "host_apart stream"]);

    let report =
        Machine::new(&[]).json(&[&settings[..], &[("STAYPUT_TRANSPORT", "nixl")]].concat());
    assert_eq!(paths(&report), ["host nixl", "host_apart nixl"]);
    assert!(report["pairs"][1]["warning"].as_str().unwrap().contains("only TCP"), "{report}");
}

#[test]
fn an_rdma_card_that_waits_for_the_users_word_is_called_out() {
    let (Some(library), machine) = (nixl_library(), Machine::new(&[])) else { return };
    let settings = [NO_GPUS, ("STAYPUT_NIXL_LIBRARY", &library)];
    let doctor = machine.command(&["--no-transfers"], &settings);
    let Some(mut doctor) = after_mounts(RDMA_CARD, &doctor) else { return };
    let text = String::from_utf8(doctor.output().unwrap().stdout).unwrap();
    assert!(text.contains("RDMA on card0:1\nadvice: between hosts nixl over RDMA"), "{text}");
    assert!(text.contains(FLAG), "{text}");
}

#[test]
fn a_bad_option_is_named() {
    for (args, fault) in
        [(&["--jsno"][..], "no option \"--jsno\""), (&["--timeout", "0"], "1 to 3600")]
    {
        let output = Machine::new(&[]).doctor(args, &[]);
        assert!(String::from_utf8_lossy(&output.stderr).contains(fault), "{output:?}");
        assert_eq!(output.status.code(), Some(2));
    }
}

#[derive(Default)]
struct Plain;

#[stayput::actor]
impl Plain {
    fn device(&self) -> String {
        Device::current().to_string()
    }
}

#[stayput::test]
async fn with_no_driver_there_are_no_gpus_and_host_programs_run() {
    if !Device::discover("cuda").is_err_and(|error| error.to_string().contains("no CUDA driver")) {
        return skip_on_this_machine("this machine has a CUDA driver");
    }
    let text = Machine::new(&[]).text(&["--no-transfers"], &[]);
    assert!(text.contains("\ncuda: none: no CUDA driver"), "{text}");
    let error = Plain::spawn().gpus(1.0).await.unwrap_err();
    assert!(
        matches!(&error, Error::Spawn { cause, .. } if cause.contains("no CUDA driver")),
        "{error}"
    );
    assert_eq!(Plain::spawn().await.unwrap().device().await.unwrap(), "cpu");
}
