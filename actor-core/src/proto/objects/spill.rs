//! Which objects spill when memory is short, and their return on demand.

use std::sync::Arc;

use stayput_gpu_objects::budget::{Freeable, Parked};
use stayput_gpu_objects::{Device, ObjectId, Stored};

use super::{Action, Objects, Origin, Value};

/// An object that is being spilled.
pub struct Victim {
    pub object: ObjectId,
    /// When it was last used.
    pub used: u64,
    pub parked: Parked,
}

impl<E: Clone> Objects<E> {
    /// The coldest objects whose spilling would free `len_bytes`, or as near as it can.
    pub fn victims(&self, device: Device, len_bytes: u64) -> Vec<(Victim, Freeable)> {
        let (mut victims, mut freed_bytes) = (Vec::new(), 0);
        for (used, object) in self.store.coldest() {
            let freeable = match self.store.get(object) {
                _ if matches!(self.origin(object), Some(Origin::Attachment)) => continue,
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
        victims
    }

    /// It counts unless the object has gone, or been used, meanwhile.
    pub fn handle_spilled(&mut self, Victim { object, used, parked }: Victim) {
        self.store.park(object, used, parked);
    }

    /// After a failure the object stays spilled, and the next fetch tries again. So it does if there
    /// was no room for it: only those who wait get this value, and its memory goes with them.
    pub fn handle_restored(&mut self, object: ObjectId, value: Value, is_overdrawn: bool) {
        self.restoring.remove(&object);
        if let (Ok(envelope), Some(Stored::Parked(_)), false) =
            (&value, self.store.get(object), is_overdrawn)
        {
            self.store.insert(object, Stored::Value(envelope.clone()));
        }
        self.answer_all(object, &self.value(object).unwrap_or(value));
    }

    pub(super) fn restore(&mut self, object: ObjectId) {
        if let Some(Stored::Parked(parked)) = self.store.get(object)
            && self.restoring.insert(object)
        {
            self.actions.push_back(Action::Restore(object, parked.clone()));
        }
    }
}
