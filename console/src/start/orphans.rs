//! Process 1 of a container inherits every process whose parent has ended, and must reap them.

use std::fs;
use std::time::Duration;

use rustix::process::{Pid, WaitOptions, getpid, waitpid};

const PERIOD: Duration = Duration::from_secs(1);

/// It must run on the thread that waits for this process's own children. That reaps each of those at
/// once, so one that has been dead for a period is an orphan.
pub async fn reap() {
    while getpid().is_init() {
        let dead = Vec::from_iter(dead_processes());
        tokio::time::sleep(PERIOD).await;
        dead.into_iter().for_each(|pid| _ = waitpid(Some(pid), WaitOptions::NOHANG));
    }
}

fn dead_processes() -> impl Iterator<Item = Pid> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.starts_with('Z').then_some(pid)
    })
}
