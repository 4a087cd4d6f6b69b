//! Gangs and groups whose members die or fall silent.

use stayput::chaos::Process;
use stayput::collective::{Group, ReduceOp};
use stayput::prelude::*;
use stayput::{Gang, Result};

use crate::cast::{FOR_GOOD, crash, detect_quickly};
use crate::support::{is_running, promptly, stats, until_gone};

#[derive(Default)]
struct Rank;

#[stayput::actor]
impl Rank {
    /// Its incarnation, and the sum of every member's rank.
    async fn sum(&self) -> Result<(u32, f32)> {
        let group = Group::current()?;
        let own = Tensor::full(&[1], group.rank()? as f32)?;
        let sum = group.all_reduce(&own, ReduceOp::Sum).await?;
        Ok((stayput::incarnation(), sum.as_slice::<f32>()?[0]))
    }
}

#[stayput::test]
async fn a_gang_restarts_whole_with_a_new_group_when_one_rank_dies() {
    let gang = Gang::spawn(3, |_| Rank::spawn()).max_restarts(2).await.unwrap();
    assert_eq!(promptly(gang.all(RankHandle::sum)).await, Ok(vec![(0, 3.0); 3]));
    for (incarnation, victim) in [(1, 1), (2, 0)] {
        let pid = stats(&gang.members()[2]).await.pid;
        let stuck = gang.members()[2].sum();
        crash(&gang.members()[victim]).await;
        promptly(stuck).await.unwrap_err();
        assert_eq!(stats(&gang.members()[victim]).await.incarnation, incarnation);
        assert!(!is_running(pid));
        assert_eq!(promptly(gang.all(RankHandle::sum)).await, Ok(vec![(incarnation, 3.0); 3]));
        assert_eq!(promptly(gang.current_group()).await.unwrap().size(), 3);
    }

    let pid = stats(&gang.members()[0]).await.pid;
    crash(&gang.members()[2]).await;
    let error = promptly(stayput::watch(&gang.members()[0])).await.to_string();
    assert!(error.contains("its gang lost Rank#") && error.contains("signal 9"), "{error}");
    until_gone(pid).await;
}

#[stayput::test]
async fn unless_it_is_asked_for_the_other_ranks_live_on() {
    let gang = Gang::spawn(2, |_| Rank::spawn()).await.unwrap();
    let stuck = gang.members()[0].sum();
    crash(&gang.members()[1]).await;
    assert!(promptly(stuck).await.unwrap_err().to_string().contains("rank 1"));
    assert_eq!(stats(&gang.members()[0]).await.incarnation, 0);
}

#[stayput::test]
async fn a_collective_with_a_frozen_rank_fails_long_before_its_timeout() {
    detect_quickly();
    let gang = Gang::spawn(3, |_| Rank::spawn()).timeout(FOR_GOOD).await.unwrap();
    Process::of(&gang.members()[1]).freeze(FOR_GOOD).await.unwrap();
    for call in [0, 2].map(|rank| gang.members()[rank].sum()) {
        let error = promptly(call).await.unwrap_err().to_string();
        assert!(error.contains("rank 1") && error.contains("cannot reach"), "{error}");
    }
}
