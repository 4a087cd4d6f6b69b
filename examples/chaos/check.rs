//! The five promises, as checks.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use stayput::{DeathCause, Error, StoreStats};

use crate::cast::WorkerHandle;
use crate::faults::Fault;
use crate::journal::{Call, Entry};
use crate::stage::Stage;

/// How long what must come about is waited for.
const PATIENCE: Duration = Duration::from_secs(30);
/// A job has several steps, and each can meet a new fault.
const DETECTIONS_PER_JOB: u32 = 80;

/// Tries until it works.
pub async fn until<T, E: Debug>(
    what: &str,
    mut attempt: impl AsyncFnMut() -> Result<T, E>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        match tokio::time::timeout(PATIENCE * 2, attempt()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(_)) if start.elapsed() < PATIENCE => {}
            Ok(Err(last)) => bail!("gave up waiting until {what}: {last:#?}"),
            Err(_) => bail!("promise 1 is broken: it hangs while waiting until {what}"),
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Promise 1.
pub async fn ends<T>(
    detection: Duration,
    what: &impl Debug,
    work: impl Future<Output = T>,
) -> Result<T> {
    let ended = tokio::time::timeout(detection * DETECTIONS_PER_JOB, work).await;
    ended.with_context(|| format!("promise 1 is broken: {what:?} hangs"))
}

/// Promises 1 and 5: names a result, if a fault can explain it.
pub fn outcome(stage: &Stage, result: &stayput::Result<()>) -> Result<&'static str> {
    Ok(match result {
        Ok(()) => "done",
        Err(Error::Died { cause: DeathCause::Signal(9), .. }) => "killed",
        Err(Error::Died { cause: DeathCause::NodeLost(_), .. }) => "node lost",
        Err(Error::Unreachable { .. }) => "unreachable",
        Err(Error::Lost { .. }) => "ref lost",
        Err(Error::Transfer { .. }) => "transfer failed",
        Err(Error::Spawn { .. }) => "no worker",
        Err(Error::Refused { .. }) if stage.wires.is_some() => "head away",
        Err(error @ Error::Died { .. }) => bail!("promise 5 is broken: {error}"),
        Err(error) => bail!("promise 1 is broken: no fault explains this: {error}"),
    })
}

/// Promise 2, and fencing.
pub fn bytes_and_fences(entries: &[Entry]) -> Result<()> {
    entries.iter().try_for_each(|entry| match entry {
        Entry::WrongBytes(what) => bail!("promise 2 is broken: other bytes arrived for {what}"),
        Entry::Unfenced(life) => {
            bail!("promise 3 is broken: {life:?} was heard after its successor")
        }
        _ => Ok(()),
    })
}

/// Promise 3.
pub fn calls(entries: &[Entry], made: &[(Call, Option<stayput::Result<()>>)]) -> Result<()> {
    let (mut runs, mut latest) = (BTreeMap::<Call, u32>::new(), BTreeMap::new());
    for entry in entries {
        let &Entry::Ran(life, call) = entry else { continue };
        let times = runs.entry(call).or_default();
        *times += 1;
        ensure!(*times <= 1 + call.retries, "promise 3 is broken: {call:?} ran {times} times");
        let before = latest.insert((life, call.caller), call.number);
        ensure!(before < Some(call.number), "promise 3 is broken: {call:?} ran after {before:?}");
    }
    for (call, result) in made {
        let is_truthful = match result {
            Some(Ok(())) => runs.contains_key(call),
            Some(Err(
                Error::Died { may_have_run: false, .. }
                | Error::Unreachable { may_have_run: false, .. },
            )) => !runs.contains_key(call),
            _ => true,
        };
        ensure!(
            is_truthful,
            "promise 3 is broken: {call:?} gave {result:?}, which is not what happened"
        );
    }
    Ok(())
}

/// Promise 4, for memory.
pub async fn stores_empty(stage: &Stage, workers: &[WorkerHandle]) -> Result<()> {
    let is_empty = |stats: stayput::Result<StoreStats>| match stats {
        Ok(s) if (s.objects, s.views, s.fetches, s.host_used_bytes) == (0, 0, 0, 0) => Ok(()),
        other => Err(other.map(Box::new)),
    };
    for worker in workers {
        until("a worker lets go", async || worker.let_go().await).await?;
    }
    let all_empty = async || {
        for worker in workers {
            is_empty(stayput::store_stats(worker).await)?;
        }
        is_empty(stayput::store_stats(&stage.observer).await)?;
        is_empty(stayput::local_store_stats().await)
    };
    until("every store is empty", all_empty).await.context("promise 4 is broken")
}

/// Promise 4, for processes.
pub async fn processes_end(entries: &[Entry]) -> Result<()> {
    for entry in entries {
        if let Entry::Started { life, pid, .. } = entry
            && life.worker > 0
        {
            let is_gone = async || {
                if Path::new(&format!("/proc/{pid}")).exists() { Err(life) } else { Ok(()) }
            };
            until("a worker's process ends", is_gone).await.context("promise 4 is broken")?;
        }
    }
    Ok(())
}

/// Promise 5: no worker was restarted more often than faults could have killed it. `first` is the
/// number of the round's first. It gives the number of restarts.
pub fn restarts(entries: &[Entry], faults: &[Fault], first: usize) -> Result<usize> {
    let mut workers = BTreeMap::<_, (usize, BTreeSet<&str>)>::new();
    for entry in entries {
        if let Entry::Started { life, node, .. } = entry {
            let (starts, nodes) = workers.entry(life.worker).or_default();
            *starts += 1;
            nodes.insert(node);
        }
    }
    for (&worker, (starts, nodes)) in &workers {
        let may_kill = |fault: &&Fault| {
            fault.may_kill_its_victim() && first + fault.victim == worker
                || fault.may_kill_its_node() && nodes.contains(fault.node)
        };
        let deadly = faults.iter().filter(may_kill).count();
        ensure!(
            *starts <= 1 + deadly,
            "promise 5 is broken: worker {worker} started {starts} times under {deadly} deadly faults"
        );
    }
    Ok(workers.values().map(|(starts, _)| starts - 1).sum())
}
