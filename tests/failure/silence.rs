//! Processes that are frozen, or cut off from each other, while the head hears of no fault.

use std::sync::Arc;
use std::time::Duration;

use stayput::chaos::{Effect, Point, Process};
use stayput::transport::{
    Region, RegionMut, Remote, Transfer, Transport, TransportSpec, async_trait,
};
use stayput::{BoxError, Error};

use crate::cast::{DETECTION, FOR_GOOD, Record, Worker, block, detect_quickly, sample};
use crate::support::{eventually, promptly, until_empty, until_stats};

#[stayput::test]
async fn calls_between_two_that_reach_the_head_but_not_each_other_fail() {
    detect_quickly();
    let record = Record::new();
    for (has_met, is_one_way) in [(true, false), (true, true), (false, false)] {
        let (a, b) = (record.worker().await, record.worker().await);
        if has_met {
            assert_eq!(a.call(&b, "met".to_owned()).await, Ok((Some(0), None)));
        }
        let (first, second) = (Process::of(&a), Process::of(&b));
        match is_one_way {
            true => first.cut_from(&second, FOR_GOOD).await.unwrap(),
            false => first.partition(&second, FOR_GOOD).await.unwrap(),
        }
        let (call, fetch) = (a.call(&b, "cut".to_owned()), a.is_sample(b.make(1), 1));
        let error = promptly(call).await.unwrap().1;
        assert!(matches!(error, Some(Error::Unreachable { may_have_run: true, .. })), "{error:?}");
        assert!(matches!(promptly(fetch).await, Err(Error::Unreachable { .. })));
        assert_eq!((a.incarnation().await, b.incarnation().await), (Ok(0), Ok(0)));
    }
}

#[stayput::test]
async fn a_link_that_drops_for_less_than_the_detection_time_loses_no_call_and_runs_none_twice() {
    let record = Record::new();
    let worker = record.worker().await;
    let (this, other, spell) = (Process::this(), Process::of(&worker), Duration::from_millis(300));
    let mut calls = Vec::new();
    for fault in 0..4 {
        match fault {
            0 => this.partition(&other, spell).await,
            1 => other.lose_from(&this, 0.3, spell).await,
            2 => this.lose_from(&other, 0.3, spell).await,
            _ => other.freeze(spell).await,
        }
        .unwrap();
        for _ in 0..200 {
            calls.push(worker.once(calls.len().to_string()));
            tokio::task::yield_now().await;
        }
        assert_eq!(promptly(calls.last().unwrap()).await, Ok(0));
    }
    assert_eq!(record.lines(), (0..800).map(|call| format!("{call}@0")).collect::<Vec<_>>());
}

#[stayput::test]
async fn a_frozen_actor_fails_its_waits_and_serves_again_when_it_wakes() {
    detect_quickly();
    let record = Record::new();
    let worker = record.worker().await;
    let (object, pid) = (worker.make(1), crate::support::stats(&worker).await.pid);
    Process::of(&worker).freeze(FOR_GOOD).await.unwrap();
    let call = worker.once("sent".to_owned());
    assert!(matches!(promptly(&object).await, Err(Error::Unreachable { .. })));
    let refused = promptly(worker.once("refused".to_owned())).await;
    assert!(matches!(refused, Err(Error::Unreachable { may_have_run: false, .. })), "{refused:?}");

    crate::support::signal(pid, rustix::process::Signal::CONT);
    eventually("it answers", async || worker.incarnation().await.is_ok()).await;
    assert_eq!(promptly(object).await, Ok(sample(1)));
    assert_eq!(promptly(call).await, Ok(0));
    assert_eq!(record.lines(), ["sent@0"]);
    until_empty(&worker).await;
}

#[stayput::test]
async fn an_actor_that_is_only_busy_is_waited_for() {
    detect_quickly();
    let worker = Record::new().worker().await;
    let gate = block(&worker).await;
    let call = worker.incarnation();
    assert!(matches!(call.fetch().timeout(DETECTION * 3).await, Err(Error::Timeout { .. })));
    gate.open();
    assert_eq!(promptly(call).await, Ok(0));
}

#[stayput::test]
async fn a_reader_that_is_frozen_past_the_detection_time_gets_the_bytes_or_an_error() {
    detect_quickly();
    let record = Record::new();
    let run = async |transport| {
        let spawn = async || Worker::spawn(record.path()).transport(transport).await.unwrap();
        let (producer, reader) = (spawn().await, spawn().await);
        let process = Process::of(&reader);
        process.fail_at(Point::Receive, Effect::Stall(DETECTION / 2)).await.unwrap();
        let read = reader.keep(producer.make(1));
        until_stats(&reader, |s| s.faults_pending == 0).await;
        process.freeze(DETECTION * 3).await.unwrap();
        // It ends when the reader is given up, which is when memory could be reused too soon.
        drop(promptly(read).await);
        producer.scribble().await.unwrap();
        eventually("the reader is back", async || reader.incarnation().await.is_ok()).await;
        assert_eq!(promptly(reader.keeps_only(1)).await, Ok(true), "{transport} gave other bytes");
        reader.let_go().await.unwrap();
        until_empty(&producer).await;
    };
    tokio::join!(run("shm"), run("stream"));
}

#[stayput::test]
async fn a_peer_that_is_heard_but_does_not_hear_is_unreachable() {
    detect_quickly();
    let record = Record::new();
    let (a, b) = (record.worker().await, record.worker().await);
    assert_eq!(a.call(&b, "met".to_owned()).await, Ok((Some(0), None)));
    Process::of(&b).cut_from(&Process::of(&a), FOR_GOOD).await.unwrap();
    b.chatter(&a).await.unwrap();
    let error = promptly(a.call(&b, "cut".to_owned())).await.unwrap().1;
    assert!(matches!(error, Some(Error::Unreachable { .. })), "{error:?}");
}

/// Its probe never ends, as one does that meets a frozen producer.
struct Stuck;

stayput::register_transport!(TransportSpec::one_sided("stuck", |_| Ok(Arc::new(Stuck))).rank(-1));

#[async_trait]
impl Transport for Stuck {
    async fn probe(&self, _: &Remote) -> Result<(), BoxError> {
        Record::write(std::env::var("RECORD")?.as_ref(), "probing");
        std::future::pending().await
    }

    fn describe(&self, _: &Transfer, _: &[Region]) -> Result<Vec<u8>, BoxError> {
        Err("it has not been probed".into())
    }

    async fn receive(&self, _: &Transfer, _: &[u8], _: &mut [RegionMut]) -> Result<(), BoxError> {
        Err("it has not been probed".into())
    }
}

#[stayput::test]
async fn a_producer_that_freezes_during_a_probe_is_given_up_like_any_other() {
    detect_quickly();
    let record = Record::new();
    let consumer = Worker::spawn(record.path()).transport("stuck");
    let consumer = consumer.env("RECORD", record.path().to_str().unwrap());
    let consumer = consumer.env("STAYPUT_STALL_TIMEOUT_MS", "3600000").await.unwrap();
    let producer = record.worker().await;
    let verdict = consumer.is_sample(producer.make(1), 1);
    record.until(1).await;
    Process::of(&producer).freeze(FOR_GOOD).await.unwrap();
    assert!(matches!(promptly(verdict).await, Err(Error::Unreachable { .. })));
}
