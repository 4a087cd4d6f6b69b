//! The script that runs the folder for a GPU machine, with shell scripts in place of its programs.

#[path = "support/skip.rs"]
#[allow(dead_code, reason = "other tests use the rest")]
mod skip;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

const DOCTOR: &str = r#"
    echo 'cuda:0: A stand-in, 1.0 GiB, GPU-0'
    [ $# = 2 ] || printf 'host to host, on one machine  shm 1\nwithin one GPU  cuda-ipc 1\n'"#;
const TESTS: &str = r#"
    case $* in
    --list) printf 'a::%s: test\n' passes fails lacks_one lacks_too; exit ;;
    *fails) exit 101 ;;
    *lacks_one) echo 'test a::lacks_one ... skipped a::lacks_one: it needs 4 GPUs' ;;
    *lacks_too) echo 'skipped: it needs 4 GPUs' ;;
    esac
    echo 'test result: ok. 1 passed'"#;

fn has_tools() -> bool {
    let lacking =
        ["python3", "xz"].map(|tool| Command::new(tool).arg("--version").output().is_err());
    if lacking.contains(&true) {
        skip::skip("it needs python3 and xz");
    }
    !lacking.contains(&true)
}

/// Runs a folder with these programs, and gives its exit code and its summary.
fn run(programs: &[(&str, &str)], args: &str) -> (Option<i32>, String) {
    let [contents, folder] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    for (name, script) in programs {
        let path = contents.path().join(name);
        fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let (archive, run) = (folder.path().join("contents.tar.xz"), folder.path().join("run"));
    let mut tar = Command::new("tar");
    assert!(
        tar.arg("-cJf").arg(archive).arg(".").current_dir(&contents).status().unwrap().success()
    );
    fs::write(&run, include_str!("gpu/run-packed")).unwrap();
    let mut python = Command::new("python3");
    let output = python.arg(run).args(args.split(' ')).env("HF_HUB_CACHE", folder.path()).output();
    let output = output.unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    (output.status.code(), log.rsplit("== summary\n").next().unwrap().to_owned())
}

#[test]
fn a_stage_that_hangs_costs_only_itself() {
    if !has_tools() {
        return;
    }
    let hangs = ("weight_sync", "trap '' TERM; exec sleep 600");
    let (code, summary) = run(&[("stayput", DOCTOR), hangs], "--limit 4 weight_sync doctor");
    let expected = "failed: weight_sync of seeded weights by cuda-ipc: no end within 2 s\n\
        passed: doctor\n\
        skipped 1: the folder was packed without NIXL\n\
        1 passed, 1 failed, 1 skipped\n";
    assert_eq!((code, &*summary), (Some(1), expected));
}

#[test]
fn exact_bytes_by_a_slower_path_are_a_failure() {
    if !has_tools() {
        return;
    }
    for (transport, code) in [("cuda-ipc", 0), ("stream", 1), ("cuda-ipc, stream", 1)] {
        let script = format!("echo 'checked: every byte'; echo 'transport: {transport}'");
        let ended = run(&[("stayput", DOCTOR), ("weight_sync", &script)], "weight_sync");
        assert_eq!(ended.0, Some(code), "{}", ended.1);
    }
}

#[test]
fn each_test_is_counted_and_each_reason_to_skip_is_given() {
    if !has_tools() {
        return;
    }
    let chain = ("kernel_chain", "echo '42, handed over by cuda-ipc'");
    let (code, summary) = run(&[("stayput", DOCTOR), chain, ("gpu", TESTS)], "tests");
    assert!(summary.contains("failed: a::fails: exit code 101\n"), "{summary}");
    assert!(summary.contains("skipped 2: it needs 4 GPUs\n"), "{summary}");
    assert!(code == Some(1) && summary.ends_with("2 passed, 1 failed, 3 skipped\n"), "{summary}");
}

#[test]
fn no_gpu_or_an_unknown_stage_is_an_error() {
    if !has_tools() {
        return;
    }
    let (code, log) = run(&[("stayput", "echo 'cuda: none: no CUDA driver'")], "doctor");
    assert!(code == Some(1) && log.contains("no usable GPU"), "{log}");
    let (code, log) = run(&[], "docter");
    assert!(code == Some(2) && log.contains("no stage 'docter'; there are doctor,"), "{log}");
}
