//! Asking the stores of this process who holds memory, and to let go of some.

use std::sync::{Weak, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::fork::PerProcess;
use crate::{Device, StorageId, TensorError};

/// How long an error waits for its details.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

static WITNESSES: PerProcess<Mutex<Vec<Weak<dyn Witness>>>> = PerProcess::unmade();

/// The memory that is asked about.
#[derive(Clone, Copy, Debug)]
pub enum Subject {
    /// One allocation.
    Storage(StorageId),
    /// All that is on a device.
    Device(Device),
}

/// Takes a description of each holder.
pub type Testimony = Box<dyn FnOnce(Vec<String>) + Send>;

/// A store that can say who holds memory through it.
pub trait Witness: Send + Sync {
    /// Answers later, or drops `answer`. It must not block.
    fn ask(&self, subject: Subject, answer: Testimony);

    /// Frees about `len_bytes` on a device if it can, and blocks meanwhile. False if it had nothing
    /// to free.
    fn relieve(&self, device: Device, len_bytes: u64, may_spill: bool)
    -> Result<bool, TensorError>;
}

/// Adds a store to those that are asked.
pub fn add_witness(witness: Weak<dyn Witness>) {
    let mut witnesses = WITNESSES.lock();
    witnesses.retain(|witness| witness.strong_count() > 0);
    witnesses.push(witness);
}

fn witnesses() -> Vec<std::sync::Arc<dyn Witness>> {
    WITNESSES.lock().iter().filter_map(Weak::upgrade).collect()
}

pub(crate) fn relieve(
    device: Device,
    len_bytes: u64,
    may_spill: bool,
) -> Result<bool, TensorError> {
    let relieve = |any, witness: &std::sync::Arc<dyn Witness>| {
        Ok(witness.relieve(device, len_bytes, may_spill)? || any)
    };
    witnesses().iter().try_fold(false, relieve)
}

pub(crate) async fn holders_of(storage: StorageId) -> Vec<String> {
    let mut holders = Vec::new();
    for witness in witnesses() {
        let (reply, answer) = oneshot::channel();
        witness.ask(Subject::Storage(storage), Box::new(|holders| drop(reply.send(holders))));
        holders.extend(answer.await.unwrap_or_default());
    }
    holders
}

/// This blocks, briefly: allocation is not async.
pub(crate) fn holders_on(device: Device) -> Vec<String> {
    let (reply, answers) = mpsc::channel();
    for witness in witnesses() {
        let reply = reply.clone();
        witness.ask(Subject::Device(device), Box::new(move |holders| drop(reply.send(holders))));
    }
    drop(reply);
    std::iter::from_fn(|| answers.recv_timeout(ANSWER_TIMEOUT).ok()).flatten().collect()
}
