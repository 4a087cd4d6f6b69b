//! Logs and cached binaries stay within their bounds.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::harness::{Machine, assert_has, until};

const DAY: u64 = 24 * 60;

/// Makes a sparse file that was last used this many minutes ago.
fn leave(folder: &Path, name: &str, len_bytes: u64, minutes: u64) -> PathBuf {
    fs::create_dir_all(folder).unwrap();
    let file = File::create(folder.join(name)).unwrap();
    file.set_len(len_bytes).unwrap();
    file.set_modified(SystemTime::now() - Duration::from_secs(60 * minutes)).unwrap();
    folder.join(name)
}

#[test]
fn old_logs_and_binaries_go_though_no_job_comes() {
    let machine = Machine::new();
    let [logs, head, node] =
        ["logs", "head/programs-v1", "node/programs-v1"].map(|name| machine.state_dir().join(name));
    let mut kept = vec![
        leave(&logs, "node-1-aaaaaa.log", 10, 13 * DAY),
        // Another machine's, which runs.
        leave(&logs, "node-2-bbbbbb.log", 1 << 30, 1),
        leave(&logs, "node-notes.log", 10, 900 * DAY),
        leave(&head, "a", 3 << 30, 20),
    ];
    kept.extend((0..20).map(|n| leave(&node, &format!("{n}"), 10, 20 + n)));
    let gone = [
        leave(&logs, "head-3-cccccc.log", 10, 15 * DAY),
        leave(&logs, "head-3-cccccc.log.1", 10, 16 * DAY),
        leave(&head, "b", 6 << 30, 30),
        leave(&head, "c.partial", 10, 8 * DAY),
        leave(&node, "20", 10, 50),
    ];
    machine.ok(&["start", "--head"]);
    until("they are deleted", || gone.iter().all(|path| !path.exists()).then_some(()));
    assert_eq!(kept.iter().find(|path| !path.exists()), None);
}

#[test]
fn a_long_log_begins_again_and_keeps_its_older_part() {
    let machine = Machine::new();
    let head = machine.json(&["start", "--head"]);
    let log = Path::new(head["log_file"].as_str().unwrap());
    File::options().append(true).open(log).unwrap().write_all(&vec![b'\n'; 8 << 20]).unwrap();
    let older = until("it is moved", || fs::read_to_string(log.with_extension("log.1")).ok());
    assert_has(older.trim(), "has joined");

    let address = head["address"].as_str().unwrap();
    let newer = until("the head writes to the new one", || {
        machine.ok(&["start", "--address", address]);
        fs::read_to_string(log).ok().filter(|text| text.contains("has joined"))
    });
    assert!(newer.len() < 1 << 20);
}
