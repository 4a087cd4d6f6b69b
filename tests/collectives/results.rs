//! Collectives that go well.

use stayput::collective::{Group, ReduceOp};
use stayput::{Element, Tensor, bf16, f16};

use super::rank::{RankHandle, Rig, Step, all_ok, floats, ramp};
use crate::support::{until_empty, until_stats};

pub async fn every_collective_is_right_for_any_length_and_group_size(rig: Rig) {
    let (ranks, whole) = rig.group(3).await;
    for size in 1..=3 {
        let group = whole.subgroup(0..size).await.unwrap();
        for len in [0, 1, 6, 7, 40_001] {
            let (sum, last) = (ReduceOp::Sum, size - 1);
            let part = |from: usize, to: usize| ramp(len + to * from, 10 * from + to);
            let steps = |rank| {
                let own = || ramp(len, rank);
                vec![
                    Step::Broadcast(own(), last),
                    Step::AllReduce(own(), sum),
                    Step::Barrier,
                    Step::AllGather(own()),
                    Step::ReduceScatter(own(), sum),
                    Step::AllToAll((0..size).map(|to| part(rank, to)).collect()),
                    Step::Reduce(own(), sum, last),
                ]
            };
            let total = |i| (0..size).map(|rank| (i % 97 + 100 * rank) as f32).sum::<f32>();
            let total = Tensor::from_fn(&[len], total).unwrap();
            let mut start = 0;
            for (rank, got) in all_ok(&ranks[..size], &group, steps).await.into_iter().enumerate() {
                let end = start + len / size + usize::from(rank < len % size);
                let mut expected = vec![ramp(len, last), total.clone()];
                expected.extend((0..size).map(|rank| ramp(len, rank)));
                expected.push(total.slice(0, std::mem::replace(&mut start, end)..end).unwrap());
                expected.extend((0..size).map(|from| part(from, rank)));
                expected.extend((rank == last).then(|| total.clone()));
                assert_eq!(got, expected, "rank {rank} of {size}, length {len}");
            }
        }
    }
}

/// Such a sum is made in blocks, on several threads.
pub async fn a_large_sum_of_two_is_right_to_its_last_element(rig: Rig) {
    const LEN: usize = (2 << 20) + 4099;
    let (ranks, group) = rig.group(2).await;
    let steps = |rank| vec![Step::AllReduce(ramp(LEN, rank), ReduceOp::Sum), Step::Barrier];
    let total = Tensor::from_fn(&[LEN], |i| (2 * (i % 97) + 100) as f32).unwrap();
    for got in all_ok(&ranks, &group, steps).await {
        assert!(got[0].as_slice::<f32>().unwrap() == total.as_slice::<f32>().unwrap());
    }
}

async fn reduce_as<T: Element>(
    ranks: &[RankHandle],
    group: &Group,
    of: fn(i8) -> T,
    is_float: bool,
) {
    let tensor = |values: [i8; 2]| Tensor::from_slice(&[2], &values.map(of)).unwrap();
    let inputs = [[1, 6], [2, 4], [3, 2]];
    let cases = [
        (ReduceOp::Sum, [6, 12]),
        (ReduceOp::Product, [6, 48]),
        (ReduceOp::Min, [1, 2]),
        (ReduceOp::Max, [3, 6]),
    ];
    let steps =
        |rank| cases.iter().map(|&(op, _)| Step::AllReduce(tensor(inputs[rank]), op)).collect();
    let expected: Vec<_> = cases.iter().map(|&(_, values)| tensor(values)).collect();
    assert_eq!(all_ok(ranks, group, steps).await, vec![expected; 3], "{}", T::DTYPE);
    if is_float {
        // A library may scale before it adds, which is exact only for a power of two.
        let pair = group.subgroup([0, 1]).await.unwrap();
        let mean = |rank: usize| vec![Step::AllReduce(tensor(inputs[2 * rank]), ReduceOp::Mean)];
        assert_eq!(all_ok(&ranks[..2], &pair, mean).await[1], [tensor([2, 4])], "{}", T::DTYPE);
    }
}

pub async fn every_reduction_is_right_for_every_type(rig: Rig) {
    let (ranks, group) = rig.group(3).await;
    reduce_as(&ranks, &group, |n| n, false).await;
    reduce_as(&ranks, &group, |n| n as u8, false).await;
    reduce_as(&ranks, &group, i32::from, false).await;
    reduce_as(&ranks, &group, |n| n as u32, false).await;
    reduce_as(&ranks, &group, i64::from, false).await;
    reduce_as(&ranks, &group, |n| n as u64, false).await;
    reduce_as(&ranks, &group, f16::from, true).await;
    reduce_as(&ranks, &group, bf16::from, true).await;
    reduce_as(&ranks, &group, f32::from, true).await;
    reduce_as(&ranks, &group, f64::from, true).await;
    let overflow = |_| vec![Step::AllReduce(Tensor::full(&[], 100u8).unwrap(), ReduceOp::Sum)];
    assert_eq!(all_ok(&ranks, &group, overflow).await[0], [Tensor::full(&[], 44u8).unwrap()]);
}

pub async fn a_strided_view_gives_the_right_results(rig: Rig) {
    let (ranks, group) = rig.group(2).await;
    let view = |seed| ramp(6, seed).reshape(&[2, 3]).unwrap().transpose(0, 1).unwrap();
    let steps = |rank| {
        let p2p = if rank == 0 { Step::Send(view(7), 1) } else { Step::Recv(view(0), 0) };
        vec![
            Step::AllReduce(view(rank), ReduceOp::Max),
            Step::ReduceScatter(view(rank), ReduceOp::Min),
            p2p,
        ]
    };
    let rows = |range: std::ops::Range<usize>| view(0).slice(0, range).unwrap();
    let expected = [vec![view(1), rows(0..2)], vec![view(1), rows(2..3), view(7)]];
    assert_eq!(all_ok(&ranks, &group, steps).await, expected);
}

pub async fn all_reduce_on_floats_gives_the_same_bits_on_every_rank(rig: Rig) {
    let (ranks, group) = rig.group(3).await;
    for len in [1000, 100_000] {
        // Sums of such numbers depend on the order in which they are added.
        let value = |rank: usize, i: usize| {
            ((i * 31 + rank) as f32).sin() * 1e4f32.powi((i + rank) as i32 % 3)
        };
        let steps = |rank| {
            vec![Step::AllReduce(
                Tensor::from_fn(&[len], |i| value(rank, i)).unwrap(),
                ReduceOp::Sum,
            )]
        };
        let sums = all_ok(&ranks, &group, steps).await;
        assert!(sums.iter().all(|sum| *sum == sums[0]));
        for (i, sum) in sums[0][0].to_vec::<f32>().unwrap().into_iter().enumerate() {
            assert!((sum - (0..3).map(|rank| value(rank, i)).sum::<f32>()).abs() <= 32.0);
        }
    }
}

pub async fn an_actor_in_several_groups_may_issue_them_in_any_order(rig: Rig) {
    let (ranks, whole) = rig.group(3).await;
    let pairs = [whole.subgroup([0, 1]), whole.subgroup([1, 2]), whole.subgroup([2, 0])];
    let pairs = futures::future::try_join_all(pairs.map(IntoFuture::into_future)).await.unwrap();
    for _ in 0..10 {
        let run = |rank: usize| {
            let sum = |group: &Group| {
                (group.clone(), Step::AllReduce(floats(&[(1 << rank) as f32]), ReduceOp::Sum))
            };
            let mut steps = vec![sum(&pairs[rank]), sum(&pairs[(rank + 2) % 3])];
            steps.insert(rank, sum(&whole));
            ranks[rank].overlap(steps)
        };
        for (run, expected) in
            [0, 1, 2].map(run).into_iter().zip([[7., 3., 5.], [6., 7., 3.], [5., 6., 7.]])
        {
            assert_eq!(run.await.unwrap().0.unwrap(), expected.map(|sum| floats(&[sum])));
        }
    }
}

pub async fn a_group_made_and_destroyed_100_times_leaves_nothing(rig: Rig) {
    let ranks = rig.ranks(2).await;
    let pid = crate::support::stats(&ranks[1]).await.pid;
    let count = |folder| std::fs::read_dir(format!("/proc/{pid}/{folder}")).unwrap().count();
    let mut files_when_warm = 0;
    for round in 0..100 {
        let group = Group::of(&ranks).await.unwrap();
        let sums =
            all_ok(&ranks, &group, |_| vec![Step::AllReduce(floats(&[1.0]), ReduceOp::Sum)]).await;
        assert_eq!(sums[1], [floats(&[2.0])]);
        if round == 5 {
            files_when_warm = count("fd");
        }
        // Dropping it is the other way.
        if round % 2 == 0 {
            group.destroy().await;
        }
    }
    for rank in &ranks {
        until_stats(rank, |stats| stats.groups == 0 && stats.host_used_bytes == 0).await;
        until_empty(rank).await;
    }
    crate::support::eventually("its files are closed", async || count("fd") <= files_when_warm)
        .await;
}
