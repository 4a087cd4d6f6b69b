//! Tasks: functions that run on a worker leased from the head, near their inputs.
//!
//! A task is an [errand](crate::errand). On the worker it is a packed actor with one call.

use std::sync::Arc;

use futures::future::join_all;
use stayput_gpu_objects::Envelope;
use stayput_scheduler::{Place, ToHead};
use stayput_transports::link::Peer;

use crate::actor::ActorSpec;
use crate::argument::{Arguments, Source};
use crate::errand::{self, Attempted, Plan, Run, Runner};
use crate::handle::{construct, send_call};
use crate::needs::{CPU, Placement};
use crate::protocol::{ActorOptions, CallHeader};
use crate::query::Queried;
use crate::request::Stop;
use crate::runtime::Runtime;
use crate::system::Command;
use crate::{Error, Needs, ObjectRef, Result, host};

/// The body of a task's generated `call_with`.
pub fn run_task<T>(
    spec: &'static ActorSpec,
    mut needs: Needs,
    arguments: Arguments,
) -> ObjectRef<T> {
    let runtime = match Runtime::current() {
        Ok(runtime) => runtime,
        Err(error) => return ObjectRef::refused(&Runtime::dormant(), error),
    };
    needs.resources.entry(CPU.to_owned()).or_insert(1.0);
    let no_actor = stayput_gpu_objects::ObjectId::new(runtime.me.id, 0);
    let header = CallHeader { lineage: host::lineage(), ..CallHeader::new(spec, no_actor, 0) };
    let retries = spec.methods[0].retries;
    let plan = Plan { spec, runner: Runner::Task(needs), header, retries, rebuilds: retries > 0 };
    let started =
        arguments.prepare(&runtime).and_then(|all| errand::start(&runtime, plan, all, None));
    started.map_or_else(|error| ObjectRef::refused(&runtime, error), ObjectRef::new)
}

pub(crate) async fn run(run: &Run, needs: &Needs) -> Result<Arc<Envelope>> {
    let Run { runtime, plan, arguments, .. } = run;
    let mut retries_left = plan.retries;
    // A worker that is about to end must get no other task.
    let retire = |worker: &Peer, error: &Error| {
        runtime.submit(Command::Head(ToHead::Abandon(worker.id, error.as_cause(&worker.name))))
    };
    loop {
        let leased = run.unless_cancelled(lease(run, needs)).await;
        let (lease, worker) = leased.ok_or_else(|| run.cancelled())??;
        let actor = construct(runtime, &worker, ActorOptions::new(plan.spec), Vec::new());
        let header = CallHeader { actor: actor.object, ..plan.header.clone() };
        match run.follow(send_call(runtime, &worker, header, arguments.clone(), None)).await {
            // The task says so itself if its device has failed, which ends its worker.
            Attempted::Value(Err(error)) if matches!(&error, Error::Died { actor, .. } if *actor == plan.spec.task_name(&worker)) =>
            {
                retire(&worker, &error);
                return Err(error);
            }
            Attempted::Value(value) => return value,
            Attempted::Lost { error, may_have_run } => {
                retire(&worker, &error);
                retries_left = retries_left.checked_sub(may_have_run.into()).ok_or(error)?;
            }
            Attempted::Cancelled => {
                // The function may run on, and its worker is not free until it returns.
                runtime.ask(&worker, Stop { actor: actor.object }).failure().await;
                drop(lease);
                return Err(run.cancelled());
            }
        }
    }
}

async fn lease(run: &Run, needs: &Needs) -> Result<(Queried<Arc<Peer>>, Arc<Peer>)> {
    let (mut needs, name) = (needs.clone(), run.plan.spec.name);
    // A task that took its worker first could keep the one that makes its argument from running.
    let inputs: Vec<_> = run.arguments.iter().filter_map(Source::slot).collect();
    run.note("it waits for its arguments", inputs.iter().map(|slot| slot.object).collect());
    let homes = join_all(inputs.iter().map(|slot| slot.home())).await;
    inputs.iter().filter_map(|slot| slot.known()).try_for_each(|known| known.map(drop))?;
    if let Some((1.., home)) = homes.into_iter().max() {
        needs.placement.get_or_insert(Placement::Fixed(Place::Near(home)));
    }

    let refused = |cause| Error::Spawn { actor: format!("task {name}"), cause };
    let mut lease = run.runtime.query_worker(needs.claim(name).await.map_err(refused)?);
    run.note("it waits for a worker", Vec::new());
    run.errand.waiting.lock().query = Some(lease.id);
    match lease.reply().await {
        Ok(worker) => Ok((lease, worker)),
        Err(Error::Refused { reason }) => Err(refused(reason)),
        Err(error) => Err(error),
    }
}
