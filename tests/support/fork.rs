//! A forked child that runs one check.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Gate, until_gone};

unsafe extern "C" {
    fn fork() -> i32;
    safe fn _exit(status: i32) -> !;
}

/// How many sockets a process has, but for tokio's pair for signals, which leads nowhere.
pub fn count_sockets(pid: u32) -> usize {
    let open = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let files = open.filter_map(|link| fs::read_link(link.path()).ok());
    let sockets = files.filter(|file| file.to_string_lossy().starts_with("socket:"));
    BTreeSet::from_iter(sockets).len().saturating_sub(2)
}

#[derive(Serialize, Deserialize)]
pub struct Child {
    pub pid: u32,
}

impl Child {
    /// The child waits at the gate, and then runs `check`.
    pub fn fork(gate: PathBuf, check: impl FnOnce() -> bool) -> Self {
        // SAFETY: the C library's allocator works in a child, and the child never returns from here.
        let pid = u32::try_from(unsafe { fork() }).unwrap();
        if pid == 0 {
            Gate::pass(&gate);
            if catch_unwind(AssertUnwindSafe(check)).unwrap_or(false) {
                let _ = fs::write(gate.join("passed"), "");
            }
            _exit(0);
        }
        Self { pid }
    }

    /// Opens its gate, and waits for its end.
    pub async fn passes(&self, gate: &Gate) -> bool {
        gate.open();
        until_gone(self.pid).await;
        gate.path().join("passed").exists()
    }
}
