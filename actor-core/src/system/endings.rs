//! Calls and objects that end early: cancelled, past their deadline, or revoked.
//!
//! An unfinished object fails at once, and is *abandoned*: what its call gives later is dropped.
//!
//! A lease passes on to an object's members and parts as soon as it has them, since they may
//! outlive it.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use stayput_gpu_objects::{Hold, ObjectId, Stored};
use stayput_transports::link::Urgency;
use tokio_util::task::AbortOnDropHandle;

use super::report::Origin;
use super::{Command, System};
use crate::Error;
use crate::protocol::{Ending, Message};
use crate::slot::{Outcome, Slot};

/// How often, and how many times, an ending is tried again while its call has not arrived.
const UNBORN_DELAY: Duration = Duration::from_millis(10);
const UNBORN_TRIES: u32 = 1000;

#[derive(Default)]
pub(super) struct Endings {
    pub abandoned: FxHashSet<ObjectId>,
    /// Unfinished objects whose calls are cancelled when they are freed.
    unneeded: FxHashSet<ObjectId>,
    /// They last as long as their objects are held here.
    timers: FxHashMap<ObjectId, Vec<AbortOnDropHandle<()>>>,
    /// As do these: when each lease began, and its length.
    leases: FxHashMap<ObjectId, Vec<(Instant, Duration)>>,
}

impl Endings {
    /// What is left of an object's lease, if it has one.
    pub fn lease_of(&self, object: ObjectId) -> Option<Ending> {
        let leases = self.leases.get(&object)?.iter();
        leases
            .map(|(start, length)| length.saturating_sub(start.elapsed()))
            .min()
            .map(Ending::Lease)
    }
}

impl System {
    /// The holder's side.
    pub(super) fn send_ending(&mut self, slot: &Arc<Slot>, ending: Ending) {
        self.slots.insert(slot.object, Arc::downgrade(slot));
        self.send(&slot.keeper, Message::End(slot.object, ending), Urgency::Now);
        // The keeper may be too far, or frozen.
        if let (Ending::Deadline(deadline), false) = (ending, slot.keeper.id == self.runtime.me.id)
        {
            self.set_timer(slot.object, deadline, Command::Overdue(slot.object, deadline));
        }
    }

    pub(super) fn fail_overdue(&mut self, object: ObjectId, deadline: Duration) {
        let error = Error::Deadline { object, deadline };
        if let Some(promise) = self.promises.remove(&object) {
            promise.keep(Outcome::failed(error));
        }
    }

    fn set_timer(&mut self, object: ObjectId, delay: Duration, command: Command) {
        let timer = self.later(delay, command);
        let timers = self.endings.timers.entry(object).or_default();
        timers.retain(|timer| !timer.is_finished());
        timers.push(AbortOnDropHandle::new(timer));
    }

    /// This process neither keeps `object` nor waits for it any more.
    pub(super) fn drop_timers(&mut self, object: ObjectId) {
        if !self.endings.timers.is_empty() && !self.is_open(object) {
            self.endings.timers.remove(&object);
            self.endings.leases.remove(&object);
        }
    }

    fn is_open(&self, object: ObjectId) -> bool {
        self.ledger.keeps(object) || self.promises.contains_key(&object)
    }

    /// The keeper's side.
    pub(super) fn take_ending(&mut self, object: ObjectId, ending: Ending) {
        match ending {
            Ending::Deadline(delay) | Ending::Lease(delay) if !delay.is_zero() => {
                if self.ledger.keeps(object) {
                    self.set_timer(object, delay, Command::EndNow { object, ending, tries: 0 });
                    if let Ending::Lease(_) = ending {
                        self.endings
                            .leases
                            .entry(object)
                            .or_default()
                            .push((Instant::now(), delay));
                        self.end_members(self.members_of(object), ending);
                    }
                }
            }
            _ => self.end_now(object, ending, 0),
        }
    }

    fn members_of(&self, object: ObjectId) -> Vec<Hold> {
        match self.store.get(object) {
            Some(Stored::Value(envelope)) => envelope.members(),
            Some(Stored::Parked(parked)) => parked.members(),
            _ => Vec::new(),
        }
    }

    pub(super) fn end_members(&mut self, members: Vec<Hold>, ending: Ending) {
        for member in members {
            let slot = Slot::of(&member, &self.runtime).expect("it was checked when it was kept");
            self.send_ending(&slot, ending);
        }
    }

    pub(super) fn end_now(&mut self, object: ObjectId, ending: Ending, tries: u32) {
        if self.ledger.awaits_birth(object) {
            if tries < UNBORN_TRIES {
                self.later(UNBORN_DELAY, Command::EndNow { object, ending, tries: tries + 1 });
            }
            return;
        }
        let is_unfinished = self.ledger.keeps(object) && self.store.get(object).is_none();
        match ending {
            Ending::Lease(_) if self.ledger.keeps(object) => self.revoke(object, is_unfinished),
            Ending::Cancel { upstream } if is_unfinished => {
                self.abandon(object, Error::Cancelled { object }, upstream)
            }
            Ending::Deadline(deadline) if is_unfinished => {
                self.abandon(object, Error::Deadline { object, deadline }, false)
            }
            Ending::Unneeded if is_unfinished => drop(self.endings.unneeded.insert(object)),
            _ => {}
        }
    }

    /// `object` is about to be freed.
    pub(super) fn cancel_if_unneeded(&mut self, object: ObjectId) {
        let is_marked = !self.endings.unneeded.is_empty() && self.endings.unneeded.remove(&object);
        // A tuple may have other parts that are needed.
        let is_part = || matches!(self.origins.get(&object), Some(Origin::Part(..)));
        if is_marked && self.store.get(object).is_none() && !is_part() {
            self.abandon(object, Error::Cancelled { object }, true);
        }
    }

    fn abandon(&mut self, object: ObjectId, error: Error, upstream: bool) {
        match self.origins.get(&object) {
            Some(&Origin::Part(tuple, _)) if self.store.get(tuple).is_none() => {
                return self.abandon(tuple, error, upstream);
            }
            Some(Origin::Errand(errand)) => errand.cancel(upstream),
            Some(Origin::Call { token, .. }) => {
                self.actors.all.get(token).inspect(|actor| actor.host.cancel(object, upstream));
            }
            _ => {}
        }
        self.fail_early(object, error);
    }

    fn fail_early(&mut self, object: ObjectId, error: Error) {
        if let Some(Origin::Call { caller, .. }) = self.origins.get(&object) {
            self.send_outcome(&caller.clone(), object, &Err(error.clone()), false);
        }
        self.complete(object, Err(error));
        self.endings.abandoned.insert(object);
    }

    fn revoke(&mut self, object: ObjectId, is_unfinished: bool) {
        let error = Error::Revoked { object };
        self.end_members(self.members_of(object), Ending::Lease(Duration::ZERO));
        if let Some(Origin::Errand(errand)) = self.origins.get(&object) {
            errand.forget();
        }
        match is_unfinished {
            true => self.fail_early(object, error),
            false => self.store.insert(object, Stored::Failed(Box::new(error))),
        }
        for holder in self.holders_here(object) {
            self.send(&holder, Message::Revoked(object), Urgency::Now);
        }
    }

    /// A holder's side of that.
    pub(super) fn take_revocation(&mut self, object: ObjectId) {
        if let Some(slot) = self.slots.get(&object).and_then(Weak::upgrade) {
            slot.revoke(Error::Revoked { object });
        }
    }
}
