//! A node of a cluster: it joins the head, runs an agent, and joins again if it loses the head.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::Kind;
use stayput_transports::Network;
use stayput_transports::link::Secret;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::wire::{self, Failure, HANDSHAKE_TIMEOUT, Hello, Stream, Welcome};
use crate::agent::{Agent, Ended, Site, discover};
use crate::config::Config;
use crate::local::capacity;
use crate::placement::Capacity;
use crate::programs::{Program, Programs};
use crate::protocol::{FromNode, ToNode};

const RETRY_DELAY: Duration = Duration::from_millis(250);
const LEAVE_GRACE: Duration = Duration::from_secs(1);
/// How many lines of output may be on their way to the head.
const OUTPUT_LINES: usize = 256;

/// Gets jobs' binaries from the head, each once.
pub(crate) struct Downloader {
    config: Config,
    secret: Secret,
    programs: Programs,
    turns: Mutex<FxHashMap<Program, Arc<tokio::sync::Mutex<()>>>>,
}

impl Downloader {
    pub async fn fetch(&self, program: &Program) -> Result<PathBuf, String> {
        let turn = {
            let mut turns = self.turns.lock();
            turns.retain(|_, turn| Arc::strong_count(turn) > 1);
            turns.entry(*program).or_default().clone()
        };
        let _turn = turn.lock().await;
        if let Some(path) = self.programs.find(program) {
            return Ok(path);
        }
        let download = async {
            let (mut stream, _) = wire::dial(&self.config, &self.secret).await?;
            match introduce(&mut stream, &Hello::Download(*program)).await? {
                Welcome::Refused(reason) => Err(Failure::Refused(reason)),
                _ => self
                    .programs
                    .store(program, &mut stream)
                    .await
                    .map_err(|e| Failure::Refused(e.to_string())),
            }
        };
        let path =
            download.await.map_err(|why| format!("fetching its binary: {}", String::from(why)))?;
        log!("fetched program {program} ({} bytes)", program.len_bytes());
        // A running binary outlives its file, and is fetched again if it is needed.
        self.programs.prune(&[*program]);
        Ok(path)
    }
}

pub(super) async fn introduce(stream: &mut Stream, hello: &Hello) -> Result<Welcome, Failure> {
    wire::write(stream, hello).await?;
    Ok(timeout(HANDSHAKE_TIMEOUT, wire::read(stream)).await.map_err(std::io::Error::from)??)
}

/// Where a member of the cluster whose head is at `head` listens.
pub(super) fn network(config: &Config, head: SocketAddr) -> Result<Network, Failure> {
    let (host, advertised) = config.resolve_host(Some(head.ip())).map_err(Failure::Refused)?;
    let network =
        Network { host, advertised, ports: config.ports.clone(), encrypt: config.encrypt };
    network.bind(std::net::UdpSocket::bind).map_err(|cause| Failure::Refused(cause.to_string()))?;
    Ok(network)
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
/// It waits for a head that is not there. If it loses the head it kills its workers, whom the head
/// has given up, and joins again. `tell` hears of each change. It logs to standard error,
/// and must run on a current-thread runtime, since workers die with the thread that started them.
pub async fn run_node(
    config: &Config,
    secret: &Secret,
    stop: impl Future<Output = ()>,
    mut tell: impl FnMut(Standing<'_>),
) -> Result<(), String> {
    let programs = Programs::open(&config.state_dir.join("node"))?;
    let hostname = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mut capacity = capacity(config, hostname);
    for kind in Kind::all().iter().map(|kind| kind.name().to_owned()) {
        if !capacity.devices.contains_key(&kind) {
            capacity.devices.insert(kind.clone(), discover(kind).await);
        }
    }
    let stopping = CancellationToken::new();
    let mut serve = pin!(async {
        let mut said = String::new();
        while let Some(joined) = stopping.run_until_cancelled(join(config, secret, &capacity)).await
        {
            match joined {
                Err(Failure::Refused(reason)) => return Err(reason),
                Err(Failure::Absent(reason)) if reason == said => {}
                Err(Failure::Absent(reason)) => {
                    log!("waiting for the head: {reason}");
                    tell(Standing::Waiting(&reason));
                    said = reason;
                }
                Ok(joined) => {
                    said.clear();
                    tell(Standing::Joined(&joined.name));
                    let (config, secret, programs) =
                        (config.clone(), secret.clone(), programs.clone());
                    let downloader =
                        Downloader { config, secret, programs, turns: Mutex::default() };
                    if serve(joined, downloader, &stopping).await {
                        break;
                    }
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
    stream: Stream,
    name: String,
    silence: Duration,
    network: Network,
}

async fn join(config: &Config, secret: &Secret, capacity: &Capacity) -> Result<Joined, Failure> {
    let (mut stream, head) = wire::dial(config, secret).await?;
    let network = network(config, head)?;
    wire::check_udp(head).await?;
    match introduce(&mut stream, &Hello::Node(capacity.clone(), network.advertised)).await? {
        Welcome::Joined(name, silence) => Ok(Joined { stream, name, silence, network }),
        _ => Err(Failure::Refused("the head did not welcome this node".into())),
    }
}

/// True if the node is to end.
async fn serve(joined: Joined, downloader: Downloader, stopping: &CancellationToken) -> bool {
    let Joined { stream, name, silence, network } = joined;
    let ((order, mut orders), (head, mut news)) =
        (mpsc::unbounded_channel(), mpsc::unbounded_channel());
    let permits = Arc::new(Semaphore::new(OUTPUT_LINES));
    // The variables stand for this node's file too, which a worker's folder may not lead to.
    let mut env = downloader.config.to_variables();
    env.push(("STAYPUT_CONFIG".into(), "/dev/null".into()));
    let agent = Agent {
        name,
        secret: downloader.secret.clone(),
        network,
        env,
        site: Site::Remote(Box::new(downloader), permits.clone()),
        detection: Arc::new((silence.as_millis() as u64).into()),
        head,
        relays: TaskTracker::new(),
    };
    let stop = order.downgrade();
    let carry = async move {
        let written = |message: &FromNode| {
            permits.add_permits(matches!(message, FromNode::Output(..)).into())
        };
        let ended =
            wire::carry(stream, silence, &mut news, written, move |each| drop(order.send(each)))
                .await;
        permits.close();
        ended
    };
    let pass_on_stop = async {
        stopping.cancelled().await;
        let _ = stop.upgrade().map(|order| order.send(ToNode::Stop));
        std::future::pending().await
    };
    let mut carried = pin!(futures::future::maybe_done(carry));
    let was_told = tokio::select! {
        ended = agent.run(&mut orders) => ended == Ended::Stopped,
        () = async { tokio::join!(&mut carried, pass_on_stop).1 } => unreachable!("it never ends"),
    };
    // The last deaths are still to be reported.
    let _ = timeout(LEAVE_GRACE, &mut carried).await;
    let ended = carried.take_output().unwrap_or(Ok(()));
    if !was_told {
        let cause =
            ended.map_or_else(|cause| cause.to_string(), |()| "it closed the connection".into());
        log!("lost the head, so this node's workers were killed: {cause}");
    }
    was_told
}
