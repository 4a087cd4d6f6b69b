//! The settings that each process has for itself, and what a spawn may change of them.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::LibraryPaths;

use super::table;

/// What a process runs with, besides its [`Network`](stayput_transports::Network). A worker gets
/// both from its agent, and reads no variable and no file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessConfig {
    /// The only transport that it fetches with.
    pub transport: Option<String>,
    /// Whether messages stay on QUIC between processes of one host too.
    pub quic_only: bool,
    /// Whether threads poll for a moment before they sleep.
    pub spin: bool,
    /// Host memory for its tensors.
    pub memory_limit_bytes: Option<u64>,
    /// Memory for its tensors on each accelerator.
    pub device_memory_limit_bytes: Option<u64>,
    /// Where its objects spill to.
    pub spill_dir: Option<PathBuf>,
    /// How long an allocation waits for others to let go of memory.
    pub memory_wait: Duration,
    /// How long freed memory stays pooled.
    pub arena_idle: Duration,
    /// How long a transport may take to start, to probe, or to move its next bytes.
    pub stall_timeout: Duration,
    /// How long its actors' `on_stop` hooks and drops may take once its job has ended.
    pub stop_timeout: Duration,
    /// How long it serves on after SIGTERM.
    pub grace: Duration,
    /// Processes share memory only within one domain.
    pub memory_domain: Option<String>,
    /// Where NIXL and NCCL are.
    pub libraries: LibraryPaths,
}

impl Default for ProcessConfig {
    fn default() -> Self {
        Self {
            transport: None,
            quic_only: false,
            spin: true,
            memory_limit_bytes: None,
            device_memory_limit_bytes: None,
            spill_dir: None,
            memory_wait: Duration::from_secs(2),
            arena_idle: Duration::from_secs(10),
            stall_timeout: Duration::from_secs(30),
            stop_timeout: Duration::from_secs(300),
            // Slurm and Kubernetes kill after 30 seconds.
            grace: Duration::from_secs(25),
            memory_domain: None,
            libraries: LibraryPaths::default(),
        }
    }
}

/// A setting that a spawn gives its own worker.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each is the setting of that name")]
pub enum Override {
    Transport(String),
    MemoryLimitBytes(u64),
    DeviceMemoryLimitBytes(u64),
    SpillDir(PathBuf),
    MemoryWait(Duration),
    NetDevices(Vec<String>),
}

impl Override {
    /// The form in which a spawn carries it and the head stores it. The worker's agent reads it
    /// back with [`Config::for_worker`](super::Config::for_worker).
    pub fn into_variable(self) -> (String, String) {
        let (key, text) = match self {
            Self::Transport(name) => ("transport", name),
            Self::MemoryLimitBytes(bytes) => ("memory_limit_bytes", bytes.to_string()),
            Self::DeviceMemoryLimitBytes(bytes) => ("device_memory_limit_bytes", bytes.to_string()),
            Self::SpillDir(folder) => ("spill_dir", folder.to_string_lossy().into_owned()),
            Self::MemoryWait(wait) => {
                ("memory_wait_ms", wait.as_millis().clamp(1, u32::MAX.into()).to_string())
            }
            Self::NetDevices(names) => ("net_devices", names.join(",")),
        };
        (table::find(key).expect("the table has every key above").variable(), text)
    }
}
