//! Asking the stores of this process who holds memory, and to let go of some.

use std::sync::{Weak, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::fork::PerProcess;
use crate::{Device, StorageId, TensorError};

/// How long an error waits for its details.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

static MEMORY_OWNERS: PerProcess<Mutex<Vec<Weak<dyn MemoryOwner>>>> = PerProcess::unmade();

/// The memory that is asked about.
#[derive(Clone, Copy, Debug)]
pub enum Subject {
    /// One allocation.
    Storage(StorageId),
    /// All that is on a device.
    Device(Device),
}

/// Takes a description of each holder.
pub type HoldersReply = Box<dyn FnOnce(Vec<String>) + Send>;

/// A store that can say who holds memory through it.
pub trait MemoryOwner: Send + Sync {
    /// Answers later, or drops `answer`. It must not block.
    fn ask(&self, subject: Subject, answer: HoldersReply);

    /// Frees about `len_bytes` on a device if it can, and blocks meanwhile. False if it had nothing
    /// to free.
    fn relieve(&self, device: Device, len_bytes: u64, may_spill: bool)
    -> Result<bool, TensorError>;
}

/// Adds a store to those that are asked.
pub fn add_memory_owner(memory_owner: Weak<dyn MemoryOwner>) {
    let mut memory_owners = MEMORY_OWNERS.lock();
    memory_owners.retain(|memory_owner| memory_owner.strong_count() > 0);
    memory_owners.push(memory_owner);
}

fn memory_owners() -> Vec<std::sync::Arc<dyn MemoryOwner>> {
    MEMORY_OWNERS.lock().iter().filter_map(Weak::upgrade).collect()
}

pub(crate) fn relieve(
    device: Device,
    len_bytes: u64,
    may_spill: bool,
) -> Result<bool, TensorError> {
    let relieve = |any, memory_owner: &std::sync::Arc<dyn MemoryOwner>| {
        Ok(memory_owner.relieve(device, len_bytes, may_spill)? || any)
    };
    memory_owners().iter().try_fold(false, relieve)
}

pub(crate) async fn holders_of(storage: StorageId) -> Vec<String> {
    let mut holders = Vec::new();
    for memory_owner in memory_owners() {
        let (reply, answer) = oneshot::channel();
        memory_owner.ask(Subject::Storage(storage), Box::new(|holders| drop(reply.send(holders))));
        holders.extend(answer.await.unwrap_or_default());
    }
    holders
}

/// This blocks, briefly: allocation is not async.
pub(crate) fn holders_on(device: Device) -> Vec<String> {
    let (reply, answers) = mpsc::channel();
    for memory_owner in memory_owners() {
        let reply = reply.clone();
        memory_owner
            .ask(Subject::Device(device), Box::new(move |holders| drop(reply.send(holders))));
    }
    drop(reply);
    std::iter::from_fn(|| answers.recv_timeout(ANSWER_TIMEOUT).ok()).flatten().collect()
}
