//! Many empty tasks, submitted at once.

use std::time::Instant;

use anyhow::Result;

use crate::measure::{Samples, repeat};

const TASKS: usize = 20_000;
const WARM_UP_TASKS: usize = 1000;

#[stayput::task]
fn empty() {}

async fn seconds_for_each(count: usize) -> Result<f64> {
    let start = Instant::now();
    stayput::try_join_all(Vec::from_iter((0..count).map(|_| empty::call()))).await?;
    Ok(start.elapsed().as_secs_f64() / count as f64)
}

pub async fn flood() -> Result<Samples> {
    seconds_for_each(WARM_UP_TASKS).await?;
    repeat(async || seconds_for_each(TASKS).await).await
}
