//! Process 1 of a container inherits every process whose parent has ended, and must reap them.

use std::fs;
use std::time::Duration;

use rustix::process::{Pid, WaitOptions, getpid, waitpid};
use stayput_scheduler::processes;

const PERIOD: Duration = Duration::from_secs(1);

/// It must run on the thread that waits for this process's own children. That reaps each of those at
/// once, so one that has been dead for a period is an orphan.
pub async fn reap() {
    while getpid().is_init() {
        let dead = Vec::from_iter(processes().filter(is_dead));
        tokio::time::sleep(PERIOD).await;
        dead.into_iter().for_each(|pid| _ = waitpid(Some(pid), WaitOptions::NOHANG));
    }
}

fn is_dead(pid: &Pid) -> bool {
    let stat = fs::read(format!("/proc/{}/stat", pid.as_raw_pid())).unwrap_or_default();
    String::from_utf8_lossy(&stat).rsplit_once(") ").is_some_and(|it| it.1.starts_with('Z'))
}
