//! The rows that run small tasks.

use anyhow::{Result, ensure};
use futures::future::try_join_all;

use super::{BATCH, CALLERS, REPLY, count_replies, expect_total, seconds_for_each};
use crate::measure::Samples;

const TASKS_OF_AN_ACTOR: usize = 10_000;

#[stayput::task]
fn reply() -> String {
    REPLY.into()
}

async fn submit(count: usize) -> Result<usize> {
    count_replies((0..count).map(|_| reply::call())).await
}

pub async fn from_driver(at_once: usize) -> Result<Samples> {
    seconds_for_each(at_once, async || submit(at_once).await.map(drop)).await
}

#[derive(Default)]
struct Submitter;

#[stayput::actor]
impl Submitter {
    async fn run(&self, count: usize) -> Result<usize> {
        submit(count).await
    }
}

pub async fn from_actors() -> Result<Samples> {
    let actors = try_join_all((0..CALLERS).map(|_| Submitter::spawn().into_future())).await?;
    let tasks = CALLERS * TASKS_OF_AN_ACTOR;
    let runs = || actors.iter().map(|actor| actor.run(TASKS_OF_AN_ACTOR));
    seconds_for_each(tasks, async || expect_total(runs(), tasks).await).await
}

/// One operation submits a batch, and takes one finished task from it with each wait.
pub async fn wait() -> Result<Samples> {
    seconds_for_each(1, async || {
        let mut left = Vec::from_iter((0..BATCH).map(|_| reply::call()));
        let mut last = None;
        for _ in 0..BATCH {
            // It gives all that are finished, where Python's gives one. So the others go back.
            let (mut finished, unfinished) = stayput::wait(left, 1, None).await;
            last = finished.pop();
            finished.extend(unfinished);
            left = finished;
        }
        ensure!(left.is_empty(), "{} tasks are left", left.len());
        count_replies(last.into_iter()).await.map(drop)
    })
    .await
}
