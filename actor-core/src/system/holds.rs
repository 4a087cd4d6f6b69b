//! Refs crossing the link, and the ledger's actions.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::ledger::{Action, Note};
use stayput_gpu_objects::{Envelope, ObjectId, ProcessId, Stored};
use stayput_scheduler::{ToHead, is_guardian};
use stayput_transports::link::{Peer, Urgency};

use super::{Command, System, Token};
use crate::Error;
use crate::chaos::Point;
use crate::protocol::{Message, RefTable, WireRefs};
use crate::slot::Slot;

/// How often, and how many times, a kill is put off. The keeper that it waits for may be frozen.
const KILL_DELAY: Duration = Duration::from_millis(2);
const KILL_TRIES: u32 = 500;

/// A ref about to be sent.
pub(super) enum Outgoing {
    /// One that this process holds.
    Lent(Arc<Slot>),
    /// To an object just made here, whose holder is the receiver.
    Granted(ObjectId),
}

impl System {
    /// The refs inside a value. They were checked when it was published.
    pub(super) fn refs_in(&self, envelope: &Envelope) -> Vec<Outgoing> {
        let slot =
            |hold| Slot::of(hold, &self.runtime).expect("a published value has its cluster's refs");
        envelope.holds().iter().map(|hold| Outgoing::Lent(slot(hold))).collect()
    }

    /// Covers refs until `to` has holds of its own.
    pub(super) fn lend(&mut self, to: &Arc<Peer>, mut outgoing: Vec<Outgoing>) -> WireRefs {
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
        let loan = (!lent.is_empty()).then(|| self.ledger.handle_send(to.id, lent));
        Some(Box::new(RefTable { loan, keepers, refs, spare_of, unsure }))
    }

    /// Tells a keeper who gets its refs from here. True if it is known to have heard.
    fn introduce(&mut self, keeper: &Arc<Peer>, borrower: &Arc<Peer>) -> bool {
        let has_heard = is_guardian(keeper) || self.ledger.is_introduced(keeper.id, borrower.id);
        if !has_heard && self.ledger.introduce(keeper.id, borrower.id).is_some() {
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

    /// Takes holds on the refs of a message.
    pub(super) fn adopt(&mut self, from: &Arc<Peer>, refs: WireRefs) -> Vec<Arc<Slot>> {
        let Some(table) = refs else { return Vec::new() };
        self.runtime.traps.pass(Point::Adopt);
        let RefTable { loan, keepers, refs, spare_of, .. } = *table;
        for keeper in &keepers {
            // A ref to a dead keeper's object is still a ref; fetching it reports the death.
            let _ = self.meet(keeper);
        }
        if let Some(loan) = loan {
            let lent =
                refs.iter().filter_map(|&(object, keeper)| Some((object, keepers[keeper?].id)));
            self.ledger.handle_receive(from.id, loan, lent);
        }
        let slot = |(object, keeper): (ObjectId, Option<usize>)| match keeper {
            Some(keeper) => self.slot_for_hold(object, &keepers[keeper]),
            None => {
                self.ledger.handle_first_hold(object, from.id);
                Arc::new(Slot::new(&self.runtime, object, from.clone()))
            }
        };
        let mut slots: Vec<_> = refs.into_iter().map(slot).collect();
        let spares = slots.split_off(slots.len() - spare_of.len());
        spare_of.into_iter().zip(spares).for_each(|(of, spare)| slots[of].add_spare(spare));
        // A handle's slot has its follower by now, which is to hear if the actor is gone for good.
        keepers
            .iter()
            .filter(|keeper| is_guardian(keeper))
            .for_each(|keeper| _ = self.meet(keeper));
        slots
    }

    /// Counts a slot that [`hold_covered`](crate::runtime::Runtime::hold_covered) has made.
    pub(super) fn count_covered(&mut self, slot: &Arc<Slot>) {
        let _ = self.meet(&slot.keeper);
        self.ledger.handle_covered_hold(slot.object, slot.keeper.id);
        if self.slots.get(&slot.object).is_none_or(|known| known.strong_count() == 0) {
            self.slots.insert(slot.object, Arc::downgrade(slot));
        }
    }

    /// A hold on an object that this process keeps.
    pub(super) fn hold_own(&mut self, object: ObjectId) -> Arc<Slot> {
        self.ledger.handle_own_hold(object);
        self.slot_for_hold(object, &self.runtime.me.clone())
    }

    /// The slot for a hold that the ledger has just counted. A slot counts once, however often its
    /// ref arrives.
    fn slot_for_hold(&mut self, object: ObjectId, keeper: &Arc<Peer>) -> Arc<Slot> {
        if let Some(slot) = self.slots.get(&object).and_then(Weak::upgrade) {
            self.ledger.handle_drop(object);
            return slot;
        }
        let slot = Arc::new(Slot::new(&self.runtime, object, keeper.clone()));
        self.slots.insert(object, Arc::downgrade(&slot));
        slot
    }

    /// It first lets the head hear of the handles to restartable actors that have just come.
    pub(super) fn kill(&mut self, process: ProcessId, tries: u32) {
        if tries < KILL_TRIES && self.ledger.owes(process) {
            self.later(KILL_DELAY, Command::Kill { process, tries: tries + 1 });
        } else {
            self.head.send(ToHead::Kill(process));
        }
    }

    /// A release that frees a value with refs is passed on at once. If each waited for a ride, a
    /// chain of refs through several processes would be freed at a level for each wait.
    pub(super) fn note_release(&mut self, object: ObjectId) {
        self.is_unwinding |= match self.store.get(object) {
            Some(Stored::Value(envelope)) => !envelope.holds().is_empty(),
            Some(Stored::Parked(_)) => true,
            Some(Stored::Failed(_) | Stored::View(_)) | None => false,
        };
    }

    pub(super) fn drop_slot(&mut self, object: ObjectId) {
        if self.slots.get(&object).is_some_and(|slot| slot.strong_count() == 0) {
            self.slots.remove(&object);
        }
        if self.pressure.cached.get(&object).is_some_and(|slot| slot.strong_count() == 0) {
            self.pressure.cached.remove(&object);
        }
        if self.promises.get(&object).is_some_and(|promise| !promise.is_wanted()) {
            self.promises.remove(&object);
        }
        self.outbox.forget(object);
        self.ledger.handle_drop(object);
        self.drop_timers(object);
    }

    pub(super) fn handle_ledger_action(&mut self, action: Action) {
        match action {
            Action::Send(to, note) => match self.peers.live.get(&to) {
                Some(peer) if is_guardian(peer) => self.tell_guardian(&peer.clone(), note),
                Some(peer) => {
                    let is_urgent = match note {
                        // The keeper of an errand's result answers with a spare.
                        Note::Acquire(_) | Note::Inquire(_) | Note::Cleared(_) => true,
                        Note::Release(_) => self.is_unwinding,
                        _ => false,
                    };
                    let urgency = if is_urgent { Urgency::Now } else { Urgency::Lazy };
                    self.post(&peer.clone(), Message::Ledger(note), urgency);
                }
                None => {}
            },
            Action::Free(object) => {
                self.runtime.traps.pass(Point::Free);
                self.cancel_if_unneeded(object);
                self.drop_timers(object);
                self.store.remove(object);
                self.origins.remove(&object);
                self.broadcasts.remove(&object);
                if let Some(Token::Group) = self.tokens.remove(&object) {
                    self.runtime.courier.groups().destroy(object);
                }
                self.free_actor(object);
            }
            Action::Orphan(object) => {
                let error = self.lost(object, "its caller died before the call arrived");
                self.complete(object, Err(error));
            }
            Action::Watch(process) if self.peers.live.contains_key(&process) => {}
            Action::Watch(process) => self.head.send(ToHead::Watch(process)),
        }
    }

    pub(super) fn lost(&self, object: ObjectId, cause: &str) -> Error {
        Error::Lost { object, keeper: self.runtime.me.name.clone(), cause: cause.to_owned() }
    }

    /// The error for an object that the ledger does not know.
    pub(super) fn freed(&self, object: ObjectId) -> Error {
        self.lost(object, "its caller died before the call arrived, or its holders were given up")
    }
}
