//! Pools and gangs.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::try_join_all;
use stayput::collective::{Group, ReduceOp};
use stayput::prelude::*;
use stayput::{Gang, Packing, Pool, Result};

use crate::cast::{Log, LogHandle, add_nodes, used};
use crate::support::{Gate, eventually, promptly, signal, until_gone};

async fn pids(pool: &Pool<LogHandle>) -> BTreeSet<u32> {
    let calls = (0..30).map(|_| pool.call(LogHandle::pid).into_future());
    try_join_all(calls).await.unwrap().into_iter().collect()
}

#[stayput::test]
async fn a_pool_resizes_while_it_serves_and_loses_no_call() {
    let (pool, is_done) = (Pool::new(1, Log::spawn).await.unwrap(), AtomicBool::new(false));
    let serve = async {
        for number in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
            let calls = [(); 4].map(|()| pool.call(|log| log.push(number)).into_future());
            assert_eq!(try_join_all(calls).await, Ok(vec![number; 4]));
        }
    };
    let resize = async {
        pool.resize(3).await.unwrap();
        eventually("all three serve", async || pids(&pool).await.len() == 3).await;
        let before = pids(&pool).await;
        pool.resize(1).await.unwrap();
        for &pid in before.difference(&pids(&pool).await) {
            until_gone(pid).await;
        }
        is_done.store(true, Ordering::Relaxed);
    };
    promptly(futures::future::join(serve, resize)).await;
    assert_eq!((pool.size(), pids(&pool).await.len()), (1, 1));
}

#[stayput::test]
async fn a_pool_passes_over_a_busy_member_and_a_dead_one() {
    let (pool, gate) = (Pool::new(2, Log::spawn).await.unwrap(), Gate::new());
    let _busy = pool.call(|log| log.push_after(gate.path(), 0));
    let mut free = BTreeSet::new();
    for _ in 0..5 {
        free.insert(promptly(pool.call(LogHandle::pid)).await.unwrap());
    }
    gate.open();
    signal(free.pop_first().unwrap(), rustix::process::Signal::KILL);
    eventually("the pool knows", async || pool.size() == 1).await;
    assert!(free.is_empty() && pids(&pool).await.len() == 1);
    pool.resize(2).await.unwrap();
    assert_eq!(pool.size(), 2);
    pool.resize(0).await.unwrap();
    assert!(pool.call(LogHandle::pid).await.unwrap_err().to_string().contains("no live actor"));
}

struct Member(usize);

#[stayput::actor]
impl Member {
    fn new(rank: usize) -> Result<Self, String> {
        if rank == 99 { Err("no such rank".into()) } else { Ok(Self(rank)) }
    }

    fn sum_of_ranks(&self) -> Result<(bool, u64, String)> {
        let group = Group::current()?;
        let sum = group.all_reduce(&Tensor::full(&[], self.0 as u64)?, ReduceOp::Sum).wait()?;
        Ok((group.rank()? == self.0, sum.to_vec()?[0], stayput::cluster::this_node().unwrap()))
    }
}

#[stayput::test]
async fn a_gang_starts_whole_with_its_group_or_not_at_all() {
    add_nodes(3);
    let member = |rank| Member::spawn(rank).resource("slot", 1.0);
    let gang = promptly(Gang::spawn(3, member).packing(Packing::StrictSpread)).await.unwrap();
    let results = gang.all(MemberHandle::sum_of_ranks).await.unwrap();
    assert!(results.iter().all(|(is_its_rank, sum, _)| *is_its_rank && *sum == 3), "{results:?}");
    assert_eq!(results.iter().map(|(.., node)| node).collect::<BTreeSet<_>>().len(), 3);
    assert_eq!((gang.members().len(), gang.group().size()), (3, 3));
    drop(gang);

    assert!(
        promptly(Gang::spawn(7, member)).await.is_err() && Gang::spawn(0, member).await.is_err()
    );
    let error = promptly(Gang::spawn(3, |rank| member(rank + 97))).await.unwrap_err();
    assert!(error.to_string().contains("no such rank"), "{error}");
    eventually("nothing is left", async || used("slot").await == 0.0).await;
}

#[stayput::test]
async fn a_pool_passes_over_a_packed_member_that_has_panicked() {
    let (first, gate) = (Log::spawn().await.unwrap(), Gate::new());
    let pool = Pool::new(2, move || Log::spawn().beside(&first)).await.unwrap();
    gate.open();
    assert!(pool.call(|log| log.panic_after(gate.path())).await.is_err());
    eventually("the pool knows", async || pool.size() == 1).await;
    assert_eq!(pids(&pool).await.len(), 1);
}

#[stayput::test]
async fn a_key_keeps_its_member_and_only_those_of_one_that_comes_or_goes_move() {
    let pool = Pool::new(2, Log::spawn).await.unwrap();
    let owners = async || {
        stayput::try_join_all((0..200).map(|key| pool.call_by_key(key, LogHandle::pid)))
            .await
            .unwrap()
    };
    let before = owners().await;
    assert_eq!((&before, BTreeSet::from_iter(&before).len()), (&owners().await, 2));

    pool.resize(3).await.unwrap();
    let after = owners().await;
    let moved = after.iter().zip(&before).filter(|(after, before)| after != before);
    let [new] = Vec::from_iter(BTreeSet::from_iter(moved.map(|it| *it.0)))[..] else {
        panic!("{after:?}")
    };
    assert!(!before.contains(&new));
    signal(new, rustix::process::Signal::KILL);
    eventually("the pool knows", async || pool.size() == 2).await;
    assert_eq!(owners().await, before);
}
