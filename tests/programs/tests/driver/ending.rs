//! However the driver ends, no process, socket file or shared memory is left.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;

use crate::program::{DRIVER, Program};
use crate::support::{eventually, is_running, signal};

/// The shared memory and the sockets of a process that have a name in the file system.
fn named_resources(pid: u32) -> Vec<PathBuf> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    let open: Vec<_> = descriptors.filter_map(|fd| fs::read_link(fd.ok()?.path()).ok()).collect();
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    assert!(!maps.contains("/SYSV"), "a System V segment can outlive its processes");
    let mapped = maps.lines().filter_map(|line| line.split_whitespace().nth(5)).map(PathBuf::from);
    let memory = mapped.chain(open.clone()).filter(|path| path.starts_with("/dev/shm"));

    let table = fs::read("/proc/net/unix").unwrap();
    let table = String::from_utf8_lossy(&table);
    let sockets = table.lines().filter_map(|line| {
        let mut fields = line.split_whitespace().skip(6);
        let (inode, path) = (fields.next()?, Path::new(fields.next()?));
        open.contains(&format!("socket:[{inode}]").into()).then(|| path.to_owned())
    });
    memory.chain(sockets).collect()
}

/// A harness that runs in the background of a script ignores SIGINT, which a child would inherit.
#[allow(unsafe_code)]
fn restore_ctrl_c(command: &mut Command) {
    // SAFETY: `signal` is async-signal-safe, and the default action runs no code of ours.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        });
    }
}

/// Ends a driver that has an idle actor, a hung one, an actor's actor and a live object.
async fn end_and_find_nothing_left(end: impl AsyncFnOnce(&mut Program)) -> ExitStatus {
    let home = tempfile::tempdir().unwrap();
    let mut command = Command::new(DRIVER);
    command.envs(["HOME", "TMPDIR", "XDG_RUNTIME_DIR"].map(|name| (name, home.path())));
    restore_ctrl_c(command.current_dir(&home));
    let mut program = Program::start(&mut command);
    let mut pids = vec![program.pid()];
    for command in ["spawn", "child", "spawn"] {
        pids.push(program.ask_pid(command).await);
    }
    assert_eq!(program.ask("hand-off 4000000 1").await, "true");
    program.ask("hang").await;
    let resources: Vec<_> = pids.iter().flat_map(|&pid| named_resources(pid)).collect();

    end(&mut program).await;
    let status = program.end().await.status;
    eventually("every process is gone", async || !pids.iter().any(|&pid| is_running(pid))).await;
    assert!(!resources.iter().any(|path| path.exists()), "{resources:?}");
    assert_eq!(fs::read_dir(&home).unwrap().count(), 0);
    status
}

#[tokio::test]
async fn nothing_is_left_when_main_returns() {
    assert_eq!(end_and_find_nothing_left(async |_| {}).await.code(), Some(0));
}

#[tokio::test]
async fn nothing_is_left_when_the_driver_exits() {
    let status = end_and_find_nothing_left(async |program| program.tell("exit").await).await;
    assert_eq!(status.code(), Some(3));
}

#[tokio::test]
async fn nothing_is_left_when_main_panics() {
    let status = end_and_find_nothing_left(async |program| program.tell("panic").await).await;
    assert_eq!(status.code(), Some(101));
}

#[tokio::test]
async fn nothing_is_left_after_ctrl_c() {
    let ctrl_c = async |program: &mut Program| {
        kill_process_group(Pid::from_raw(program.pid() as i32).unwrap(), Signal::INT).unwrap();
    };
    assert_eq!(end_and_find_nothing_left(ctrl_c).await.signal(), Some(libc::SIGINT));
}

#[tokio::test]
async fn nothing_is_left_after_kill_9() {
    let kill = async |program: &mut Program| signal(program.pid(), Signal::KILL);
    assert_eq!(end_and_find_nothing_left(kill).await.signal(), Some(libc::SIGKILL));
}

#[tokio::test]
async fn slow_hooks_run_to_their_end_when_main_returns_however_their_actors_are_held() {
    let mut program = Program::at(DRIVER);
    program.ask("spawn").await;
    for how in ["dropped", "restartable", "busy", "leaked"] {
        program.ask(&format!("saver 2500 {how}")).await;
    }
    let ended = program.end().await;
    assert_eq!(
        (ended.status.code(), ended.stdout.matches("saved").count()),
        (Some(0), 4),
        "{ended:?}"
    );
}

#[tokio::test]
async fn a_hook_that_is_cut_short_is_reported_and_fails_the_program() {
    let mut program = Program::start(Command::new(DRIVER).env("STAYPUT_STOP_TIMEOUT_MS", "1000"));
    program.ask("spawn").await;
    program.ask("saver 3600000 dropped").await;
    let ended = program.end().await;
    assert_eq!(ended.status.code(), Some(1));
    let is_reported = ["Saver#0 is killed", "stop_timeout_ms"].map(|it| ended.stderr.contains(it));
    assert_eq!(is_reported, [true; 2], "{ended:?}");
}
