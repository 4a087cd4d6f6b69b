//! Calls and their outcomes, as the caller and as the keeper sees them.

use std::sync::{Arc, Weak};

use stayput_gpu_objects::{Envelope, Hold, ObjectId, ProcessId, Stored, Structure};
use stayput_transports::link::{Peer, Urgency};

use super::holds::Outgoing;
use super::report::Origin;
use super::{Command, System};
use crate::argument::Source;
use crate::protocol::{Message, WireArgument, WireOutcome, WireRefs};
use crate::request::RequestId;
use crate::slot::{Outcome, Promise, Slot};
use crate::{Error, Result};

/// Parts to be made from a tuple that is not finished.
pub(super) struct Split {
    first: ObjectId,
    parts: usize,
    _tuple: Arc<Slot>,
}

fn inline(
    body: Vec<u8>,
    structure: Structure,
    slots: impl Iterator<Item = Arc<Slot>>,
) -> Arc<Envelope> {
    Arc::new(Envelope::from_inline(body, structure, slots.map(|slot| Hold::new(slot)).collect()))
}

impl System {
    pub(super) fn send_call(
        &mut self,
        object: ObjectId,
        sources: Vec<Source>,
        promise: Promise,
        message: impl FnOnce(Vec<WireArgument>, WireRefs) -> Message,
    ) {
        let actor = promise.keeper.clone();
        self.ledger.handle_first_hold(object, actor.id);
        if let Err(error) = self.reach(&actor, false) {
            return promise.keep(match error {
                Error::Died { .. } => Outcome::Unheard(Box::new(error)),
                _ => Outcome::failed(error),
            });
        }
        let mut outgoing = Vec::new();
        let wire = |source| match source {
            Source::Value(envelope) => {
                outgoing.extend(self.refs_in(&envelope));
                let body = envelope.as_inline().expect("a large argument is an object").to_vec();
                WireArgument::Inline { body, refs: envelope.holds().len() }
            }
            Source::Object(slot) => {
                outgoing.push(Outgoing::Lent(slot));
                WireArgument::Object
            }
        };
        let arguments = sources.into_iter().map(wire).collect();
        let refs = self.lend(&actor, outgoing);
        self.promises.insert(object, promise);
        self.send(&actor, message(arguments, refs), Urgency::Now);
    }

    pub(super) fn publish(&mut self, object: ObjectId, value: Result<Arc<Envelope>>) {
        self.ledger.handle_first_hold(object, self.runtime.me.id);
        self.ledger.handle_birth(object, self.runtime.me.id);
        match value {
            Ok(envelope) if !envelope.fences().are_done() => {
                let runtime = self.runtime.clone();
                self.runtime.after(envelope.fences().clone(), move |ended| {
                    runtime.submit(Command::Published { object, value: ended.map(|()| envelope) });
                });
            }
            value => self.complete(object, value),
        }
    }

    pub(super) fn subscribe(&mut self, object: ObjectId, mut promise: Promise) {
        let keeper = promise.keeper.clone();
        if let Err(error) = self.reach(&keeper, true) {
            return promise.keep(Outcome::Unheard(Box::new(error)));
        }
        promise.seat = self.promises.remove(&object).and_then(Promise::supersede);
        self.send(&keeper, Message::Subscribe(object), Urgency::Now);
        self.promises.insert(object, promise);
    }

    pub(super) fn take_outcome(
        &mut self,
        from: &Arc<Peer>,
        object: ObjectId,
        outcome: WireOutcome,
        refs: WireRefs,
    ) {
        let slots = self.adopt(from, refs);
        let outcome = match outcome {
            WireOutcome::Inline(body, structure) => {
                Outcome::Here(inline(body, structure, slots.into_iter()))
            }
            WireOutcome::Stored { len_bytes, home } => Outcome::Stored { len_bytes, home },
            WireOutcome::Failed(error) => Outcome::Failed(error),
            WireOutcome::Declined(error) => Outcome::Unheard(error),
        };
        if let Some(promise) = self.promises.remove(&object) {
            promise.keep(outcome);
            self.drop_timers(object);
        } else if let Some(slot) = self.slots.get(&object).and_then(Weak::upgrade) {
            slot.finish(outcome);
        }
    }

    /// Becomes the keeper of a call's result, and takes holds on its arguments.
    pub(super) fn take_arguments(
        &mut self,
        from: &Arc<Peer>,
        sequence: u64,
        arguments: Vec<WireArgument>,
        refs: WireRefs,
    ) -> (ObjectId, Vec<Source>) {
        let object = ObjectId::new(from.id, sequence);
        self.ledger.handle_birth(object, from.id);
        let mut slots = self.adopt(from, refs).into_iter();
        let source = |argument| match argument {
            WireArgument::Inline { body, refs } => {
                // An argument is only ever decoded.
                Source::Value(inline(body, Structure::default(), slots.by_ref().take(refs)))
            }
            WireArgument::Object => {
                Source::Object(slots.next().expect("an object argument has a ref"))
            }
        };
        (object, arguments.into_iter().map(source).collect())
    }

    pub(super) fn take_split(&mut self, tuple: ObjectId, first: ObjectId, parts: usize) {
        for part in (0..parts).map(|part| first.after(part)) {
            self.ledger.handle_birth(part, first.origin());
            self.origins.insert(part, Origin::Part(tuple, self.made_by(tuple).into()));
            if let Some(lease) = self.endings.lease_of(tuple) {
                self.take_ending(part, lease);
            }
        }
        match self.value_of(tuple) {
            Some(value) => self.complete_parts(first, parts, &value),
            None => {
                let split = Split { first, parts, _tuple: self.hold_own(tuple) };
                self.splits.entry(tuple).or_default().push(split);
                self.restore(tuple);
            }
        }
    }

    fn complete_parts(&mut self, first: ObjectId, parts: usize, tuple: &Result<Arc<Envelope>>) {
        if let Some((hold, len_bytes, home)) =
            tuple.as_ref().ok().and_then(|tuple| tuple.as_moved())
        {
            // The parts are held only once the queued split is taken, so these queue behind it.
            let moved = Slot::of(hold, &self.runtime).expect("this process made it");
            for (part, slot) in moved.parts(parts).enumerate() {
                let value = Ok(Arc::new(Envelope::moved(Hold::new(slot), len_bytes, home)));
                self.runtime.submit(Command::Published { object: first.after(part), value });
            }
            return;
        }
        let split = |tuple: Arc<Envelope>| {
            tuple.split(parts).ok_or_else(|| Error::usage("the value is no tuple"))
        };
        let mut values = tuple.clone().and_then(split).map(Vec::into_iter);
        for part in 0..parts {
            let value = match &mut values {
                Ok(values) => Ok(Arc::new(values.next().expect("one for each part"))),
                Err(error) => Err(error.clone()),
            };
            self.complete(first.after(part), value);
        }
    }

    /// How an object of this process's ended; `None` while it is unfinished or spilled.
    pub(super) fn value_of(&self, object: ObjectId) -> Option<Result<Arc<Envelope>>> {
        match self.store.get(object) {
            Some(Stored::Value(envelope)) => Some(Ok(envelope.clone())),
            Some(Stored::Failed(error)) => Some(Err(Error::clone(error))),
            Some(Stored::Parked(_)) => None,
            None if self.ledger.keeps(object) => None,
            Some(Stored::View(_)) | None => Some(Err(self.freed(object))),
        }
    }

    /// Answers a subscriber or a fetch, now or when the object is finished. The wait takes no thread.
    pub(super) fn await_object(
        &mut self,
        object: ObjectId,
        waiter: ProcessId,
        fetch: Option<RequestId>,
    ) {
        if let (None, Some(Stored::Parked(parked))) = (fetch, self.store.get(object)) {
            let outcome =
                WireOutcome::Stored { len_bytes: parked.len_bytes(), home: self.runtime.me.id };
            let Some(peer) = self.peers.live.get(&waiter).cloned() else { return };
            return self.send(
                &peer,
                Message::Finished { object, outcome, refs: None },
                Urgency::Now,
            );
        }
        self.store.touch(object);
        match self.value_of(object) {
            Some(value) => self.wake(object, waiter, fetch, &value),
            None => {
                self.waiters.insert((object, waiter, fetch));
                self.restore(object);
            }
        }
    }

    /// Keeps a finished object if anyone still holds it, and tells all who wait for it.
    pub(super) fn complete(&mut self, object: ObjectId, value: Result<Arc<Envelope>>) {
        if !self.endings.abandoned.is_empty() && self.endings.abandoned.remove(&object) {
            return;
        }
        if let (Some(lease), Ok(envelope)) = (self.endings.lease_of(object), &value) {
            self.end_members(envelope.members(), lease);
        }
        self.wake_all(object, &value);
        if self.ledger.keeps(object) {
            self.store.insert(
                object,
                value.map_or_else(|error| Stored::Failed(Box::new(error)), Stored::Value),
            );
        }
    }

    pub(super) fn wake_all(&mut self, object: ObjectId, value: &Result<Arc<Envelope>>) {
        let first = (object, ProcessId::from_bits(0), None);
        while let Some(&waiter) =
            self.waiters.range(first..).next().filter(|waiter| waiter.0 == object)
        {
            self.waiters.remove(&waiter);
            self.wake(object, waiter.1, waiter.2, value);
        }
        for Split { first, parts, .. } in self.splits.remove(&object).unwrap_or_default() {
            self.complete_parts(first, parts, value);
        }
    }

    fn wake(
        &mut self,
        object: ObjectId,
        waiter: ProcessId,
        fetch: Option<RequestId>,
        value: &Result<Arc<Envelope>>,
    ) {
        let Some(peer) = self.peers.live.get(&waiter).cloned() else { return };
        match fetch {
            Some(fetch) => self.lease(&peer, fetch, value.clone()),
            None => self.send_outcome(&peer, object, value, false),
        }
    }

    pub(super) fn send_outcome(
        &mut self,
        to: &Arc<Peer>,
        object: ObjectId,
        value: &Result<Arc<Envelope>>,
        will_ask: bool,
    ) {
        let (outcome, outgoing) = match value {
            Ok(envelope) => match envelope.as_inline() {
                Some(body) => (
                    WireOutcome::Inline(body.to_vec(), envelope.structure.clone()),
                    self.refs_in(envelope),
                ),
                None => {
                    let moved = envelope.as_moved().map(|(_, len_bytes, home)| (len_bytes, home));
                    let (len_bytes, home) =
                        moved.unwrap_or_else(|| (envelope.len_bytes(), self.runtime.me.id));
                    (WireOutcome::Stored { len_bytes, home }, Vec::new())
                }
            },
            Err(error) => (WireOutcome::Failed(Box::new(error.clone())), Vec::new()),
        };
        if self.meet(to).is_ok() {
            let refs = self.lend(to, outgoing);
            let can_wait = will_ask && matches!(outcome, WireOutcome::Stored { .. });
            let urgency = if can_wait { Urgency::Lazy } else { Urgency::Now };
            self.send(to, Message::Finished { object, outcome, refs }, urgency);
        }
    }
}
