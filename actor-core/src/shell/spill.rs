//! Making room: cached copies go first, then cold objects spill. A spilled one comes back on demand.
//!
//! The lane only chooses. The thread that is short of memory does the copying, and one blocking
//! thread the restoring, in the order asked.

use std::sync::{Arc, Weak, mpsc};

use rustc_hash::FxHashMap;
use stayput_gpu_objects::budget::{self, Freeable, Parked};
use stayput_gpu_objects::{Device, ObjectId, Stored, TensorError};

use super::command::Command;
use super::exchange::Exchange;
use super::runtime::Runtime;
use super::slot::Slot;
use super::start::THREAD_NAME;
use crate::Error;
use crate::proto::objects::Victim;

#[derive(Default)]
pub(super) struct Pressure {
    /// The slots that have a value with tensors.
    cached: FxHashMap<ObjectId, Weak<Slot>>,
    turn: Arc<tokio::sync::Mutex<()>>,
}

pub enum Relief {
    Evicted,
    /// There may be none.
    Spill(Vec<(Victim, Freeable)>),
}

/// See [`MemoryOwner::relieve`](stayput_gpu_objects::MemoryOwner::relieve).
pub(super) fn relieve(
    runtime: &Runtime,
    device: Device,
    len_bytes: u64,
    may_spill: bool,
) -> Result<bool, TensorError> {
    if runtime.is_in_turn() || std::thread::current().name() == Some(THREAD_NAME) {
        return Ok(false);
    }
    let (reply, relief) = mpsc::channel();
    runtime.submit(Command::Relieve { device, len_bytes, may_spill, reply });
    let victims = match relief.recv() {
        Ok(Relief::Evicted) => return Ok(true),
        Ok(Relief::Spill(victims)) if !victims.is_empty() => victims,
        _ => return Ok(false),
    };
    for (victim, freeable) in victims {
        let victim = Victim { parked: victim.parked.spill(&freeable)?, ..victim };
        let (done, ended) = mpsc::channel();
        runtime.submit(Command::Spilled(Box::new(victim), done));
        let _ = ended.recv();
    }
    Ok(true)
}

impl Pressure {
    pub fn note_cached(&mut self, object: ObjectId, slot: Weak<Slot>) {
        self.cached.insert(object, slot);
    }

    pub fn note_dropped(&mut self, object: ObjectId) {
        if self.cached.get(&object).is_some_and(|slot| slot.strong_count() == 0) {
            self.cached.remove(&object);
        }
    }

    /// Drops copies that can be fetched again, and all that merely repeat the store. True if that
    /// has freed something.
    pub fn evict(&mut self, exchange: &Exchange, device: Device, len_bytes: u64) -> bool {
        let mut freed_bytes = 0;
        self.cached.retain(|object, slot| {
            let Some(slot) = slot.upgrade() else { return false };
            let Some(Ok(envelope)) = slot.known() else { return true };
            let stored = exchange.objects.store().get(*object);
            if !matches!(stored, Some(Stored::Value(value)) if Arc::ptr_eq(value, &envelope)) {
                let freeable_bytes = Freeable::of(&envelope, device).len_bytes();
                let is_last = exchange.peers.death(slot.keeper.id).is_some();
                if is_last || freeable_bytes == 0 || freed_bytes >= len_bytes {
                    return true;
                }
                freed_bytes += freeable_bytes;
            }
            slot.evict();
            false
        });
        freed_bytes > 0
    }

    pub fn restore(&self, runtime: &Runtime, object: ObjectId, parked: Box<Parked>) {
        let (restorer, turn) = (runtime.clone(), self.turn.clone());
        runtime.spawn(async move {
            let _turn = turn.lock().await;
            let restored = restorer.blocking(move || budget::on_credit(|| parked.restore()));
            let (value, is_overdrawn) = match restored.await {
                Ok((value, is_overdrawn)) => {
                    (value.map(Arc::new).map_err(Error::from), is_overdrawn)
                }
                Err(_) => (Err(Error::Shutdown), false),
            };
            restorer.submit(Command::Restored {
                object,
                value: value.map_err(Box::new),
                is_overdrawn,
            });
        });
    }
}
