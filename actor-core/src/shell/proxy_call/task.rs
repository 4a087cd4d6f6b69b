//! A task is a proxy call. On its worker, which the head lends, it is a call to a packed actor,
//! which serves the like tasks that follow under the same booking.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Instant;

use futures::future::join_all;
use stayput_gpu_objects::{Envelope, ObjectId};
use stayput_scheduler::{Claim, Place, QueryId, Refusal, Reply, ToHead};
use stayput_transports::link::Peer;
use tokio::sync::oneshot;

use super::{Attempted, Callee, Run, Runner, Stage};
use crate::proto::bookings::{Ticket, Want};
use crate::proto::message::{ActorOptions, CallHeader, Lineage};
use crate::proto::request::Stop;
use crate::proto::spec::ActorSpec;
use crate::shell::calls::{Invocation, Source, construct, send_call};
use crate::shell::command::Command;
use crate::shell::needs::{CPU, Requirements};
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;
use crate::{Error, Result};

pub fn start(
    runtime: &Runtime,
    spec: &'static ActorSpec,
    needs: Requirements,
    (lineage, deadline): (Option<Lineage>, Option<Instant>),
    arguments: Vec<Source>,
) -> Result<Arc<Slot>> {
    let method = &spec.methods[0];
    let header = CallHeader::new(ObjectId::new(runtime.me.id, 0), method.signature, lineage);
    let runner = Runner::Task(spec, needs.shared());
    let callee = Callee { runner, method, call: Invocation { header, deadline }.shared() };
    super::start(runtime, callee, arguments, None)
}

fn task_of(run: &Run) -> (&'static ActorSpec, &Requirements) {
    let Runner::Task(spec, needs) = &run.callee.runner else { unreachable!("it is a task") };
    (spec, needs)
}

pub async fn run(run: &Run) -> Result<Arc<Envelope>> {
    let mut retries_left = run.callee.method.retries;
    loop {
        // A crash fails all the tasks of a shared worker, so each must have a retry left, by itself.
        let may_share = retries_left > 0 && retries_left == run.callee.method.retries;
        let (booking, mut replied) = Box::pin(line_up(run, may_share)).await?;
        let worker = match run.unless_cancelled(Pin::new(&mut replied)).await {
            Some(Ok(reply)) => reply.map_err(|cause| refused(run, cause))?,
            Some(Err(_)) => return Err(Error::Shutdown),
            None => return Err(run.cancelled()),
        };
        match Box::pin(attempt(run, booking, worker)).await {
            Attempted::Value(value) => return value,
            Attempted::Cancelled => return Err(run.cancelled()),
            Attempted::Lost { error, may_have_run } => {
                retries_left = retries_left.checked_sub(may_have_run.into()).ok_or(error)?;
            }
        }
    }
}

async fn attempt(run: &Run, mut booking: Booking<'_>, worker: Worker) -> Attempted {
    let (Run { runtime, callee, arguments, .. }, (spec, needs)) = (run, task_of(run));
    let Worker { process, last } = worker;
    let actor = match last {
        Some((its_spec, actor)) if std::ptr::eq(its_spec, spec) => actor,
        _ => construct(runtime, &process, ActorOptions::new(spec, None), Vec::new()),
    };
    let mut call = Invocation::clone(&callee.call);
    call.header.actor = actor.object;
    let attempted = run.follow(&send_call(runtime, &process, call, arguments.clone(), None)).await;
    // A worker that is about to end must get no other task.
    let retire = |error: &Error| {
        runtime.submit(Command::Head(ToHead::Abandon(process.id, error.as_cause(&process.name))))
    };
    match &attempted {
        Attempted::Value(Ok(_)) if !needs.may_be_last => {
            booking.fit = Some(Worker { process, last: Some((spec, actor)) })
        }
        // The task says so itself if its device has failed, which ends its worker.
        Attempted::Value(Err(error @ Error::Died { actor, .. }))
            if *actor == spec.task_name(&process) =>
        {
            retire(error)
        }
        Attempted::Value(_) => {}
        Attempted::Lost { error, .. } => retire(error),
        // The function may run on, and its worker is not free until it returns.
        Attempted::Cancelled => {
            _ = runtime.ask(&process, Stop { actor: actor.object }).failure().await
        }
    }
    attempted
}

/// A process that has been booked.
pub struct Worker {
    process: Arc<Peer>,
    /// The actor that has run its last task.
    last: Option<(&'static ActorSpec, Arc<Slot>)>,
}

impl Worker {
    pub fn booked(reply: Reply) -> Result<Self, Refusal> {
        match reply {
            Reply::Booked(process) => Ok(Self { process, last: None }),
            _ => Err("the head answered another question".into()),
        }
    }
}

/// A task's place in line for a worker, and then its use of one.
struct Booking<'a> {
    runtime: &'a Runtime,
    ticket: Ticket,
    /// The worker, once it is known to be ready for another task.
    fit: Option<Worker>,
}

impl Drop for Booking<'_> {
    fn drop(&mut self) {
        self.runtime.submit(Command::Unbook { ticket: self.ticket, fit: self.fit.take() });
    }
}

fn refused(run: &Run, cause: Refusal) -> Error {
    Error::Spawn { actor: run.proxy_call.name(), cause: cause.into() }
}

async fn line_up(
    run: &Run,
    may_share: bool,
) -> Result<(Booking<'_>, oneshot::Receiver<Result<Worker, Refusal>>)> {
    let claim = run.unless_cancelled(pin!(claim(run))).await.ok_or_else(|| run.cancelled())??;
    let want = Box::new(Want { claim, may_share: may_share && task_of(run).1.is_async });
    let (runtime, (reply, replied)) = (&run.runtime, oneshot::channel());
    let ticket = QueryId(runtime.next_request());
    runtime.submit(Command::Book { ticket, want, reply });
    run.enter(Stage::Worker(ticket));
    Ok((Booking { runtime, ticket, fit: None }, replied))
}

async fn claim(run: &Run) -> Result<Claim> {
    // A task that took its worker first could keep the one that makes its argument from running.
    let inputs = || run.arguments.iter().filter_map(Source::slot);
    run.enter(Stage::Arguments(inputs().map(|it| (it.object, it.keeper.clone())).collect()));
    let largest = join_all(inputs().map(Slot::home)).await.into_iter().max();
    inputs().filter_map(|slot| slot.known()).try_for_each(|known| known.map(drop))?;

    let (spec, needs) = task_of(run);
    let mut claim = needs.claim(spec.name).await.map_err(|cause| refused(run, cause))?;
    claim.demand.resources.entry(CPU.to_owned()).or_insert(1.0);
    if let (Some((1.., home)), None) = (largest, &needs.placement) {
        claim.place = Place::Near(home);
    }
    Ok(claim)
}
