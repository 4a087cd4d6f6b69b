//! The rows that call actors.

use anyhow::Result;
use futures::future::try_join_all;
use stayput::prelude::*;

use super::{BATCH, CALLERS, REPLY, count_replies, expect_total, seconds_for_each};
use crate::measure::Samples;

/// How many calls a process other than the driver makes at once.
const LARGE_BATCH: usize = 5000;

/// How a server runs its calls.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Kind {
    Plain,
    Threaded,
    Async,
}

#[derive(Default)]
struct Server;

// The async lane's limit is that of an async actor in Python.
#[stayput::actor(lane(threads, limit = 16), lane(futures, limit = 1000))]
impl Server {
    fn plain(&self) -> String {
        REPLY.into()
    }

    fn plain_with(&self, _argument: usize) -> String {
        REPLY.into()
    }

    #[stayput(lane = threads)]
    fn threaded(&self) -> String {
        REPLY.into()
    }

    #[stayput(lane = futures)]
    async fn awaited(&self) -> String {
        REPLY.into()
    }

    #[stayput(lane = futures)]
    async fn awaited_with(&self, _argument: usize) -> String {
        REPLY.into()
    }
}

/// Makes so many calls, to each server in turn.
async fn call_all(servers: &[ServerHandle], kind: Kind, count: usize) -> Result<usize> {
    count_replies(servers.iter().cycle().take(count).map(|server| match kind {
        Kind::Plain => server.plain(),
        Kind::Threaded => server.threaded(),
        Kind::Async => server.awaited(),
    }))
    .await
}

struct Client {
    servers: Vec<ServerHandle>,
}

#[stayput::actor]
impl Client {
    fn new(servers: Vec<ServerHandle>) -> Self {
        Self { servers }
    }

    async fn call_each(&self, kind: Kind, count: usize) -> Result<usize> {
        call_all(&self.servers, kind, count * self.servers.len()).await
    }

    async fn call_with_a_ref(&self, count: usize) -> Result<usize> {
        let argument = stayput::put(0usize)?;
        count_replies((0..count).map(|_| self.servers[0].plain_with(&argument))).await
    }
}

#[stayput::task]
async fn call_in_turn(servers: Vec<ServerHandle>, kind: Kind) -> Result<usize> {
    call_all(&servers, kind, LARGE_BATCH).await
}

/// One for every two cores.
async fn start_servers() -> Result<Vec<ServerHandle>> {
    let count = (std::thread::available_parallelism()?.get() / 2).max(1);
    Ok(try_join_all((0..count).map(|_| Server::spawn().into_future())).await?)
}

pub async fn from_driver(kind: Kind, at_once: usize) -> Result<Samples> {
    let servers = [Server::spawn().await?];
    seconds_for_each(at_once, async || call_all(&servers, kind, at_once).await.map(drop)).await
}

pub async fn with_numbers() -> Result<Samples> {
    let server = Server::spawn().await?;
    let calls = || (0..BATCH).map(|number| server.awaited_with(number));
    seconds_for_each(BATCH, async || count_replies(calls()).await.map(drop)).await
}

pub async fn from_one_actor(kind: Kind) -> Result<Samples> {
    let servers = start_servers().await?;
    let calls = LARGE_BATCH * servers.len();
    let client = Client::spawn(servers).await?;
    let batch = || std::iter::once(client.call_each(kind, LARGE_BATCH));
    seconds_for_each(calls, async || expect_total(batch(), calls).await).await
}

pub async fn from_tasks(kind: Kind) -> Result<Samples> {
    let (servers, calls) = (start_servers().await?, CALLERS * LARGE_BATCH);
    let tasks = || (0..CALLERS).map(|_| call_in_turn::call(servers.clone(), kind));
    seconds_for_each(calls, async || expect_total(tasks(), calls).await).await
}

/// Each server has a client of its own.
pub async fn with_a_ref() -> Result<Samples> {
    let servers = start_servers().await?.into_iter();
    let clients = try_join_all(servers.map(|it| Client::spawn(vec![it]).into_future())).await?;
    let calls = BATCH * clients.len();
    let batches = || clients.iter().map(|client| client.call_with_a_ref(BATCH));
    seconds_for_each(calls, async || expect_total(batches(), calls).await).await
}
