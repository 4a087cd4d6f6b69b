//! A node of a cluster: it joins the head, runs an agent, and joins anew if it is given up.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use stayput_gpu_objects::{Kind, ProcessId, log};
use stayput_transports::Network;
use stayput_transports::link::Secret;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::beacon::{Beacon, answering};
use super::download::Downloader;
use super::member::{Lost, Member};
use super::wire::{self, Failure, Hello, Reached, Welcome, introduce};
use crate::agent::{Agent, Ended, Site, discover};
use crate::config::Config;
use crate::local::capacity;
use crate::membership::{Dismissal, Down, Entrant, Up};
use crate::placement::Capacity;
use crate::programs::Programs;
use crate::protocol::ToNode;
use crate::{StartError, net_devices};

pub(super) const RETRY_DELAY: Duration = Duration::from_millis(250);
const LEAVE_GRACE: Duration = Duration::from_secs(1);
/// How many lines of output may be on their way to the head.
const OUTPUT_LINES: usize = 256;

pub(super) fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Where a member of the cluster whose head is at `head` listens, and its beacon there.
pub(super) fn listen(
    config: &Config,
    head: SocketAddr,
    id: ProcessId,
) -> Result<(Network, Beacon), Failure> {
    let (host, advertised) = config.resolve_host(Some(head.ip()))?;
    let network = config.network(host, advertised);
    let beacon = Beacon::open(&network, id).map_err(|cause| Failure::Refused(cause.to_string()))?;
    Ok((network, beacon))
}

/// How a node stands with its head.
#[derive(Clone, Copy, Debug)]
pub enum Standing<'a> {
    /// It has joined, under this name.
    Joined(&'a str),
    /// It has not, for this reason, and goes on trying.
    Waiting(&'a str),
}

/// Runs a node of the cluster at `config.address`, until the head stops it or `stop` ends.
///
/// It waits for a head that is not there. If it is given up, or the head stays away, it kills its
/// workers and joins anew. `tell` hears of each change, and `workers` has a token for each worker. It logs
/// to standard error, and must run on a current-thread runtime, since workers die with the thread that
/// started them.
pub async fn run_node(
    config: &Config,
    secret: &Secret,
    is_beside_head: bool,
    workers: &TaskTracker,
    stop: impl Future<Output = ()>,
    mut tell: impl FnMut(Standing<'_>),
) -> Result<(), StartError> {
    net_devices::check(&config.net_devices).map_err(|cause| cause.to_string())?;
    let programs = Programs::open(&config.state_dir.join("node"))?;
    // A running binary outlives its file, and is fetched again if it is needed.
    tokio::spawn(programs.clone().keep_pruned(Vec::new));
    let mut capacity = capacity(config, hostname);
    for kind in Kind::all().iter().map(|kind| kind.name().to_owned()) {
        if !capacity.devices.contains_key(&kind) {
            capacity.devices.insert(kind.clone(), discover(kind).await);
        }
    }
    let stopping = CancellationToken::new();
    let mut serve = pin!(async {
        let (mut said, mut former) = (String::new(), None);
        while let Some(joined) = stopping
            .run_until_cancelled(join(config, secret, &capacity, former, is_beside_head))
            .await
        {
            match joined {
                Err(Failure::Refused(reason)) => return Err(reason.into()),
                Err(Failure::Absent(reason)) if reason == said => {}
                Err(Failure::Absent(reason)) => {
                    log!(INFO, "waiting for the head: {reason}");
                    tell(Standing::Waiting(&reason));
                    said = reason;
                }
                Ok(joined) => {
                    said.clear();
                    former = Some(joined.id);
                    tell(Standing::Joined(&joined.name));
                    let downloader =
                        Downloader::new(config.clone(), secret.clone(), programs.clone());
                    if serve(joined, downloader, workers, &stopping).await {
                        break;
                    }
                    continue;
                }
            }
            sleep(RETRY_DELAY).await;
        }
        Ok(())
    });
    tokio::select! {
        ended = &mut serve => return ended,
        () = stop => stopping.cancel(),
    }
    serve.await
}

struct Joined {
    id: ProcessId,
    reached: Reached,
    beacon: Beacon,
    name: String,
    network: Network,
}

async fn join(
    config: &Config,
    secret: &Secret,
    capacity: &Capacity,
    former: Option<ProcessId>,
    is_beside_head: bool,
) -> Result<Joined, Failure> {
    let (mut stream, head) = wire::dial(config, secret).await?;
    let id = ProcessId::random();
    let (network, beacon) = listen(config, head, id)?;
    super::probe::check(head, true).await?;
    let (capacity, address) = (capacity.clone(), network.advertised);
    let entrant = Entrant::Node { capacity, address, former, is_beside_head };
    let hello = Hello::Join(id, entrant, Some(beacon.address), config.launch.clone());
    match answering(Some(&beacon), introduce(&mut stream, &hello)).await? {
        Welcome::Joined(name, terms) => {
            Ok(Joined { id, reached: Reached { stream, head, terms }, beacon, name, network })
        }
        Welcome::Refused(reason) => Err(Failure::Refused(reason)),
        _ => Err(Failure::Refused("the head did not welcome this node".into())),
    }
}

/// True if the node is to end.
async fn serve(
    joined: Joined,
    downloader: Downloader,
    workers: &TaskTracker,
    stopping: &CancellationToken,
) -> bool {
    let Joined { id, reached, beacon, name, network } = joined;
    let (terms, beacon) = (reached.terms, Some(beacon));
    let (config, secret) = (&downloader.config.clone(), &downloader.secret.clone());
    let is_head_away = watch::Sender::new(false);
    // It is dropped, and its beacon with it, only once the workers have been reaped.
    let mut member = Member { config, secret, id, reached, beacon, is_head_away };
    let ((order, mut orders), (head, mut news)) =
        (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let permits = Arc::new(Semaphore::new(OUTPUT_LINES));
    let agent = Agent {
        name,
        secret: downloader.secret.clone(),
        network,
        config: config.clone(),
        site: Site::Remote(Box::new(downloader), permits.clone()),
        detection: Arc::new((terms.detection.as_millis() as u64).into()),
        head,
        relays: TaskTracker::new(),
        workers: workers.clone(),
    };
    let stop = order.downgrade();
    let member = &mut member;
    let carry = async move {
        let deliver = move |message| {
            if let Down::Node(message) = message {
                let _ = order.send(message);
            }
        };
        let ended = member.run(&mut news, Up::Node, deliver, || permits.add_permits(1)).await;
        permits.close();
        ended
    };
    let pass_on_stop = async {
        stopping.cancelled().await;
        let _ = stop.upgrade().map(|order| order.send(ToNode::Stop));
        std::future::pending().await
    };
    let mut carried = pin!(futures::future::maybe_done(carry));
    let ended = tokio::select! {
        ended = agent.run(&mut orders) => ended,
        () = async { tokio::join!(&mut carried, pass_on_stop).1 } => unreachable!("it never ends"),
    };
    // The last deaths are still to be reported.
    let _ = timeout(LEAVE_GRACE, &mut carried).await;
    match carried.take_output() {
        Some(Err(Lost::Dismissed(Dismissal::Stopped))) => return true,
        Some(Err(cause)) => {
            log!(WARN, "lost the head, so this node's workers were killed: {cause}")
        }
        _ => {}
    }
    ended == Ended::Stopped
}
