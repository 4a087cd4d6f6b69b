//! Tasks that keep their processes while they wait do not get one each.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::try_join_all;
use stayput::cluster::LocalNode;
use stayput::prelude::*;
use stayput::{Needs, Result};
use tokio::sync::Barrier;

use crate::support::promptly;

/// On one CPU, so many like tasks may be blocked before the next is held back.
const CROWD: usize = 20;

type Pids = BTreeSet<u32>;

fn on_one_cpu() -> Needs {
    Needs::new().on_node("tiny")
}

async fn count_workers(tasks: impl Iterator<Item = ObjectRef<Pids>>) -> usize {
    let pids = promptly(try_join_all(tasks.map(IntoFuture::into_future))).await.unwrap();
    Pids::from_iter(pids.into_iter().flatten()).len()
}

#[stayput::task(retries = 0)]
async fn tree(depth: u32) -> Result<Pids> {
    let below = (0..depth.min(2)).map(|_| tree::call_with(on_one_cpu(), depth - 1).into_future());
    let below = try_join_all(below).await?;
    Ok(below.into_iter().flatten().chain([std::process::id()]).collect())
}

#[stayput::test]
async fn trees_of_tasks_run_depth_first() {
    LocalNode::new("tiny").cpus(1.0).start().unwrap();
    let workers = count_workers((0..40).map(|_| tree::call_with(on_one_cpu(), 3))).await;
    assert!(workers < CROWD, "{workers}");
}

struct Server(Barrier);

#[stayput::actor(lane(meetings, limit = 64))]
impl Server {
    pub fn new(together: usize) -> Self {
        Self(Barrier::new(together))
    }

    #[stayput(lane = meetings)]
    pub async fn meet(&self) {
        self.0.wait().await;
    }

    /// It is slower than a worker's start.
    pub async fn work(&mut self) {
        tokio::time::sleep(Duration::from_millis(40)).await;
    }
}

#[stayput::task(retries = 0)]
async fn client(server: ServerHandle, meets: bool) -> Result<Pids> {
    if meets { server.meet() } else { server.work() }.await?;
    Ok([std::process::id()].into())
}

#[stayput::test]
async fn tasks_that_queue_at_an_actor_take_turns_in_a_few_workers() {
    LocalNode::new("tiny").cpus(1.0).start().unwrap();
    let server = Server::spawn(1).await.unwrap();
    let clients = (0..120).map(|_| client::call_with(on_one_cpu(), &server, false));
    let workers = count_workers(clients).await;
    assert!(workers < 2 * CROWD, "{workers}");
}

#[stayput::test]
async fn tasks_that_wait_for_each_other_all_get_workers() {
    LocalNode::new("tiny").cpus(1.0).start().unwrap();
    let server = Server::spawn(CROWD + 4).await.unwrap();
    let clients = (0..CROWD + 4).map(|_| client::call_with(on_one_cpu(), &server, true));
    assert_eq!(count_workers(clients).await, CROWD + 4);
}
