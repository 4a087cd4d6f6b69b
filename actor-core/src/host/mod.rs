//! One actor of a worker: the shell around its mailbox.
//!
//! Whichever thread changes the mailbox also carries out its actions. So a lane that ends one call
//! takes its next without a trip through the system lane.

pub mod actor;
mod background;
mod batch;
mod call;
pub mod failure;
pub mod inputs;
mod job;
mod lane;
mod mailbox;
mod stop;
mod waits;
pub mod worker;

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Instant;

use actor::{ActorType, Constructor};
use batch::Gathering;
use futures::future::try_join_all;
use job::Job;
use lane::{Lanes, MainThread, Wakeup};
use mailbox::{Action, Mailbox, Standing};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use stayput_gpu_objects::{Envelope, ObjectId, check_devices};
use stayput_scheduler::DeathCause;
pub(crate) use waits::{
    DEADLINE, current, deadline, finish_after, is_cancelled, lineage, note_call_blocked, note_wait,
};
pub use waits::{running_call, wake_on_cancel};

use crate::proto::actors::Identity;
use crate::proto::inspection::Waiting;
use crate::proto::message::{ActorOptions, Ending};
use crate::proto::spec::ActorSpec;
use crate::shell::blocked::blocked_if_slow;
use crate::shell::command::Command;
use crate::shell::hosting::{Admitted, Caller, Hosted};
use crate::shell::journal::Ran;
use crate::shell::runtime::Runtime;
use crate::shell::slot::{Outcome, Slot};
use crate::shell::stack::ThreadId;
use crate::shell::{fetch, supervision};
use crate::{Error, Result};

pub(crate) struct Host {
    pub spec: &'static ActorSpec,
    pub name: Arc<str>,
    /// Whether it shares the process of an earlier actor, or of tasks.
    pub is_packed: bool,
    pub mailbox_limit: usize,
    construct: &'static Constructor,
    runtime: Runtime,
    /// Its token's identity.
    pub id: ObjectId,
    /// Its token, which is held while it has unfinished calls.
    token: Mutex<(Weak<Slot>, Option<Arc<Slot>>)>,
    /// Whether it has crashed, or takes no more calls.
    is_closing: AtomicBool,
    state: Mutex<State>,
}

struct State {
    mailbox: Mailbox<Box<Job>>,
    lanes: Lanes,
    /// How often each running call awaits each object.
    awaited: FxHashMap<(ObjectId, ObjectId), (usize, Weak<Slot>)>,
    /// Whether something looks for circles among those.
    is_watched: bool,
    /// When each running call began, and on which thread.
    begun: FxHashMap<ObjectId, (Instant, ThreadId)>,
    /// The running calls that are at an `.await`.
    suspended: FxHashMap<ObjectId, Waker>,
    /// The running calls that have been cancelled.
    cancelled: FxHashSet<ObjectId>,
    /// By the first call of each batch that has yet to run.
    gatherings: FxHashMap<ObjectId, Gathering>,
}

impl Host {
    fn start(
        runtime: Runtime,
        main: &MainThread,
        ActorType { spec, construct }: ActorType,
        identity: &Identity,
        options: &ActorOptions,
    ) -> Arc<Self> {
        let host = Arc::new_cyclic(|host| Self {
            spec,
            name: identity.name.clone(),
            is_packed: identity.is_packed,
            mailbox_limit: identity.mailbox_limit,
            construct,
            runtime,
            id: identity.token,
            token: Mutex::default(),
            is_closing: AtomicBool::new(false),
            state: Mutex::new(State {
                mailbox: Mailbox::new(spec.all_lanes(), options.fetch_budget_bytes),
                lanes: Lanes::start(host.clone(), spec, main),
                awaited: FxHashMap::default(),
                is_watched: false,
                begun: FxHashMap::default(),
                suspended: FxHashMap::default(),
                cancelled: FxHashSet::default(),
                gatherings: FxHashMap::default(),
            }),
        });
        host.state.lock().lanes.open();
        host
    }

    /// The slot of a handle to this actor, which is always to be had while a call is unfinished.
    pub fn handle(&self) -> Option<Arc<Slot>> {
        match self.runtime.incarnation.get().filter(|_| !self.is_packed) {
            Some(incarnation) => Some(supervision::follow(&self.runtime, &incarnation.supervisor)),
            None => self.token.lock().0.upgrade(),
        }
    }

    /// Changes the state, and does all that follows.
    fn update(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let mut to_wake = SmallVec::<[_; 2]>::new();
        while let Some(action) = state.mailbox.poll_action() {
            match action {
                Action::Start(lane, job) => match state.lanes.assign(lane, job) {
                    Ok(wakeup) => to_wake.extend(wakeup),
                    Err((job, cause)) => {
                        let reason = format!(
                            "it cannot start a thread for lane {}: {cause}",
                            self.spec.lane(lane).name
                        );
                        let cause = DeathCause::Crashed(reason);
                        self.close();
                        let error = Error::ended(&self.name, cause.clone(), false);
                        self.finish(job.object, job.caller, Err(error));
                        self.crash_with(&mut state, cause);
                    }
                },
                Action::Join { first, job, is_last } => {
                    let Gathering { jobs, waker } = state.gatherings.entry(first).or_default();
                    jobs.push(job);
                    waker.take_if(|_| is_last).into_iter().for_each(Waker::wake);
                }
                Action::Size(call) => {
                    if let Some(job) = state.mailbox.payload(call) {
                        self.prepare(
                            job,
                            self.clone().size(call, job.objects().cloned().collect()),
                        );
                    }
                }
                Action::Fetch(call) => {
                    if let Some(job) = state.mailbox.payload(call) {
                        let (objects, transport) =
                            (job.objects().cloned().collect(), job.caller.transport.clone());
                        self.prepare(job, self.clone().fetch(call, objects, transport));
                    }
                }
                Action::Refuse(job) => {
                    let (actor, method) = (self.name.to_string(), job.method.spec.name.to_owned());
                    self.finish(job.object, job.caller, Err(Error::Deadlock { actor, method }));
                }
            }
        }
        // A thread that is woken under the lock runs at once, only to wait for it.
        drop(state);
        to_wake.into_iter().for_each(Wakeup::send);
    }

    fn prepare(&self, job: &Job, work: impl Future<Output = ()> + Send + 'static) {
        job.preparing.set(Some(self.runtime.spawn_in_turns(work)));
    }

    async fn size(self: Arc<Self>, call: ObjectId, objects: Vec<Arc<Slot>>) {
        async fn size(slot: Arc<Slot>) -> Result<u64> {
            match blocked_if_slow(&slot.runtime, pin!(slot.finished())).await {
                Outcome::Here(_) | Outcome::Unheard(_) => Ok(0),
                Outcome::Stored { len_bytes, .. } => Ok(len_bytes),
                Outcome::Failed(error) => Err(*error),
            }
        }
        match try_join_all(objects.into_iter().map(size)).await {
            Ok(sizes) => {
                self.update(|state| state.mailbox.handle_sized(call, sizes.into_iter().sum()))
            }
            Err(error) => self.fail(call, error),
        }
    }

    async fn fetch(
        self: Arc<Self>,
        call: ObjectId,
        objects: Vec<Arc<Slot>>,
        transport: Option<Arc<str>>,
    ) {
        let fetches: Vec<_> =
            objects.iter().map(|slot| fetch::value(slot, transport.as_deref())).collect();
        match try_join_all(fetches).await {
            Ok(values) => {
                drop(objects);
                self.update(|state| {
                    if let Some(job) = state.mailbox.payload(call) {
                        job.fetched.set(values);
                    }
                    state.mailbox.handle_fetched(call);
                });
            }
            Err(error) => self.fail(call, error),
        }
    }

    fn fail(self: &Arc<Self>, call: ObjectId, error: Error) {
        self.update(|state| {
            if let Some(job) = state.mailbox.handle_failure(call) {
                self.finish(call, job.caller, Err(error));
            }
        });
    }

    /// Nothing more starts, and the process ends unless the fault is a packed actor's alone.
    fn crash(&self, cause: DeathCause) {
        self.crash_with(&mut self.state.lock(), cause);
    }

    fn close_and_crash(&self, cause: DeathCause) {
        self.close();
        self.crash(cause);
    }

    fn crash_with(&self, state: &mut State, cause: DeathCause) {
        state.mailbox.handle_crash();
        self.runtime.submit(match self.is_packed && check_devices().is_ok() {
            true => Command::EndPacked(self.id, cause),
            false => Command::Retire(cause),
        });
    }

    /// The error of a call after which a device can never be used again.
    fn device_failure(&self) -> Option<(Error, DeathCause)> {
        let cause = DeathCause::Crashed(check_devices().err()?.to_string());
        self.close();
        Some((Error::ended(&self.name, cause.clone(), true), cause))
    }

    /// Hands in the result of a call that began to run at `start`.
    fn deliver(self: &Arc<Self>, job: Job, start: Instant, value: Result<Arc<Envelope>>) {
        // The calls that it made have the same deadline, and may have met it a moment sooner.
        let value = value.map_err(|error| match error {
            Error::Method { .. } => job.overdue().unwrap_or(error),
            _ => error,
        });
        let Job { object, caller, method, lineage, .. } = job;
        self.runtime.journal.lock().note_call(Ran {
            call: object,
            lineage,
            actor: self.name.clone(),
            method: method.spec.name,
            lane: self.spec.lane(method.lane).name,
            start,
            end: Instant::now(),
            failed: value.is_err(),
        });
        match value {
            Ok(envelope) => self.finish_after_work(object, caller, envelope),
            Err(error) => self.finish(object, caller, Err(error)),
        }
    }

    /// A result is finished when the device work queued before it has ended. The lane does not wait
    /// for that, and no consumer has to.
    fn finish_after_work(
        self: &Arc<Self>,
        object: ObjectId,
        caller: Caller,
        envelope: Arc<Envelope>,
    ) {
        if envelope.fences().are_done() {
            return self.finish(object, caller, Ok(envelope));
        }
        let host = self.clone();
        self.runtime.after(envelope.fences().clone(), move |ended| {
            match ended.is_err().then(|| host.device_failure()).flatten() {
                None => host.finish(object, caller, ended.map(|()| envelope)),
                Some((error, cause)) => {
                    host.finish(object, caller, Err(error));
                    host.crash(cause);
                }
            }
        });
    }

    fn finish(&self, object: ObjectId, caller: Caller, value: Result<Arc<Envelope>>) {
        let value = value.map_err(Box::new).map(|mut envelope| {
            if caller.transport.is_some()
                && let Some(own) = Arc::get_mut(&mut envelope)
            {
                own.transport.clone_from(&caller.transport);
            }
            envelope
        });
        self.runtime.submit(Command::Finish { actor: self.id, object, caller, value });
    }
}

impl Hosted for Host {
    fn hold_token(&self, token: Option<Arc<Slot>>) {
        let mut held = self.token.lock();
        token.iter().for_each(|token| held.0 = Arc::downgrade(token));
        held.1 = token;
    }

    fn admit(self: Arc<Self>, call: Admitted) {
        let (overtakes, job) = (call.overtakes, Box::new(Job::new(call)));
        let has_objects = job.objects().next().is_some();
        let own = job.objects().filter(|slot| slot.keeper.id == self.runtime.me.id);
        let (call, needs) = (job.object, own.map(|slot| slot.call).collect::<Vec<_>>());
        self.update(|state| {
            state.mailbox.handle_call(call, job.method.into(), has_objects, overtakes, job);
            needs.into_iter().for_each(|needed| state.mailbox.handle_need(call, needed));
        });
    }

    fn stop(self: Arc<Self>, in_good_order: bool) {
        self.state.lock().lanes.stop(self.clone(), in_good_order);
    }

    fn runs_a_call(&self) -> bool {
        !self.state.lock().mailbox.running().is_empty()
    }

    fn close(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
    }

    fn is_closing(&self) -> bool {
        self.is_closing.load(Ordering::Relaxed)
    }

    fn cancel(self: Arc<Self>, call: ObjectId, upstream: bool) {
        let (mut job, mut inputs) = (None, Vec::new());
        self.update(|state| {
            job = state.mailbox.handle_failure(call);
            if let Standing::Running = state.mailbox.standing(call) {
                let awaited = state.awaited.iter().filter(|(key, _)| key.0 == call);
                inputs.extend(awaited.filter_map(|(_, (_, slot))| slot.upgrade()));
                state.cancelled.insert(call);
                state.suspended.remove(&call).into_iter().for_each(Waker::wake);
            }
        });
        inputs.extend(job.iter().flat_map(|job| job.objects()).cloned());
        inputs.iter().filter(|_| upstream).for_each(|input| input.end(Ending::Unneeded));
        if let Some(job) = job {
            self.finish(call, job.caller, Err(Error::Cancelled { object: call }));
        }
    }

    fn cancel_all(self: Arc<Self>) -> Vec<ObjectId> {
        self.fail_waiting(&DeathCause::Stopped);
        let running = Vec::from_iter(self.state.lock().mailbox.running());
        running.iter().for_each(|&call| self.clone().cancel(call, false));
        running
    }

    fn fail_waiting(&self, cause: &DeathCause) {
        let waiting = self.state.lock().mailbox.handle_death();
        for job in waiting {
            let error = Error::ended(&self.name, cause.clone(), false);
            self.finish(job.object, job.caller, Err(error));
        }
    }

    fn running(&self) -> Vec<(ObjectId, Instant, ThreadId)> {
        self.state.lock().begun.iter().map(|(&call, &(since, at))| (call, since, at)).collect()
    }

    fn explain(&self, call: ObjectId) -> Waiting {
        let state = self.state.lock();
        let unfinished = |job: &Job| {
            job.objects().filter(|slot| slot.known().is_none()).map(|slot| slot.object).collect()
        };
        let (reason, objects) = match state.mailbox.standing(call) {
            Standing::Running => {
                let awaited: Vec<_> =
                    state.awaited.keys().filter(|key| key.0 == call).map(|key| key.1).collect();
                (
                    if awaited.is_empty() { "its method is running" } else { "its method awaits" },
                    awaited,
                )
            }
            Standing::Arguments(job) => {
                ("it waits for its arguments to be finished and fetched", unfinished(job))
            }
            Standing::Budget => ("its arguments wait for room in fetch_budget_bytes", Vec::new()),
            Standing::Behind(earlier) => {
                ("it is behind an earlier call of its caller's", vec![earlier])
            }
            Standing::Queued(running) => {
                ("it is ready, and waits for running calls to end", running)
            }
            Standing::Ended => (
                "its method has returned, and the device work queued before has not ended",
                Vec::new(),
            ),
        };
        let awaited = state.awaited.iter().filter(|(key, _)| key.0 == call);
        let inputs = state.mailbox.payload(call).into_iter().flat_map(|job| job.objects()).cloned();
        let slots = awaited.filter_map(|(_, (_, slot))| slot.upgrade()).chain(inputs);
        let keepers = slots.map(|slot| (slot.object, slot.keeper.clone())).collect();
        let running_for = state.begun.get(&call).map(|(since, _)| since.elapsed());
        Waiting { keepers, running_for, ..Waiting::new(reason, objects) }
    }
}
