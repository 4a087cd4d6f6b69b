//! The actors that this process hosts: its first, and any that are packed beside it.
//!
//! An actor's token is the result of its constructor, which handles hold. It stops when that is
//! freed. The process's main thread ends with the last of them.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::{Envelope, ObjectId, ProcessId};
use stayput_scheduler::{DeathCause, Name, ToHead};
use stayput_transports::link::{Peer, Urgency};

use super::System;
use super::holds::Outgoing;
use super::mourners::Mourners;
use super::report::Origin;
use crate::actor::ActorSpec;
use crate::argument::Source;
use crate::chaos::Point;
use crate::host::{Caller, Host, Job, MainThread};
use crate::protocol::{ActorOptions, CONSTRUCTOR, CallHeader, Message, WireOutcome};
use crate::request::{Asker, Attach, Attached, Never, Request};
use crate::slot::Slot;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Actors {
    /// By token.
    pub all: FxHashMap<ObjectId, Actor>,
    /// From when the worker is ready until it takes no more actors.
    main: Option<MainThread>,
    /// Until the first constructor's call arrives, the process that is to make it.
    spawner: Option<ProcessId>,
    /// Whether the head has said that no more tasks come, which may be before the worker is ready.
    is_let_go: bool,
    packed_made: u64,
    /// By token, the names of the actors that have not been dropped yet.
    undropped: FxHashMap<ObjectId, Arc<str>>,
    pub mourners: Mourners,
}

pub(super) struct Actor {
    pub host: Arc<Host>,
    pub unfinished_calls: usize,
    /// Its token, held while there are unfinished calls.
    busy: Option<Arc<Slot>>,
    /// Its token, held for good if it is detached.
    own: Option<Arc<Slot>>,
    name: Option<Name>,
    /// Why it takes no more calls, though it may have handles.
    pub death: Option<DeathCause>,
    is_stopping: bool,
}

impl Actor {
    fn stop(&mut self) {
        if !std::mem::replace(&mut self.is_stopping, true) {
            self.host.stop(self.death.as_ref().is_none_or(|cause| *cause == DeathCause::Stopped));
        }
    }
}

impl System {
    pub(super) fn open_for_actors(&mut self, spawner: Option<ProcessId>, main: MainThread) {
        (self.actors.main, self.actors.spawner) = (Some(main), spawner);
        spawner.into_iter().for_each(|spawner| self.head.send(ToHead::Watch(spawner)));
        self.head.send(ToHead::Ready(self.runtime.me.clone()));
        self.close_if_idle();
    }

    pub(super) fn let_go(&mut self) {
        self.actors.is_let_go = true;
        self.close_if_idle();
    }

    pub(super) fn forget_spawner(&mut self, process: ProcessId) {
        if self.actors.spawner.take_if(|spawner| *spawner == process).is_some() {
            self.close_if_idle();
        }
    }

    pub(super) fn note_stopped(&mut self, token: ObjectId, failure: Option<DeathCause>) {
        let actor = self.actors.all.get_mut(&token);
        let earlier = actor.as_ref().and_then(|actor| actor.death.clone());
        let cause = earlier.filter(|it| *it != DeathCause::Stopped).or(failure.clone());
        actor.into_iter().for_each(|actor| actor.death = cause.clone().or(actor.death.take()));
        // The process stays for its objects all the same.
        if let Some(failure) = failure
            && self.runtime.first_host.get().is_some_and(|host| host.id == token)
        {
            self.head.send(ToHead::Exiting(failure));
        }
        self.tell_mourners(token, cause.unwrap_or(DeathCause::Stopped));
        self.actors.undropped.remove(&token);
        self.chores.hooked.remove(&token);
        self.chores.stopping -= 1;
        self.report_chores();
        self.close_if_idle();
    }

    fn close_if_idle(&mut self) {
        let Actors { main, spawner, is_let_go, undropped, .. } = &mut self.actors;
        let awaits_tasks = self.runtime.runs_tasks.get() == Some(&true) && !*is_let_go;
        if undropped.is_empty() && spawner.is_none() && !awaits_tasks {
            main.take().into_iter().for_each(MainThread::end);
        }
    }

    fn gone(&self, actor: Option<&Actor>) -> Error {
        let name = actor.map_or(&*self.runtime.me.name, |actor| &actor.host.name);
        let cause = actor.and_then(|actor| actor.death.clone()).unwrap_or(DeathCause::Stopped);
        Error::ended(name, cause, false)
    }

    fn refuse_call(&mut self, caller: &Arc<Peer>, object: ObjectId, error: Error) {
        let outcome = match error {
            Error::Died { .. } => WireOutcome::Declined(Box::new(error.clone())),
            _ => WireOutcome::Failed(Box::new(error.clone())),
        };
        self.warn_of_closing(caller);
        self.send(caller, Message::Finished { object, outcome, refs: None }, Urgency::Now);
        self.complete(object, Err(error));
    }

    /// Keeps a caller that is about to hear of a restartable actor's end from calling it again.
    fn warn_of_closing(&mut self, caller: &Arc<Peer>) {
        let first = self.runtime.first_host.get().filter(|_| self.incarnate.is_some());
        if first.is_some_and(|host| host.is_closing()) {
            self.send(caller, Message::Closing, Urgency::Now);
        }
    }

    pub(super) fn take_construct(
        &mut self,
        from: &Arc<Peer>,
        token: ObjectId,
        options: ActorOptions,
        arguments: Vec<Source>,
    ) {
        let Some(main) = &self.actors.main else {
            return self.refuse_call(from, token, self.gone(None));
        };
        let spec =
            ActorSpec::find(&options.key).filter(|spec| spec.interface_id == options.interface_id);
        let Some(spec) = spec else {
            let reason = format!(
                "{} runs another program, which has no {}",
                self.runtime.me.name, options.key
            );
            return self.refuse_call(from, token, Error::usage(reason));
        };
        let is_packed = self.actors.spawner.take().is_none();
        let process = &self.runtime.me.name;
        let name = match (is_packed, self.runtime.runs_tasks.get()) {
            (false, _) => process.clone(),
            (true, Some(true)) => spec.task_name(&self.runtime.me),
            (true, _) => format!("{}#{}@{process}", spec.name, self.actors.packed_made),
        };
        self.actors.packed_made += u64::from(is_packed);
        let host =
            Host::start(self.runtime.clone(), main, spec, token, name.into(), is_packed, &options);
        if !is_packed {
            self.runtime.first_host.get_or_init(|| host.clone());
        }
        self.actors.undropped.insert(token, host.name.clone());
        if spec.has_stop_hook {
            self.chores.hooked.insert(token);
            self.report_chores();
        }
        let (busy, own, death) = Default::default();
        let actor = Actor {
            host,
            unfinished_calls: 0,
            busy,
            own,
            name: options.name,
            death,
            is_stopping: false,
        };
        self.actors.all.insert(token, actor);
        let header =
            CallHeader { lineage: options.lineage, ..CallHeader::new(spec, token, CONSTRUCTOR) };
        self.take_call(from, token, header, false, arguments);
    }

    pub(super) fn take_call(
        &mut self,
        from: &Arc<Peer>,
        object: ObjectId,
        header: CallHeader,
        will_ask: bool,
        arguments: Vec<Source>,
    ) {
        let CallHeader { actor, interface_id, method, transport, lineage, is_rebuild } = header;
        let token = self.token_of(actor);
        // Its token can be gone if the caller's handle was in flight when its sender died.
        let (host, is_idle) = match self.actors.all.get(&token) {
            Some(actor) if actor.host.spec.interface_id != interface_id => {
                let reason = format!(
                    "{} has other methods than the handle that was called",
                    actor.host.name
                );
                return self.refuse_call(from, object, Error::usage(reason));
            }
            Some(actor) if actor.death.is_none() && self.ledger.keeps(token) => {
                (actor.host.clone(), actor.busy.is_none())
            }
            other => return self.refuse_call(from, object, self.gone(other)),
        };
        let busy = is_idle.then(|| self.hold_own(token)).inspect(|busy| host.set_token(busy));
        let actor = self.actors.all.get_mut(&token).expect("it was just found");
        actor.unfinished_calls += 1;
        actor.busy = busy.or(actor.busy.take());
        if method != CONSTRUCTOR {
            let method = host.spec.methods[method as usize].name;
            let origin =
                Origin::Call { token, actor: host.name.clone(), method, caller: from.clone() };
            self.origins.insert(object, origin);
        }
        let caller = Caller { peer: from.clone(), will_ask, transport };
        let (preparing, fetched) = Default::default();
        host.admit(
            Box::new(Job { object, caller, method, lineage, arguments, preparing, fetched }),
            is_rebuild,
        );
    }

    pub(super) fn finish_call(
        &mut self,
        token: ObjectId,
        object: ObjectId,
        caller: &Caller,
        value: Result<Arc<Envelope>>,
    ) {
        self.runtime.traps.pass(Point::Publish);
        self.note_constructed(object, &value);
        if value.is_err() {
            self.warn_of_closing(&caller.peer);
        }
        // The caller's room in the mailbox must be free by the time that its fetch is answered.
        let is_awaited =
            self.endings.abandoned.is_empty() || !self.endings.abandoned.contains(&object);
        match value.as_ref().err().and_then(|error| self.interruption(token, object, error)) {
            Some(error) if is_awaited && self.meet(&caller.peer).is_ok() => {
                self.refuse_call(&caller.peer, object, error)
            }
            _ => {
                if is_awaited {
                    self.send_outcome(&caller.peer, object, &value, caller.will_ask);
                }
                self.complete(object, value);
            }
        }
        let actor = self.actors.all.get_mut(&token).expect("a busy actor holds its token");
        actor.unfinished_calls -= 1;
        if actor.unfinished_calls == 0 {
            actor.busy = None;
            if actor.death.is_some() {
                actor.stop();
            }
        }
    }

    /// Stops the actor whose token has been freed, if it is one's.
    pub(super) fn free_actor(&mut self, token: ObjectId) {
        if let Some(mut actor) = self.actors.all.remove(&token) {
            actor.stop();
            actor.name.into_iter().for_each(|name| self.head.send(ToHead::Unregister(name, token)));
        }
    }

    /// Fails a packed actor's waiting and later calls, and drops it once none runs.
    pub(super) fn end_packed(&mut self, token: ObjectId, cause: DeathCause) {
        let Some(actor) = self.actors.all.get_mut(&token).filter(|actor| actor.host.is_packed)
        else {
            return;
        };
        actor.death.take_if(|earlier| *earlier == DeathCause::Stopped);
        let cause = actor.death.get_or_insert(cause).clone();
        actor.host.fail_waiting(&cause);
        self.stop_actor(token);
        self.tell_mourners(token, cause);
        self.chores.hooked.remove(&token);
        self.report_chores();
    }

    /// Refuses later calls, and drops the actor once it has none.
    pub(super) fn stop_actor(&mut self, token: ObjectId) {
        let Some(actor) = self.actors.all.get_mut(&token) else { return };
        actor.death.get_or_insert(DeathCause::Stopped);
        actor.host.close();
        if actor.unfinished_calls == 0 {
            actor.stop();
        }
        if let Some(name) = actor.name.take() {
            self.head.send(ToHead::Unregister(name, token));
        }
    }

    fn tell_mourners(&mut self, token: ObjectId, cause: DeathCause) {
        let Some(name) = self.actors.undropped.get(&token) else { return };
        let error = Error::ended(name, cause, false);
        for (process, id) in self.actors.mourners.take(token) {
            if let Some(peer) = self.peers.live.get(&process).cloned() {
                self.send_reply(&peer, id, Box::new(Err(error.clone())), Vec::new());
            }
        }
    }

    pub(super) fn report_end(&mut self, token: ObjectId, to: Asker<impl Request<Reply = Never>>) {
        let actor = self.actors.all.get(&token);
        let has_crashed =
            actor.and_then(|a| a.death.as_ref()).is_some_and(|c| *c != DeathCause::Stopped);
        match self.actors.undropped.contains_key(&token) && !has_crashed {
            true => self.actors.mourners.add(token, (to.peer.id, to.id)),
            false => self.refuse(to, self.gone(actor)),
        }
    }

    pub(super) fn detach(&mut self, token: ObjectId) {
        if self.actors.all.contains_key(&token) {
            let own = self.hold_own(token);
            self.actors.all.entry(token).and_modify(|actor| actor.own = Some(own));
        }
    }

    /// Gives a handle to one who has found the actor by its name.
    pub(super) fn attach(&mut self, Attach { actor, interface }: Attach, asker: Asker<Attach>) {
        let token = self.token_of(actor);
        let host = match self.actors.all.get(&token) {
            Some(Actor { host, death: None, .. }) if self.ledger.keeps(token) => host,
            _ => {
                self.warn_of_closing(&asker.peer);
                return self.reply(asker, None);
            }
        };
        if let Err(how) = host.spec.compare(&interface) {
            let reason = format!("{} does not have the interface asked for: {how}", host.name);
            return self.refuse(asker, Error::usage(reason));
        }
        let attached = Attached { mailbox_limit: host.mailbox_limit, is_packed: host.is_packed };
        let token = (token == actor).then(|| Outgoing::Lent(self.hold_own(token)));
        self.reply_with(asker, Some(attached), token.into_iter().collect());
    }
}
