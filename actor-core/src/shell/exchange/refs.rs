//! Refs, calls and outcomes crossing the link, and the slots that they are here.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::{Envelope, Hold, ObjectId, Structure};
use stayput_scheduler::is_supervisor;
use stayput_transports::link::{Peer, Urgency};

use super::Exchange;
use crate::Error;
use crate::proto::faults::Point;
use crate::proto::message::{Ending, Message, RefTable, WireArgument, WireOutcome, WireRefs};
use crate::proto::objects::{Origin, Value};
use crate::shell::calls::Source;
use crate::shell::command::{Command, Timer};
use crate::shell::slot::{Outcome, Promise, Slot};

/// A ref about to be sent.
pub enum Outgoing {
    /// One that this process holds.
    Lent(Arc<Slot>),
    /// To an object just made here, whose holder is the receiver.
    Granted(ObjectId),
}

fn inline(
    body: Vec<u8>,
    structure: Structure,
    slots: impl Iterator<Item = Arc<Slot>>,
) -> Arc<Envelope> {
    Arc::new(Envelope::from_inline(body, structure, slots.map(|slot| Hold::new(slot)).collect()))
}

impl Exchange {
    /// The slot of an object whose ref has crossed the link.
    pub fn slot(&self, object: ObjectId) -> Option<Arc<Slot>> {
        self.slots.get(&object).and_then(Weak::upgrade)
    }

    pub fn slots(&self) -> impl Iterator<Item = Arc<Slot>> {
        self.slots.values().filter_map(Weak::upgrade)
    }

    /// The slot behind a hold in a value, which was checked when it was published.
    pub fn slot_of(&self, hold: &Hold) -> Arc<Slot> {
        Slot::of(hold, &self.runtime).expect("a published value has its cluster's refs")
    }

    pub fn refs_in(&self, envelope: &Envelope) -> Vec<Outgoing> {
        envelope.holds().iter().map(|hold| Outgoing::Lent(self.slot_of(hold))).collect()
    }

    /// Covers refs until `to` has holds of its own.
    pub fn lend(&mut self, to: &Arc<Peer>, mut outgoing: Vec<Outgoing>) -> WireRefs {
        if outgoing.is_empty() {
            return None;
        }
        self.runtime.traps.pass(Point::Lend);
        let spare_of = self.add_spares(&mut outgoing);
        let (mut keepers, mut positions, mut lent) = (Vec::new(), FxHashMap::default(), Vec::new());
        let mut refs = Vec::with_capacity(outgoing.len());
        let (me, mut unsure) = (self.runtime.me.id, Vec::new());
        for each in &outgoing {
            let entry = match each {
                Outgoing::Granted(object) => (*object, None),
                Outgoing::Lent(slot) => {
                    self.slots.insert(slot.object, Arc::downgrade(slot));
                    lent.push(slot.object);
                    let is_own_call = slot.object.origin() == me && slot.keeper.id != me;
                    let is_unfinished =
                        is_own_call && slot.follower.is_none() && slot.outcome().is_none();
                    if !self.introduce(&slot.keeper, to) || is_unfinished {
                        unsure.push(refs.len());
                    }
                    let position = positions.entry(slot.keeper.id).or_insert_with(|| {
                        keepers.push(slot.keeper.clone());
                        keepers.len() - 1
                    });
                    (slot.object, Some(*position))
                }
            };
            refs.push(entry);
        }
        let loan = (!lent.is_empty()).then(|| self.objects.holds().handle_send(to.id, lent));
        Some(Box::new(RefTable { loan, keepers, refs, spare_of, unsure }))
    }

    /// Tells a keeper who gets its refs from here. True if it is known to have heard.
    fn introduce(&mut self, keeper: &Arc<Peer>, borrower: &Arc<Peer>) -> bool {
        let ledger = self.objects.holds();
        let has_heard = is_supervisor(keeper) || ledger.is_introduced(keeper.id, borrower.id);
        if !has_heard && ledger.introduce(keeper.id, borrower.id).is_some() {
            self.send(keeper, Message::Introduce(borrower.clone()), Urgency::Now);
        }
        has_heard
    }

    /// Appends the spares of each ref, and returns whose each is.
    fn add_spares(&mut self, outgoing: &mut Vec<Outgoing>) -> Vec<usize> {
        let (mut spare_of, mut all) = (Vec::new(), Vec::new());
        for (position, each) in outgoing.iter().enumerate() {
            let Outgoing::Lent(slot) = each else { continue };
            // This process's copy may be the last.
            if self.peers.death(slot.keeper.id).is_some()
                && !slot.is_token.load(Ordering::Relaxed)
                && let Some(Ok(envelope)) = slot.known()
            {
                self.keep_copy(slot, envelope);
            }
            let mut spares = slot.spares();
            spares.extend(spares.iter().flat_map(|spare| spare.spares()).collect::<Vec<_>>());
            spares.retain(|spare| self.peers.death(spare.keeper.id).is_none());
            spare_of.extend(spares.iter().map(|_| position));
            all.extend(spares.into_iter().rev().map(Outgoing::Lent));
        }
        outgoing.append(&mut all);
        spare_of
    }

    /// The object that this process keeps in place of `slot`'s, whose keeper is dead.
    pub fn keep_copy(&mut self, slot: &Slot, envelope: Arc<Envelope>) -> Arc<Slot> {
        let me = self.runtime.me.clone();
        slot.spares().into_iter().find(|spare| spare.keeper.id == me.id).unwrap_or_else(|| {
            let copy = Arc::new(Slot::new(&self.runtime, self.runtime.own_object_id(), me));
            drop(copy.keep(envelope.clone()));
            self.publish(copy.object, Ok(envelope));
            self.objects.handle_origin(copy.object, Origin::Copy(slot.object));
            slot.add_spare(copy.clone());
            copy
        })
    }

    /// Takes holds on the refs of a message.
    pub fn adopt(&mut self, from: &Arc<Peer>, refs: WireRefs) -> Vec<Arc<Slot>> {
        let Some(table) = refs else { return Vec::new() };
        self.runtime.traps.pass(Point::Adopt);
        let RefTable { loan, keepers, refs, spare_of, .. } = *table;
        // A ref to a dead keeper's object is still a ref; fetching it reports the death.
        keepers.iter().for_each(|keeper| _ = self.meet(keeper));
        if let Some(loan) = loan {
            let lent =
                refs.iter().filter_map(|&(object, keeper)| Some((object, keepers[keeper?].id)));
            self.objects.holds().handle_receive(from.id, loan, lent);
        }
        let slot = |(object, keeper): (ObjectId, Option<usize>)| match keeper {
            Some(keeper) => self.slot_for_hold(object, &keepers[keeper]),
            None => {
                self.objects.holds().handle_first_hold(object, from.id);
                Arc::new(Slot::new(&self.runtime, object, from.clone()))
            }
        };
        let mut slots: Vec<_> = refs.into_iter().map(slot).collect();
        let spares = slots.split_off(slots.len() - spare_of.len());
        spare_of.into_iter().zip(spares).for_each(|(of, spare)| slots[of].add_spare(spare));
        // A handle's slot has its follower by now, which is to hear if the actor is gone for good.
        keepers.iter().filter(|it| is_supervisor(it)).for_each(|keeper| _ = self.meet(keeper));
        slots
    }

    /// Counts a slot that was made outside the lane.
    pub fn count_covered(&mut self, slot: &Arc<Slot>) {
        self.meet(&slot.keeper);
        self.objects.holds().handle_covered_hold(slot.object, slot.keeper.id);
        if self.slots.get(&slot.object).is_none_or(|known| known.strong_count() == 0) {
            self.slots.insert(slot.object, Arc::downgrade(slot));
        }
    }

    /// A hold on an object that this process keeps.
    pub fn hold_own(&mut self, object: ObjectId) -> Arc<Slot> {
        self.objects.holds().handle_own_hold(object);
        self.slot_for_hold(object, &self.runtime.me.clone())
    }

    /// The slot for a hold that the ledger has just counted. A slot counts once, however often its
    /// ref arrives.
    fn slot_for_hold(&mut self, object: ObjectId, keeper: &Arc<Peer>) -> Arc<Slot> {
        if let Some(slot) = self.slot(object) {
            self.objects.holds().handle_drop(object);
            return slot;
        }
        let slot = Arc::new(Slot::new(&self.runtime, object, keeper.clone()));
        self.slots.insert(object, Arc::downgrade(&slot));
        slot
    }

    pub fn drop_slot(&mut self, object: ObjectId) {
        if self.slots.get(&object).is_some_and(|slot| slot.strong_count() == 0) {
            self.slots.remove(&object);
        }
        if self.calls.call(object).is_some_and(|promise| !promise.is_wanted()) {
            self.calls.handle_call_end(object);
        }
        self.outbox.handle_drop(object);
        self.objects.holds().handle_drop(object);
        self.drop_timers(object);
    }

    /// Makes an object here. It is finished when the device work queued before it has ended.
    pub fn publish(&mut self, object: ObjectId, value: Value) {
        self.objects.handle_own_birth(object);
        match value {
            Ok(envelope) if !envelope.fences().are_done() => {
                let runtime = self.runtime.clone();
                self.runtime.after(envelope.fences().clone(), move |ended| {
                    runtime.submit(Command::Published {
                        object,
                        value: ended.map(|()| envelope).map_err(Box::new),
                    });
                });
            }
            value => self.objects.handle_value(object, value),
        }
    }

    pub fn send_call(
        &mut self,
        object: ObjectId,
        sources: Vec<Source>,
        promise: Promise,
        message: impl FnOnce(Vec<WireArgument>, WireRefs) -> Message,
    ) {
        let actor = promise.keeper.clone();
        self.objects.holds().handle_first_hold(object, actor.id);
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
            Source::Several(several) => WireArgument::Several(several),
        };
        let arguments = sources.into_iter().map(wire).collect();
        let refs = self.lend(&actor, outgoing);
        self.calls.handle_call(object, actor.id, promise);
        self.send(&actor, message(arguments, refs), Urgency::Now);
    }

    /// Becomes the keeper of a call's result, and takes holds on its arguments.
    pub fn take_arguments(
        &mut self,
        from: &Arc<Peer>,
        object: ObjectId,
        arguments: Vec<WireArgument>,
        refs: WireRefs,
    ) -> Vec<Source> {
        self.objects.handle_birth(object, from.id);
        let mut slots = self.adopt(from, refs).into_iter();
        let source = |argument| match argument {
            WireArgument::Inline { body, refs } => {
                // An argument is only ever decoded.
                Source::Value(inline(body, Structure::default(), slots.by_ref().take(refs)))
            }
            WireArgument::Object => {
                Source::Object(slots.next().expect("an object argument has a ref"))
            }
            WireArgument::Several(several) => Source::Several(several),
        };
        arguments.into_iter().map(source).collect()
    }

    pub fn subscribe(&mut self, object: ObjectId, mut promise: Promise) {
        let keeper = promise.keeper.clone();
        if let Err(error) = self.reach(&keeper, true) {
            return promise.keep(Outcome::Unheard(Box::new(error)));
        }
        promise.permit = self.calls.handle_call_end(object).and_then(Promise::supersede);
        self.send(&keeper, Message::Subscribe(object), Urgency::Now);
        self.calls.handle_call(object, keeper.id, promise);
    }

    pub fn send_outcome(
        &mut self,
        to: &Arc<Peer>,
        object: ObjectId,
        value: &Value,
        will_ask: bool,
    ) {
        let (outcome, outgoing) = match value {
            Ok(envelope) => match envelope.as_inline() {
                Some(body) => (
                    WireOutcome::Inline(body.to_vec(), envelope.structure.boxed()),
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
        if self.meet(to) {
            let refs = self.lend(to, outgoing);
            let can_wait = will_ask && matches!(outcome, WireOutcome::Stored { .. });
            let urgency = if can_wait { Urgency::Lazy } else { Urgency::Now };
            self.send(to, Message::Finished { object, outcome, refs }, urgency);
        }
    }

    pub fn take_outcome(
        &mut self,
        from: &Arc<Peer>,
        object: ObjectId,
        outcome: WireOutcome,
        refs: WireRefs,
    ) {
        let slots = self.adopt(from, refs);
        let outcome = match outcome {
            WireOutcome::Inline(body, structure) => {
                let structure = structure.map_or_else(Structure::default, |it| *it);
                Outcome::Here(inline(body, structure, slots.into_iter()))
            }
            WireOutcome::Stored { len_bytes, home } => Outcome::Stored { len_bytes, home },
            WireOutcome::Failed(error) => Outcome::Failed(error),
            WireOutcome::Declined(error) => Outcome::Unheard(error),
        };
        if let Some(promise) = self.calls.handle_call_end(object) {
            promise.keep(outcome);
            self.drop_timers(object);
        } else if let Some(slot) = self.slot(object) {
            slot.finish(outcome);
        }
    }

    pub fn send_ending(&mut self, slot: &Arc<Slot>, ending: Ending) {
        let Slot { object, keeper, .. } = &**slot;
        self.slots.insert(*object, Arc::downgrade(slot));
        self.send(keeper, Message::End(*object, ending), Urgency::Now);
        // The keeper may be too far, or frozen.
        if let (Ending::Deadline(deadline), false) = (ending, keeper.id == self.runtime.me.id) {
            let at = self.wires.now().saturating_add(deadline);
            self.set_timer(at, Some(*object), Timer::Overdue(*object, deadline));
        }
    }

    pub fn fail_overdue(&mut self, object: ObjectId, deadline: Duration) {
        if let Some(promise) = self.calls.handle_call_end(object) {
            promise.keep(Outcome::failed(Error::Deadline { object, deadline }));
        }
    }
}
