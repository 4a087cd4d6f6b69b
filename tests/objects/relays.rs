//! Generators get a version from each other, so the trainers send it once.

use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use stayput::chaos::{Effect, Point, Process};
use stayput::cluster::{LocalNode, this_node};
use stayput::prelude::*;
use stayput::reshard::Scales;
use stayput::{kill, try_join_all};

use crate::support::stats;
use crate::weights::fp8::matrix;
use crate::weights::rig::{
    self, Generator, GeneratorHandle, Model, Take, Trainer, TrainerHandle, cells, changed, noise,
};

struct Cluster {
    trainers: Vec<TrainerHandle>,
    generators: Vec<GeneratorHandle>,
    takes: Vec<Take>,
    model: Model,
    step: u64,
}

impl Cluster {
    /// The generators are on a node each, and have yet to fetch.
    async fn start(generators: usize, model: Model, takes: Vec<Take>) -> Self {
        let spawn = |_| Trainer::spawn().on_node(this_node().unwrap());
        let trainers = try_join_all((0..4).map(spawn)).await.unwrap();
        rig::open_all(&trainers, "policy").await;
        let mut cluster = Self { trainers, generators: Vec::new(), takes, model, step: 0 };
        cluster.publish(0.0).await;
        for _ in 0..generators {
            cluster.add_generator().await;
        }
        cluster
    }

    async fn plain(generators: usize) -> Self {
        let rng = &mut Rng::with_seed(5);
        let model =
            Model::from(["a", "b"].map(|it| (it.into(), noise(rng, DType::BF16, &[2048, 1536]))));
        Self::start(generators, model.clone(), Take::all(&model)).await
    }

    async fn add_generator(&mut self) -> GeneratorHandle {
        let node = LocalNode::new(&format!("n{}", self.generators.len())).start().unwrap();
        let generator = Generator::spawn().on_node(node).await.unwrap();
        generator.open("policy", &self.takes, None).await.unwrap();
        self.generators.push(generator.clone());
        generator
    }

    async fn publish(&mut self, share: f64) {
        self.step += 1;
        let rng = &mut Rng::with_seed(self.step);
        self.model.values_mut().for_each(|tensor| *tensor = changed(rng, tensor, share));
        rig::publish(&self.trainers, &cells(&[4]), self.step, &self.model).await;
    }

    async fn sent_bytes(&self) -> u64 {
        let all = join_all(self.trainers.iter().map(stats)).await;
        all.iter().flat_map(|it| it.moved.values()).map(|it| it.sent_bytes).sum()
    }

    /// What the trainers send while these sync, over the most that one of them takes.
    async fn copies_sent_for(&self, generators: &[GeneratorHandle]) -> f64 {
        let before = self.sent_bytes().await;
        let taken = join_all(generators.iter().map(GeneratorHandle::bytes_to_sync)).await;
        (self.sent_bytes().await - before) as f64 / taken.into_iter().max().unwrap() as f64
    }

    async fn assert_exact(&self, generators: &[GeneratorHandle]) {
        for generator in generators {
            assert!(generator.weights().await.unwrap() == self.model, "step {}", self.step);
        }
    }
}

#[stayput::test]
async fn four_trainers_send_eight_nodes_one_copy_of_a_whole_a_sparse_and_a_dense_version() {
    let mut cluster = Cluster::plain(8).await;
    for next in [0.01, 1.0, 0.0] {
        let copies = cluster.copies_sent_for(&cluster.generators).await;
        assert!((0.99..1.2).contains(&copies), "{copies} at step {}", cluster.step);
        cluster.assert_exact(&cluster.generators).await;
        cluster.publish(next).await;
    }
}

#[stayput::test]
async fn one_that_is_late_or_new_gets_the_version_from_the_others_even_with_no_trainer() {
    let mut cluster = Cluster::plain(2).await;
    cluster.copies_sent_for(&cluster.generators).await;
    cluster.publish(0.01).await;
    cluster.generators[0].sync().await;
    assert_eq!(cluster.copies_sent_for(&cluster.generators[1..]).await, 0.0);

    for trainer in &cluster.trainers {
        kill(trainer).await;
    }
    cluster.add_generator().await.sync().await;
    cluster.assert_exact(&cluster.generators).await;
}

#[stayput::test]
async fn a_generator_whose_buffers_were_written_to_is_no_source() {
    let mut cluster = Cluster::plain(1).await;
    cluster.generators[0].sync().await;
    cluster.generators[0].flip_a_bit("a", 7usize).await.unwrap();
    cluster.add_generator().await.sync().await;
    cluster.assert_exact(&cluster.generators[1..]).await;
}

#[stayput::test]
async fn a_relay_that_dies_or_stalls_holds_nobody_up_for_good() {
    let mut cluster = Cluster::plain(4).await;
    cluster.copies_sent_for(&cluster.generators).await;
    let faults = [
        (Point::Describe, Effect::Crash),
        (Point::Receive, Effect::Stall(Duration::from_secs(3600))),
    ];
    for (point, effect) in faults {
        cluster.publish(0.01).await;
        let victim = cluster.generators.remove(0);
        Process::of(&victim).fail_at(point, effect).await.unwrap();
        // It is the first to ask, so the others are to get the version from it.
        let first = victim.fetch();
        stayput::wait([first], 1, Some(Duration::from_millis(500))).await;
        cluster.copies_sent_for(&cluster.generators).await;
        cluster.assert_exact(&cluster.generators).await;
        kill(&victim).await;
    }
}

#[stayput::test]
async fn quantised_weights_are_passed_on_too() {
    let model = Model::from([("w".into(), matrix(&mut Rng::with_seed(6), [600, 500]))]);
    let takes = vec![Take { scales: Some(Scales::PerBlock), ..Take::of("w") }];
    let mut cluster = Cluster::start(3, model, takes).await;
    for _ in 0..2 {
        assert!(cluster.copies_sent_for(&cluster.generators).await < 1.2);
        let weights = try_join_all(cluster.generators.iter().map(|it| it.weights())).await.unwrap();
        assert!(weights[0] == weights[1] && weights[0] == weights[2]);
        cluster.publish(0.001).await;
    }
}
