//! Weights that are published under a name.

use std::collections::BTreeMap;
use std::time::Duration;

use stayput::Result;
use stayput::prelude::*;
use stayput::versions::{Publisher, Reader, VersionError};

use crate::node::{LEN_BYTES, sample};
use crate::support::{eventually, promptly, received_by, until_stats};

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

#[derive(Default)]
struct FarReader(Option<Reader<BTreeMap<String, Tensor>>>, Vec<BTreeMap<String, Tensor>>);

#[stayput::actor]
impl FarReader {
    /// It keeps each version, and gives them all.
    async fn read(&mut self) -> Result<Vec<BTreeMap<String, Tensor>>, VersionError> {
        if self.0.is_none() {
            self.0 = Some(Reader::open("policy").await?);
        }
        self.1.push(self.0.as_mut().unwrap().newer().await?.value);
        Ok(self.1.clone())
    }
}

#[stayput::test]
async fn a_reader_that_shares_no_memory_gets_deltas_and_its_older_versions_stay_as_they_were() {
    let reader = FarReader::spawn().transport("stream").await.unwrap();
    let (mut publisher, mut published) = (Publisher::open("policy").await.unwrap(), Vec::new());
    let large = Tensor::from_fn(&[300, 400], |at| at as f32).unwrap();
    let turned = Tensor::from_fn(&[300, 400], |at| at as i16).unwrap().transpose(0, 1).unwrap();
    let empty = Tensor::zeros(DType::I64, &[0, 3]).unwrap();
    let named = [("large", large), ("turned", turned), ("empty", empty)];
    let mut value = BTreeMap::from(named.map(|(name, tensor)| (name.to_owned(), tensor)));
    for step in 0..4 {
        value.get_mut("large").unwrap().make_mut::<f32>().unwrap()[step * 1000] = -1.0;
        value.insert("tied".into(), value["large"].clone());
        match step {
            2 => value.get_mut("turned").unwrap().make_mut::<i16>().unwrap()[5] = -1,
            3 => _ = value.remove("empty").map(|empty| value.insert("a new one".into(), empty)),
            _ => {}
        }
        publisher.publish(&value).await.unwrap();
        published.push(value.clone());
        let read = promptly(reader.read()).await.unwrap();
        assert!(read == published && read[step]["tied"].shares_storage(&read[step]["large"]));
        let moved = received_by(&reader, "stream").await;
        assert!((720_000..725_000).contains(&moved), "{moved} at step {step}");
    }
}
