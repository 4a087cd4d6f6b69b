//! The workloads on real nodes, each a `stayput start` on a loopback address of its own.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use tempfile::TempDir;

use crate::actors::{Worker, WorkerHandle};
use crate::footprint;
use crate::measure::{Samples, repeat, warm_repeat};
use crate::ranks::Collective;

const SCALE_NODES: u8 = 50;

/// How many nodes a workload needs, if it needs any.
pub fn nodes_needed(workload: &str) -> Option<u8> {
    if let Some(collective) = Collective::named(workload) {
        return collective.is_across_nodes.then_some(collective.ranks);
    }
    match workload.split('_').next()? {
        "tasks" => Some(1),
        "crossnode" => Some(2),
        "actors" | "packed" | "scale" => Some(SCALE_NODES),
        _ => None,
    }
}

struct Nodes(Vec<Child>);

impl Drop for Nodes {
    fn drop(&mut self) {
        for node in self.0.iter_mut().rev() {
            let _ = node.kill().and_then(|()| node.wait());
        }
    }
}

/// Starts the nodes, and runs this program again on them.
pub fn run_on_nodes(workload: &str, count: u8) -> Result<()> {
    let (folder, mut nodes, mut address) = (TempDir::new()?, Nodes(Vec::new()), None::<String>);
    let command = |program: &std::ffi::OsStr, address: &Option<String>| {
        let mut command = Command::new(program);
        command.env("STAYPUT_SECRET_FILE", folder.path().join("secret"));
        command
            .env("STAYPUT_STATE_DIR", folder.path())
            .envs(address.iter().map(|a| ("STAYPUT_ADDRESS", a)));
        command.env("STAYPUT_ENCRYPT", workload.ends_with("_tls").to_string());
        command
    };
    for number in 1..=count {
        let (name, host) = (format!("node-{number}"), format!("127.0.0.{number}"));
        let mut start = command(env!("CARGO_BIN_EXE_stayput").as_ref(), &address);
        start.args(["start", "--block", "--json", "--node-name", &name, "--host", &host]);
        // A lone head shares memory with the driver, as on a user's machine.
        if count > 1 {
            start.args(["--memory-domain", &name]);
        }
        match &address {
            None => start
                .args(["--head", "--port", "0", "--dashboard", "off"])
                .env("STAYPUT_STORE", "true"),
            Some(address) => start.args(["--address", address]),
        };
        nodes.0.push(start.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?);
        let report =
            nodes.0.last_mut().and_then(|node| node.stdout.as_mut()).context("it was piped")?;
        let report = BufReader::new(report).lines().next().context("a node did not start")??;
        let report: serde_json::Value = serde_json::from_str(&report)?;
        address.get_or_insert(report["address"].as_str().context("it has no address")?.to_owned());
    }
    let status = command(std::env::current_exe()?.as_os_str(), &address).arg(workload).status()?;
    ensure!(status.success(), "{workload} failed");
    Ok(())
}

/// A producer and a consumer on two nodes, with TCP between them.
pub async fn pair() -> Result<(WorkerHandle, WorkerHandle)> {
    let on = |node| Worker::spawn().on_node(node).transport("stream");
    // Connections on loopback come from the first address, and one to itself is never encrypted.
    Ok((on("node-2").await?, on("node-1").await?))
}

/// Starts actors all at once, and gets a first reply from each.
async fn start(
    count: usize,
    spawn: impl Fn(usize) -> stayput::Spawn<WorkerHandle>,
) -> Result<Vec<WorkerHandle>> {
    let actors = try_join_all((0..count).map(|number| spawn(number).into_future())).await?;
    try_join_all(actors.iter().map(|actor| actor.nothing().into_future())).await?;
    Ok(actors)
}

async fn processes(count: usize) -> Result<Vec<WorkerHandle>> {
    start(count, |_| Worker::spawn().spread()).await
}

async fn kill_all(actors: &[WorkerHandle]) {
    futures::future::join_all(actors.iter().map(stayput::kill)).await;
}

/// The time to start this many actor processes, spread over the nodes.
pub async fn actors(count: usize) -> Result<Samples> {
    warm_repeat(async || {
        let begun = Instant::now();
        let actors = processes(count).await?;
        let seconds = begun.elapsed().as_secs_f64();
        kill_all(&actors).await;
        Ok(seconds)
    })
    .await
}

/// The time to start this many packed actors, in one process on each node.
pub async fn packed(count: usize) -> Result<Samples> {
    warm_repeat(async || {
        let hosts = processes(SCALE_NODES.into()).await?;
        let begun = Instant::now();
        let _actors =
            start(count, |number| Worker::spawn().beside(&hosts[number % hosts.len()])).await?;
        let seconds = begun.elapsed().as_secs_f64();
        kill_all(&hosts).await;
        Ok(seconds)
    })
    .await
}

/// The memory of the driver, and of 500 processes that have 100,000 packed actors, all at once.
pub async fn scale_memory_mib() -> Result<Samples> {
    let hosts = processes(500).await?;
    let _actors =
        start(100_000, |number| Worker::spawn().beside(&hosts[number % hosts.len()])).await?;
    let stats = try_join_all(hosts.iter().map(stayput::store_stats)).await?;
    let nodes: std::collections::BTreeSet<_> = stats.iter().map(|stats| &stats.node).collect();
    ensure!(nodes.len() == usize::from(SCALE_NODES), "the actors are on {} nodes", nodes.len());
    let pids: Vec<_> = stats.iter().map(|stats| stats.pid).chain([std::process::id()]).collect();
    repeat(async || footprint::memory_mib(&pids)).await
}
