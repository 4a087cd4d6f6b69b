//! `stayput doctor --cluster`: each node's limits, and the path from each to the next.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use serde::Serialize;
use stayput::BoxError;
use stayput_actor_core::driver::{Cluster, Driver, Launch};

use super::end::{End, EndHandle, Limits};
use super::libraries::Finding;
use super::pairs::{self, Measured};
use super::report::plain;

/// Less than this is a container's default, which NCCL soon fills.
const SHARED_MEMORY_BYTES: u64 = 1 << 30;

#[derive(Serialize)]
pub struct Report {
    nodes: Vec<Node>,
    paths: Vec<Path>,
}

#[derive(Serialize)]
struct Node {
    name: String,
    #[serde(flatten)]
    limits: Finding<Limits>,
    warnings: Vec<&'static str>,
}

#[derive(Serialize)]
struct Path {
    from: String,
    to: String,
    #[serde(flatten)]
    outcome: Finding<Measured>,
}

impl Report {
    pub fn has_failure(&self) -> bool {
        self.nodes.iter().any(|node| node.limits.has_failed())
            || self.paths.iter().any(|path| path.outcome.has_failed())
    }
}

fn warnings(limits: &Limits) -> Vec<&'static str> {
    let small =
        "NCCL needs more of /dev/shm; use Docker's --shm-size, or a pod's emptyDir in memory";
    let locked = "RDMA locks the memory that it moves; start the node with `ulimit -l unlimited`";
    let small = (limits.dev_shm_free_bytes < SHARED_MEMORY_BYTES).then_some(small);
    small.into_iter().chain(limits.locked_limit_bytes.map(|_| locked)).collect()
}

async fn within<T>(time: Duration, check: impl Future<Output = Result<T, BoxError>>) -> Finding<T> {
    match tokio::time::timeout(time, check).await {
        Ok(Ok(found)) => Finding::Found(found),
        Ok(Err(cause)) => Finding::Failed(cause.to_string()),
        Err(_) => Finding::Failed(format!(
            "no end within {time:?}; look for a firewall or too small an MTU, or raise --timeout"
        )),
    }
}

/// It runs as a job, and one path at a time, so that each has the network to itself.
pub fn examine(timeout: Duration) -> Result<Report, BoxError> {
    let settings = stayput_console::last_head()
        .ok_or("this machine knows of no cluster; set STAYPUT_ADDRESS to its head")?;
    let launch = Launch { settings, ..Launch::this_program(Vec::new()) };
    Driver::start(launch, Cluster::Configured)?.block_on(async {
        let mut report = Report { nodes: Vec::new(), paths: Vec::new() };
        let mut ends = Vec::<(String, EndHandle)>::new();
        for node in stayput::cluster::nodes().await?.into_iter().filter(|it| !it.is_draining) {
            let start = async {
                let end = End::spawn().on_node(&node.name).await?;
                let limits = end.limits().await?;
                ends.push((node.name.clone(), end));
                Ok(limits)
            };
            let limits = within(timeout, start).await;
            let warnings = limits.found().map(warnings).unwrap_or_default();
            report.nodes.push(Node { name: node.name, limits, warnings });
        }
        let next = ends.iter().cycle().skip(1).take_while(|_| ends.len() > 1);
        for ((from, producer), (to, consumer)) in ends.iter().zip(next) {
            let outcome = within(timeout, pairs::between(producer, consumer, None)).await;
            report.paths.push(Path { from: from.clone(), to: to.clone(), outcome });
        }
        Ok(report)
    })
}

fn show<T>(
    f: &mut Formatter<'_>,
    finding: &Finding<T>,
    text: impl Fn(&T) -> String,
) -> fmt::Result {
    match finding {
        Finding::Found(found) => writeln!(f, "{}", plain(&text(found))),
        Finding::Missing(why) | Finding::Failed(why) => writeln!(f, "FAILED: {}", plain(why)),
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for Node { name, limits, warnings } in &self.nodes {
            write!(f, "node {}: ", plain(name))?;
            show(f, limits, |it| {
                let locked = it.locked_limit_bytes.map(|bytes| format!("{} KiB", bytes >> 10));
                let (free, locked) = (it.dev_shm_free_bytes >> 20, locked.unwrap_or("any".into()));
                format!("/dev/shm has {free} MiB free, and a process may lock {locked} of memory")
            })?;
            warnings.iter().try_for_each(|warning| writeln!(f, "  warning: {warning}"))?;
        }
        for Path { from, to, outcome } in &self.paths {
            write!(f, "{} to {}: ", plain(from), plain(to))?;
            show(f, outcome, |it| format!("{}, {:.2} GB/s", it.path, it.bytes_per_second / 1e9))?;
        }
        Ok(())
    }
}
