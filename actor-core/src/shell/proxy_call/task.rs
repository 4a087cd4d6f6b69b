//! A task is a proxy call. On its worker, which the head lends, it is a call to a packed actor,
//! which serves the like tasks that follow under the same booking.

use std::sync::Arc;
use std::time::Instant;

use futures::future::join_all;
use stayput_gpu_objects::{Envelope, ObjectId};
use stayput_scheduler::{Place, QueryId, Refusal, Reply, ToHead};
use stayput_transports::link::Peer;
use tokio::sync::oneshot;

use super::{Attempted, Callee, Run, Runner};
use crate::proto::bookings::Ticket;
use crate::proto::message::{ActorOptions, CallHeader, Lineage};
use crate::proto::request::Stop;
use crate::proto::spec::ActorSpec;
use crate::shell::calls::{Invocation, Source, construct, send_call};
use crate::shell::command::Command;
use crate::shell::needs::{CPU, Placement, Requirements};
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;
use crate::{Error, Result};

pub fn start(
    runtime: &Runtime,
    spec: &'static ActorSpec,
    mut needs: Requirements,
    (lineage, deadline): (Option<Lineage>, Option<Instant>),
    arguments: Vec<Source>,
) -> Result<Arc<Slot>> {
    needs.resources.entry(CPU.to_owned()).or_insert(1.0);
    let method = &spec.methods[0];
    let header = CallHeader::new(ObjectId::new(runtime.me.id, 0), method.signature, lineage);
    let callee =
        Callee { runner: Runner::Task(spec, needs), method, call: Invocation { header, deadline } };
    super::start(runtime, callee, arguments, None)
}

pub async fn run(
    run: &Run,
    spec: &'static ActorSpec,
    needs: &Requirements,
) -> Result<Arc<Envelope>> {
    let Run { runtime, callee, arguments, .. } = run;
    let mut retries_left = callee.method.retries;
    // A worker that is about to end must get no other task.
    let retire = |worker: &Peer, error: &Error| {
        runtime.submit(Command::Head(ToHead::Abandon(worker.id, error.as_cause(&worker.name))))
    };
    loop {
        let booked = run.unless_cancelled(booking(run, spec.name, needs)).await;
        let (mut booking, Worker { process: worker, last }) =
            booked.ok_or_else(|| run.cancelled())??;
        let actor = match last {
            Some((its_spec, actor)) if std::ptr::eq(its_spec, spec) => actor,
            _ => construct(runtime, &worker, ActorOptions::new(spec, None), Vec::new()),
        };
        let mut call = callee.call.clone();
        call.header.actor = actor.object;
        match run.follow(send_call(runtime, &worker, call, arguments.clone(), None)).await {
            // The task says so itself if its device has failed, which ends its worker.
            Attempted::Value(Err(error)) if matches!(&error, Error::Died { actor, .. } if *actor == spec.task_name(&worker)) =>
            {
                retire(&worker, &error);
                return Err(error);
            }
            Attempted::Value(value) => {
                let last = Some((spec, actor));
                booking.fit = value.is_ok().then_some(Worker { process: worker, last });
                return value;
            }
            Attempted::Lost { error, may_have_run } => {
                retire(&worker, &error);
                retries_left = retries_left.checked_sub(may_have_run.into()).ok_or(error)?;
            }
            Attempted::Cancelled => {
                // The function may run on, and its worker is not free until it returns.
                runtime.ask(&worker, Stop { actor: actor.object }).failure().await;
                drop(booking);
                return Err(run.cancelled());
            }
        }
    }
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

async fn booking<'a>(
    run: &'a Run,
    name: &str,
    needs: &Requirements,
) -> Result<(Booking<'a>, Worker)> {
    let mut needs = needs.clone();
    // A task that took its worker first could keep the one that makes its argument from running.
    let inputs: Vec<_> = run.arguments.iter().filter_map(Source::slot).collect();
    run.note("it waits for its arguments", &inputs);
    let homes = join_all(inputs.iter().map(|slot| slot.home())).await;
    inputs.iter().filter_map(|slot| slot.known()).try_for_each(|known| known.map(drop))?;
    if let Some((1.., home)) = homes.into_iter().max() {
        needs.placement.get_or_insert(Placement::Fixed(Place::Near(home)));
    }

    let refused =
        |cause: Refusal| Error::Spawn { actor: format!("task {name}"), cause: cause.into() };
    let claim = Box::new(needs.claim(name).await.map_err(refused)?);
    let (runtime, (reply, replied)) = (&run.runtime, oneshot::channel());
    let booking = Booking { runtime, ticket: QueryId(runtime.next_request()), fit: None };
    runtime.submit(Command::Book { ticket: booking.ticket, claim, reply });
    run.note("it waits for a worker", &[]);
    run.proxy_call.waiting.lock().query = Some(booking.ticket);
    Ok((booking, replied.await.map_err(|_| Error::Shutdown)?.map_err(refused)?))
}
