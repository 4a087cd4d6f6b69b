//! The 23 rows of `ray microbenchmark`, from Rust. `benches/peers/ray_micro.py` is their Python side.
//!
//! Each gives the seconds for one operation.

mod calls;
mod groups;
mod objects;
mod tasks;

use anyhow::{Result, bail, ensure};

use self::calls::Kind;
use crate::measure::{Samples, seconds_per_round};

/// What every task and method here returns.
const REPLY: &str = "ok";
/// How many operations most rows start at once.
const BATCH: usize = 1000;
/// How many processes submit at once, in the rows that have several.
const CALLERS: usize = 4;

pub async fn run(row: &str) -> Result<Samples> {
    match row {
        "get" => objects::get().await,
        "put" => objects::put().await,
        "put_multi" => objects::put_from_tasks().await,
        "put_large" => objects::put_large().await,
        "put_large_multi" => objects::put_large_from_tasks().await,
        "get_refs" => objects::get_refs().await,
        "wait" => tasks::wait().await,
        "task_sync" => tasks::from_driver(1).await,
        "task_async" => tasks::from_driver(BATCH).await,
        "task_batch" => Ok(tasks::from_driver(BATCH).await? * BATCH as f64),
        "task_multi" => tasks::from_actors().await,
        "call_sync" => calls::from_driver(Kind::Plain, 1).await,
        "call_async" => calls::from_driver(Kind::Plain, BATCH).await,
        "call_threads" => calls::from_driver(Kind::Threaded, BATCH).await,
        "call_1_n" => calls::from_one_actor(Kind::Plain).await,
        "call_n_n" => calls::from_tasks(Kind::Plain).await,
        "call_n_n_arg" => calls::with_a_ref().await,
        "async_sync" => calls::from_driver(Kind::Async, 1).await,
        "async_async" => calls::from_driver(Kind::Async, BATCH).await,
        "async_arg" => calls::with_numbers().await,
        "async_1_n" => calls::from_one_actor(Kind::Async).await,
        "async_n_n" => calls::from_tasks(Kind::Async).await,
        "groups" => groups::reserve_and_free().await,
        _ => bail!("no such workload; see benches/run --help"),
    }
}

/// Times rounds that each do so many operations.
async fn seconds_for_each(
    operations: usize,
    mut round: impl AsyncFnMut() -> Result<()>,
) -> Result<Samples> {
    Ok(seconds_per_round(async |_| round().await).await? / operations as f64)
}

/// Starts all the calls, then checks their replies and counts them.
async fn count_replies(calls: impl Iterator<Item = stayput::ObjectRef<String>>) -> Result<usize> {
    let replies = stayput::try_join_all(Vec::from_iter(calls)).await?;
    ensure!(replies.iter().all(|reply| reply == REPLY), "a wrong reply");
    Ok(replies.len())
}

/// Waits for other processes, whose counts of operations must add up to `expected`.
async fn expect_total(
    counts: impl Iterator<Item = stayput::ObjectRef<usize>>,
    expected: usize,
) -> Result<()> {
    let total: usize = stayput::try_join_all(Vec::from_iter(counts)).await?.into_iter().sum();
    ensure!(total == expected, "{total} operations of {expected} were done");
    Ok(())
}
