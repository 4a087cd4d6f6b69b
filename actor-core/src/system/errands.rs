//! The results of this process's errands, as their keeper sees them.

use std::sync::{Arc, Weak};

use stayput_gpu_objects::{Envelope, ObjectId, Stored};
use stayput_transports::link::{Peer, Urgency};

use super::System;
use super::holds::Outgoing;
use super::report::Origin;
use crate::Result;
use crate::protocol::{Message, WireRefs};
use crate::request::Rebuilding;
use crate::slot::Slot;

impl System {
    /// An errand, or the device work before a publication, has ended.
    pub(super) fn take_published(&mut self, object: ObjectId, value: Result<Arc<Envelope>>) {
        let is_small = !value.as_ref().is_ok_and(|envelope| envelope.as_moved().is_some());
        self.complete(object, value);
        if is_small && let Some(Origin::Errand(errand)) = self.origins.get(&object) {
            errand.forget();
            self.share_with_all(object);
        }
    }

    pub(super) fn take_attempt(&mut self, object: ObjectId, attempt: Arc<Slot>) {
        if let Some(Origin::Errand(errand)) = self.origins.get(&object)
            && self.store.get(object).is_none()
        {
            errand.set_attempt(attempt);
            self.share_with_all(object);
        }
    }

    fn share_with_all(&mut self, object: ObjectId) {
        if self.ledger.holders(object) != [self.runtime.me.id] {
            self.holders_here(object).iter().for_each(|holder| self.share(holder, object));
        }
    }

    /// Gives a holder of an errand's result what it needs to do without this process.
    pub(super) fn share(&mut self, holder: &Arc<Peer>, object: ObjectId) {
        let Some(Origin::Errand(errand)) = self.origins.get(&object) else { return };
        if holder.id == self.runtime.me.id {
            return;
        }
        match (errand.attempt(), self.value_of(object)) {
            (Some(attempt), _) => {
                let refs = self.lend(holder, vec![Outgoing::Lent(attempt)]);
                self.send(holder, Message::Spare(object, refs), Urgency::Now);
            }
            (None, Some(value)) => self.send_outcome(holder, object, &value, false),
            (None, None) => {}
        }
    }

    pub(super) fn take_spare(&mut self, from: &Arc<Peer>, object: ObjectId, refs: WireRefs) {
        let spares = self.adopt(from, refs);
        if let Some(slot) = self.slots.get(&object).and_then(Weak::upgrade) {
            spares.into_iter().for_each(|spare| slot.add_spare(spare));
        }
    }

    pub(super) fn rebuild(&mut self, object: ObjectId, lost: ObjectId) -> Rebuilding {
        let target = match self.store.get(object) {
            Some(Stored::Value(envelope)) => envelope.as_moved().map(|(hold, ..)| hold),
            _ => None,
        };
        let target = target.and_then(|hold| Slot::of(hold, &self.runtime).ok());
        let may_succeed = match self.origins.get(&object) {
            _ if target.is_none_or(|target| target.object != lost) => true,
            Some(Origin::Errand(errand)) => {
                errand.rebuild(&self.runtime, object).map(|()| self.store.remove(object)).is_some()
            }
            _ => false,
        };
        if may_succeed { Rebuilding::FetchAgain } else { Rebuilding::Impossible }
    }
}
