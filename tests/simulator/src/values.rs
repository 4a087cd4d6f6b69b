//! The values that the program makes, and what it must find when it reads them.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use stayput_actor_core::shell::slot::Slot;
use stayput_actor_core::{Error, Result};
use stayput_gpu_objects::{Envelope, Hold, ObjectId, Tensor};

use crate::kernel::{Env, Kernel};
use crate::promises::Promise;

/// With this, the larger tensors are broadcast.
pub const CHUNK_BYTES: usize = 16;

/// Every value is a pair of these, or one that was split from a pair.
#[derive(Serialize, Deserialize)]
pub struct Part {
    id: u32,
    bytes: Option<Bytes>,
    inner: Option<Hold>,
}

/// A tensor, and the byte that fills it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bytes(u8, Tensor);

/// What a ref stands for.
#[derive(Clone, Copy, Debug)]
pub enum Meaning {
    /// The pair with this number.
    Pair(u32),
    Part(u32),
    Actor,
}

/// What the checks know of the whole run.
#[derive(Default)]
pub struct Facts {
    pub meanings: FxHashMap<ObjectId, Meaning>,
    /// For each pair that a call makes, how often that has run, and how often it may.
    pub runs: Vec<(u32, u32)>,
    /// By supervisor, the latest checkpoint that the head has confirmed.
    pub checkpoints: FxHashMap<stayput_gpu_objects::ProcessId, u64>,
    /// Whether an actor has been given up, since its spawn failed.
    pub has_failed_spawn: bool,
    pub has_replaced: bool,
    pub has_fault: bool,
    /// Whether a fault may have had a process given up while it ran.
    pub has_silence: bool,
    /// Whether anything has been cancelled or revoked.
    pub has_ending: bool,
}

/// What one process's program has.
#[derive(Default)]
pub struct Holdings {
    pub refs: Vec<Arc<Slot>>,
    pub actors: Vec<Arc<Slot>>,
    /// The tensors that it has read.
    pub tensors: Vec<Bytes>,
    /// Those that it has published, and writes to as soon as they are its own again.
    pub buffers: Vec<Tensor>,
    /// How many of its steps have not ended.
    pub steps: usize,
}

impl Bytes {
    fn is_right(&self) -> bool {
        self.1.as_bytes().is_ok_and(|bytes| bytes.iter().all(|&byte| byte == self.0))
    }
}

impl Kernel {
    /// Has a process reuse what it may. No other's tensors may change by that.
    pub fn reuse_buffers(&mut self, process: usize) {
        let own = self.ports[process].holdings.buffers.extract_if(.., |it| it.is_unique());
        if own.map(|mut it| it.make_mut_bytes().expect("it is unique").fill(0xee)).count() > 0 {
            let mut running = self.ports.iter().filter(|port| !port.has_ended);
            let wronged = running.find(|it| !it.holdings.tensors.iter().all(Bytes::is_right));
            let name = wronged.map(|port| port.peer.name.clone());
            self.check(name.is_none(), Promise::RightBytes, || {
                format!("a view of {name:?} changes")
            });
        }
    }
}

impl Env {
    /// A pair of new tensors, of tensors that were read, and of refs that this process has.
    pub fn make_pair(&self, number: u32) -> Envelope {
        let part = |id: u32| {
            let kernel = &mut *self.lock();
            let (rng, holdings) = (&mut kernel.rng, &mut kernel.ports[self.me].holdings);
            let bytes = match rng.u8(..8) {
                0..3 => None,
                3 | 4 if !holdings.tensors.is_empty() => rng.choice(&holdings.tensors).cloned(),
                _ => {
                    let len = if rng.u8(..4) == 0 { 8 * CHUNK_BYTES } else { CHUNK_BYTES };
                    let byte = (id % 200) as u8;
                    let tensor = Tensor::from_slice(&[len], &vec![byte; len]).expect("it is small");
                    // Any other can be spilled.
                    holdings.buffers.extend((rng.u8(..3) > 0).then(|| tensor.clone()));
                    Some(Bytes(byte, tensor))
                }
            };
            // Refs to later values could form a circle, which is never freed.
            let is_earlier = |slot: &&Arc<Slot>| match kernel.facts.meanings[&slot.object] {
                Meaning::Pair(other) => other < number,
                Meaning::Part(other) => other / 2 < number,
                Meaning::Actor => false,
            };
            let inner = rng.choice(&holdings.refs).filter(|it| is_earlier(it) && rng.u8(..4) == 0);
            Part { id, bytes, inner: inner.map(|slot| Hold::new(slot.clone())) }
        };
        Envelope::encode::<_, Error>(&(part(2 * number), part(2 * number + 1))).expect("it encodes")
    }

    /// Checks what a fetch of `slot` has come to, and keeps what is in it.
    pub fn read(&self, slot: &Slot, value: &Result<Arc<Envelope>>) {
        // An input that was made again for a rebuild is an object that the program has never seen.
        let Some(meaning) = self.lock().facts.meanings.get(&slot.object).copied() else { return };
        let parts = match (value, meaning) {
            (Err(error), _) => return self.judge(error),
            (Ok(value), Meaning::Pair(number)) => {
                value.decode().map(|(a, b)| vec![(2 * number, a), (2 * number + 1, b)])
            }
            (Ok(value), Meaning::Part(id)) => value.decode().map(|part| vec![(id, part)]),
            (Ok(_), Meaning::Actor) => unreachable!("a handle is not fetched"),
        };
        self.lock().tally.fetches += 1;
        for (id, Part { id: found, bytes, inner }) in parts.expect("it decodes") {
            let is_right = found == id && bytes.as_ref().is_none_or(Bytes::is_right);
            self.lock()
                .check(is_right, Promise::RightBytes, || format!("part {id} has other bytes"));
            self.port().holdings.tensors.extend(bytes);
            inner.into_iter().for_each(|hold| self.keep(hold));
        }
    }

    pub fn keep(&self, hold: Hold) {
        let (slot, kernel) = (hold.downcast::<Slot>().expect("it is one"), &mut *self.lock());
        let holdings = &mut kernel.ports[self.me].holdings;
        match kernel.facts.meanings[&slot.object] {
            Meaning::Actor => holdings.actors.push(slot),
            Meaning::Pair(_) | Meaning::Part(_) => holdings.refs.push(slot),
        }
    }

    /// Every error must have a cause in this run.
    pub fn judge(&self, error: &Error) {
        let mut kernel = self.lock();
        let Facts { has_fault, has_silence, has_ending, .. } = kernel.facts;
        let (is_explained, promise) = match error {
            Error::Cancelled { .. } | Error::Deadline { .. } | Error::Revoked { .. } => {
                (has_ending, Promise::NoneDiesOfAnother)
            }
            // The nodes may be slow to join.
            Error::Spawn { .. } => (true, Promise::WaitsEnd),
            Error::Died { .. } | Error::Refused { .. } => (has_fault, Promise::NoneDiesOfAnother),
            Error::Unreachable { .. } => (has_fault, Promise::WaitsEnd),
            Error::Lost { .. } | Error::Transfer { .. } => (has_silence, Promise::RightBytes),
            _ => (false, Promise::RightBytes),
        };
        kernel.check(is_explained, promise, || format!("nothing explains this: {error}"));
    }
}
