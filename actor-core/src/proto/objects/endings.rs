//! Objects that end early: cancelled, past their deadline, or revoked.

use rustc_hash::{FxHashMap, FxHashSet};
use stayput_gpu_objects::{Hold, ObjectId, Stored};

use super::{Action, Objects, Origin};
use crate::Error;
use crate::proto::message::Ending;
use crate::proto::timers::Time;

#[derive(Default)]
pub(super) struct Endings {
    abandoned: FxHashSet<ObjectId>,
    /// Unfinished objects whose calls are cancelled when they are freed.
    unneeded: FxHashSet<ObjectId>,
    /// Unfinished objects that have a deadline. Each is held here, so that this outlasts its refs.
    timed: FxHashSet<ObjectId>,
    /// When each object is to be revoked.
    expiries: FxHashMap<ObjectId, Time>,
    /// Those that are due, and have overtaken their object's call.
    early: FxHashMap<ObjectId, Vec<Ending>>,
}

impl Endings {
    pub fn is_idle(&self) -> bool {
        self.early.is_empty()
    }

    pub fn expiry(&self, object: ObjectId) -> Option<Time> {
        self.expiries.get(&object).copied()
    }

    pub fn take_abandoned(&mut self, object: ObjectId) -> bool {
        !self.abandoned.is_empty() && self.abandoned.remove(&object)
    }

    pub fn retain_early(&mut self, is_awaited: impl Fn(ObjectId) -> bool) {
        self.early.retain(|&object, _| is_awaited(object));
    }
}

impl<E: Clone> Objects<E> {
    /// Whether its holders have been told that it has failed, while its call goes on.
    pub fn is_abandoned(&self, object: ObjectId) -> bool {
        !self.endings.abandoned.is_empty() && self.endings.abandoned.contains(&object)
    }

    /// A holder asks for an ending.
    pub fn handle_ending(&mut self, object: ObjectId, ending: Ending, now: Time) {
        match ending {
            _ if !self.ledger.keeps(object) => {}
            Ending::Expiry(delay) if !delay.is_zero() => {
                self.expire_at(object, now.saturating_add(delay))
            }
            Ending::Deadline(delay) if !delay.is_zero() => {
                let is_running =
                    self.store.get(object).is_none() && !self.ledger.awaits_birth(object);
                if is_running
                    && !self.endings.unneeded.contains(&object)
                    && self.endings.timed.insert(object)
                {
                    self.ledger.handle_own_hold(object);
                }
                self.actions.push_back(Action::SetTimer(now.saturating_add(delay), object, ending))
            }
            _ => self.handle_due(object, ending),
        }
    }

    /// An ending's time has come.
    pub fn handle_due(&mut self, object: ObjectId, ending: Ending) {
        if let Ending::Expiry(_) = ending {
            self.endings.expiries.remove(&object);
        }
        if self.ledger.awaits_birth(object) {
            return self.endings.early.entry(object).or_default().push(ending);
        }
        let is_unfinished = self.ledger.keeps(object) && self.store.get(object).is_none();
        match ending {
            Ending::Expiry(_) if self.ledger.keeps(object) => self.revoke(object, is_unfinished),
            Ending::Cancel { upstream } if is_unfinished => {
                self.abandon(object, Error::Cancelled { object }, upstream)
            }
            Ending::Deadline(deadline) if is_unfinished => {
                self.abandon(object, Error::Deadline { object, deadline }, false)
            }
            Ending::Unneeded if is_unfinished => {
                self.endings.unneeded.insert(object);
                self.release_timed(object);
            }
            _ => {}
        }
    }

    /// The call that makes `object` has been taken, and can now be ended.
    #[inline]
    pub fn handle_arrival(&mut self, object: ObjectId) {
        if !self.endings.early.is_empty() {
            let early = self.endings.early.remove(&object).unwrap_or_default();
            early.into_iter().for_each(|ending| self.handle_due(object, ending));
        }
    }

    #[inline]
    pub(super) fn release_timed(&mut self, object: ObjectId) {
        if !self.endings.timed.is_empty() && self.endings.timed.remove(&object) {
            self.ledger.handle_drop(object);
        }
    }

    pub(super) fn expire_at(&mut self, object: ObjectId, at: Time) {
        let earliest = self.endings.expiries.entry(object).or_insert(at);
        *earliest = at.min(*earliest);
        self.actions.push_back(Action::SetTimer(at, object, Ending::Expiry(Time::ZERO)));
        self.actions.push_back(Action::Expire(self.members(object), at));
    }

    /// `object` is about to be freed.
    pub(super) fn end_freed(&mut self, object: ObjectId) {
        let is_marked = !self.endings.unneeded.is_empty() && self.endings.unneeded.remove(&object);
        // A tuple may have other parts that are needed.
        let is_part = || matches!(self.origin(object), Some(Origin::Part(..)));
        if is_marked && self.store.get(object).is_none() && !is_part() {
            self.abandon(object, Error::Cancelled { object }, true);
        }
        if !self.endings.expiries.is_empty() {
            self.endings.expiries.remove(&object);
        }
    }

    fn members(&self, object: ObjectId) -> Vec<Hold> {
        match self.store.get(object) {
            Some(Stored::Value(envelope)) => envelope.members(),
            Some(Stored::Parked(parked)) => parked.members(),
            _ => Vec::new(),
        }
    }

    fn abandon(&mut self, object: ObjectId, error: Error, upstream: bool) {
        let cancel = match self.origin(object) {
            Some(&Origin::Part(tuple, _)) if self.store.get(tuple).is_none() => {
                return self.abandon(tuple, error, upstream);
            }
            Some(Origin::ProxyCall(proxy_call)) => {
                Some(Action::CancelProxyCall { proxy_call: proxy_call.clone(), upstream })
            }
            Some(&Origin::Call { token, .. }) => {
                Some(Action::CancelCall { token, call: object, upstream })
            }
            _ => None,
        };
        self.actions.extend(cancel);
        self.fail_early(object, error);
    }

    fn fail_early(&mut self, object: ObjectId, error: Error) {
        if let Some(Origin::Call { caller, .. }) = self.origins.get(&object) {
            self.actions.push_back(Action::Tell(caller.id, object, Err(error.clone()).into()));
        }
        self.handle_value(object, Err(error));
        self.endings.abandoned.insert(object);
    }

    fn revoke(&mut self, object: ObjectId, is_unfinished: bool) {
        let error = Error::Revoked { object };
        self.actions.push_back(Action::Expire(self.members(object), Time::ZERO));
        self.actions.extend(self.proxy_call(object).map(Action::ForgetProxyCall));
        match is_unfinished {
            true => self.fail_early(object, error),
            false => self.store.insert(object, Stored::Failed(Box::new(error))),
        }
        let holders = self.ledger.holders(object).iter();
        self.actions.extend(holders.map(|&holder| Action::TellRevoked(holder, object)));
    }
}
