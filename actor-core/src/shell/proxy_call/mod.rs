//! Proxy calls: calls whose keeper is not known when they are made. Those are tasks, and calls to a
//! restartable actor that may be retried or must wait for it.
//!
//! A ref must name its keeper from the start, so the caller keeps the result's object. Each *attempt*
//! is an ordinary call. A small value is copied into the caller's object; for any other that only
//! holds a ref to the attempt's, to which it sends each fetch on. Every holder gets the attempt as a
//! spare, so the result outlives the caller.

mod callee;
pub(super) mod results;
pub mod task;

use std::sync::Arc;

pub use callee::{Callee, Derivation, Runner};
use futures::future::Either;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::{Envelope, Hold, ObjectId};
use tokio::sync::SetOnce;

use crate::proto::inspection::Waiting;
use crate::proto::message::Ending;
use crate::shell::calls::Source;
use crate::shell::command::Command;
use crate::shell::room::Permit;
use crate::shell::runtime::Runtime;
use crate::shell::slot::{Outcome, Slot};
use crate::shell::supervision::ListedCall;
use crate::{Error, Result};

/// How many unfinished proxy calls one process may have.
pub const PROXY_CALLS_LIMIT: usize = 100_000;

pub struct ProxyCall {
    /// What is called.
    pub name: String,
    pub waiting: Mutex<Waiting>,
    state: Mutex<State>,
    /// Whether the cancellation is to go upstream.
    cancelled: SetOnce<bool>,
}

struct State {
    attempt: Option<Arc<Slot>>,
    derivation: Option<Arc<Derivation>>,
    rebuilds_left: u32,
    /// Whether an attempt that was lost may have run.
    may_have_run: bool,
}

/// One run of a proxy call, to its first result.
pub struct Run {
    pub runtime: Runtime,
    pub proxy_call: Arc<ProxyCall>,
    pub object: ObjectId,
    pub callee: Callee,
    pub arguments: Vec<Source>,
}

/// Starts a proxy call, and gives its result.
pub fn start(
    runtime: &Runtime,
    callee: Callee,
    arguments: Vec<Source>,
    permit: Option<Permit>,
) -> Result<Arc<Slot>> {
    let turn = take_turn(runtime)?;
    let name = match &callee.runner {
        Runner::Task(spec, _) => format!("task {}", spec.name),
        Runner::Actor(actor) => format!("{}.{}", actor.keeper.name, callee.method.name),
    };
    let rebuilds = callee.method.rebuilds && callee.method.retries > 0;
    let derivation = rebuilds.then(|| Derivation::new(&callee, &arguments));
    let state = Mutex::new(State {
        attempt: None,
        derivation,
        rebuilds_left: callee.method.retries,
        may_have_run: false,
    });
    let proxy_call =
        Arc::new(ProxyCall { name, waiting: Mutex::default(), state, cancelled: SetOnce::new() });
    let slot = runtime.submit_births(1, |object| {
        let mut slot = Slot::new(runtime, object, runtime.me.clone());
        slot.proxy_call = Some(proxy_call.clone());
        (Command::ProxyCall { object, proxy_call: proxy_call.clone() }, Arc::new(slot))
    });
    Run { runtime: runtime.clone(), proxy_call, object: slot.object, callee, arguments }
        .spawn((turn, permit));
    Ok(slot)
}

fn take_turn(runtime: &Runtime) -> Result<tokio::sync::OwnedSemaphorePermit> {
    runtime.proxy_call_turns.clone().try_acquire_owned().map_err(|_| {
        Error::usage(format!(
            "this process has {PROXY_CALLS_LIMIT} unfinished tasks and retried calls; await some before \
             calling more"
        ))
    })
}

impl ProxyCall {
    pub fn attempt(&self) -> Option<Arc<Slot>> {
        self.state.lock().attempt.clone()
    }

    /// Only the system lane may, once it has sent the call: from then on it lends the attempt.
    pub fn set_attempt(&self, attempt: Arc<Slot>) {
        let earlier = self.state.lock().attempt.replace(attempt);
        drop(earlier);
    }

    pub fn derivation(&self) -> Option<Arc<Derivation>> {
        self.state.lock().derivation.clone()
    }

    pub fn cancel(&self, upstream: bool) {
        let _ = self.cancelled.set(upstream);
    }

    /// Lets go of all that could give the value again.
    pub fn forget(&self) {
        let mut state = self.state.lock();
        let forgotten = (state.attempt.take(), state.derivation.take());
        drop(state);
        drop(forgotten);
    }

    /// Makes the result again, if it may be. It is `Published` as the first was.
    pub fn rebuild(self: &Arc<Self>, runtime: &Runtime, object: ObjectId) -> Option<()> {
        let derivation = {
            let mut state = self.state.lock();
            state.rebuilds_left = state.rebuilds_left.checked_sub(1)?;
            state.derivation.clone()?
        };
        let arguments = arguments_of(runtime, &derivation, &mut FxHashMap::default()).ok()?;
        let (turn, callee) = (take_turn(runtime).ok()?, derivation.callee.clone());
        Run { runtime: runtime.clone(), proxy_call: self.clone(), object, callee, arguments }
            .spawn(turn);
        Some(())
    }
}

fn arguments_of(
    runtime: &Runtime,
    derivation: &Derivation,
    remade: &mut FxHashMap<*const Derivation, Arc<Slot>>,
) -> Result<Vec<Source>> {
    derivation.arguments(&mut |earlier| {
        if let Some(slot) = remade.get(&Arc::as_ptr(earlier)) {
            return Ok(slot.clone());
        }
        let slot =
            start(runtime, earlier.callee.clone(), arguments_of(runtime, earlier, remade)?, None)?;
        remade.insert(Arc::as_ptr(earlier), slot.clone());
        Ok(slot)
    })
}

/// How one attempt ended.
pub enum Attempted {
    Value(Result<Arc<Envelope>>),
    /// Its process is gone, or took no more calls.
    Lost {
        error: Error,
        may_have_run: bool,
    },
    Cancelled,
}

impl Run {
    /// `room` is kept until there is a result.
    fn spawn(self, room: impl Send + 'static) {
        // A call takes its place in its caller's order now.
        let way = match &self.callee.runner {
            Runner::Task(spec, needs) => Either::Left((*spec, needs.clone())),
            Runner::Actor(actor) => {
                let follower = actor.follower.as_ref().expect("the actor is restartable");
                let (call, arguments) = (self.callee.call.clone(), self.arguments.clone());
                Either::Right(follower.list(call, arguments, self.callee.method.retries))
            }
        };
        let (runtime, is_task) = (self.runtime.clone(), matches!(way, Either::Left(_)));
        let run = async move {
            let value = match way {
                Either::Left((spec, needs)) => task::run(&self, spec, &needs).await,
                Either::Right(listed_call) => self.call_actor(listed_call).await,
            };
            let has_run =
                self.callee.call.header.is_rebuild() || self.proxy_call.state.lock().may_have_run;
            let value = value.map_err(|error| if has_run { error.after_a_run() } else { error });
            let Self { runtime, object, .. } = self;
            // First, since a process that is ending looks at the turns when it takes the command.
            drop(room);
            runtime.submit(Command::Published { object, value: value.map_err(Box::new) });
        };
        // The turn that ends one task then starts the next, and wakes no thread for it.
        if is_task { runtime.spawn_in_turns(run).detach() } else { runtime.spawn(run) }
    }

    async fn call_actor(&self, mut listed_call: ListedCall) -> Result<Arc<Envelope>> {
        loop {
            self.note("it waits for its actor to restart", &[]);
            let Some(attempt) = self.unless_cancelled(listed_call.attempt()).await else {
                listed_call.withdraw().iter().for_each(|attempt| self.cancel(attempt));
                return Err(self.cancelled());
            };
            match self.follow(attempt?).await {
                Attempted::Value(value) => return value,
                Attempted::Cancelled => return Err(self.cancelled()),
                Attempted::Lost { may_have_run, .. } if listed_call.retry(may_have_run) => {}
                Attempted::Lost { error, .. } => return Err(error),
            }
        }
    }

    pub fn note(&self, reason: &str, awaited: &[&Arc<Slot>]) {
        let keepers = awaited.iter().map(|slot| (slot.object, slot.keeper.clone())).collect();
        let objects = awaited.iter().map(|slot| slot.object).collect();
        *self.proxy_call.waiting.lock() = Waiting { keepers, ..Waiting::new(reason, objects) };
    }

    /// What the system lane has told the holders already.
    pub fn cancelled(&self) -> Error {
        Error::Cancelled { object: self.object }
    }

    pub async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            &upstream = self.proxy_call.cancelled.wait() => {
                let inputs = self.arguments.iter().filter_map(Source::slot).filter(|_| upstream);
                inputs.for_each(|input| input.end(Ending::Unneeded));
                None
            }
            done = work => Some(done),
        }
    }

    fn cancel(&self, attempt: &Arc<Slot>) {
        attempt.end(Ending::Cancel { upstream: self.proxy_call.cancelled.get() == Some(&true) });
    }

    /// Waits for an attempt's end.
    pub async fn follow(&self, attempt: Arc<Slot>) -> Attempted {
        self.note(&format!("it runs on {}", attempt.keeper.name), &[&attempt]);
        self.runtime.submit(Command::Attempted(self.object, attempt.clone()));
        match self.unless_cancelled(attempt.finished()).await {
            None => {
                self.cancel(&attempt);
                Attempted::Cancelled
            }
            Some(Outcome::Here(envelope)) => Attempted::Value(Ok(envelope)),
            Some(Outcome::Stored { len_bytes, home }) => {
                Attempted::Value(Ok(Arc::new(Envelope::moved(Hold::new(attempt), len_bytes, home))))
            }
            Some(Outcome::Unheard(error)) => match *error {
                Error::Died { may_have_run, .. } => {
                    self.proxy_call.state.lock().may_have_run |= may_have_run;
                    Attempted::Lost { error: *error, may_have_run }
                }
                error => Attempted::Value(Err(error)),
            },
            Some(Outcome::Failed(error)) => Attempted::Value(Err(*error)),
        }
    }
}
