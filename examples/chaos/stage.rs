//! The cluster, and the actors that no fault is aimed at.

use std::time::Duration;

use stayput::cluster::{LocalNode, this_node};
use stayput::{Result, Spawn};
use tempfile::TempDir;

use crate::cast::{Hoarder, HoarderHandle, Observer, ObserverHandle, Worker, WorkerHandle};
use crate::journal::Journal;
use crate::wires::Wires;

/// The nodes that faults hit. The driver's own is spared, which on a real cluster is `home`.
pub const NODES: [&str; 3] = ["a", "b", "c"];

/// What lasts through all rounds. No fault is aimed at its actors, so they must never die.
pub struct Stage {
    pub detection: Duration,
    pub journal: Journal,
    pub observer: ObserverHandle,
    pub bystander: WorkerHandle,
    pub wires: Option<Wires>,
    pub transport: Option<String>,
    folder: TempDir,
}

fn spawn(
    number: usize,
    journal: &Journal,
    observer: &ObserverHandle,
    transport: &Option<String>,
) -> Spawn<WorkerHandle> {
    Worker::spawn(number, journal, observer).transport(transport.as_deref().unwrap_or("auto"))
}

impl Stage {
    pub async fn set(
        detection: Duration,
        transport: Option<String>,
        wires: Option<Wires>,
    ) -> anyhow::Result<Self> {
        let home = match wires {
            Some(_) => "home".to_owned(),
            None => {
                stayput::chaos::set_detection(detection)?;
                NODES.into_iter().try_for_each(|name| LocalNode::new(name).start().map(drop))?;
                this_node().unwrap_or_default()
            }
        };
        let folder = TempDir::new()?;
        let journal = Journal(folder.path().join("journal"));
        let observer = Observer::spawn(&journal).on_node(&home).await?;
        let bystander = spawn(0, &journal, &observer, &transport).on_node(&home).await?;
        Ok(Self { detection, journal, observer, bystander, wires, transport, folder })
    }

    /// One that spills, on a node that may be lost.
    pub async fn hoarder(&self, limit_bytes: u64) -> Result<HoarderHandle> {
        let spawn = Hoarder::spawn().memory_limit_bytes(limit_bytes).spill_to(&self.folder);
        spawn.memory_wait(self.detection * 40).spread().await
    }

    /// A worker that is always restarted, on whichever node has the fewest.
    pub async fn worker(&self, number: usize) -> Result<WorkerHandle> {
        let spawn = spawn(number, &self.journal, &self.observer, &self.transport);
        spawn.spread().max_restarts(u32::MAX).restart_backoff(Duration::ZERO).await
    }
}
