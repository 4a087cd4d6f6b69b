//! One process's hold on one object, and what it has learnt of the object's value.
//!
//! Every ref, handle and view of an object in a process shares one slot, which is why the bytes
//! move once. A slot counts as one hold in the process's ledger.
//!
//! A slot's *spares* are other objects with the same value: replicas, recovered copies, and the call
//! that a proxy call has made. They travel with the ref, and a fetch turns to them if the keeper fails.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use futures::FutureExt;
use futures::future::{BoxFuture, Either, Ready, Shared, WeakShared, ready};
use parking_lot::Mutex;
use stayput_gpu_objects::{Envelope, Held, Hold, ObjectId, ProcessId};
use stayput_scheduler::is_supervisor;
use stayput_transports::link::Peer;
use tokio::sync::SetOnce;

use super::command::Command;
use super::fetch::Relay;
use super::proxy_call::ProxyCall;
use super::room::{Permit, Rooms};
use super::runtime::Runtime;
use super::supervision::Follower;
use super::turns;
use crate::proto::message::Ending;
use crate::{Error, Result};

/// The oldest spare makes way for one more than this.
pub const SPARES_LIMIT: usize = 16;

/// How an object's call ended.
#[derive(Clone)]
pub enum Outcome {
    /// With a value that this process has.
    Here(Arc<Envelope>),
    /// With a value that must be fetched.
    Stored {
        len_bytes: u64,
        /// The process that has the bytes.
        home: ProcessId,
    },
    Failed(Box<Error>),
    /// Its keeper died, or fell silent, before it said. A fetch may still find the value.
    Unheard(Box<Error>),
}

impl Outcome {
    pub fn failed(error: Error) -> Self {
        Self::Failed(Box::new(error))
    }
}

type Fetching = BoxFuture<'static, Result<Arc<Envelope>>>;

#[derive(Default)]
struct Contents {
    value: Option<Result<Arc<Envelope>, Box<Error>>>,
    ways: Option<Box<Ways>>,
}

/// The ways to a value that does not come in its call's reply. A call that only waits has none.
#[derive(Default)]
struct Ways {
    spares: Vec<Arc<Slot>>,
    /// The size of a value that was let go of, to be fetched again.
    evicted_bytes: Option<u64>,
    /// The fetch under way, which lasts while anyone waits for it.
    fetching: Option<WeakShared<Fetching>>,
    /// The parts that have come, while it is fetched as one of many.
    relay: Weak<Relay>,
}

impl Contents {
    fn ways(&mut self) -> &mut Ways {
        self.ways.get_or_insert_default()
    }

    fn spares(&self) -> &[Arc<Slot>] {
        self.ways.as_ref().map_or(&[], |ways| &ways.spares)
    }

    fn take_spares(&mut self) -> Vec<Arc<Slot>> {
        self.ways.as_mut().map(|ways| std::mem::take(&mut ways.spares)).unwrap_or_default()
    }
}

pub struct Slot {
    pub object: ObjectId,
    /// The call that makes the object: itself, or the tuple that it is a part of.
    pub call: ObjectId,
    pub keeper: Arc<Peer>,
    pub runtime: Runtime,
    /// Whether the keeper will report the outcome at once.
    subscribed: AtomicBool,
    /// Whether it stands for an actor, so that its value is not worth saving.
    pub is_token: AtomicBool,
    /// Whether anything has waited to be told.
    is_awaited: AtomicBool,
    /// The outcome as it was told, or `None` if that was a value or an error.
    told: SetOnce<Option<Outcome>>,
    contents: Mutex<Contents>,
    /// If the object stands for an actor, this process's room in its mailbox.
    pub rooms: Rooms,
    /// If it stands for a restartable actor, the way to that actor's incarnations.
    pub follower: Option<Arc<Follower>>,
    /// If it is the result of a proxy call of this process's, that proxy call.
    pub proxy_call: Option<Arc<ProxyCall>>,
}

impl Slot {
    /// The caller accounts for the slot's hold in the ledger.
    pub fn new(runtime: &Runtime, object: ObjectId, keeper: Arc<Peer>) -> Self {
        Self {
            object,
            call: object,
            follower: is_supervisor(&keeper).then(|| Follower::of(runtime, &keeper)),
            keeper,
            runtime: runtime.clone(),
            subscribed: AtomicBool::new(false),
            is_token: AtomicBool::new(false),
            is_awaited: AtomicBool::new(false),
            told: SetOnce::new(),
            contents: Mutex::default(),
            rooms: Rooms::default(),
            proxy_call: None,
        }
    }

    /// Makes an object that this process keeps.
    pub fn publish(runtime: &Runtime, value: Result<Envelope>) -> Arc<Self> {
        Self::publish_shared(runtime, value.map(Arc::new))
    }

    pub fn publish_shared(runtime: &Runtime, value: Result<Arc<Envelope>>) -> Arc<Self> {
        let outcome = value.clone().map_or_else(Outcome::failed, Outcome::Here);
        let slot = runtime.submit_births(1, |object| {
            (
                Command::Publish { object, value: value.map_err(Box::new) },
                Arc::new(Self::new(runtime, object, runtime.me.clone())),
            )
        });
        if let Outcome::Here(envelope) = &outcome {
            slot.note_cached(envelope);
        }
        slot.finish(outcome);
        slot
    }

    /// The slot behind a hold, if it belongs to `runtime`'s cluster.
    pub fn of(hold: &Hold, runtime: &Runtime) -> Result<Arc<Self>> {
        let slot = hold.clone().downcast::<Self>().expect("every hold is a slot");
        slot.check_runtime(runtime)?;
        Ok(slot)
    }

    /// Fails unless every ref in a value belongs to `runtime`'s cluster.
    pub fn check_refs_in(envelope: &Envelope, runtime: &Runtime) -> Result<()> {
        envelope.holds().iter().try_for_each(|hold| Self::of(hold, runtime).map(drop))
    }

    pub fn check_runtime(&self, runtime: &Runtime) -> Result<()> {
        if self.runtime == *runtime {
            return Ok(());
        }
        Err(Error::usage(
            "a ref or handle from one test's cluster was passed to another's, or outlived its job",
        ))
    }

    /// The process of the actor that this stands for. It waits while that restarts. Cancel safe.
    pub async fn process(&self) -> Result<Arc<Peer>> {
        match &self.follower {
            Some(follower) => follower.serving().await,
            None => Ok(self.keeper.clone()),
        }
    }

    pub fn end(self: &Arc<Self>, ending: Ending) {
        self.runtime.submit(Command::End(self.clone(), ending));
    }

    /// The promise that the outcome will be set, which the system lane keeps.
    pub fn promise(self: &Arc<Self>, permit: Option<Permit>) -> Promise {
        let promise = Promise { slot: Arc::downgrade(self), keeper: self.keeper.clone(), permit };
        self.subscribed.store(!promise.will_ask(), Ordering::Relaxed);
        promise
    }

    pub fn is_subscribed(&self) -> bool {
        self.subscribed.load(Ordering::Relaxed)
    }

    /// The first value or error counts, even if it comes after other news.
    pub fn finish(&self, outcome: Outcome) {
        let value = match outcome {
            Outcome::Here(envelope) => Ok(envelope),
            Outcome::Failed(error) => Err(error),
            other => return self.tell(Some(other)),
        };
        let spares = {
            let mut contents = self.contents.lock();
            contents.value.get_or_insert(value);
            contents.take_spares()
        };
        drop(spares);
        self.tell(None);
    }

    fn tell(&self, outcome: Option<Outcome>) {
        let _ = self.told.set(outcome);
        // A waiter that it has woken had said so before it took the lock in there.
        if self.is_awaited.load(Ordering::Relaxed) {
            turns::note_wake();
        }
    }

    /// The fetch that is under way, or else `fetch`, which others then share.
    pub fn share_fetch(
        &self,
        fetch: Fetching,
    ) -> Either<Ready<Result<Arc<Envelope>>>, Shared<Fetching>> {
        // To drop a fetch may drop slots, so both outlive the lock.
        let own = fetch.shared();
        let mut under_way;
        let mut contents = self.contents.lock();
        if let Some(known) = contents.value.clone() {
            return Either::Left(ready(known.map_err(|error| *error)));
        }
        let fetching = &mut contents.ways().fetching;
        under_way = fetching.as_ref().and_then(WeakShared::upgrade);
        if let Some(shared) = under_way.take_if(|shared| shared.peek().is_none()) {
            return Either::Right(shared);
        }
        *fetching = own.downgrade();
        Either::Right(own)
    }

    pub fn relay(&self) -> Option<Arc<Relay>> {
        self.contents.lock().ways.as_ref()?.relay.upgrade()
    }

    pub fn set_relay(&self, relay: &Arc<Relay>) {
        self.contents.lock().ways().relay = Arc::downgrade(relay);
    }

    /// Keeps a fetched value, and gives whatever is kept by then.
    pub fn keep(self: &Arc<Self>, envelope: Arc<Envelope>) -> Result<Arc<Envelope>> {
        self.note_cached(&envelope);
        self.contents.lock().value.get_or_insert(Ok(envelope)).clone().map_err(|error| *error)
    }

    fn note_cached(self: &Arc<Self>, envelope: &Envelope) {
        if envelope.as_inline().is_none() {
            self.runtime.submit(Command::Cached(self.object, Arc::downgrade(self)));
        }
    }

    /// Lets go of the value, which the next read fetches again.
    pub fn evict(&self) {
        let mut contents = self.contents.lock();
        if let Some(Ok(envelope)) = contents.value.take_if(|value| value.is_ok()) {
            contents.ways().evicted_bytes = Some(envelope.len_bytes());
            drop(contents);
        }
    }

    /// Lets go of the value and the spares. Later reads get `error`.
    pub fn revoke(&self, error: Error) {
        let mut contents = self.contents.lock();
        let earlier = (contents.value.replace(Err(Box::new(error))), contents.take_spares());
        drop(contents);
        drop(earlier);
        self.tell(None);
    }

    pub fn add_spare(&self, spare: Arc<Slot>) {
        let mut contents = self.contents.lock();
        let is_known = contents.spares().iter().any(|known| known.object == spare.object);
        if is_known || spare.object == self.object || matches!(contents.value, Some(Err(_))) {
            return;
        }
        let spares = &mut contents.ways().spares;
        spares.push(spare);
        let oldest = (spares.len() > SPARES_LIMIT).then(|| spares.remove(0));
        drop(contents);
        drop(oldest);
    }

    /// The newest first.
    pub fn spares(&self) -> Vec<Arc<Slot>> {
        let attempt = self.proxy_call.as_ref().and_then(|proxy_call| proxy_call.attempt());
        attempt.into_iter().chain(self.contents.lock().spares().iter().rev().cloned()).collect()
    }

    /// The outcome, if this process knows it.
    pub fn outcome(&self) -> Option<Outcome> {
        // In this order, since a value is set before it is told.
        let told = self.told.get();
        let contents = self.contents.lock();
        match (&contents.value, contents.ways.as_ref().and_then(|ways| ways.evicted_bytes)) {
            (Some(value), _) => Some(value.clone().map_or_else(Outcome::Failed, Outcome::Here)),
            (None, Some(len_bytes)) => Some(Outcome::Stored { len_bytes, home: self.keeper.id }),
            (None, None) => told.cloned().flatten(),
        }
    }

    /// Whether it has been told the outcome, or has a value.
    pub fn is_finished(&self) -> bool {
        self.told.initialized() || self.outcome().is_some()
    }

    /// The value or the error, if no fetch is needed for it.
    pub fn known(&self) -> Option<Result<Arc<Envelope>>> {
        Some(self.contents.lock().value.clone()?.map_err(|error| *error))
    }

    /// Why the keeper never told the outcome, if so.
    pub fn unheard(&self) -> Option<&Error> {
        if let Some(Outcome::Unheard(error)) = self.told.get()? { Some(error) } else { None }
    }

    /// Waits for the object's call to end, and moves no tensor. Cancel safe.
    pub async fn finished(self: &Arc<Self>) -> Outcome {
        if let Some(outcome) = self.outcome() {
            return outcome;
        }
        if !self.subscribed.swap(true, Ordering::Relaxed) {
            let subscribe = Command::Subscribe { object: self.object, promise: self.promise(None) };
            self.runtime.helping(|| self.runtime.submit(subscribe));
        }
        turns::end_batch(&self.runtime);
        if turns::poll_in_task(&self.runtime, || self.told.initialized()) {
            // A loop of quick calls must still let the thread's other tasks run.
            tokio::task::coop::consume_budget().await;
        } else {
            self.is_awaited.store(true, Ordering::Relaxed);
            self.told.wait().await;
        }
        self.outcome().expect("it has been told")
    }

    /// Waits likewise, and gives the size of the object's tensors and the process that has them.
    pub async fn home(self: &Arc<Self>) -> (u64, ProcessId) {
        let outcome = self.finished().await;
        match self.told.get().and_then(Option::as_ref).unwrap_or(&outcome) {
            &Outcome::Stored { len_bytes, home } => (len_bytes, home),
            Outcome::Here(envelope) => (envelope.len_bytes(), self.keeper.id),
            Outcome::Failed(_) | Outcome::Unheard(_) => (0, self.keeper.id),
        }
    }

    /// One slot for each part of a tuple. They can do without its keeper as far as it can: each
    /// gets its part of the value, if that is here, and of every spare.
    pub fn parts(&self, count: usize) -> std::vec::IntoIter<Arc<Self>> {
        let parts = self.ask_for_parts(count);
        let spares = self.contents.lock().spares().to_vec();
        for spare in spares {
            let spares = spare.ask_for_parts(count);
            parts.iter().zip(spares).for_each(|(part, spare)| part.add_spare(spare));
        }
        let known = self.known().filter(|_| self.keeper.id != self.runtime.me.id);
        let values = known.and_then(|tuple| tuple.ok()?.split(count)).unwrap_or_default();
        for (part, value) in parts.iter().zip(values.into_iter().map(Arc::new)) {
            part.note_cached(&value);
            part.finish(Outcome::Here(value));
        }
        parts.into_iter()
    }

    fn ask_for_parts(&self, parts: usize) -> Vec<Arc<Self>> {
        let Self { runtime, keeper, object: tuple, call, .. } = self;
        runtime.submit_births(parts, |first| {
            let part = |index| {
                let mut slot = Self::new(runtime, first.after(index), keeper.clone());
                slot.call = *call;
                Arc::new(slot)
            };
            let command = Command::Split { keeper: keeper.clone(), tuple: *tuple, first, parts };
            (command, (0..parts).map(part).collect())
        })
    }
}

impl Held for Slot {
    fn object(&self) -> ObjectId {
        self.object
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // The value is dropped by the system lane, so a long chain of refs does not recurse here.
        let value = self.contents.get_mut().value.take().and_then(Result::ok);
        let chained = value.filter(|envelope| !envelope.holds().is_empty());
        self.runtime.submit(Command::Dropped { object: self.object, chained });
    }
}

/// An outcome that is owed to a slot. If it is dropped instead, the runtime has shut down.
pub struct Promise {
    slot: Weak<Slot>,
    pub keeper: Arc<Peer>,
    /// The call's place in the mailbox, if this process made it.
    pub permit: Option<Permit>,
}

impl Promise {
    pub fn keep(mut self, outcome: Outcome) {
        // The room comes first: whoever wakes on the outcome may call again at once.
        if let Some(permit) = self.permit.take() {
            permit.leave(matches!(outcome, Outcome::Stored { .. }));
        }
        if let Some(slot) = std::mem::take(&mut self.slot).upgrade() {
            slot.finish(outcome);
        }
    }

    /// Whether whoever awaits the result fetches it without waiting to hear that it is finished.
    /// That saves a round trip, and a ref that is only passed on then wakes its caller for nothing.
    pub fn will_ask(&self) -> bool {
        self.permit.as_ref().is_some_and(|permit| permit.expects_stored)
    }

    /// Makes way for a new promise of the same outcome, which takes the permit over.
    pub fn supersede(mut self) -> Option<Permit> {
        self.slot = Weak::new();
        self.permit.take()
    }

    pub fn is_wanted(&self) -> bool {
        self.permit.is_some() || self.slot.strong_count() > 0
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        if let Some(slot) = self.slot.upgrade() {
            slot.finish(Outcome::failed(Error::Shutdown));
        }
    }
}
