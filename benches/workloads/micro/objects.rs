//! The rows that put and get objects.

use anyhow::{Result, ensure};
use stayput::prelude::*;

use super::{BATCH, expect_total, seconds_for_each};
use crate::measure::Samples;

const TASKS: usize = 10;
const SMALL_PUTS: usize = 100;
const LARGE_PUTS: usize = 10;
/// 800 MiB of `i64`, and 80 MiB.
const DRIVER_ELEMENTS: usize = 100 << 20;
const TASK_ELEMENTS: usize = 10 << 20;
const REFS: usize = 10_000;

pub async fn get() -> Result<Samples> {
    let object = stayput::put(0u64)?;
    seconds_for_each(BATCH, async || {
        for _ in 0..BATCH {
            ensure!((&object).await? == 0, "a wrong value");
        }
        Ok(())
    })
    .await
}

/// Puts so many values, drops each but the last, and reads that back.
async fn put_small(count: usize) -> Result<usize> {
    for _ in 1..count {
        stayput::put(0u64)?;
    }
    ensure!(stayput::put(0u64)?.await? == 0, "a wrong value");
    Ok(count)
}

pub async fn put() -> Result<Samples> {
    seconds_for_each(SMALL_PUTS, async || put_small(SMALL_PUTS).await.map(drop)).await
}

#[stayput::task]
async fn put_small_values() -> Result<usize> {
    put_small(SMALL_PUTS).await
}

pub async fn put_from_tasks() -> Result<Samples> {
    let puts = TASKS * SMALL_PUTS;
    let round = async || expect_total((0..TASKS).map(|_| put_small_values::call()), puts).await;
    seconds_for_each(puts, round).await
}

async fn check_zeros(object: ObjectRef<Tensor>, elements: usize) -> Result<()> {
    let tensor = object.await?;
    ensure!(tensor.as_slice::<i64>()?.get(elements - 1) == Some(&0), "a wrong tensor");
    Ok(())
}

/// A put of a tensor copies nothing, so this starts from the program's own memory, as Python does.
pub async fn put_large() -> Result<Samples> {
    let zeros = vec![0i64; DRIVER_ELEMENTS];
    seconds_for_each(1, async || {
        let object = stayput::put(Tensor::from_slice(&[DRIVER_ELEMENTS], &zeros)?)?;
        check_zeros(object, DRIVER_ELEMENTS).await
    })
    .await
}

#[stayput::task]
async fn put_large_values() -> Result<usize> {
    let put = || anyhow::Ok(stayput::put(Tensor::zeros(DType::I64, &[TASK_ELEMENTS])?)?);
    for _ in 1..LARGE_PUTS {
        put()?;
    }
    check_zeros(put()?, TASK_ELEMENTS).await?;
    Ok(LARGE_PUTS)
}

pub async fn put_large_from_tasks() -> Result<Samples> {
    let puts = TASKS * LARGE_PUTS;
    let round = async || expect_total((0..TASKS).map(|_| put_large_values::call()), puts).await;
    seconds_for_each(puts, round).await
}

#[stayput::task]
fn make_refs() -> stayput::Result<Vec<ObjectRef<u64>>> {
    (0..REFS).map(|_| stayput::put(1)).collect()
}

pub async fn get_refs() -> Result<Samples> {
    let object = make_refs::call();
    ensure!((&(&object).await?[REFS - 1]).await? == 1, "a wrong value");
    seconds_for_each(1, async || {
        ensure!((&object).await?.len() == REFS, "refs are missing");
        Ok(())
    })
    .await
}
