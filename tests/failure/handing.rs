//! The last handle to a restartable actor, sent on by a process that then dies.

use std::path::PathBuf;
use std::time::Duration;

use rustix::process::Signal;
use stayput::chaos::cut_node;
use stayput::cluster::{LocalNode, this_node};
use stayput::prelude::*;

use crate::cast::{Record, Worker, WorkerHandle, crash};
use crate::support::{freeze, promptly, signal, stats, until_gone};

#[derive(Default)]
struct Bearer(Option<WorkerHandle>);

#[stayput::actor]
impl Bearer {
    async fn hire(&mut self, record: PathBuf) -> u32 {
        stats(self.0.insert(Worker::spawn(record).max_restarts(1).await.unwrap())).await.pid
    }

    async fn greet(&self, other: BearerHandle) {
        other.take(None).await.unwrap();
    }

    fn pass_on(&mut self, other: BearerHandle) -> ObjectRef<()> {
        other.take(self.0.take())
    }

    fn take(&mut self, worker: Option<WorkerHandle>) {
        self.0 = worker;
    }

    async fn ask(&self) -> stayput::Result<u32> {
        self.0.as_ref().unwrap().incarnation().await
    }
}

#[stayput::test]
async fn a_restartable_actor_outlives_the_sender_of_its_last_handle() {
    // A ring takes a message for a process that is frozen.
    let bearer = || Bearer::spawn().env("STAYPUT_LINK", "auto");
    let (sender, receiver) = (bearer().await.unwrap(), bearer().await.unwrap());
    let record = Record::new();
    sender.greet(&receiver).await.unwrap();
    // The head has this, and so the receiver's earlier watch on the sender.
    receiver.hire(record.path()).await.unwrap();
    let worker = sender.hire(record.path()).await.unwrap();

    let pid = stats(&receiver).await.pid;
    freeze(pid).await;
    let delivery = sender.pass_on(&receiver).await.unwrap();
    crash(&sender).await;
    signal(pid, Signal::CONT);
    promptly(delivery).await.unwrap();
    assert_eq!(promptly(receiver.ask()).await, Ok(0));
    receiver.take(None).await.unwrap();
    until_gone(worker).await;
}

#[stayput::test]
async fn so_it_does_if_the_head_has_yet_to_hear_that_the_two_have_met() {
    LocalNode::new("b").start().unwrap();
    let sender = Bearer::spawn().on_node(this_node().unwrap()).await.unwrap();
    let receiver = Bearer::spawn().on_node("b").await.unwrap();
    let record = Record::new();
    sender.hire(record.path()).await.unwrap();

    cut_node("b", Duration::from_secs(2)).await.unwrap();
    sender.pass_on(&receiver).await.unwrap().await.unwrap();
    crash(&sender).await;
    assert_eq!(promptly(receiver.ask()).await, Ok(0));
}
