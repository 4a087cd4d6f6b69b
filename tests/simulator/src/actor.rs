//! The program's one actor type and its one task, in place of the lanes' threads.

use std::pin::pin;
use std::sync::Arc;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{Either, OptionFuture, select, try_join_all};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use stayput_actor_core::proto::actors::Identity;
use stayput_actor_core::proto::inspection::Waiting;
use stayput_actor_core::proto::message::ActorOptions;
use stayput_actor_core::proto::spec::{ActorSpec, CONSTRUCTOR, LaneSpec, MethodSpec};
use stayput_actor_core::shell::calls::Source;
use stayput_actor_core::shell::command::Command;
use stayput_actor_core::shell::fetch;
use stayput_actor_core::shell::hosting::{Admitted, Hosted, Hosting};
use stayput_actor_core::shell::query::Queried;
use stayput_actor_core::shell::runtime::Runtime;
use stayput_actor_core::shell::slot::Slot;
use stayput_actor_core::shell::stack::ThreadId;
use stayput_actor_core::{DeathCause, Error, Result};
use stayput_gpu_objects::{Envelope, Hold, ObjectId, ProcessId};
use stayput_scheduler::Query;

use crate::kernel::Env;
use crate::promises::Promise;

const fn method(retries: u32, rebuilds: bool) -> MethodSpec {
    let signature = ["once()", "twice()", "thrice()"][retries as usize];
    MethodSpec {
        name: "make",
        signature,
        exclusive: false,
        retries,
        rebuilds,
        ..MethodSpec::CONSTRUCTOR
    }
}

/// Each method's number is how often it is retried.
pub static ACTOR: ActorSpec = ActorSpec {
    key: "actor",
    name: "Actor",
    constructor_id: 0,
    interfaces: &[],
    lanes: &[LaneSpec { name: "default", limit: usize::MAX, threads: 1, ordered: true }],
    methods: &[method(0, false), method(1, false), method(2, true)],
    has_stop_hook: false,
};
pub static TASK: ActorSpec =
    ActorSpec { key: "task", name: "task", methods: &[method(1, true)], ..ACTOR };

/// A call's first argument: the number of the pair to make, and refs to keep. Its others are read.
pub type Order = (u32, Vec<Hold>);

#[derive(Clone)]
pub struct Worker {
    pub env: Env,
    pub runtime: Runtime,
}

struct Actor {
    worker: Worker,
    identity: Arc<Identity>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    token: Option<Arc<Slot>>,
    /// The calls that have not started, each with the way to fail it.
    waiting: FxHashMap<ObjectId, oneshot::Sender<Error>>,
    /// By caller: what ends when its last call has started, and the last that has.
    lines: FxHashMap<ProcessId, oneshot::Receiver<()>>,
    latest: FxHashMap<ProcessId, u32>,
    running: usize,
    checkpoints: u64,
    is_closing: bool,
}

impl Hosting for Worker {
    fn find(&self, key: &str) -> Option<&'static ActorSpec> {
        [&ACTOR, &TASK].into_iter().find(|spec| spec.key == key)
    }

    fn start(&self, identity: Arc<Identity>, _: &ActorOptions) -> Arc<dyn Hosted> {
        Arc::new(Actor { worker: self.clone(), identity, state: Mutex::default() })
    }

    fn end(self: Box<Self>) {
        self.runtime.submit(Command::Retire(DeathCause::Stopped));
    }
}

impl Actor {
    async fn run(&self, call: &Admitted, values: Vec<Arc<Envelope>>) -> Envelope {
        let Worker { env, runtime } = &self.worker;
        let Some(Source::Value(order)) = call.arguments.first() else { panic!("it has an order") };
        let (number, refs): Order = order.decode().expect("it decodes");
        env.lock().note(|| format!("p{} runs call {number} as {}", env.me, call.object));
        if call.overtakes {
            env.lock().tally.rebuilds += 1;
        } else {
            let before = self.state.lock().latest.insert(call.caller.peer.id, number);
            let kernel = &mut *env.lock();
            let (runs, limit) = &mut kernel.facts.runs[number as usize];
            *runs += 1;
            kernel.tally.retries += u64::from(*runs > 1);
            let is_allowed = runs <= limit;
            kernel.check(is_allowed, Promise::OnceInOrder, || format!("call {number} runs again"));
            // Tasks may share an actor, and have no order.
            let is_in_order = before < Some(number) || self.identity.spec.key == TASK.key;
            kernel
                .check(is_in_order, Promise::OnceInOrder, || format!("call {number} is overtaken"));
        }
        let objects = call.arguments.iter().filter_map(Source::slot);
        objects.zip(values).for_each(|(slot, value)| env.read(slot, &Ok(value)));
        refs.into_iter().for_each(|hold| env.keep(hold));
        let pair = env.make_pair(number);
        env.sleep(if env.roll(3) > 0 { env.roll(50) } else { env.roll(3) }).await;

        if let Some(me) = runtime.incarnation.get().filter(|_| env.roll(4) == 0) {
            let version = {
                let mut state = self.state.lock();
                state.checkpoints += 1;
                u64::from(me.number + 1) << 32 | state.checkpoints
            };
            let checkpoint = Query::Checkpoint(version.to_le_bytes().into());
            if Queried::new(runtime, checkpoint).reply().await.is_ok() {
                let kernel = &mut *env.lock();
                let confirmed = kernel.facts.checkpoints.entry(me.supervisor.id).or_default();
                *confirmed = version.max(*confirmed);
            }
        }
        pair
    }

    fn finish(&self, Admitted { object, caller, .. }: Admitted, value: Result<Envelope>) {
        let (actor, value) = (self.identity.token, value.map(Arc::new).map_err(Box::new));
        self.worker.runtime.submit(Command::Finish { actor, object, caller, value });
    }
}

impl Hosted for Actor {
    fn admit(self: Arc<Self>, call: Admitted) {
        if call.method.number == CONSTRUCTOR {
            return self.finish(call, Envelope::encode(&()));
        }
        let ((fail, failed), (start, started)) = (oneshot::channel(), oneshot::channel::<()>());
        let mut state = self.state.lock();
        state.waiting.insert(call.object, fail);
        let before = (!call.overtakes).then(|| state.lines.insert(call.caller.peer.id, started));
        let before = OptionFuture::from(before.flatten()).shared();
        drop(state);
        self.worker.env.clone().start(async move {
            let ready = {
                let objects = call.arguments.iter().filter_map(Source::slot);
                let fetched =
                    try_join_all(Vec::from_iter(objects.map(|it| fetch::value(it, None))));
                match select(failed, pin!(async { (fetched.await, before.clone().await).0 })).await
                {
                    Either::Left((error, _)) => {
                        Err(error.expect("it is failed before it is forgotten"))
                    }
                    Either::Right((values, _)) => values,
                }
            };
            self.state.lock().waiting.remove(&call.object);
            match ready {
                Ok(values) => {
                    drop(start);
                    self.state.lock().running += 1;
                    let pair = self.run(&call, values).await;
                    self.state.lock().running -= 1;
                    self.finish(call, Ok(pair));
                }
                Err(error) => {
                    self.finish(call, Err(error));
                    before.await;
                }
            }
        });
    }

    fn hold_token(&self, token: Option<Arc<Slot>>) {
        self.state.lock().token = token;
    }

    /// One that runs goes on, as a method that is not async does.
    fn cancel(self: Arc<Self>, call: ObjectId, _: bool) {
        if let Some(fail) = self.state.lock().waiting.remove(&call) {
            let _ = fail.send(Error::cancelled(call));
        }
    }

    fn cancel_all(self: Arc<Self>) -> Vec<ObjectId> {
        unimplemented!("no actor here has a hook")
    }

    fn fail_waiting(&self, cause: &DeathCause) {
        for (_, fail) in self.state.lock().waiting.drain() {
            let _ = fail.send(Error::ended(&self.identity.name, cause.clone(), false));
        }
    }

    fn runs_a_call(&self) -> bool {
        self.state.lock().running > 0
    }

    fn close(&self) {
        self.state.lock().is_closing = true;
    }

    fn is_closing(&self) -> bool {
        self.state.lock().is_closing
    }

    fn stop(self: Arc<Self>, _: bool) {
        self.worker.runtime.submit(Command::Stopping);
        self.worker.runtime.submit(Command::Stopped(self.identity.token, None));
    }

    fn running(&self) -> Vec<(ObjectId, std::time::Instant, ThreadId)> {
        Vec::new()
    }

    fn explain(&self, _: ObjectId) -> Waiting {
        Waiting::default()
    }
}
