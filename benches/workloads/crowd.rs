//! More busy actors than cores, where a thread that spins takes the time of one that works.

use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;

use crate::actors::{Worker, WorkerHandle};
use crate::measure::{Samples, seconds_per_round};

const ACTORS: usize = 16;
const WORK: Duration = Duration::from_micros(100);

async fn start() -> Result<Vec<WorkerHandle>> {
    Ok(try_join_all((0..ACTORS).map(|_| Worker::spawn().into_future())).await?)
}

/// The time for each call, when every actor has one that computes for a moment.
pub async fn short_calls() -> Result<Samples> {
    let crowd = start().await?;
    let round = async |_| {
        try_join_all(crowd.iter().map(|actor| actor.compute(WORK).into_future())).await?;
        Ok(())
    };
    Ok(seconds_per_round(round).await? / ACTORS as f64)
}

/// A call to an idle actor, while all the others compute without a break.
pub async fn call_beside() -> Result<Samples> {
    let (crowd, idle) = (start().await?, Worker::spawn().await?);
    let _busy: Vec<_> = crowd.iter().map(|actor| actor.compute(Duration::from_secs(600))).collect();
    let seconds = seconds_per_round(async |_| Ok(idle.nothing().await?)).await?;
    futures::future::join_all(crowd.iter().map(stayput::kill)).await;
    Ok(seconds)
}
