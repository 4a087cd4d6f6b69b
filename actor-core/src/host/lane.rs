//! The threads on which methods run. Each hosts one actix actor, which takes started calls.
//!
//! The default lane is the process's main thread. A user lane's threads start as they are needed.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::{self, AssertUnwindSafe};
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Instant;

use actix::{Actor, ActorContext, Addr, Arbiter, ArbiterHandle, Context, Handler, Message, System};
use futures::FutureExt;
use stayput_gpu_objects::{Envelope, ObjectId, check_devices};
use stayput_scheduler::DeathCause;
use tracing::Instrument;

use super::waits::{RUNNING, Running};
use super::{Host, Job};
use crate::actor::{ActorSpec, Constructed, Failure, Instance};
use crate::argument::Inputs;
use crate::error::bounded;
use crate::journal::Ran;
use crate::protocol::CONSTRUCTOR;
use crate::system::Command;
use crate::{Error, Result};

thread_local! {
    static PANIC_LOCATION: Cell<Option<String>> = const { Cell::new(None) };
}

type SharedInstance = Arc<dyn Instance + Send + Sync>;

struct Thread {
    lane: Addr<LaneActor>,
    running: usize,
    /// Started calls, in order, that the thread has yet to pick up.
    assigned: VecDeque<Job>,
}

impl Thread {
    fn new(lane: Addr<LaneActor>) -> Self {
        Self { lane, running: 0, assigned: VecDeque::new() }
    }
}

/// Tells a thread that it has been assigned a call.
pub(super) struct Wakeup(Addr<LaneActor>);

impl Wakeup {
    pub fn send(self) {
        self.0.do_send(RunNext);
    }
}

/// The process's main thread, which has the default lane of each of its actors.
pub(crate) struct MainThread {
    system: System,
    arbiter: ArbiterHandle,
}

impl MainThread {
    /// It must be called once, in an actix system.
    pub fn here() -> Self {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let _ = PANIC_LOCATION
                .try_with(|location| location.set(info.location().map(ToString::to_string)));
            previous(info);
        }));
        Self { system: System::current(), arbiter: Arbiter::current() }
    }

    pub fn end(self) {
        self.system.stop();
    }
}

/// The threads of each of one actor's lanes.
pub(super) struct Lanes {
    host: Weak<Host>,
    spec: &'static ActorSpec,
    threads: Vec<Vec<Thread>>,
    /// The user lanes' own.
    arbiters: Vec<Arbiter>,
    system: System,
    /// The actor, if user lanes share it.
    shared: Option<SharedInstance>,
}

impl Lanes {
    pub fn start(host: Weak<Host>, spec: &'static ActorSpec, main: &MainThread) -> Self {
        let (mut threads, own): (Vec<_>, _) =
            (spec.lanes.iter().map(|_| Vec::new()).collect(), host.clone());
        threads[0].push(Thread::new(LaneActor::start_in_arbiter(&main.arbiter, |_| {
            LaneActor::new(own, (0, 0))
        })));
        Self {
            host,
            spec,
            threads,
            arbiters: Vec::new(),
            system: main.system.clone(),
            shared: None,
        }
    }

    /// Hands a call to the least busy thread of its lane. It comes back if the lane can have none.
    pub fn assign(&mut self, lane: usize, job: Job) -> Result<Wakeup, Box<(Job, std::io::Error)>> {
        let threads = &mut self.threads[lane];
        if threads.len() < self.spec.lanes[lane].threads
            && threads.iter().all(|thread| thread.running > 0)
        {
            System::set_current(self.system.clone());
            let (host, place) = (self.host.clone(), (lane, threads.len()));
            let start = move |_: &mut _| LaneActor::new(host, place);
            match Arbiter::try_new() {
                Ok(arbiter) => {
                    threads
                        .push(Thread::new(LaneActor::start_in_arbiter(&arbiter.handle(), start)));
                    self.arbiters.push(arbiter);
                }
                Err(cause) if threads.is_empty() => return Err(Box::new((job, cause))),
                Err(_) => {}
            }
        }
        let thread =
            threads.iter_mut().min_by_key(|thread| thread.running).expect("a lane has a thread");
        thread.running += 1;
        thread.assigned.push_back(job);
        Ok(Wakeup(thread.lane.clone()))
    }

    pub fn stop(&mut self, host: Arc<Host>, in_good_order: bool) {
        self.threads[0][0].lane.do_send(Stop { shared: self.shared.take(), host, in_good_order });
        self.arbiters.drain(..).for_each(|arbiter| _ = arbiter.stop());
    }
}

struct RunNext;

impl Message for RunNext {
    type Result = ();
}

/// Carries the lanes' share of the actor, so that it is dropped on the thread that made it.
struct Stop {
    shared: Option<SharedInstance>,
    host: Arc<Host>,
    in_good_order: bool,
}

impl Message for Stop {
    type Result = ();
}

#[derive(Clone)]
struct LaneActor {
    host: Weak<Host>,
    /// The lane's position, and this thread's in it.
    place: (usize, usize),
    /// On the default lane, the actor.
    instance: Rc<RefCell<Option<Constructed>>>,
}

impl Actor for LaneActor {
    type Context = Context<Self>;
}

impl Handler<RunNext> for LaneActor {
    type Result = ();

    fn handle(&mut self, _: RunNext, _: &mut Context<Self>) {
        let host = self.host.upgrade().expect("an actor with a call has its host");
        let (lane, thread) = self.place;
        let mut state = host.state.lock();
        let job =
            state.lanes.threads[lane][thread].assigned.pop_front().expect("one for each wakeup");
        let shared = state.lanes.shared.clone().filter(|_| lane > 0);
        let is_cancelled = !state.cancelled.is_empty() && state.cancelled.contains(&job.object);
        drop(state);
        run_from_here(self.clone().run(host, job, shared, is_cancelled));
    }
}

impl Handler<Stop> for LaneActor {
    type Result = ();

    fn handle(&mut self, Stop { shared, host, in_good_order }: Stop, context: &mut Context<Self>) {
        let actor = self.instance.take();
        context.stop();
        let stop = async move {
            let (runtime, id) = (host.runtime.clone(), host.id);
            let end = async move {
                if let Some(actor) = actor.as_ref().filter(|_| in_good_order)
                    && let Err(Failure::Returned(cause)) = actor.instance().stop().await
                {
                    eprintln!("stayput: the on_stop hook of {} failed: {cause}", host.name);
                }
                drop((shared, actor));
            };
            // A panic in the hook or the drop has been printed, and there is nobody left to tell.
            let _ = AssertUnwindSafe(end).catch_unwind().await;
            runtime.submit(Command::Stopped(id));
        };
        run_from_here(stop);
    }
}

/// The first poll is here, so that calls begin in order, and a plain method needs no task.
fn run_from_here(work: impl Future<Output = ()> + 'static) {
    let mut work = Box::pin(work);
    if work.as_mut().now_or_never().is_none() {
        actix::spawn(work);
    }
}

/// Runs a method, unless it is cancelled by the time that it waits, and then waits for its
/// checkpoints.
async fn unless_cancelled(
    host: &Host,
    call: ObjectId,
    method: impl Future<Output = Result<Envelope, Failure>>,
) -> Result<Envelope, Failure> {
    let mut method = pin!(method);
    let value = poll_fn(|context| {
        let polled = method.as_mut().poll(context);
        if polled.is_pending() {
            let mut state = host.state.lock();
            if state.cancelled.contains(&call) {
                return Poll::Ready(Err(Error::Cancelled { object: call }.into()));
            }
            state.suspended.insert(call, context.waker().clone());
        }
        polled
    })
    .await;
    for mut saving in RUNNING.with(|running| running.saving.take()) {
        saving.reply().await?;
    }
    value
}

impl LaneActor {
    fn new(host: Weak<Host>, place: (usize, usize)) -> Self {
        Self { host, place, instance: Rc::default() }
    }

    async fn run(
        self,
        host: Arc<Host>,
        job: Job,
        shared: Option<SharedInstance>,
        is_cancelled: bool,
    ) {
        let (spec, start) = (host.method(&job), Instant::now());
        let Job { object, caller, method, lineage, arguments, fetched, .. } = job;
        let trace = lineage.map_or(object, |lineage| lineage.trace);
        let span = tracing::info_span!(
            target: "stayput", "call", actor = &*host.name, method = spec.name, call = %object,
            parent = lineage.map(|lineage| display(lineage.parent)), %trace
        );
        let running =
            Running { host: host.clone(), call: object, trace, saving: RefCell::default() };
        let invoke = async {
            if is_cancelled {
                return Err(Error::Cancelled { object }.into());
            }
            let invoke =
                self.invoke(&host, method, Inputs::new(arguments, fetched.into_inner()), shared);
            unless_cancelled(&host, object, invoke).await
        };
        let ended =
            RUNNING.scope(running, AssertUnwindSafe(invoke).catch_unwind()).instrument(span).await;

        let panicked = ended.is_err();
        let value = outcome((&host.name, spec.name), ended);
        host.runtime.journal.lock().note_call(Ran {
            call: object,
            lineage,
            actor: host.name.clone(),
            method: spec.name,
            lane: host.spec.lanes[spec.lane].name,
            start,
            end: Instant::now(),
            failed: value.is_err(),
        });
        let fatal = value.as_ref().err().filter(|_| panicked || method == CONSTRUCTOR);
        let cause = if panicked { DeathCause::Panicked } else { DeathCause::Crashed };
        // A failed device is the first cause of whatever else went wrong.
        let (value, crash) = match (host.device_failure(), fatal.map(Error::to_string).map(cause)) {
            (Some((error, cause)), _) => (Err(error), Some(cause)),
            (None, crash) => (value, crash),
        };
        host.update(|state| {
            if crash.is_some() {
                state.mailbox.handle_crash();
                host.close();
            }
            if !state.suspended.is_empty() || !state.cancelled.is_empty() {
                state.suspended.remove(&object);
                state.cancelled.remove(&object);
            }
            state.lanes.threads[self.place.0][self.place.1].running -= 1;
            state.mailbox.handle_end(object);
        });
        match value {
            Ok(envelope) => return host.finish_after_work(object, caller, envelope),
            Err(error) => host.finish(object, caller, Err(error)),
        }
        if let Some(cause) = crash {
            host.crash(cause);
        }
    }

    async fn invoke(
        &self,
        host: &Host,
        method: u32,
        inputs: Inputs,
        shared: Option<SharedInstance>,
    ) -> Result<Envelope, Failure> {
        // Work that an earlier call queued may have failed since.
        check_devices().map_err(Error::from)?;
        if method == CONSTRUCTOR {
            let constructed = (host.spec.construct)(inputs).await?;
            if let Constructed::Shared(shared) = &constructed {
                host.state.lock().lanes.shared = Some(shared.clone());
            }
            self.instance.replace(Some(constructed));
            return crate::actor::publish(());
        }
        let instance = shared.map(Constructed::Shared).or_else(|| self.instance.borrow().clone());
        instance.expect("the constructor runs first").instance().run(method, inputs).await
    }
}

fn outcome(
    (actor, method): (&str, &str),
    ended: Result<Result<Envelope, Failure>, Box<dyn Any + Send>>,
) -> Result<Envelope> {
    match ended {
        Ok(Ok(envelope)) => Ok(envelope),
        Ok(Err(Failure::Runtime(error))) => Err(error),
        Ok(Err(Failure::Returned(cause))) => Err(Error::Method {
            actor: actor.to_owned(),
            method: method.to_owned(),
            cause: bounded(cause),
        }),
        Err(payload) => {
            let text = payload
                .downcast_ref::<&str>()
                .copied()
                .or(payload.downcast_ref::<String>().map(String::as_str));
            Err(Error::Panic {
                actor: actor.to_owned(),
                method: method.to_owned(),
                message: bounded(text.unwrap_or("(not text)").to_owned()),
                location: PANIC_LOCATION.take().unwrap_or_else(|| "an unknown place".to_owned()),
            })
        }
    }
}
