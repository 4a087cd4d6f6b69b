//! Weights that are published under a name.

use std::time::Duration;

use stayput::Result;
use stayput::prelude::*;
use stayput::versions::{Publisher, Reader, VersionError};

use crate::node::{LEN_BYTES, sample};
use crate::support::{eventually, promptly, until_stats};

#[derive(Clone, Serialize, Deserialize)]
struct Weights {
    step: u64,
    frozen: Tensor,
    trained: [Tensor; 2],
}

impl Weights {
    fn is_whole(&self) -> bool {
        self.frozen == sample(1000) && self.trained.iter().all(|it| *it == sample(self.step))
    }
}

struct Trainer(Weights, Publisher<Weights>);

#[stayput::actor]
impl Trainer {
    async fn new() -> Result<Self> {
        let weights = Weights { step: 0, frozen: sample(1000), trained: [sample(0), sample(0)] };
        Ok(Self(weights, Publisher::open("policy").await?))
    }

    async fn step(&mut self) -> Result<u64> {
        self.0.step += 1;
        for tensor in &mut self.0.trained {
            tensor.make_mut_bytes()?.copy_from_slice(sample(self.0.step).as_bytes()?);
        }
        self.1.publish(&self.0).await
    }
}

async fn reader() -> Reader<Weights> {
    promptly(Reader::open("policy")).await.unwrap()
}

#[stayput::test]
async fn a_reader_takes_the_latest_or_waits_and_what_has_not_changed_does_not_move_again() {
    let mut reader = reader().await;
    assert!(reader.latest().await.unwrap().is_none());
    let trainer = Trainer::spawn().await.unwrap();
    assert!(tokio::time::timeout(Duration::from_millis(20), reader.newer()).await.is_err());

    let (first, number) = promptly(async { tokio::join!(reader.newer(), trainer.step()) }).await;
    assert_eq!((first.unwrap().number, number), (1, Ok(1)));
    drop(trainer.step());
    trainer.step().await.unwrap();
    for version in [reader.newer().await.unwrap(), reader.latest().await.unwrap().unwrap()] {
        assert!(version.number == 3 && version.value.step == 3 && version.value.is_whole());
    }
    let moved = stayput::local_store_stats().await.unwrap().moved;
    assert_eq!(moved["shm"].received_bytes, 5 * LEN_BYTES);
}

#[stayput::test]
async fn every_version_that_is_read_is_whole_while_the_trainer_runs_ahead() {
    let (trainer, mut reader) = (Trainer::spawn().await.unwrap(), reader().await);
    (0..200).for_each(|_| drop(trainer.step()));
    let mut last = 0;
    while last < 200 {
        let version = promptly(reader.newer()).await.unwrap();
        assert!(version.number > last && version.number == version.value.step);
        assert!(version.value.is_whole());
        last = version.number;
    }
}

#[stayput::test]
async fn a_slow_reader_keeps_its_version_alone_and_does_not_stall_the_trainer() {
    let (trainer, mut slow) = (Trainer::spawn().await.unwrap(), reader().await);
    trainer.step().await.unwrap();
    let old = slow.newer().await.unwrap();
    for _ in 0..30 {
        promptly(trainer.step()).await.unwrap();
    }
    until_stats(&trainer, |s| s.pinned_bytes == 5 * LEN_BYTES).await;
    assert!(old.value.step == 1 && old.value.is_whole());
    drop((old, slow));
    until_stats(&trainer, |s| s.pinned_bytes == 3 * LEN_BYTES).await;
}

#[stayput::test]
async fn a_waiting_reader_hears_that_the_publisher_is_gone_and_then_waits_for_the_next() {
    let mut reader = reader().await;
    for (number, is_killed) in [(1, true), (2, false)] {
        let trainer = Trainer::spawn().await.unwrap();
        assert_eq!(trainer.step().await, Ok(number));
        assert_eq!(promptly(reader.newer()).await.unwrap().number, number);
        match is_killed {
            true => stayput::kill(&trainer).await,
            false => stayput::stop(&trainer).await,
        }
        let gone = promptly(reader.newer()).await.map(|version| version.number);
        assert!(matches!(gone, Err(VersionError::PublisherGone { .. })), "{gone:?}");
    }
    drop(reader);
    let is_free = async || self::reader().await.latest().await.is_ok_and(|it| it.is_none());
    eventually("the name has gone with its last reader", is_free).await;
}
