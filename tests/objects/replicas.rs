//! A version is whole at the trainers and at a generator, whoever fails.

use std::fmt::Debug;
use std::time::Duration;

use fastrand::Rng;
use futures::FutureExt;
use stayput::chaos::{Process, set_detection};
use stayput::prelude::*;
use stayput::reshard::{Move, Plan};
use stayput::versions::{self, Publisher, Reader, Replica, ShardPublisher, VersionError};
use stayput::{kill, try_join_all};

use crate::support::{promptly, stats, until_stats};
use crate::weights::rig::{
    self, Generator, GeneratorHandle, Model, Rig, Take, TrainerHandle, cell, cells, changed, noise,
    pieces,
};

const HOST: Rig = Rig("cpu");
const LEN_BYTES: u64 = 1 << 20;

crate::weights::weights_suite!(on_the_host, Some(super::HOST));

/// Each step changes 1% of the first's elements.
fn model(step: u64) -> Model {
    let first = noise(&mut Rng::with_seed(0), DType::F32, &[512, 512]);
    Model::from([("w".into(), changed(&mut Rng::with_seed(step), &first, 0.01))])
}

async fn publish(trainers: &[TrainerHandle], step: u64) {
    rig::publish(trainers, &cells(&[trainers.len()]), step, &model(step)).await;
}

/// They have published step 1.
async fn trainers(ranks: usize) -> Vec<TrainerHandle> {
    let trainers = HOST.trainers(ranks).await;
    rig::open_all(&trainers, "policy").await;
    publish(&trainers, 1).await;
    trainers
}

async fn opened(generator: GeneratorHandle) -> GeneratorHandle {
    promptly(generator.open("policy", vec![Take::of("w")], None)).await.unwrap();
    generator
}

async fn rank(rank: usize) -> GeneratorHandle {
    let (generator, grid) = (HOST.far_generator().await, vec![(0, 1), (rank, 2)]);
    generator.open("policy", vec![Take { grid, ..Take::of("w") }], Some((rank, 2))).await.unwrap();
    generator
}

async fn assert_rank_has(ranks: &[GeneratorHandle], rank: usize, step: u64) {
    let expected = cell(&model(step)["w"], &vec![(0, 1), (rank, 2)]).0;
    assert!(ranks[rank].weights().await.unwrap()["w"] == expected, "rank {rank}, step {step}");
}

async fn sync_all(ranks: &[GeneratorHandle], step: u64) {
    let versions = promptly(try_join_all(ranks.iter().map(GeneratorHandle::fetch))).await.unwrap();
    for rank in 0..ranks.len() {
        assert_eq!((versions[rank], versions[rank].step), (versions[0], step));
        ranks[rank].apply(versions[0]).await.unwrap();
        assert_rank_has(ranks, rank, step).await;
    }
}

#[track_caller]
fn assert_fails<T: Debug, E: ToString + Debug>(result: Result<T, E>, text: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(text), "{error}");
}

async fn local_replica() -> Replica {
    let layout = promptly(versions::layout("policy")).await.unwrap();
    let mut plan = Plan::new(layout.clone());
    layout.iter().for_each(|(name, ..)| plan.add(Move::of(name)).unwrap());
    let buffers = plan.buffers(Device::CPU).unwrap();
    Replica::open("policy", plan, buffers).await.unwrap()
}

#[stayput::test]
async fn a_step_is_a_version_only_once_every_rank_has_published_it() {
    let (trainers, grids) = (trainers(2).await, cells(&[2]));
    let generator = opened(HOST.generator().await).await;
    let alone = async |rank: usize, step| {
        let version = trainers[rank].publish(step, pieces(&model(step), &grids[rank]));
        promptly(version).await.unwrap().map(|version| version.step)
    };
    for step in 2..10 {
        assert_eq!(alone(0, step).await, None);
    }
    // The version, the oldest step that waits, and the newest.
    until_stats(&trainers[0], |it| it.pinned_bytes == 3 * LEN_BYTES / 2).await;
    assert_eq!(generator.sync().await.step, 1);
    for (step, version) in [(2, Some(2)), (3, None), (9, Some(9))] {
        assert_eq!(alone(1, step).await, version);
    }
    assert_eq!(generator.sync().await.step, 9);
    assert_eq!(generator.weights().await.unwrap(), model(9));

    // Both go back to a checkpoint.
    assert_eq!((alone(1, 5).await, alone(0, 5).await), (None, Some(5)));
    let version = generator.sync().await;
    assert_eq!((version.number, version.step), (4, 5));
    assert_eq!(generator.weights().await.unwrap(), model(5));
}

#[stayput::test]
async fn pieces_that_leave_a_gap_or_disagree_are_no_version_and_a_rank_has_one_place() {
    let trainers = trainers(2).await;
    let half = |step, rank| pieces(&model(step), &vec![(rank, 2)]);
    trainers[0].publish(2u64, half(2, 0)).await.unwrap();
    assert_fails(
        trainers[1].publish(2u64, half(2, 0)).await,
        r#"no holder has [256..512, 0..512] of "w""#,
    );
    let other = Model::from([("w".into(), Tensor::zeros(DType::F16, &[512, 512]).unwrap())]);
    trainers[0].publish(3u64, half(3, 0)).await.unwrap();
    assert_fails(trainers[1].publish(3u64, pieces(&other, &vec![(1, 2)])).await, "as f16");
    let generator = opened(HOST.generator().await).await;
    assert_eq!(generator.sync().await.step, 1);
    let mut reader = Reader::<Model>::open("policy").await.unwrap();
    assert_fails(reader.latest().await, "read it with a Replica");

    assert_fails(ShardPublisher::open("policy", 2, 2).await, "no rank 2 among 2");
    assert_fails(ShardPublisher::open("policy", 0, usize::MAX).await, "limit of 65536");
    let mut usurper = ShardPublisher::open("policy", 1, 2).await.unwrap();
    assert_eq!(usurper.publish(4, &half(4, 1)).await, Ok(None));
    assert_fails(trainers[1].publish(4u64, half(4, 1)).await, "the same rank");
}

#[stayput::test]
async fn a_fetch_that_a_trainer_fails_changes_nothing_and_its_successor_mends_the_version() {
    let mut trainers = trainers(2).await;
    let generator = opened(HOST.far_generator().await).await;
    generator.sync().await;
    publish(&trainers, 2).await;
    kill(&trainers[1]).await;
    assert_fails(promptly(generator.fetch()).await, "is gone");
    assert_eq!(generator.weights().await.unwrap(), model(1));

    trainers[1] = HOST.trainers(1).await.remove(0);
    trainers[1].open("policy", 1usize, 2usize).await.unwrap();
    trainers[1].publish(2u64, pieces(&model(2), &vec![(1, 2)])).await.unwrap().unwrap();
    // The other's half still comes as a delta.
    assert!((LEN_BYTES / 2..LEN_BYTES * 6 / 10).contains(&generator.bytes_to_sync().await));
    assert_eq!(generator.weights().await.unwrap(), model(2));
}

#[stayput::test]
async fn the_trainers_may_start_again_with_another_number_of_ranks() {
    let old = trainers(2).await;
    let generator = opened(HOST.far_generator().await).await;
    generator.sync().await;
    for trainer in &old {
        kill(trainer).await;
    }
    assert_fails(promptly(generator.fetch()).await, "ask again to wait for another");
    let new = HOST.trainers(3).await;
    rig::open_all(&new, "policy").await;
    for step in [2, 3] {
        publish(&new, step).await;
        assert_eq!(generator.bytes_to_sync().await < LEN_BYTES / 10, step == 3);
        assert_eq!(generator.weights().await.unwrap(), model(step));
    }
}

#[stayput::test]
async fn what_is_fetched_is_not_served_until_it_is_applied_which_needs_no_trainer() {
    let trainers = trainers(2).await;
    let generators =
        [opened(HOST.generator().await).await, opened(HOST.far_generator().await).await];
    for generator in &generators {
        assert_fails(generator.weights().await, "no version to serve");
        generator.sync().await;
    }
    publish(&trainers, 2).await;
    let versions = try_join_all(generators.iter().map(GeneratorHandle::fetch)).await.unwrap();
    publish(&trainers, 3).await;
    for trainer in &trainers {
        kill(trainer).await;
    }
    for (generator, version) in generators.iter().zip(versions) {
        assert_eq!(generator.weights().await.unwrap(), model(1));
        assert_eq!(promptly(generator.fetch()).await, Ok(version));
        for _ in 0..2 {
            promptly(generator.apply(version)).await.unwrap();
            assert_eq!(generator.weights().await.unwrap(), model(2));
        }
    }
}

#[stayput::test]
async fn an_apply_waits_for_requests_and_refuses_a_buffer_that_is_held() {
    let (trainers, replica) = (trainers(1).await, local_replica().await);
    replica.apply(replica.fetch().await.unwrap()).await.unwrap();
    let request = replica.weights().await.unwrap();
    publish(&trainers, 2).await;
    let version = promptly(replica.fetch()).await.unwrap();
    assert!(replica.apply(version).now_or_never().is_none());
    assert_eq!((request.version().step, &*request), (1, &model(1)));

    let view = request["w"].slice(0, ..1).unwrap();
    drop(request);
    assert!(matches!(replica.apply(version).await, Err(VersionError::InUse { .. })));
    assert_eq!(*replica.weights().await.unwrap(), model(1));
    drop(view);
    replica.apply(version).await.unwrap();
    assert_eq!((replica.version(), &*replica.weights().await.unwrap()), (Some(version), &model(2)));
}

#[stayput::test]
async fn a_sparse_version_needs_little_room_and_a_dense_one_with_none_is_refused_untouched() {
    let (rng, trainers) = (&mut Rng::with_seed(4), HOST.trainers(1).await);
    let mut model = Model::from([("w".into(), noise(rng, DType::F32, &[8 << 20]))]);
    rig::open_all(&trainers, "policy").await;
    let generator = Generator::spawn().transport("stream").memory_limit_bytes(44 << 20);
    let generator = generator.memory_wait(Duration::from_millis(500)).await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    let mut publish = async |step: u64, share| {
        model.insert("w".into(), changed(rng, &model["w"], share));
        rig::publish(&trainers, &[vec![]], step, &model).await;
        let file = folder.path().join(step.to_string());
        std::fs::write(&file, model["w"].as_bytes().unwrap()).unwrap();
        file
    };
    publish(1, 0.0).await;
    let generator = opened(generator).await;
    generator.sync().await;
    let second = publish(2, 0.01).await;
    generator.sync().await;

    let third = publish(3, 1.0).await;
    let error = promptly(generator.fetch()).await.unwrap_err();
    assert!(matches!(error.returned(), Some(VersionError::NoRoom { .. })), "{error}");
    assert_eq!(generator.has(2u64, &second).await, Ok(true));
    generator.suspend().await.unwrap();
    assert_fails(generator.weights().await, "no version to serve");
    generator.sync().await;
    assert_eq!(generator.has(3u64, &third).await, Ok(true));
    assert_eq!(stats(&generator).await.copies_on_write, 0);
}

#[stayput::test]
async fn no_rank_moves_while_another_is_gone_and_all_move_once_it_is_back() {
    let trainers = trainers(2).await;
    let mut ranks = [rank(0).await, rank(1).await];
    sync_all(&ranks, 1).await;

    publish(&trainers, 2).await;
    let alone = ranks[0].fetch();
    until_stats(&ranks[0], |it| it.moved["stream"].received_bytes > LEN_BYTES / 2).await;
    kill(&ranks[1]).await;
    assert_fails(promptly(alone).await, r#"rank 1 of generator "g" has gone"#);
    assert_rank_has(&ranks, 0, 1).await;

    ranks[1] = rank(1).await;
    sync_all(&ranks, 2).await;

    // It dies after the agreement. Its successor refuses a request, and then gets the same version.
    publish(&trainers, 3).await;
    let version = try_join_all(ranks.iter().map(GeneratorHandle::fetch)).await.unwrap()[0];
    ranks[0].apply(version).await.unwrap();
    kill(&ranks[1]).await;
    ranks[1] = rank(1).await;
    assert_fails(ranks[1].apply(version).await, "has not fetched version 3");
    sync_all(&ranks, 3).await;
}

#[stayput::test]
async fn a_rank_hears_of_another_that_is_frozen_or_cannot_get_the_version() {
    set_detection(Duration::from_secs(1)).unwrap();
    let trainers = trainers(2).await;
    let by_rows = async |rank| {
        let (generator, grid) = (HOST.far_generator().await, vec![(rank, 2)]);
        generator
            .open("policy", vec![Take { grid, ..Take::of("w") }], Some((rank, 2)))
            .await
            .unwrap();
        generator
    };
    let ranks = [by_rows(0).await, by_rows(1).await];
    let version = try_join_all(ranks.iter().map(GeneratorHandle::fetch)).await.unwrap()[0];
    try_join_all(ranks.iter().map(|it| it.apply(version))).await.unwrap();

    publish(&trainers, 2).await;
    let pid = stats(&ranks[1]).await.pid;
    Process::of(&ranks[1]).freeze(Duration::from_secs(3600)).await.unwrap();
    assert_fails(promptly(ranks[0].fetch()).await, "is silent");
    crate::support::signal(pid, rustix::process::Signal::CONT);
    crate::support::eventually("it is heard", async || ranks[1].addresses().await.is_ok()).await;

    kill(&trainers[1]).await;
    assert_fails(promptly(ranks[1].fetch()).await, "is gone");
    assert_fails(promptly(ranks[0].fetch()).await, "could not get the version");
    assert!(ranks[0].weights().await.unwrap()["w"] == cell(&model(1)["w"], &vec![(0, 2)]).0);
}

#[stayput::test]
async fn a_generator_that_is_behind_gets_a_delta_and_the_trainer_keeps_few_versions_for_that() {
    let (trainers, mut generators) = (trainers(1).await, Vec::new());
    for step in 2..6 {
        generators.push(opened(HOST.far_generator().await).await);
        generators.last().unwrap().sync().await;
        publish(&trainers, step).await;
    }
    until_stats(&trainers[0], |it| it.pinned_bytes == 3 * LEN_BYTES).await;
    for (behind, generator) in (1..).zip(generators.iter().rev()) {
        assert_eq!(generator.bytes_to_sync().await < LEN_BYTES / 10, behind <= 2);
        assert_eq!(generator.weights().await.unwrap(), model(5));
    }
    until_stats(&trainers[0], |it| it.pinned_bytes == LEN_BYTES).await;
}

#[stayput::test]
async fn a_replica_takes_a_publishers_value_by_its_paths_and_through_a_hook() {
    #[derive(Serialize, Deserialize)]
    struct Weights {
        layers: Vec<Tensor>,
        named: Model,
    }
    let mut publisher = Publisher::open("policy").await.unwrap();
    let mut weights = Weights { layers: vec![model(1)["w"].clone(); 2], named: model(2) };
    publisher.publish(&weights).await.unwrap();
    let mut plan = Plan::new(versions::layout("policy").await.unwrap());
    plan.add(Move::of("layers.1")).unwrap();
    plan.add(Move::of("named.w").transform(&[512, 512], |it| it.transpose(0, 1))).unwrap();
    let buffers = plan.buffers(Device::CPU).unwrap();
    let replica = Replica::open("policy", plan, buffers).await.unwrap();
    for step in [3, 4] {
        replica.apply(promptly(replica.fetch()).await.unwrap()).await.unwrap();
        let served = replica.weights().await.unwrap();
        assert!(served["layers.1"] == weights.layers[1]);
        assert!(served["named.w"] == weights.named["w"].transpose(0, 1).unwrap());
        weights.named = model(step);
        publisher.publish(&weights).await.unwrap();
    }

    weights.named.clear();
    publisher.publish(&weights).await.unwrap();
    assert_fails(promptly(replica.fetch()).await, r#"no holder has a tensor "named.w""#);
    assert_eq!(replica.version().unwrap().number, 2);
}

#[stayput::test]
async fn a_version_that_only_one_rank_has_applied_is_given_to_all_again() {
    let (trainers, ranks) = (trainers(1).await, [rank(0).await, rank(1).await]);
    sync_all(&ranks, 1).await;
    publish(&trainers, 2).await;
    let version = try_join_all(ranks.iter().map(GeneratorHandle::fetch)).await.unwrap()[0];
    ranks[0].apply(version).await.unwrap();
    // Whoever drives the ranks has died here, and its successor knows nothing.
    publish(&trainers, 3).await;
    sync_all(&ranks, 2).await;
    sync_all(&ranks, 3).await;
}
