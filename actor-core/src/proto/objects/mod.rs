//! The objects that this process keeps: their holders, their values, and who waits for them.
//!
//! Invariants:
//! 1. A value is stored only while the ledger has a holder for it.
//! 2. An object is finished once. One that has ended early is *abandoned*: what its call gives later
//!    is dropped.
//! 3. Each wait for an object is answered once, unless it is withdrawn or its waiter is dead.
//! 4. Memory that a consumer maps is an object of its own, a *view*, with one for each region. So
//!    keeping one tensor pins one tensor.
//! 5. An expiry passes on to an object's members and parts as soon as it has them, since they may
//!    outlive it.

mod endings;
mod spill;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
pub use spill::Victim;
use stayput_gpu_objects::budget::Parked;
use stayput_gpu_objects::ledger::{self, Ledger, Note};
use stayput_gpu_objects::{Envelope, Hold, Manifest, ObjectId, ProcessId, Region, Store, Stored};
use stayput_transports::link::{Peer, Urgency};

use super::leases::FetchId;
use super::message::Ending;
use super::request::RequestId;
use super::silence::PEER_SILENT_TICKS;
use super::timers::Time;
use crate::{Error, Result};

pub type Value = Result<Arc<Envelope>>;

pub enum Action<E> {
    Send(ProcessId, Note, Urgency),
    /// Report this process's death, even if it has already happened.
    Watch(ProcessId),
    /// Say how an object's call has ended.
    Tell(ProcessId, ObjectId, Box<Value>),
    /// Likewise for one that is spilled, with its size.
    TellStored(ProcessId, ObjectId, u64),
    /// Answer a fetch.
    Lease(FetchId, Box<Value>),
    /// Split the object that `tuple` only stands for, and finish each part with one of its parts.
    SplitMoved {
        tuple: Arc<Envelope>,
        first: ObjectId,
        parts: usize,
    },
    /// Read a spilled object back, and report that.
    Restore(ObjectId, Box<Parked>),
    /// Have these objects expire by then.
    Expire(Vec<Hold>, Time),
    /// Report this ending as due at that time, unless the object has been freed.
    SetTimer(Time, ObjectId, Ending),
    /// Stop an actor's call.
    CancelCall {
        token: ObjectId,
        call: ObjectId,
        upstream: bool,
    },
    CancelProxyCall {
        proxy_call: E,
        upstream: bool,
    },
    /// Its result is not to be made again.
    ForgetProxyCall(E),
    TellRevoked(ProcessId, ObjectId),
    Freed(ObjectId),
}

/// What made an object that was not simply put.
pub enum Origin<E> {
    Call {
        token: ObjectId,
        actor: Arc<str>,
        method: &'static str,
        caller: Arc<Peer>,
    },
    ProxyCall(E),
    /// A copy of this object, whose keeper is dead.
    Copy(ObjectId),
    /// A part of this tuple, which that made.
    Part(ObjectId, Box<str>),
    /// A group's tensor. Its one holder may have been told where it lies.
    Attachment,
}

/// With `E` a proxy call of this process's.
pub struct Objects<E> {
    me: Arc<Peer>,
    ledger: Ledger,
    store: Store<Error>,
    origins: FxHashMap<ObjectId, Origin<E>>,
    /// Who wants to hear that an object is finished: a subscriber, or a fetch.
    waiters: BTreeSet<(ObjectId, ProcessId, Option<RequestId>)>,
    /// By tuple: the first part and the number of parts. Each split holds its tuple.
    splits: FxHashMap<ObjectId, Vec<(ObjectId, usize)>>,
    /// For how many ticks each object has been waited for ahead of its call.
    unborn: FxHashMap<ObjectId, u32>,
    endings: endings::Endings,
    restoring: FxHashSet<ObjectId>,
    /// Whether the releases of this turn may follow from a peer's.
    is_unwinding: bool,
    actions: VecDeque<Action<E>>,
}

impl<E: Clone> Objects<E> {
    pub fn new(me: Arc<Peer>) -> Self {
        let (store, origins, waiters, splits, unborn, endings, restoring, is_unwinding, actions) =
            Default::default();
        Self {
            ledger: Ledger::new(me.id),
            me,
            store,
            origins,
            waiters,
            splits,
            unborn,
            endings,
            restoring,
            is_unwinding,
            actions,
        }
    }

    #[inline]
    pub fn poll_action(&mut self) -> Option<Action<E>> {
        loop {
            if let Some(action) = self.actions.pop_front() {
                return Some(action);
            }
            match self.ledger.poll_action()? {
                ledger::Action::Send(to, note) => {
                    let is_urgent = match note {
                        // The keeper of a proxy call's result answers with a spare.
                        Note::Acquire(_) | Note::Inquire(_) | Note::Cleared(_) => true,
                        Note::Release(_) => self.is_unwinding,
                        _ => false,
                    };
                    let urgency = if is_urgent { Urgency::Now } else { Urgency::Lazy };
                    return Some(Action::Send(to, note, urgency));
                }
                ledger::Action::Watch(process) => return Some(Action::Watch(process)),
                ledger::Action::Orphan(object) => {
                    let error = self.lost(object, "its caller died before the call arrived");
                    self.handle_value(object, Err(error));
                }
                ledger::Action::Free(object) => {
                    self.end_freed(object);
                    self.store.remove(object);
                    self.origins.remove(&object);
                    self.actions.push_back(Action::Freed(object));
                }
            }
        }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// For this process's own holds, and for refs that cross the link.
    pub fn holds(&mut self) -> &mut Ledger {
        &mut self.ledger
    }

    pub fn store(&self) -> &Store<Error> {
        &self.store
    }

    pub fn origin(&self, object: ObjectId) -> Option<&Origin<E>> {
        self.origins.get(&object)
    }

    pub fn proxy_call(&self, object: ObjectId) -> Option<E> {
        if let Origin::ProxyCall(proxy_call) = self.origin(object)? {
            Some(proxy_call.clone())
        } else {
            None
        }
    }

    /// Whether nothing here needs ticks.
    pub fn is_idle(&self) -> bool {
        self.waiters.is_empty() && self.splits.is_empty() && self.endings.is_idle()
    }

    pub fn lost(&self, object: ObjectId, cause: &str) -> Error {
        Error::Lost { object, keeper: self.me.name.clone(), cause: cause.to_owned() }
    }

    /// How an object ended; `None` while it is unfinished or spilled.
    pub fn value(&self, object: ObjectId) -> Option<Value> {
        match self.store.get(object) {
            Some(Stored::Value(envelope)) => Some(Ok(envelope.clone())),
            Some(Stored::Failed(error)) => Some(Err(Error::clone(error))),
            Some(Stored::Parked(_)) => None,
            None if self.ledger.keeps(object) => None,
            Some(Stored::View(_)) | None => Some(Err(self.lost(
                object,
                "its caller died before the call arrived, or its holders were given up",
            ))),
        }
    }

    /// The memory that `reader` may have mapped, and holds for that reason.
    pub fn viewed_by(&self, reader: ProcessId) -> Vec<Region> {
        let held = self.ledger.kept().filter(|&it| self.ledger.holders(it).contains(&reader));
        held.flat_map(|object| match (self.store.get(object), self.origin(object)) {
            (Some(Stored::View(region)), _) => vec![region.clone()],
            (Some(Stored::Value(attachment)), Some(Origin::Attachment)) => {
                Manifest::of(attachment).1
            }
            _ => Vec::new(),
        })
        .collect()
    }

    /// This process makes an unfinished object, and holds it.
    pub fn handle_own_birth(&mut self, object: ObjectId) {
        self.ledger.handle_first_hold(object, self.me.id);
        self.ledger.handle_birth(object, self.me.id);
    }

    /// An unfinished object is made for `holder`.
    pub fn handle_birth(&mut self, object: ObjectId, holder: ProcessId) {
        self.ledger.handle_birth(object, holder);
    }

    pub fn handle_origin(&mut self, object: ObjectId, origin: Origin<E>) {
        self.origins.insert(object, origin);
    }

    /// Invariant 4.
    pub fn handle_view(&mut self, view: ObjectId, reader: ProcessId, region: Region) {
        self.ledger.handle_birth(view, reader);
        self.store.insert(view, Stored::View(region));
    }

    /// An object is finished.
    pub fn handle_value(&mut self, object: ObjectId, value: Value) {
        if self.endings.take_abandoned(object) {
            return;
        }
        if let (Some(at), Ok(envelope)) = (self.endings.expiry(object), &value) {
            self.actions.push_back(Action::Expire(envelope.members(), at));
        }
        self.answer_all(object, &value);
        if self.ledger.keeps(object) {
            let stored = value.map_or_else(|error| Stored::Failed(Box::new(error)), Stored::Value);
            self.store.insert(object, stored);
        }
        self.release_timed(object);
    }

    /// A proxy call is to finish its result once more.
    pub fn handle_rebuild(&mut self, object: ObjectId) {
        self.store.remove(object);
    }

    /// A subscriber or a fetch wants an object, now or when it is finished.
    pub fn handle_wait(&mut self, object: ObjectId, waiter: ProcessId, fetch: Option<RequestId>) {
        if let (None, Some(Stored::Parked(parked))) = (fetch, self.store.get(object)) {
            return self.actions.push_back(Action::TellStored(waiter, object, parked.len_bytes()));
        }
        self.store.touch(object);
        match self.value(object) {
            Some(value) => self.answer(object, waiter, fetch, value),
            None => {
                self.waiters.insert((object, waiter, fetch));
                self.restore(object);
            }
        }
    }

    pub fn handle_close(&mut self, object: ObjectId, (consumer, fetch): FetchId) {
        self.waiters.remove(&(object, consumer, Some(fetch)));
    }

    /// The objects from `first` on are to be a tuple's parts. `made_by` says what made the tuple.
    pub fn handle_split(&mut self, tuple: ObjectId, first: ObjectId, parts: usize, made_by: &str) {
        for part in (0..parts).map(|part| first.after(part)) {
            self.ledger.handle_birth(part, first.origin());
            self.origins.insert(part, Origin::Part(tuple, made_by.into()));
            self.endings.expiry(tuple).into_iter().for_each(|at| self.expire_at(part, at));
        }
        match self.value(tuple) {
            Some(value) => self.finish_parts(first, parts, &value),
            None => {
                self.ledger.handle_own_hold(tuple);
                self.splits.entry(tuple).or_default().push((first, parts));
                self.restore(tuple);
            }
        }
        (0..parts).for_each(|part| self.handle_arrival(first.after(part)));
    }

    /// A release that frees a value with refs is passed on at once. If each waited for a ride, a
    /// chain of refs through several processes would be freed at a level for each wait.
    pub fn handle_note(&mut self, from: ProcessId, note: Note) {
        if let Note::Release(object) = note {
            self.is_unwinding |= match self.store.get(object) {
                Some(Stored::Value(envelope)) => !envelope.holds().is_empty(),
                Some(Stored::Parked(_)) => true,
                Some(Stored::Failed(_) | Stored::View(_)) | None => false,
            };
        }
        self.ledger.handle_note(from, note);
    }

    /// All that the last messages have caused has been handled.
    pub fn handle_rest(&mut self) {
        self.is_unwinding = false;
    }

    pub fn handle_death(&mut self, process: ProcessId) {
        self.waiters.retain(|&(_, waiter, _)| waiter != process);
        self.ledger.handle_death(process);
    }

    /// A ref can get here by way of a third process while its call cannot.
    pub fn handle_tick(&mut self) {
        let awaited = self.waiters.iter().map(|waiter| waiter.0).chain(self.splits.keys().copied());
        let older = |object| (object, self.unborn.get(&object).map_or(0, |ticks| ticks + 1));
        let mut unborn: FxHashMap<_, _> =
            awaited.filter(|&object| self.ledger.awaits_birth(object)).map(older).collect();
        for (object, _) in unborn.extract_if(|_, ticks| *ticks > 2 * PEER_SILENT_TICKS + 1) {
            let error = self.lost(object, "its call has not arrived; its caller cannot reach it");
            self.answer_all(object, &Err(error));
        }
        self.unborn = unborn;
        self.endings.retain_early(|object| self.ledger.awaits_birth(object));
    }

    /// Never frees the memory of the objects that it has now.
    pub fn leak(&mut self) {
        std::mem::forget(std::mem::take(&mut self.store));
    }

    fn finish_parts(&mut self, first: ObjectId, parts: usize, tuple: &Value) {
        if let Some(tuple) = tuple.as_ref().ok().filter(|tuple| tuple.as_moved().is_some()) {
            return self.actions.push_back(Action::SplitMoved {
                tuple: tuple.clone(),
                first,
                parts,
            });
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
            self.handle_value(first.after(part), value);
        }
    }

    fn answer_all(&mut self, object: ObjectId, value: &Value) {
        let first = (object, ProcessId::from_bits(0), None);
        while let Some(&waiter) = self.waiters.range(first..).next().filter(|it| it.0 == object) {
            self.waiters.remove(&waiter);
            self.answer(object, waiter.1, waiter.2, value.clone());
        }
        for (first, parts) in self.splits.remove(&object).unwrap_or_default() {
            self.finish_parts(first, parts, value);
            self.ledger.handle_drop(object);
        }
    }

    fn answer(&mut self, object: ObjectId, to: ProcessId, fetch: Option<RequestId>, value: Value) {
        self.actions.push_back(match fetch {
            Some(fetch) => Action::Lease((to, fetch), value.into()),
            None => Action::Tell(to, object, value.into()),
        });
    }
}
