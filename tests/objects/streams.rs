//! Methods that yield.

use std::path::PathBuf;

use stayput::prelude::*;
use stayput::{Error, Result, Yield};

use crate::node::{nodes, sample};
use crate::support::{Gate, promptly, stats, until_empty, until_stats};

#[derive(Default)]
struct Source {
    sent: u64,
}

#[stayput::actor]
impl Source {
    async fn samples(&mut self, count: u64, mut out: Yield<Tensor>, limit: usize) -> Result<()> {
        out.set_limit(limit);
        for seed in 0..count {
            self.sent += 1;
            out.send(sample(seed)).await?;
        }
        Ok(())
    }

    fn numbers(&mut self, count: u64, mut out: Yield<u64>) -> Result<()> {
        (0..count).try_for_each(|number| out.blocking_send(number))
    }

    async fn two_then(&self, mut out: Yield<u64>, gate: PathBuf) -> Result<(), String> {
        for number in 0..2 {
            out.send(number).await.unwrap();
        }
        Gate::pass(&gate);
        Err("no more".into())
    }

    fn sent(&self) -> u64 {
        self.sent
    }

    async fn take_one(&self, other: SourceHandle, gate: PathBuf) {
        let mut stream = other.samples(u64::MAX, 2usize);
        stream.next().await;
        Gate::pass(&gate);
    }
}

#[stayput::test]
async fn items_arrive_in_order_and_their_refs_go_on_to_others() {
    let (source, [consumer]) = (Source::spawn().await.unwrap(), nodes("auto").await);
    let (mut stream, mut count) = (source.samples(50, 4usize), 0);
    while let Some(item) = promptly(stream.next()).await {
        assert_eq!(consumer.is_sample(item.unwrap(), count).await, Ok(true));
        count += 1;
    }
    assert_eq!(count, 50);
    assert!(stream.next().await.is_none() && source.numbers(0).next().await.is_none());
    drop(stream);
    until_empty(&source).await;
    assert!(stayput::local_store_stats().await.unwrap().moved.is_empty());
}

#[stayput::test]
async fn a_method_that_blocks_yields_too_and_also_while_its_actor_restarts() {
    use futures::TryStreamExt;
    let source = Source::spawn().max_restarts(1).await.unwrap();
    stayput::chaos::Process::of(&source).crash().await.unwrap();
    let numbers = source.numbers(1000).and_then(IntoFuture::into_future).try_collect::<Vec<_>>();
    assert_eq!(promptly(numbers).await, Ok((0..1000).collect()));
}

#[stayput::test]
async fn a_slow_caller_holds_the_method_back_and_dropping_the_stream_ends_it() {
    let source = Source::spawn().await.unwrap();
    let mut stream = source.samples(u64::MAX, 3usize);
    for _ in 0..5 {
        promptly(stream.next()).await.unwrap().unwrap();
    }
    // The three that wait, and the call's own result.
    until_stats(&source, |s| s.objects == 4 && s.pinned_bytes == 300_000).await;
    drop(stream);
    assert!((5..=8).contains(&promptly(source.sent()).await.unwrap()));

    let mut stream = source.numbers(u64::MAX);
    promptly(stream.next()).await.unwrap().unwrap();
    drop(stream);
    promptly(source.sent()).await.unwrap();
    until_empty(&source).await;
}

#[stayput::test]
async fn an_error_or_a_death_is_the_last_item() {
    for is_killed in [false, true] {
        let (source, gate) = (Source::spawn().await.unwrap(), Gate::new());
        let mut stream = source.two_then(gate.path());
        gate.until_reached().await;
        stats(&source).await;
        if is_killed {
            stayput::kill(&source).await;
        }
        gate.open();
        for number in 0..2 {
            assert_eq!(promptly(stream.next()).await.unwrap().unwrap().await, Ok(number));
        }
        match promptly(stream.next()).await {
            Some(Err(Error::Died { .. })) => assert!(is_killed),
            Some(Err(Error::Method { cause, .. })) => assert!(!is_killed && cause == "no more"),
            other => panic!("{other:?}"),
        }
        assert!(stream.next().await.is_none());
    }
}

#[stayput::test]
async fn a_method_whose_caller_dies_ends_and_its_items_are_freed() {
    let (source, caller) = (Source::spawn().await.unwrap(), Source::spawn().await.unwrap());
    let gate = Gate::new();
    drop(caller.take_one(&source, gate.path()));
    gate.until_reached().await;
    stayput::kill(&caller).await;
    assert!(promptly(source.sent()).await.unwrap() <= 3);
    until_empty(&source).await;
}
