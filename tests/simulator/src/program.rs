//! The steps of the program, which any process may take.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures::future::{Either, select};
use stayput_actor_core::Error;
use stayput_actor_core::proto::message::{ActorOptions, CallHeader, Ending};
use stayput_actor_core::proto::objects::Victim;
use stayput_actor_core::proto::request::Ping;
use stayput_actor_core::shell::calls::{Invocation, Source, call_actor};
use stayput_actor_core::shell::command::Command;
use stayput_actor_core::shell::fetch;
use stayput_actor_core::shell::needs::Requirements;
use stayput_actor_core::shell::proxy_call::task;
use stayput_actor_core::shell::query::Queried;
use stayput_actor_core::shell::room::Permit;
use stayput_actor_core::shell::runtime::Runtime;
use stayput_actor_core::shell::slot::Slot;
use stayput_actor_core::shell::spill::Relief;
use stayput_actor_core::shell::supervision::{Policy, Terms, handle_object};
use stayput_gpu_objects::{Device, Envelope, Hold, ObjectId, ProcessId};
use stayput_scheduler::placement::{Demand, Packing, ReservationId};
use stayput_scheduler::{Claim, Name, Named, Query, Reply, SpawnSpec, ToHead};
use stayput_transports::link::TICKS_PER_DETECTION;

use crate::actor::{ACTOR, Order, TASK, Worker};
use crate::promises::Promise;
use crate::values::{Holdings, Meaning};
use crate::world::{BEAT, DETECTION, TICK};

fn one_cpu() -> Claim {
    let demand = Demand { resources: [("cpu".into(), 1.0)].into(), ..Demand::default() };
    Claim { demand, ..Claim::default() }
}

fn terms(runtime: &Runtime, policy: Policy) -> Terms {
    let spec = SpawnSpec { claim: one_cpu(), env: Vec::new(), is_detached: false };
    Terms::new(runtime, policy, spec, ActorOptions::new(&ACTOR, None), &[]).expect("it is small")
}

impl Worker {
    /// Starts a step, which must end.
    fn begin<F: Future<Output = ()> + Send + 'static>(&self, step: impl FnOnce(Self) -> F) {
        let (env, step) = (self.env.clone(), step(self.clone()));
        env.port().holdings.steps += 1;
        self.env.start(async move {
            step.await;
            env.port().holdings.steps -= 1;
        });
    }

    fn pick(&self, among: fn(&Holdings) -> &Vec<Arc<Slot>>) -> Option<Arc<Slot>> {
        let kernel = &mut *self.env.lock();
        let slots = among(&kernel.ports[self.env.me].holdings);
        // The newest is the likeliest to be unfinished.
        if kernel.rng.bool() { slots.last() } else { kernel.rng.choice(slots) }.cloned()
    }

    fn pick_ref(&self) -> Option<Arc<Slot>> {
        self.pick(|holdings| &holdings.refs)
    }

    fn add_ref(&self, slot: Arc<Slot>, meaning: Meaning) {
        self.env.lock().note(|| format!("p{} makes {}: {meaning:?}", self.env.me, slot.object));
        self.env.lock().facts.meanings.insert(slot.object, meaning);
        self.env.port().holdings.refs.push(slot);
    }

    fn new_pair(&self, runs_limit: u32) -> u32 {
        let runs = &mut self.env.lock().facts.runs;
        runs.push((0, runs_limit));
        runs.len() as u32 - 1
    }

    pub fn spawn_actors(&self, supervisors: [ProcessId; 2], is_gang: bool) {
        for supervisor in supervisors {
            let policy = Policy {
                max_restarts: if self.env.roll(4) == 0 { 1 } else { u32::MAX },
                backoff: Duration::from_millis(TICK.into()),
                supervisor,
                gang: if is_gang { supervisors.into() } else { Vec::new() },
                group_timeout: None,
                is_awaited: true,
            };
            self.env.lock().facts.meanings.insert(handle_object(supervisor), Meaning::Actor);
            self.begin(|Self { env, runtime }| async move {
                match terms(&runtime, policy).supervise(&runtime).await {
                    Ok(actor) => env.port().holdings.actors.push(actor),
                    Err(_) => env.lock().facts.has_failed_spawn = true,
                }
            });
        }
    }

    pub fn step(&self) {
        let has_refs = !self.env.port().holdings.refs.is_empty();
        match (self.env.roll(if has_refs { 32 } else { 12 }), self.pick_ref()) {
            (0..10, _) => self.call(),
            (10, _) => {
                let number = self.new_pair(0);
                let put = Slot::publish(&self.runtime, Ok(self.env.make_pair(number)));
                self.add_ref(put, Meaning::Pair(number));
            }
            (11, _) if self.env.roll(4) == 0 => self.begin(Self::replace),
            (11, _) => self.ask_something(),
            (12..20, Some(slot)) => self.begin(|Self { env, .. }| async move {
                env.read(&slot, &fetch::value(&slot, None).await);
            }),
            (20..22, Some(slot)) => self.split(&slot),
            (22, Some(slot)) => self.cancel(&slot),
            (23, Some(slot)) => self.begin(|me| me.revoke(slot)),
            (24, Some(slot)) => self.begin(|me| me.ping(slot)),
            (25..27, _) => self.begin(Self::spill),
            (27..31, Some(slot)) => {
                self.env.port().holdings.refs.retain(|other| !Arc::ptr_eq(other, &slot))
            }
            _ => self.env.port().holdings.tensors.clear(),
        }
    }

    /// There may be no room for the second build, so it gives up in the end.
    async fn replace(self) {
        let Some(actor) = self.pick(|holdings| &holdings.actors) else { return };
        self.env.lock().facts.has_replaced = true;
        let (terms, patience) = (terms(&self.runtime, Policy::default()), self.env.roll(DETECTION));
        let (replaced, patience) =
            (pin!(terms.replace(&actor, false)), pin!(self.env.sleep(patience)));
        if let Either::Left((Ok(true), _)) = select(replaced, patience).await {
            self.env.lock().tally.replacements += 1;
        }
    }

    /// A method or a task, with a ref to read, and refs and handles to keep.
    fn call(&self) {
        let Self { env, runtime } = self;
        let actor = self.pick(|holdings| &holdings.actors).filter(|_| env.roll(5) > 0);
        let method = if actor.is_some() { env.roll(4).saturating_sub(1) } else { 0 };
        let number = self.new_pair(if actor.is_some() { method + 1 } else { 2 });
        let kept = [self.pick_ref(), self.pick(|holdings| &holdings.actors)].into_iter().flatten();
        let order: Order =
            (number, kept.filter(|_| env.roll(2) == 0).map(|it| Hold::new(it)).collect());
        let order =
            Source::Value(Arc::new(Envelope::encode::<_, Error>(&order).expect("it encodes")));
        let input = self.pick_ref().filter(|_| env.roll(2) == 0).map(Source::Object);
        let (has_input, arguments) = (input.is_some(), [order].into_iter().chain(input).collect());
        let result = match actor {
            None => task::start(runtime, &TASK, Requirements::default(), (None, None), arguments),
            Some(actor) => {
                let (room, spec) =
                    (actor.rooms.of(&ACTOR, usize::MAX), &ACTOR.methods[method as usize]);
                let permit = Permit::take(&actor, room, method as usize).expect("there is room");
                let header = CallHeader::new(actor.object, spec.signature, None);
                call_actor(&actor, spec, Invocation { header, deadline: None }, arguments, permit)
            }
        };
        let result = result.expect("there are few");
        env.lock().tally.calls += 1;
        self.add_ref(result.clone(), Meaning::Pair(number));
        if env.roll(3) == 0 {
            self.begin(|Self { env, .. }| async move {
                let value = fetch::value(&result, None).await;
                if let Err(
                    Error::Died { may_have_run: false, .. }
                    | Error::Unreachable { may_have_run: false, .. },
                ) = value
                {
                    let kernel = &mut *env.lock();
                    let is_true = has_input || kernel.facts.runs[number as usize].0 == 0;
                    kernel.check(is_true, Promise::OnceInOrder, || {
                        format!("call {number} has run, and is said not to have")
                    });
                }
                env.read(&result, &value);
            });
        }
    }

    fn split(&self, slot: &Slot) {
        let Meaning::Pair(number) = self.env.lock().facts.meanings[&slot.object] else { return };
        self.env.lock().tally.splits += 1;
        (2 * number..)
            .zip(slot.parts(2))
            .for_each(|(id, part)| self.add_ref(part, Meaning::Part(id)));
    }

    fn cancel(&self, slot: &Arc<Slot>) {
        let (choice, delay) =
            (self.env.roll(4), Duration::from_millis(self.env.roll(DETECTION).into()));
        let kernel = &mut *self.env.lock();
        kernel.facts.has_ending = true;
        kernel.tally.cancellations += 1;
        slot.end(match choice {
            0 => Ending::Deadline(delay),
            1 => Ending::Expiry(delay),
            _ => Ending::Cancel { upstream: choice == 2 },
        });
    }

    async fn revoke(self, slot: Arc<Slot>) {
        self.env.lock().facts.has_ending = true;
        slot.end(Ending::Expiry(Duration::ZERO));
        if self.runtime.ask(&slot.keeper, Ping {}).reply().await.is_ok() {
            let is_gone = fetch::value(&slot, None).await.is_err();
            let kernel = &mut *self.env.lock();
            kernel.tally.revocations += 1;
            let holds = is_gone || kernel.facts.has_fault;
            kernel.check(holds, Promise::RightBytes, || {
                format!("{} is read after its revocation", slot.object)
            });
        }
    }

    /// A wait on a peer that has fallen silent ends within one and a half detection times.
    async fn ping(self, slot: Arc<Slot>) {
        let (env, keeper) = (&self.env, slot.keeper.id);
        let heard = env.link(keeper).heard;
        let ticks = async {
            for _ in 0..TICKS_PER_DETECTION * 3 / 2 + 2 {
                env.sleep(BEAT).await;
            }
        };
        let mut asked = self.runtime.ask(&slot.keeper, Ping {});
        if let Either::Right(_) = select(pin!(asked.reply()), pin!(ticks)).await {
            let was_silent = heard > 0 && env.link(keeper).heard == heard;
            env.lock()
                .check(!was_silent, Promise::WaitsEnd, || format!("it waits on silent {keeper}"));
        }
    }

    async fn spill(self) {
        let (reply, relief) = mpsc::channel();
        let (device, len_bytes, may_spill) = (Device::CPU, u64::MAX, true);
        self.runtime.submit(Command::Relieve { device, len_bytes, may_spill, reply });
        self.env.sleep(0).await;
        let Ok(Relief::Spill(victims)) = relief.try_recv() else { return };
        for (victim, freeable) in victims {
            let parked = victim.parked.spill(&freeable).expect("there is room on the disk");
            self.env.sleep(self.env.roll(3)).await;
            let spilled = Box::new(Victim { parked, ..victim });
            self.runtime.submit(Command::Spilled(spilled, mpsc::channel().0));
        }
    }

    /// A placement group or a name.
    fn ask_something(&self) {
        let id = ReservationId(self.env.lock().rng.u64(..));
        match self.env.roll(2) {
            0 => self.ask(Query::Reserve(id, vec![one_cpu().demand], Packing::Spread)),
            _ => self.ask(Query::Name {
                name: Name { namespace: String::new(), name: "it".into() },
                claim: true,
            }),
        }
    }

    pub fn ask(&self, query: Query) {
        let name = if let Query::Name { name, .. } = &query { Some(name.clone()) } else { None };
        let actor = self.pick(|holdings| &holdings.actors).map(|it| it.keeper.clone());
        self.begin(|Self { runtime, .. }| async move {
            let mut query = Queried::new(&runtime, query);
            if let (Ok(Reply::Done), Some((name, peer))) = (query.reply().await, name.zip(actor)) {
                let named = Named { actor: ObjectId::new(peer.id, 0), peer };
                runtime.submit(Command::Head(ToHead::Register(name, named)));
            }
        });
    }
}
