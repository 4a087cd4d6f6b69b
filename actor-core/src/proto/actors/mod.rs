//! The actors that this process hosts: its first, and any that are packed beside it.
//!
//! An actor's *token* is the result of its constructor, which handles hold.
//!
//! Invariants:
//! 1. An actor takes calls until its token is freed or it is told to end. If that is in good order, it
//!    still takes those that it makes on itself for the sake of another process's.
//! 2. It is stopped once, and not while it has an unfinished call.
//! 3. Each watcher hears of its end once: when it has crashed, or else when it has been dropped.
//! 4. The head knows whether a hook is yet to run, so that the end of the job does not cut it short.
//! 5. The main thread ends when every actor has been dropped, and no other can come.

mod watchers;

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_scheduler::{Cleanup, DeathCause, Name, ToHead};
use stayput_transports::link::Peer;
pub use watchers::Watcher;
use watchers::Watchers;

use super::message::{ActorOptions, Lineage};
use super::spec::ActorSpec;
use crate::{Error, Result};

pub enum Action<H> {
    Tell(ToHead),
    Cleanups(Option<Cleanup>),
    /// No more calls come.
    Close(H),
    /// Fail the calls that have not started.
    FailWaiting(H, DeathCause),
    /// Fail those, cancel those that run, and report the latter.
    Interrupt(ObjectId, H),
    /// Drop the actor, after its hook if it stops in good order.
    Stop {
        host: H,
        in_good_order: bool,
    },
    Ended(Watcher, Error),
    EndMainThread,
}

/// What never changes about an actor.
pub struct Identity {
    pub token: ObjectId,
    pub spec: &'static ActorSpec,
    pub name: Arc<str>,
    /// Whether it shares the process of an earlier actor, or of tasks.
    pub is_packed: bool,
    pub mailbox_limit: usize,
}

pub struct Actor<H> {
    pub identity: Arc<Identity>,
    pub host: H,
    pub unfinished_calls: usize,
    /// Why it takes no more calls, though it may have handles.
    pub death: Option<DeathCause>,
    registered: Option<Name>,
    is_stopping: bool,
    /// Whether its mailbox starts no more calls.
    is_interrupted: bool,
}

/// With `H` what runs an actor's calls.
pub struct Actors<H> {
    me: Arc<Peer>,
    /// By token.
    all: FxHashMap<ObjectId, Actor<H>>,
    /// The one that the process was started for.
    first: Option<(ObjectId, H)>,
    is_restartable: bool,
    /// From when the worker is ready until it takes no more actors.
    is_open: bool,
    runs_tasks: bool,
    /// Whether the head has said that no more tasks come, which may be before the worker is ready.
    is_let_go: bool,
    /// Until the first constructor's call arrives, the process that is to make it.
    spawner: Option<ProcessId>,
    packed_made: u64,
    /// By token, the names of the actors that have not been dropped yet.
    undropped: FxHashMap<ObjectId, Arc<str>>,
    watchers: Watchers,
    cleanups: Cleanups,
    actions: VecDeque<Action<H>>,
}

#[derive(Default)]
struct Cleanups {
    /// The actors that have an `on_stop` hook, and have not been dropped.
    hooked: FxHashSet<ObjectId>,
    /// How many actors are in their hook or their drop.
    stopping: usize,
    has_job_ended: bool,
    told: Option<Cleanup>,
    /// The restartable actor that has given up its calls, and those that it ran then.
    interrupted: Option<(ObjectId, Vec<ObjectId>)>,
}

impl<H: Clone> Actors<H> {
    pub fn new(me: Arc<Peer>) -> Self {
        let (all, first, spawner, packed_made, undropped, watchers, cleanups, actions) =
            Default::default();
        let [is_restartable, is_open, runs_tasks, is_let_go] = [false; 4];
        Self {
            me,
            all,
            first,
            is_restartable,
            is_open,
            runs_tasks,
            is_let_go,
            spawner,
            packed_made,
            undropped,
            watchers,
            cleanups,
            actions,
        }
    }

    pub fn poll_action(&mut self) -> Option<Action<H>> {
        self.actions.pop_front()
    }

    pub fn get(&self, token: ObjectId) -> Option<&Actor<H>> {
        self.all.get(&token)
    }

    pub fn all(&self) -> impl Iterator<Item = &Actor<H>> {
        self.all.values()
    }

    /// The first actor, if a successor can take its calls.
    pub fn restartable(&self) -> Option<&H> {
        self.first.as_ref().filter(|_| self.is_restartable).map(|(_, host)| host)
    }

    /// If a restartable actor's call has ended for the sake of its hook or its move, the error that lets its
    /// caller try the next incarnation.
    pub fn interruption(&self, token: ObjectId, call: ObjectId, error: &Error) -> Option<Error> {
        let (_, running) = self.cleanups.interrupted.as_ref().filter(|it| it.0 == token)?;
        let ended = |has_run| Error::ended(&self.me.name, DeathCause::Stopped, has_run);
        match running.contains(&call) {
            true => matches!(error, Error::Cancelled { .. }).then(|| ended(true)),
            false => Some(ended(false)).filter(|ended| ended == error),
        }
    }

    /// The worker can take actors: first the one that `spawner` will make, or else tasks.
    pub fn handle_ready(&mut self, spawner: Option<ProcessId>) {
        (self.is_open, self.runs_tasks, self.spawner) = (true, spawner.is_none(), spawner);
        let news = spawner.map(ToHead::Watch).into_iter().chain([ToHead::Ready(self.me.clone())]);
        self.actions.extend(news.map(Action::Tell));
        self.close_if_idle();
    }

    /// The first actor will be an incarnation of a restartable one.
    pub fn handle_incarnation(&mut self) {
        self.is_restartable = true;
    }

    /// No more tasks come.
    pub fn handle_let_go(&mut self) {
        self.is_let_go = true;
        self.close_if_idle();
    }

    /// A constructor's call has come. `spec` is this program's under its key, and `start` makes its
    /// host.
    pub fn handle_construct(
        &mut self,
        token: ObjectId,
        spec: Option<&'static ActorSpec>,
        options: &ActorOptions,
        start: impl FnOnce(Arc<Identity>) -> H,
    ) -> Result<()> {
        let process = &self.me.name;
        let spec = match spec.filter(|spec| spec.constructor_id == options.constructor_id) {
            _ if !self.is_open => return Err(self.gone(token)),
            Some(spec) => spec,
            None => {
                let key = &options.key;
                return Err(Error::usage(format!(
                    "{process} runs another program, which has no {key}"
                )));
            }
        };
        let is_packed = self.spawner.take().is_none();
        let name: Arc<str> = match (is_packed, self.runs_tasks) {
            (false, _) => process.as_str().into(),
            (true, true) => spec.task_name(&self.me).into(),
            (true, false) => format!("{}#{}@{process}", spec.name, self.packed_made).into(),
        };
        self.packed_made += u64::from(is_packed);
        self.undropped.insert(token, name.clone());
        let mailbox_limit = options.mailbox_limit;
        let identity = Arc::new(Identity { token, spec, name, is_packed, mailbox_limit });
        let (host, registered) = (start(identity.clone()), options.name.clone());
        if !is_packed {
            self.first = Some((token, host.clone()));
        }
        let (unfinished_calls, death, is_stopping, is_interrupted) = Default::default();
        let actor = Actor {
            identity,
            host,
            unfinished_calls,
            death,
            registered,
            is_stopping,
            is_interrupted,
        };
        self.all.insert(token, actor);
        if spec.has_stop_hook {
            self.cleanups.hooked.insert(token);
            self.report_cleanups();
        }
        Ok(())
    }

    /// The actor that is to run a call for `token`, which `is_held` unless its handle was lost in
    /// flight.
    #[inline]
    pub fn callee(
        &self,
        (token, is_held): (ObjectId, bool),
        call: ObjectId,
        lineage: Option<Lineage>,
    ) -> Result<&Identity> {
        let is_for_another = || {
            call.origin() == self.me.id
                && lineage.is_some_and(|it| it.parent.origin() != self.me.id)
        };
        let takes = |actor: &&Actor<H>| match &actor.death {
            None => true,
            Some(cause) => {
                *cause == DeathCause::Stopped
                    && !actor.is_stopping
                    && !actor.is_interrupted
                    && is_for_another()
            }
        };
        let actor = self.all.get(&token).filter(|_| is_held).filter(takes);
        actor.map(|actor| &*actor.identity).ok_or_else(|| self.gone(token))
    }

    /// A call is given to its [callee](Self::callee).
    #[inline]
    pub fn handle_call(&mut self, token: ObjectId) -> &Actor<H> {
        let actor = self.all.get_mut(&token).expect("it is the callee");
        actor.unfinished_calls += 1;
        actor
    }

    /// It gives the actor's host if that was its last unfinished call.
    #[inline]
    pub fn handle_finish(&mut self, token: ObjectId) -> Option<&H> {
        let actor = self.all.get_mut(&token).expect("a busy actor holds its token");
        actor.unfinished_calls -= 1;
        if actor.death.is_some() {
            self.actions.extend(actor.stop_if_idle());
        }
        (actor.unfinished_calls == 0).then_some(&actor.host)
    }

    /// An object has been freed, which may be a token.
    #[inline]
    pub fn handle_freed(&mut self, token: ObjectId) {
        if let Some(mut actor) = self.all.remove(&token) {
            self.actions.extend(actor.stop_if_idle());
            self.actions.extend(actor.unregister());
        }
    }

    /// The actor is to refuse later calls, and be dropped once it has none.
    pub fn handle_stop(&mut self, token: ObjectId) {
        let Some(actor) = self.all.get_mut(&token) else { return };
        actor.death.get_or_insert(DeathCause::Stopped);
        self.actions.push_back(Action::Close(actor.host.clone()));
        self.actions.extend(actor.stop_if_idle());
        self.actions.extend(actor.unregister());
    }

    /// A packed actor has crashed or is killed. Its waiting calls fail too.
    pub fn handle_crash(&mut self, token: ObjectId, cause: DeathCause) {
        let Some(actor) = self.all.get_mut(&token).filter(|it| it.identity.is_packed) else {
            return;
        };
        actor.death.take_if(|earlier| *earlier == DeathCause::Stopped);
        let cause = actor.death.get_or_insert(cause).clone();
        self.actions.push_back(Action::FailWaiting(actor.host.clone(), cause.clone()));
        self.handle_stop(token);
        self.tell_watchers(token, cause);
        self.cleanups.hooked.remove(&token);
        self.report_cleanups();
    }

    /// An actor's lane has begun its hook or its drop.
    pub fn handle_stopping(&mut self) {
        self.cleanups.stopping += 1;
        self.report_cleanups();
    }

    /// It has been dropped. `failure` says how its hook or its drop failed.
    pub fn handle_stopped(&mut self, token: ObjectId, failure: Option<DeathCause>) {
        let actor = self.all.get_mut(&token);
        let earlier = actor.as_ref().and_then(|actor| actor.death.clone());
        let cause = earlier.filter(|it| *it != DeathCause::Stopped).or(failure.clone());
        actor.into_iter().for_each(|actor| actor.death = cause.clone().or(actor.death.take()));
        // The process stays for its objects all the same.
        let failure = failure.filter(|_| self.first.as_ref().is_some_and(|it| it.0 == token));
        self.actions.extend(failure.map(|failure| Action::Tell(ToHead::Exiting(failure))));
        self.tell_watchers(token, cause.unwrap_or(DeathCause::Stopped));
        self.undropped.remove(&token);
        self.cleanups.hooked.remove(&token);
        self.cleanups.stopping -= 1;
        self.report_cleanups();
        self.close_if_idle();
    }

    pub fn handle_watch(&mut self, token: ObjectId, watcher: Watcher) {
        let death = self.all.get(&token).and_then(|actor| actor.death.as_ref());
        match self.undropped.contains_key(&token)
            && death.is_none_or(|it| *it == DeathCause::Stopped)
        {
            true => self.watchers.add(token, watcher),
            false => self.actions.push_back(Action::Ended(watcher, self.gone(token))),
        }
    }

    pub fn handle_unwatch(&mut self, watcher: Watcher) {
        self.watchers.withdraw(watcher);
    }

    pub fn handle_death(&mut self, process: ProcessId) {
        self.watchers.forget(process);
        if self.spawner.take_if(|spawner| *spawner == process).is_some() {
            self.close_if_idle();
        }
    }

    /// The head may have restarted, and know of no cleanup.
    pub fn handle_job_end(&mut self) {
        self.cleanups.has_job_ended = true;
        if self.cleanups.stopping > 0 || !self.cleanups.hooked.is_empty() {
            self.cleanups.told = None;
        }
        self.report_cleanups();
    }

    /// The node is stopping, so the hooks must run now.
    pub fn handle_hooks(&mut self) {
        for token in self.cleanups.hooked.clone() {
            self.handle_stop(token);
            let interrupt = self.get(token).map(|it| Action::Interrupt(token, it.host.clone()));
            self.actions.extend(interrupt);
        }
    }

    /// A retired incarnation leaves the calls that it has not started to its successor.
    pub fn handle_declining(&mut self, token: ObjectId) {
        self.handle_interrupted(token, Vec::new());
        let fail = |actor: &Actor<H>| Action::FailWaiting(actor.host.clone(), DeathCause::Stopped);
        self.actions.extend(self.all.get(&token).map(fail));
    }

    pub fn handle_interrupted(&mut self, token: ObjectId, running: Vec<ObjectId>) {
        self.all.get_mut(&token).into_iter().for_each(|actor| actor.is_interrupted = true);
        if self.is_restartable && self.first.as_ref().is_some_and(|first| first.0 == token) {
            self.cleanups.interrupted.get_or_insert((token, running));
        }
    }

    fn gone(&self, token: ObjectId) -> Error {
        let actor = self.get(token);
        let name = actor.map_or(&*self.me.name, |actor| &actor.identity.name);
        let cause = actor.and_then(|actor| actor.death.clone()).unwrap_or(DeathCause::Stopped);
        Error::ended(name, cause, false)
    }

    fn tell_watchers(&mut self, token: ObjectId, cause: DeathCause) {
        let Some(name) = self.undropped.get(&token) else { return };
        let ended = |watcher| Action::Ended(watcher, Error::ended(name, cause.clone(), false));
        self.actions.extend(self.watchers.take(token).into_iter().map(ended));
    }

    fn report_cleanups(&mut self) {
        let Cleanups { hooked, stopping, has_job_ended, told, .. } = &mut self.cleanups;
        let cleanup = match *stopping > 0 && *has_job_ended {
            true => Some(Cleanup::Stopping),
            false => (!hooked.is_empty()).then_some(Cleanup::Hook),
        };
        if std::mem::replace(told, cleanup) != cleanup {
            self.actions.push_back(Action::Cleanups(cleanup));
        }
    }

    fn close_if_idle(&mut self) {
        let expects_more = self.spawner.is_some() || (self.runs_tasks && !self.is_let_go);
        if self.undropped.is_empty() && !expects_more && std::mem::take(&mut self.is_open) {
            self.actions.push_back(Action::EndMainThread);
        }
    }
}

impl<H: Clone> Actor<H> {
    fn stop_if_idle(&mut self) -> Option<Action<H>> {
        let in_good_order = self.death.as_ref().is_none_or(|cause| *cause == DeathCause::Stopped);
        (self.unfinished_calls == 0 && !std::mem::replace(&mut self.is_stopping, true))
            .then(|| Action::Stop { host: self.host.clone(), in_good_order })
    }

    fn unregister(&mut self) -> Option<Action<H>> {
        Some(Action::Tell(ToHead::Unregister(self.registered.take()?, self.identity.token)))
    }
}
