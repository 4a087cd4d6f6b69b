//! A method that takes many calls at once. The first call has the lane's place, and others join it.

use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures_timer::Delay;

use super::Job;
use super::call::{Call, outcome};
use super::inputs::Inputs;
use crate::Error;

/// The calls that have joined one, and what waits for them.
#[derive(Default)]
pub(super) struct Gathering {
    #[allow(clippy::vec_box, reason = "a job stays in one place all its life")]
    pub jobs: Vec<Box<Job>>,
    pub waker: Option<Waker>,
}

/// Ends once `limit` calls have come, or `wait` has passed.
async fn gather(Call { host, job, .. }: &Call, limit: usize, wait: Duration) -> Gathering {
    let is_full = poll_fn(|context| {
        let mut state = host.state.lock();
        let gathering = state.gatherings.entry(job.object).or_default();
        gathering.waker = Some(context.waker().clone());
        if gathering.jobs.len() + 1 < limit { Poll::Pending } else { Poll::Ready(()) }
    });
    tokio::select! {
        biased;
        () = is_full => {}
        () = async { if !wait.is_zero() { Delay::new(wait).await } } => {}
    }
    let mut state = host.state.lock();
    state.mailbox.handle_gathered(job.object);
    state.gatherings.remove(&job.object).unwrap_or_default()
}

pub(super) async fn run(mut call: Call, (limit, wait): (usize, Duration)) {
    let mut others = gather(&call, limit, wait).await.jobs;
    let (start, host) = (Instant::now(), call.host.clone());
    let (mut members, mut inputs, mut deadlines, mut refusals) =
        <(Vec<_>, Vec<_>, Vec<_>, Vec<_>)>::default();
    for job in [&mut call.job].into_iter().chain(&mut others) {
        let is_cancelled = host.state.lock().cancelled.contains(&job.object);
        let refusal = job.check_wanted(is_cancelled).err();
        if refusal.is_none() {
            members.push(job.object);
            deadlines.push(job.deadline.map(|deadline| deadline.at));
            inputs.push(job.inputs());
        }
        refusals.push(refusal);
    }
    // What it calls must last for the most patient of them.
    let deadline =
        deadlines.into_iter().collect::<Option<Vec<_>>>().and_then(|all| all.into_iter().max());
    let (inputs, results) = Inputs::of_batch(inputs);
    let ended = match members.is_empty() {
        true => Ok(Err(Error::cancelled(call.job.object).into())),
        false => call.execute(inputs, members, deadline).await,
    };
    let (whole, crash) = call.judge(ended);
    call.release(crash.is_some(), &others);

    let (names, mut results) =
        ((&*host.name, call.job.method.spec.name), results.lock().split_off(0).into_iter());
    host.runtime.helping_with_call(|| {
        for (job, refusal) in [call.job].into_iter().chain(others).zip(refusals) {
            let value =
                refusal.map(Err).unwrap_or_else(|| match (results.next().flatten(), &whole) {
                    (Some(own @ Err(_)), _) | (Some(own), Ok(_)) => outcome(names, Ok(own)),
                    (_, Err(error)) => Err(error.clone()),
                    (None, Ok(_)) => {
                        Err(Error::usage("a batch has ended with no result for this call"))
                    }
                });
            host.deliver(*job, start, value);
        }
        crash.into_iter().for_each(|cause| host.crash(cause));
    });
}
