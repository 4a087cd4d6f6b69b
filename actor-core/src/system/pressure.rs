//! Making room: cached copies go first, then cold objects spill. A spilled one comes back on demand.
//!
//! The lane only chooses. The thread that is short of memory does the copying, and one blocking
//! thread the restoring, in the order asked.

use std::sync::{Arc, Weak, mpsc};

use rustc_hash::{FxHashMap, FxHashSet};
use stayput_gpu_objects::budget::{self, Freeable, Parked};
use stayput_gpu_objects::{Device, Envelope, ObjectId, Stored, TensorError};

use super::report::Origin;
use super::start::THREAD_NAME;
use super::{Command, System};
use crate::runtime::Runtime;
use crate::slot::Slot;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Pressure {
    /// The slots that have a value with tensors.
    pub cached: FxHashMap<ObjectId, Weak<Slot>>,
    restoring: FxHashSet<ObjectId>,
    turn: Arc<tokio::sync::Mutex<()>>,
}

pub(crate) enum Relief {
    Evicted,
    /// There may be none.
    Spill(Vec<(Victim, Freeable)>),
}

pub(crate) struct Victim {
    pub object: ObjectId,
    /// When it was last used.
    pub used: u64,
    pub parked: Parked,
}

impl Runtime {
    /// See [`Witness::relieve`](stayput_gpu_objects::Witness::relieve).
    pub fn relieve(
        &self,
        device: Device,
        len_bytes: u64,
        may_spill: bool,
    ) -> Result<bool, TensorError> {
        if self.is_in_turn() || std::thread::current().name() == Some(THREAD_NAME) {
            return Ok(false);
        }
        let (reply, relief) = mpsc::channel();
        self.submit(Command::Relieve { device, len_bytes, may_spill, reply });
        let victims = match relief.recv() {
            Ok(Relief::Evicted) => return Ok(true),
            Ok(Relief::Spill(victims)) if !victims.is_empty() => victims,
            _ => return Ok(false),
        };
        for (victim, freeable) in victims {
            let victim = Victim { parked: victim.parked.spill(&freeable)?, ..victim };
            let (done, ended) = mpsc::channel();
            self.submit(Command::Spilled(Box::new(victim), done));
            let _ = ended.recv();
        }
        Ok(true)
    }
}

impl System {
    pub(super) fn relieve(&mut self, device: Device, len_bytes: u64, may_spill: bool) -> Relief {
        if self.evict(device, len_bytes) {
            return Relief::Evicted;
        }
        let (mut victims, mut freed_bytes) = (Vec::new(), 0);
        for (used, object) in if may_spill { self.store.coldest() } else { Vec::new() } {
            let freeable = match self.store.get(object) {
                // Its receiver may have been told where it lies.
                _ if matches!(self.origins.get(&object), Some(Origin::Parcel)) => continue,
                Some(Stored::Value(envelope)) if Arc::strong_count(envelope) == 1 => {
                    Freeable::of(envelope, device)
                }
                Some(Stored::Parked(parked)) => parked.freeable(device),
                _ => continue,
            };
            let parked = match self.store.get(object) {
                _ if freeable.len_bytes() == 0 => continue,
                Some(Stored::Value(envelope)) => Parked::of(envelope),
                Some(Stored::Parked(parked)) => Parked::clone(parked),
                _ => continue,
            };
            freed_bytes += freeable.len_bytes();
            victims.push((Victim { object, used, parked }, freeable));
            if freed_bytes >= len_bytes {
                break;
            }
        }
        Relief::Spill(victims)
    }

    /// Drops copies that can be fetched again, and all that merely repeat the store. True if that
    /// has freed something.
    fn evict(&mut self, device: Device, len_bytes: u64) -> bool {
        let mut freed_bytes = 0;
        self.pressure.cached.retain(|object, slot| {
            let Some(slot) = slot.upgrade() else { return false };
            let Some(Ok(envelope)) = slot.known() else { return true };
            let stored = self.store.get(*object);
            if !matches!(stored, Some(Stored::Value(value)) if Arc::ptr_eq(value, &envelope)) {
                let freeable_bytes = Freeable::of(&envelope, device).len_bytes();
                let is_last = self.peers.death(slot.keeper.id).is_some();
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

    /// Starts bringing an object back, if it is spilled. Its waiters are woken then.
    pub(super) fn restore(&mut self, object: ObjectId) {
        let Some(Stored::Parked(parked)) = self.store.get(object) else { return };
        if !self.pressure.restoring.insert(object) {
            return;
        }
        let (parked, runtime, turn) =
            (parked.clone(), self.runtime.clone(), self.pressure.turn.clone());
        tokio::spawn(async move {
            let _turn = turn.lock().await;
            let restore = move || budget::on_credit(|| parked.restore());
            let (value, is_overdrawn) = match tokio::task::spawn_blocking(restore).await {
                Ok((value, is_overdrawn)) => {
                    (value.map(Arc::new).map_err(Error::from), is_overdrawn)
                }
                Err(_) => (Err(Error::Shutdown), false),
            };
            runtime.submit(Command::Restored { object, value, is_overdrawn });
        });
    }

    /// After a failure the object stays spilled, and the next fetch tries again. So it does if there
    /// was no room for it: only those who wait get this value, and its memory goes with them.
    pub(super) fn take_restored(
        &mut self,
        object: ObjectId,
        value: Result<Arc<Envelope>>,
        is_overdrawn: bool,
    ) {
        self.pressure.restoring.remove(&object);
        if let (Ok(envelope), Some(Stored::Parked(_)), false) =
            (&value, self.store.get(object), is_overdrawn)
        {
            self.store.insert(object, Stored::Value(envelope.clone()));
        }
        self.wake_all(object, &self.value_of(object).unwrap_or(value));
    }
}
