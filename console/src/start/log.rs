//! The log of a head or a node in the background, and the bounds on all such logs.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf, absolute};
use std::thread;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use rustix::stdio::dup2_stderr;
use stayput_gpu_objects::ProcessId;
use stayput_scheduler::retention::{self, Retention};

use crate::machine::make_folder;

const ENDED: Retention =
    Retention { files: 1000, len_bytes: 256 << 20, age: Duration::from_secs(14 * 24 * 3600) };
/// A longer log replaces its older part, and begins again.
const LIMIT_BYTES: u64 = 8 << 20;
const OLDER_PART: &str = "log.1";
const MEASURE_EVERY: Duration = Duration::from_secs(2);

pub fn create(state_dir: &Path, is_head: bool) -> Result<(PathBuf, File)> {
    let folder = absolute(state_dir.join("logs"))?;
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let role = if is_head { "head" } else { "node" };
    let path = folder.join(format!("{role}-{now}-{:.6}.log", ProcessId::random().to_string()));
    let log = make_folder(&folder).and_then(|()| open(&path));
    Ok((path, log.with_context(|| format!("cannot make a log in {folder:?}; set state_dir"))?))
}

fn open(path: &Path) -> io::Result<File> {
    File::options().append(true).create_new(true).mode(0o600).open(path)
}

/// The user may keep other files in the folder.
fn is_log(name: &str) -> bool {
    let stem = name.strip_suffix(".1").unwrap_or(name).strip_suffix(".log").unwrap_or_default();
    matches!(stem.split('-').collect::<Vec<_>>()[..], ["head" | "node", time, id]
        if time.parse::<u64>().is_ok() && id.len() == 6)
}

/// Starts the thread that looks after the log at `path`, which is this process's standard error.
pub fn tend(path: PathBuf) -> io::Result<()> {
    let tend = move || {
        loop {
            retention::touch(&path);
            path.parent().into_iter().for_each(|folder| ENDED.prune(folder, is_log));
            let pruned_at = Instant::now();
            while pruned_at.elapsed() < retention::PERIOD {
                thread::sleep(MEASURE_EVERY);
                let _ = rotate(&path);
            }
        }
    };
    thread::Builder::new().name("stayput-log".into()).spawn(tend).map(drop)
}

/// It also replaces a log that was deleted, which would grow unseen.
fn rotate(path: &Path) -> io::Result<()> {
    if fs::metadata(path).is_ok_and(|it| it.len() > LIMIT_BYTES) {
        fs::rename(path, path.with_extension(OLDER_PART))?;
    }
    Ok(dup2_stderr(open(path)?)?)
}
