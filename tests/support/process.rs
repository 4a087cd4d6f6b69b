//! Signalling the processes that a test has started, and reading their state from `/proc`.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use super::eventually;

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// Whether a process exists and is no zombie.
pub fn is_running(pid: u32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"));
    stat.is_ok_and(|stat| !stat.rsplit(") ").next().unwrap().starts_with('Z'))
}

pub async fn until_gone(pid: u32) {
    eventually("the process is gone", async || !is_running(pid)).await;
}

/// Waits until every thread of a process is in `state`.
pub async fn until_all_threads(pid: u32, state: char) {
    let is_in_state = |thread: fs::DirEntry| {
        let stat = fs::read_to_string(thread.path().join("stat"));
        stat.is_ok_and(|stat| stat.contains(&format!(") {state} ")))
    };
    let threads = || fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    eventually(&format!("every thread is {state}"), async || threads().all(is_in_state)).await;
}

/// Stops a process, and waits until that has taken effect.
pub async fn freeze(pid: u32) {
    signal(pid, Signal::STOP);
    until_all_threads(pid, 'T').await;
}

/// A size from a file in the form of `/proc/meminfo`.
pub fn status_bytes(path: &str, field: &str) -> u64 {
    size_bytes(&fs::read_to_string(path).unwrap(), field)
}

pub fn size_bytes(text: &str, field: &str) -> u64 {
    let line = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() * 1024
}
