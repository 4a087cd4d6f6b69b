//! What the test binaries share: waiting on conditions, and gates between processes.

#![allow(dead_code, unused_imports, reason = "each test binary uses a part")]

mod fork;
mod mounts;
mod process;
mod skip;

use std::future::IntoFuture;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use stayput::{ActorHandle, ObjectRef, StoreStats};
use tempfile::TempDir;

pub use self::fork::*;
pub use self::mounts::*;
pub use self::process::*;
pub use self::skip::*;

/// How long a test waits before it calls something a hang.
pub const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(2);

/// Waits until `condition` holds.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(POLL).await;
    }
}

/// Awaits something that must not hang.
pub async fn promptly<F: IntoFuture>(future: F) -> F::Output {
    tokio::time::timeout(PATIENCE, future).await.expect("it hangs")
}

pub async fn stats(actor: &impl ActorHandle) -> StoreStats {
    promptly(stayput::store_stats(actor)).await.unwrap()
}

/// The bytes of the tensors that a transport has copied or mapped for an actor.
pub async fn received_by(actor: &impl ActorHandle, transport: &str) -> u64 {
    stats(actor).await.moved.get(transport).map_or(0, |moved| moved.received_bytes)
}

/// The same for the test's own process, by all transports.
pub async fn received_here() -> u64 {
    let stats = stayput::local_store_stats().await.unwrap();
    stats.moved.values().map(|moved| moved.received_bytes).sum()
}

/// Waits for a call to end, and moves no tensor.
pub async fn finished<T>(object: &ObjectRef<T>) {
    promptly(stayput::wait([object.clone()], 1, None)).await;
}

/// Waits until an actor's store meets `condition`.
pub async fn until_stats(actor: &impl ActorHandle, condition: impl Fn(&StoreStats) -> bool) {
    let start = Instant::now();
    loop {
        let stats = stats(actor).await;
        if condition(&stats) {
            return;
        }
        assert!(start.elapsed() < PATIENCE, "the store stayed at {stats:#?}");
        tokio::time::sleep(POLL).await;
    }
}

/// Waits until nothing is left in an actor's store.
pub async fn until_empty(actor: &impl ActorHandle) {
    until_stats(actor, |s| (s.objects, s.views, s.fetches, s.pinned_bytes) == (0, 0, 0, 0)).await;
}

/// Holds an actor inside a method until the test opens it. Pass its [`path`](Self::path).
pub struct Gate(TempDir);

impl Gate {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().to_owned()
    }

    /// Blocks the calling thread until the gate is open or dropped.
    pub fn pass(gate: &Path) {
        let _ = std::fs::write(gate.join("reached"), "");
        while gate.exists() && !gate.join("open").exists() {
            std::thread::sleep(POLL);
        }
    }

    pub async fn until_reached(&self) {
        eventually("the gate is reached", async || self.0.path().join("reached").exists()).await;
    }

    pub fn open(&self) {
        std::fs::write(self.0.path().join("open"), "").unwrap();
    }
}
