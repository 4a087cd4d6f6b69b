//! Joins the [actors' machine](crate::proto::actors) to their hosts and their callers.

use std::sync::Arc;
use std::time::Duration;

use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_scheduler::{DeathCause, ToHead};
use stayput_transports::group::Roster;
use stayput_transports::link::{Peer, Urgency};

use super::calls::{Source, construct, reorder};
use super::command::{Command, Timer};
use super::exchange::{Exchange, Outgoing};
use super::groups;
use super::hosting::{Admitted, Caller, Hosted, Hosting};
use super::runtime::Runtime;
use super::slot::Slot;
use super::supervision::{Follower, Recipe, handle_object};
use crate::Error;
use crate::proto::actors::{self, Actor, Actors};
use crate::proto::faults::Point;
use crate::proto::incarnation::{self, Incarnation, SPAN};
use crate::proto::message::{ActorOptions, CallHeader, Extras, Message, WireOutcome};
use crate::proto::objects::{Origin, Value};
use crate::proto::request::{Asker, Attach, Attached, StopCalling};
use crate::proto::spec::{ANY, CONSTRUCTOR, Method};

pub struct Residents {
    pub actors: Actors<Arc<dyn Hosted>>,
    main: Option<Box<dyn Hosting>>,
    /// The tokens of the detached actors.
    detached: Vec<Arc<Slot>>,
    restartable: Option<Restartable>,
}

/// An incarnation calls its own constructor, and keeps the token until the head retires it.
struct Restartable {
    incarnation: Incarnation,
    group_timeout: Duration,
    _held: (Arc<Slot>, Arc<Follower>),
}

impl Residents {
    pub fn new(me: Arc<Peer>) -> Self {
        Self { actors: Actors::new(me), main: None, detached: Vec::new(), restartable: None }
    }

    /// Does the next thing that its machines ask for. False if there is none.
    #[inline]
    pub fn act(&mut self, exchange: &mut Exchange) -> bool {
        if let Some(action) = self.actors.poll_action() {
            self.act_for_actors(exchange, action);
        } else if let Some(action) = self.incarnation().and_then(Incarnation::poll_action) {
            match action {
                incarnation::Action::Tell(news) => exchange.wires.tell_head(news),
                incarnation::Action::Fail(cause) => exchange.runtime.submit(Command::Retire(cause)),
                incarnation::Action::Stop(token) => self.actors.handle_stop(token),
                incarnation::Action::AwaitSpan => exchange.after(SPAN, Timer::Span),
                incarnation::Action::AwaitProgress => {
                    exchange.after(exchange.runtime.detection(), Timer::Progress)
                }
                incarnation::Action::Decline(token) => self.actors.handle_declining(token),
            }
        } else {
            return false;
        }
        true
    }

    fn act_for_actors(&mut self, exchange: &mut Exchange, action: actors::Action<Arc<dyn Hosted>>) {
        use actors::Action::*;
        match action {
            Tell(news) => exchange.wires.tell_head(news),
            Cleanups(cleanup) => {
                let timeout = exchange.runtime.config.stop_timeout;
                exchange
                    .wires
                    .tell_head(ToHead::Cleanups(cleanup.map(|cleanup| (cleanup, timeout))));
            }
            Close(host) => host.close(),
            FailWaiting(host, cause) => host.fail_waiting(&cause),
            Interrupt(token, host) => self.actors.handle_interrupted(token, host.cancel_all()),
            Stop { host, in_good_order } => host.stop(in_good_order),
            Ended((process, id), error) => {
                if let Some(peer) = exchange.peers.live(process).cloned() {
                    exchange.send_reply(&peer, id, Box::new(Err(error)), Vec::new());
                }
            }
            EndMainThread => self.main.take().into_iter().for_each(Hosting::end),
        }
    }

    pub fn incarnation(&mut self) -> Option<&mut Incarnation> {
        self.restartable.as_mut().map(|it| &mut it.incarnation)
    }

    pub fn check_progress(&mut self) {
        let busy = self.actors.all().find(|it| !it.identity.is_packed && it.unfinished_calls > 0);
        if let Some((runs, incarnation)) =
            busy.map(|it| it.host.runs_a_call()).zip(self.incarnation())
        {
            incarnation.handle_progress(runs);
        }
    }

    /// The token of the actor that a handle's object stands for.
    pub fn token_of(&mut self, handle: ObjectId) -> ObjectId {
        self.incarnation().map_or(handle, |incarnation| incarnation.handle_use(handle))
    }

    pub fn open(&mut self, spawner: Option<ProcessId>, main: Box<dyn Hosting>) {
        self.main = Some(main);
        self.actors.handle_ready(spawner);
    }

    pub fn incarnate(&mut self, runtime: &Runtime, orders: stayput_scheduler::Incarnation) {
        let orders = runtime.incarnation.get_or_init(|| orders);
        if self.restartable.is_some() {
            return;
        }
        let follower = Follower::of(runtime, &orders.supervisor);
        follower.become_self(runtime.me.clone());
        let read = |recipe: Recipe| Ok((recipe.group_timeout, recipe.read(runtime)?));
        let (group_timeout, (options, arguments)) =
            match Recipe::open(&orders.recipe).and_then(read) {
                Ok(read) => read,
                Err(error) => {
                    return runtime.submit(Command::Retire(DeathCause::Crashed(error.to_string())));
                }
            };
        let token = construct(runtime, &runtime.me, options, arguments);
        let (name, handle) = (runtime.me.name.clone(), handle_object(orders.supervisor.id));
        self.actors.handle_incarnation();
        self.restartable = Some(Restartable {
            incarnation: Incarnation::new(name, orders.number, handle, token.object),
            group_timeout: group_timeout.unwrap_or(groups::DEFAULT_TIMEOUT),
            _held: (token, follower),
        });
    }

    /// Retires this incarnation once each of these processes has sent its last call, or is lost.
    pub fn hand_over(&self, runtime: &Runtime, callers: Vec<Arc<Peer>>) {
        let Some(supervisor) = runtime.incarnation.get().map(|it| it.supervisor.id) else { return };
        let ask = |caller| runtime.ask(caller, StopCalling { supervisor });
        let (asked, retiring) = (Vec::from_iter(callers.iter().map(ask)), runtime.clone());
        runtime.spawn(async move {
            for mut asked in asked {
                let _ = asked.reply().await;
            }
            retiring.submit(Command::HandedOver);
        });
    }

    /// Forms the gang's group, as its rank 0.
    pub fn assemble(&self, runtime: &Runtime, members: Vec<Arc<Peer>>) {
        let Some(Restartable { group_timeout: timeout, .. }) = self.restartable else { return };
        let (former, id) = (runtime.clone(), runtime.own_object_id());
        let roster = Roster { id, members, timeout, forced_backend: None, is_default: true };
        runtime.spawn(async move {
            former.submit(match groups::form(&former, Arc::new(roster)).await {
                Ok(_) => Command::Head(ToHead::Assembled),
                Err(error) => Command::Retire(DeathCause::Crashed(error.to_string())),
            });
        });
    }

    pub fn take_construct(
        &mut self,
        exchange: &mut Exchange,
        (from, token): (&Arc<Peer>, ObjectId),
        options: ActorOptions,
        arguments: Vec<Source>,
    ) {
        let main = self.main.as_ref();
        let spec = main.and_then(|main| main.find(&options.key));
        let start = |identity| main.expect("it has found the type").start(identity, &options);
        match self.actors.handle_construct(token, spec, &options, start) {
            Ok(()) => {
                let caller = Caller { peer: from.clone(), will_ask: false, transport: None };
                let (object, method, lineage) = (token, Method::CONSTRUCTOR, options.lineage);
                let (time_left, overtakes) = (None, false);
                let call =
                    Admitted { object, caller, method, lineage, time_left, arguments, overtakes };
                self.admit(exchange, token, call);
            }
            Err(error) => self.refuse_call(exchange, from, token, error),
        }
    }

    pub fn take_call(
        &mut self,
        exchange: &mut Exchange,
        (from, object): (&Arc<Peer>, ObjectId),
        mut header: CallHeader,
        will_ask: bool,
        arguments: Vec<Source>,
    ) {
        let Extras { transport, lineage, time_left, is_unordered: overtakes, .. } =
            header.take_extras();
        let token = self.token_of(header.actor);
        let callee =
            self.actors.callee((token, exchange.objects.ledger().keeps(token)), object, lineage);
        let found = callee.and_then(|callee| {
            callee
                .spec
                .find(&header.method)
                .map_err(|how| Error::usage(format!("{} {how}", callee.name)))
        });
        let (method, arguments) = match found {
            Ok((method, None)) => (method, arguments),
            Ok((method, Some(order))) => (method, reorder(arguments, &order)),
            Err(error) => return self.refuse_call(exchange, from, object, error),
        };
        let caller = Caller { peer: from.clone(), will_ask, transport };
        let call = Admitted { object, caller, method, lineage, time_left, arguments, overtakes };
        self.admit(exchange, token, call);
    }

    #[inline]
    fn admit(&mut self, exchange: &mut Exchange, token: ObjectId, call: Admitted) {
        let Actor { identity, host, unfinished_calls, .. } = self.actors.handle_call(token);
        if *unfinished_calls == 1 {
            host.hold_token(Some(exchange.hold_own(token)));
        }
        if call.method.number != CONSTRUCTOR {
            let (actor, method) = (identity.name.clone(), call.method.spec.name);
            let origin = Origin::Call { token, actor, method, caller: call.caller.peer.clone() };
            exchange.objects.handle_origin(call.object, origin);
        }
        host.clone().admit(call);
    }

    pub fn finish_call(
        &mut self,
        exchange: &mut Exchange,
        (token, object): (ObjectId, ObjectId),
        caller: &Caller,
        value: Value,
    ) {
        exchange.runtime.traps.pass(Point::Publish);
        if let Some(incarnation) = self.incarnation() {
            incarnation.handle_result(object, value.as_ref().err());
        }
        if value.is_err() {
            self.warn_of_closing(exchange, &caller.peer);
        }
        let is_awaited = !exchange.objects.is_abandoned(object);
        match value.as_ref().err().and_then(|it| self.actors.interruption(token, object, it)) {
            Some(error) if is_awaited && exchange.meet(&caller.peer) => {
                self.refuse_call(exchange, &caller.peer, object, error)
            }
            _ => {
                // The caller's room in the mailbox must be free by the time that its fetch is answered.
                if is_awaited {
                    exchange.send_outcome(&caller.peer, object, &value, caller.will_ask);
                }
                exchange.objects.handle_value(object, value);
            }
        }
        self.actors.handle_finish(token).into_iter().for_each(|host| host.hold_token(None));
    }

    fn refuse_call(&self, exchange: &mut Exchange, to: &Arc<Peer>, object: ObjectId, error: Error) {
        let outcome = match error {
            Error::Died { .. } => WireOutcome::Declined(Box::new(error.clone())),
            _ => WireOutcome::Failed(Box::new(error.clone())),
        };
        self.warn_of_closing(exchange, to);
        exchange.send(to, Message::Finished { object, outcome, refs: None }, Urgency::Now);
        exchange.objects.handle_value(object, Err(error));
    }

    /// Keeps a caller that is about to hear of a restartable actor's end from calling it again.
    fn warn_of_closing(&self, exchange: &mut Exchange, caller: &Arc<Peer>) {
        if self.actors.restartable().is_some_and(|host| host.is_closing()) {
            exchange.send(caller, Message::Closing, Urgency::Now);
        }
    }

    pub fn detach(&mut self, exchange: &mut Exchange, token: ObjectId) {
        self.detached.extend(self.actors.get(token).map(|_| exchange.hold_own(token)));
    }

    /// Gives a handle to one who has found the actor by its name.
    pub fn attach(&mut self, exchange: &mut Exchange, request: Attach, asker: Asker<Attach>) {
        let token = self.token_of(request.actor);
        let is_held = exchange.objects.ledger().keeps(token);
        let Some(Actor { identity, death: None, .. }) = self.actors.get(token).filter(|_| is_held)
        else {
            self.warn_of_closing(exchange, &asker.peer);
            return exchange.reply(asker, None);
        };
        if !identity
            .spec
            .parts()
            .any(|part| request.types.iter().any(|name| name == part.name || name == ANY))
        {
            let (ours, theirs) = (identity.spec.name, request.types.join("` or a `"));
            let reason =
                format!("{} is a `{ours}`, and the caller asks for a `{theirs}`", identity.name);
            return exchange.refuse(asker, Error::usage(reason));
        }
        let attached =
            Attached { mailbox_limit: identity.mailbox_limit, is_packed: identity.is_packed };
        let token = (token == request.actor).then(|| Outgoing::Lent(exchange.hold_own(token)));
        exchange.reply_with(asker, Some(attached), token.into_iter().collect());
    }
}
