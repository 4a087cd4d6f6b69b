//! Jobs' binaries, kept in a folder under the hash of their contents.
//!
//! A file gets its name only once its hash has been checked, so a name never stands for other bytes.
//! It is checked again if anything else has written to it, which its [stamp](Program::stamp) shows.
//! The folder is only a cache: anything in it may be deleted while no job runs.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::StartError;
use crate::retention::{self, Retention};

/// The layout's version is in the folder's name.
const FOLDER: &str = "programs-v1";
const LIMIT_BYTES: u64 = 8 << 30;
const CHUNK_BYTES: usize = 1 << 20;
const UNUSED: Retention =
    Retention { files: 20, len_bytes: LIMIT_BYTES, age: Duration::from_secs(7 * 24 * 3600) };

/// Names a binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Program {
    hash: [u8; 32],
    len_bytes: u64,
}

impl Program {
    pub(crate) fn of(path: &Path) -> io::Result<Self> {
        let (mut file, mut chunk) = (File::open(path)?, vec![0; CHUNK_BYTES]);
        let (mut hash, mut len_bytes) = (Context::new(&SHA256), 0);
        while let read @ 1.. = file.read(&mut chunk)? {
            hash.update(&chunk[..read]);
            len_bytes += read as u64;
        }
        Ok(Self { hash: finish(hash), len_bytes })
    }

    /// Now, but for the part of a second, which comes from the hash. It is the time of a file that is
    /// known to be right.
    fn stamp(&self) -> SystemTime {
        let micros =
            u32::from_le_bytes(*self.hash.first_chunk().expect("it is longer")) % 1_000_000;
        let now = UNIX_EPOCH.elapsed().unwrap_or_default();
        UNIX_EPOCH + Duration::new(now.as_secs(), micros * 1000)
    }

    pub(crate) fn len_bytes(&self) -> u64 {
        self.len_bytes
    }
}

fn finish(hash: Context) -> [u8; 32] {
    hash.finish().as_ref().try_into().expect("it has 32 bytes")
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.hash.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

#[derive(Clone)]
pub(crate) struct Programs(PathBuf);

/// Deletes a file that was not finished.
struct Partial(PathBuf);

impl Drop for Partial {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Programs {
    pub fn open(parent: &Path) -> Result<Self, StartError> {
        let made = std::path::absolute(parent.join(FOLDER)).and_then(|folder| {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder).map(|()| folder)
        });
        made.map(Self)
            .map_err(|cause| format!("cannot use {parent:?}: {cause}; set state_dir").into())
    }

    /// The program's file, if it is here and right.
    pub async fn find(&self, program: &Program) -> Option<PathBuf> {
        let (programs, program) = (self.clone(), *program);
        match self.check(&program, false) {
            None => spawn_blocking(move || programs.check(&program, true)).await.ok()?,
            found => found,
        }
    }

    /// The same, at once unless it `may_read` the whole file. It marks the file as in use.
    fn check(&self, program: &Program, may_read: bool) -> Option<PathBuf> {
        let path = self.0.join(program.to_string());
        let (file, stamp) = (File::open(&path).ok()?, program.stamp());
        let part = |time: SystemTime| Some(time.duration_since(UNIX_EPOCH).ok()?.subsec_nanos());
        let metadata = file.metadata().ok()?;
        let is_right = metadata.len() == program.len_bytes
            && (part(metadata.modified().ok()?) == part(stamp)
                || (may_read && Program::of(&path).ok()? == *program));
        is_right.then(|| {
            let _ = file.set_modified(stamp);
            path
        })
    }

    /// Reads a program from `source` and keeps it. Cancel safe.
    pub async fn store(
        &self,
        program: &Program,
        source: &mut (impl AsyncRead + Unpin),
        stall_timeout: Duration,
    ) -> io::Result<PathBuf> {
        if program.len_bytes > LIMIT_BYTES {
            return Err(io::Error::other(format!("the binary is over {LIMIT_BYTES} bytes")));
        }
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let partial = Partial(self.0.join(format!("{}.partial", ProcessId::random())));
        let mut options = tokio::fs::OpenOptions::new();
        let mut file = options.write(true).create_new(true).mode(0o700).open(&partial.0).await?;
        let (mut hash, mut chunk, mut left) =
            (Context::new(&SHA256), vec![0; CHUNK_BYTES], program.len_bytes);
        while left > 0 {
            let chunk = &mut chunk[..left.min(CHUNK_BYTES as u64) as usize];
            let stalled = |_| {
                let why = "not a megabyte of it came within stall_timeout_ms; something on the way may \
                           drop large packets, so check the MTU";
                io::Error::new(io::ErrorKind::TimedOut, why)
            };
            timeout(stall_timeout, source.read_exact(chunk)).await.map_err(stalled)??;
            hash.update(chunk);
            file.write_all(chunk).await?;
            left -= chunk.len() as u64;
        }
        file.flush().await?;
        file.sync_data().await?;
        // This closes it, since a file that is open for writing cannot be run.
        let _ = file.into_std().await.set_modified(program.stamp());
        if finish(hash) != program.hash {
            return Err(io::Error::other("the binary does not have its hash"));
        }
        let path = self.0.join(program.to_string());
        fs::rename(&partial.0, &path)?;
        Ok(path)
    }

    /// Keeps the folder within its bounds from now on, but for the binaries that are `in_use`.
    pub async fn keep_pruned(self, in_use: impl Fn() -> Vec<Program>) {
        loop {
            let (programs, in_use) = (self.clone(), in_use());
            let prune = move || {
                in_use.iter().for_each(|program| drop(programs.check(program, true)));
                UNUSED.prune(&programs.0, |_| true);
            };
            let _ = spawn_blocking(prune).await;
            sleep(retention::PERIOD).await;
        }
    }
}
