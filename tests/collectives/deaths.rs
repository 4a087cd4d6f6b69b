//! Members and groups that end.

use stayput::collective::{Group, GroupError, ReduceOp};

use super::rank::{Rig, Step, all_ok, each, floats, ramp};
use crate::support::{stats, until_empty, until_gone, until_stats};

pub async fn a_killed_rank_fails_every_survivor_and_they_form_again(rig: Rig) {
    for victim in [0, 2] {
        let (mut ranks, group) = rig.group(3).await;
        let sum = Step::AllReduce(ramp(100_000, 0), ReduceOp::Sum);
        all_ok(&ranks, &group, |_| vec![sum.clone()]).await;
        // The victim has a step fewer, so the others are still in one whenever it dies.
        let steps = |rank| vec![sum.clone(); 50 + usize::from(rank != victim)];
        let mut runs: Vec<_> = (0..3).map(|rank| ranks[rank].run(&group, steps(rank))).collect();
        until_stats(&ranks[victim], |stats| stats.host_used_bytes > 0 || !stats.devices.is_empty())
            .await;
        stayput::kill(&ranks.remove(victim)).await;
        runs.remove(victim);
        for run in runs {
            let outcome = run.await.unwrap().0;
            assert!(
                matches!(outcome, Err(GroupError::Died { rank, .. }) if rank == victim),
                "{outcome:?}"
            );
        }
        let error = group.subgroup([1, 2 - victim, victim]).await.unwrap_err();
        assert!(error.to_string().contains("it was killed"), "{error}");

        let again = Group::of(&ranks).await.unwrap();
        let sums =
            all_ok(&ranks, &again, |_| vec![Step::AllReduce(floats(&[1.0]), ReduceOp::Sum)]).await;
        assert_eq!(sums[1], [floats(&[2.0])]);
        drop((group, again, sums));
        for rank in &ranks {
            until_stats(rank, |stats| stats.groups == 0).await;
            until_empty(rank).await;
        }
    }
}

pub async fn a_rank_that_stops_after_its_part_fails_only_what_needs_it(rig: Rig) {
    let (mut ranks, group) = rig.group(3).await;
    let leaver = ranks.pop().unwrap();
    let pid = stats(&leaver).await.pid;
    let sent = leaver.run(&group, vec![Step::Send(ramp(9, 2), 1)]);
    drop((leaver, sent));
    assert_eq!(
        ranks[1].run(&group, vec![Step::Recv(ramp(9, 0), 2)]).await.unwrap().0,
        Ok(vec![ramp(9, 2)])
    );
    until_gone(pid).await;

    let steps =
        |rank| vec![if rank == 0 { Step::Send(ramp(9, 1), 1) } else { Step::Recv(ramp(9, 0), 0) }];
    assert_eq!(all_ok(&ranks, &group, steps).await[1], [ramp(9, 1)]);
    for outcome in each(&ranks, &group, |_| vec![Step::Barrier]).await {
        assert!(matches!(outcome, Err(GroupError::Died { rank: 2, .. })), "{outcome:?}");
    }
}

pub async fn a_group_keeps_no_member_alive_and_a_lingering_one_stalls_nothing(rig: Rig) {
    let (mut ranks, group) = rig.group(3).await;
    let first = ranks.remove(0);
    let pid = stats(&first).await.pid;
    drop(first);
    until_gone(pid).await;
    let steps =
        |i| vec![if i == 0 { Step::Send(ramp(9, 1), 2) } else { Step::Recv(ramp(9, 0), 1) }];
    assert_eq!(all_ok(&ranks, &group, steps).await[1], [ramp(9, 1)]);

    let pair = Group::of(&ranks).await.unwrap();
    // Its result keeps the process after its actor has stopped.
    let _kept = ranks.pop().unwrap().run(&pair, vec![Step::AllGather(ramp(9, 1))]);
    let outcome =
        ranks[0].run(&pair, vec![Step::AllGather(ramp(9, 0)), Step::Barrier]).await.unwrap().0;
    assert!(matches!(outcome, Err(GroupError::Died { rank: 1, .. })), "{outcome:?}");
}

pub async fn destroying_a_group_fails_what_is_pending(rig: Rig) {
    let (ranks, group) = rig.group(2).await;
    let pending = ranks[0].run(&group, vec![Step::Barrier, Step::Send(ramp(9, 0), 1)]);
    ranks[1].run(&group, vec![Step::Barrier]).await.unwrap().0.unwrap();
    group.destroy().await;
    assert_eq!(pending.await.unwrap().0, Err(GroupError::Destroyed));
    assert_eq!(stats(&ranks[1]).await.groups, 0);
    drop(group);
    until_empty(&ranks[0]).await;
}
