//! Proxy calls: calls whose keeper is not known when they are made. Those are tasks, and calls to a
//! restartable actor that may be retried or must wait for it.
//!
//! A ref must name its keeper from the start, so the caller keeps the result's object. Each *attempt*
//! is an ordinary call. A small value is copied into the caller's object; for any other that only
//! holds a ref to the attempt's, to which it sends each fetch on. Every holder gets the attempt as a
//! spare, so the result outlives the caller.
//!
//! Very many may wait at once, so what one keeps meanwhile is small, its future too.

mod callee;
pub(super) mod results;
pub mod task;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

pub use callee::{Callee, Derivation, Runner};
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::{Envelope, Hold, ObjectId};
use stayput_transports::link::Peer;

use crate::proto::bookings::Ticket;
use crate::proto::inspection::Waiting;
use crate::proto::message::Ending;
use crate::shell::calls::Source;
use crate::shell::command::Command;
use crate::shell::room::Permit;
use crate::shell::runtime::Runtime;
use crate::shell::slot::{Outcome, Slot};
use crate::{Error, Result};

/// How many unfinished proxy calls one process may have.
pub const PROXY_CALLS_LIMIT: usize = 100_000;

pub struct ProxyCall {
    /// The method's actor, or none for a task.
    actor: Option<Arc<Peer>>,
    name: &'static str,
    state: Mutex<State>,
    /// Its one run, which a cancellation or an offer wakes.
    run: AtomicWaker,
}

/// What a proxy call waits for.
pub enum Stage {
    Arguments(Box<[(ObjectId, Arc<Peer>)]>),
    Worker(Ticket),
    Restart,
    Attempt(ObjectId, Arc<Peer>),
}

struct State {
    stage: Stage,
    attempt: Option<Arc<Slot>>,
    /// An attempt that its run has yet to take. There is never a second, since a call is retried
    /// only after that.
    offered: Option<Result<Arc<Slot>, Box<Error>>>,
    derivation: Option<Arc<Derivation>>,
    rebuilds_left: u32,
    /// Whether the cancellation is to go upstream.
    cancelled: Option<bool>,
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
    let (actor, name) = match &callee.runner {
        Runner::Task(spec, _) => (None, spec.name),
        Runner::Actor(actor) => (Some(actor.keeper.clone()), callee.method.name),
    };
    let rebuilds = callee.method.rebuilds && callee.method.retries > 0;
    let derivation = rebuilds.then(|| Derivation::new(&callee, &arguments));
    let state = Mutex::new(State {
        stage: Stage::Arguments(Box::default()),
        attempt: None,
        offered: None,
        derivation,
        rebuilds_left: callee.method.retries,
        cancelled: None,
        may_have_run: false,
    });
    let proxy_call = Arc::new(ProxyCall { actor, name, state, run: AtomicWaker::new() });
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
    /// What is called.
    pub fn name(&self) -> String {
        match &self.actor {
            Some(actor) => format!("{}.{}", actor.name, self.name),
            None => format!("task {}", self.name),
        }
    }

    pub fn is_task(&self) -> bool {
        self.actor.is_none()
    }

    /// Its `query` is a ticket.
    pub fn waiting(&self) -> Waiting {
        let (reason, keepers, query) = match &self.state.lock().stage {
            Stage::Arguments(all) => ("it waits for its arguments".into(), all.to_vec(), None),
            Stage::Worker(ticket) => ("it waits for a worker".into(), Vec::new(), Some(*ticket)),
            Stage::Restart => ("it waits for its actor to restart".into(), Vec::new(), None),
            Stage::Attempt(object, at) => {
                (format!("it runs on {}", at.name), vec![(*object, at.clone())], None)
            }
        };
        let objects = keepers.iter().map(|keeper| keeper.0).collect();
        Waiting { reason, objects, keepers, query, running_for: None }
    }

    pub fn attempt(&self) -> Option<Arc<Slot>> {
        self.state.lock().attempt.clone()
    }

    /// Only the system lane may, once it has sent the call: from then on it lends the attempt.
    pub fn set_attempt(&self, attempt: Arc<Slot>) {
        let earlier = self.state.lock().attempt.replace(attempt);
        drop(earlier);
    }

    /// A listed call has been sent to an incarnation, or none will come.
    pub fn offer(&self, attempt: Result<Arc<Slot>, Box<Error>>) {
        let earlier = self.state.lock().offered.replace(attempt);
        drop(earlier);
        self.run.wake();
    }

    fn take_offer(&self) -> Option<Result<Arc<Slot>, Box<Error>>> {
        self.state.lock().offered.take()
    }

    /// It must be polled [unless cancelled](Run::unless_cancelled), which has the run woken.
    fn next_offer(&self) -> impl Future<Output = Result<Arc<Slot>, Box<Error>>> {
        poll_fn(|_| self.take_offer().map_or(Poll::Pending, Poll::Ready))
    }

    pub fn derivation(&self) -> Option<Arc<Derivation>> {
        self.state.lock().derivation.clone()
    }

    pub fn cancel(&self, upstream: bool) {
        self.state.lock().cancelled.get_or_insert(upstream);
        self.run.wake();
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
        let (turn, callee) = (take_turn(runtime).ok()?, derivation.callee());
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
        let slot = start(runtime, earlier.callee(), arguments_of(runtime, earlier, remade)?, None)?;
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
    /// `room` is kept until there is a result. The turn that ends one task then starts the next, and
    /// wakes no thread for it.
    fn spawn(self, room: impl Send + 'static) {
        let runtime = self.runtime.clone();
        let Runner::Actor(actor) = &self.callee.runner else {
            let run = async move { self.finish(task::run(&self).await, room) };
            return runtime.spawn_in_turns(run).detach();
        };
        // A call takes its place in its caller's order now.
        let follower = actor.follower.as_ref().expect("the actor is restartable");
        let (call, arguments) = (self.callee.call.clone(), self.arguments.clone());
        let listed_call =
            follower.list(self.proxy_call.clone(), call, arguments, self.callee.method.retries);
        // It is one block, since each `async fn` in it would keep its arguments twice.
        let run = async move {
            let value = loop {
                self.enter(Stage::Restart);
                let attempt = match self.unless_cancelled(pin!(self.proxy_call.next_offer())).await
                {
                    Some(Ok(attempt)) => attempt,
                    Some(Err(error)) => break Err(*error),
                    None => break Err(self.cancelled()),
                };
                match self.follow(&attempt).await {
                    Attempted::Value(value) => break value,
                    Attempted::Cancelled => break Err(self.cancelled()),
                    Attempted::Lost { may_have_run, .. } if listed_call.retry(may_have_run) => {}
                    Attempted::Lost { error, .. } => break Err(error),
                }
            };
            drop(listed_call);
            // A cancellation may have come between an attempt and its taking.
            if let Some(Ok(attempt)) = self.proxy_call.take_offer() {
                self.cancel(&attempt);
            }
            self.finish(value, room);
        };
        runtime.spawn_in_turns(run).detach();
    }

    fn finish(&self, value: Result<Arc<Envelope>>, room: impl Sized) {
        let has_run =
            self.callee.call.header.is_rebuild() || self.proxy_call.state.lock().may_have_run;
        let value = value.map_err(|error| if has_run { error.after_a_run() } else { error });
        // First, since a process that is ending looks at the turns when it takes the command.
        drop(room);
        let (object, value) = (self.object, value.map_err(Box::new));
        self.runtime.submit(Command::Published { object, value });
    }

    pub fn enter(&self, stage: Stage) {
        self.proxy_call.state.lock().stage = stage;
    }

    /// What the system lane has told the holders already.
    pub fn cancelled(&self) -> Error {
        Error::Cancelled { object: self.object }
    }

    pub fn unless_cancelled<F: Future>(
        &self,
        mut work: Pin<&mut F>,
    ) -> impl Future<Output = Option<F::Output>> {
        poll_fn(move |context| {
            self.proxy_call.run.register(context.waker());
            let cancelled = self.proxy_call.state.lock().cancelled;
            let Some(upstream) = cancelled else {
                return work.as_mut().poll(context).map(Some);
            };
            let inputs = self.arguments.iter().filter_map(Source::slot).filter(|_| upstream);
            inputs.for_each(|input| input.end(Ending::Unneeded));
            Poll::Ready(None)
        })
    }

    fn cancel(&self, attempt: &Arc<Slot>) {
        let upstream = self.proxy_call.state.lock().cancelled == Some(true);
        attempt.end(Ending::Cancel { upstream });
    }

    /// Waits for an attempt's end.
    pub fn follow(&self, attempt: &Arc<Slot>) -> impl Future<Output = Attempted> {
        self.enter(Stage::Attempt(attempt.object, attempt.keeper.clone()));
        self.runtime.submit(Command::Attempted(self.object, attempt.clone()));
        async move {
            let outcome = self.unless_cancelled(pin!(attempt.finished())).await;
            self.judge(attempt, outcome)
        }
    }

    fn judge(&self, attempt: &Arc<Slot>, outcome: Option<Outcome>) -> Attempted {
        match outcome {
            None => {
                self.cancel(attempt);
                Attempted::Cancelled
            }
            Some(Outcome::Here(envelope)) => Attempted::Value(Ok(envelope)),
            Some(Outcome::Stored { len_bytes, home }) => {
                let moved = Envelope::moved(Hold::new(attempt.clone()), len_bytes, home);
                Attempted::Value(Ok(Arc::new(moved)))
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
