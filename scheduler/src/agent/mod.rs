//! The node agent: it starts, reaps and kills workers, and relays between them and the head.
//!
//! It runs on one thread, which must outlive its workers. A death is reported only after the
//! process has been reaped, which is what makes it safe to reuse memory that the process had mapped.

mod attend;
mod oom;

use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use futures::FutureExt;
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use stayput_gpu_objects::{Kind, ProcessId, Unavailable, cuda, name_limit};
use stayput_transports::Network;
use stayput_transports::link::Secret;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::attend::Order;
use crate::config::Config;
use crate::output::Printer;
use crate::protocol::{FromNode, Launch, ToNode};
use crate::remote::Downloader;
use crate::worker::{Launched, launch, launch_submitted};
use crate::{Boot, Context, DeathCause, Fault, StartError};

/// How long a dead worker's channels may stay open, which a child of its own can cause.
const DRAIN_GRACE: Duration = Duration::from_millis(500);
/// How long a backend may take to list its devices.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(60);
/// Stands for any longer time, which a clock may not be able to count to.
const FOREVER: Duration = Duration::from_secs(365 * 24 * 3600);

pub(crate) fn after(time: Duration) -> Instant {
    Instant::now() + time.min(FOREVER)
}

/// The usual soft limit is 1,024 open files. An agent takes six for each worker, and a driver a few for
/// each that it calls.
pub(crate) fn allow_all_files() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// The detection time, in milliseconds, that new workers are told.
pub(crate) type Detection = Arc<AtomicU64>;

/// Why an agent has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ended {
    Stopped,
    /// Its orders have ended.
    Dismissed,
    /// A test has asked for it. The workers' deaths have not been reported.
    Crashed,
}

/// What differs between a node inside a driver and one of a cluster.
pub(crate) enum Site {
    /// Workers' output is shown here, and they are this executable.
    Embedded(Printer, PathBuf),
    /// Programs come from the head, and output goes to it, a permit for each line on its way.
    Remote(Box<Downloader>, Arc<Semaphore>),
}

pub(crate) struct Agent {
    pub name: String,
    pub secret: Secret,
    pub network: Network,
    /// The node's settings, from which each worker's start.
    pub config: Config,
    pub site: Site,
    pub detection: Detection,
    pub head: mpsc::UnboundedSender<FromNode>,
    pub relays: TaskTracker,
    /// It has a token for each worker.
    pub workers: TaskTracker,
}

impl Agent {
    /// However it ends, it kills every worker, and returns when they are reaped and their output
    /// is shown.
    pub async fn run(self, orders: &mut mpsc::UnboundedReceiver<ToNode>) -> Ended {
        allow_all_files();
        let agent = Arc::new(self);
        let (kill_all, crashed) = (CancellationToken::new(), CancellationToken::new());
        let (mut workers, mut supervisors) = (FxHashMap::default(), JoinSet::new());
        let ended = loop {
            let order = tokio::select! {
                order = orders.recv() => order,
                Some(Ok(id)) = supervisors.join_next() => {
                    workers.remove(&id);
                    continue;
                }
            };
            match order {
                Some(ToNode::Launch(launch)) => {
                    let ((tell, told), kill) = (mpsc::unbounded_channel(), kill_all.child_token());
                    workers.insert(launch.id, (tell, kill.clone()));
                    supervisors.spawn(agent.clone().supervise(launch, told, kill, crashed.clone()));
                }
                Some(ToNode::Kill(id)) => {
                    workers.get(&id).into_iter().for_each(|(_, kill)| kill.cancel())
                }
                Some(ToNode::Tell(id, message)) => {
                    drop(workers.get(&id).map(|(tell, _)| tell.send(Order::Tell(message))))
                }
                Some(ToNode::Discover(kind)) => {
                    let head = agent.head.clone();
                    tokio::spawn(async move {
                        head.send(FromNode::Discovered(kind.clone(), discover(kind).await))
                    });
                }
                Some(ToNode::Fault(asker, fault)) => {
                    let mut begun = Vec::new();
                    let mut order = |id: Option<ProcessId>, time: Option<Duration>| {
                        let is_meant = |each: &ProcessId| id.is_none_or(|id| id == *each);
                        for (_, (tell, _)) in workers.iter().filter(|(each, _)| is_meant(each)) {
                            let (sender, receiver) = oneshot::channel();
                            let _ = tell.send(match time {
                                Some(time) => Order::Freeze(time, sender),
                                None => Order::Crash(sender),
                            });
                            begun.push(receiver);
                        }
                    };
                    match fault {
                        Fault::Crash(id) => order(Some(id), None),
                        Fault::Freeze(id, time) => order(Some(id), Some(time)),
                        Fault::FreezeNode(_, time) => order(None, Some(time)),
                        Fault::CutNode(..) => {}
                        Fault::CrashNode(_) => {
                            crashed.cancel();
                            break Ended::Crashed;
                        }
                    }
                    // A worker whose program is still being fetched takes its order later.
                    let _ = timeout(DRAIN_GRACE, futures::future::join_all(begun)).await;
                    agent.report(match fault {
                        Fault::FreezeNode(_, time) | Fault::CutNode(_, time) => {
                            FromNode::Silent(time)
                        }
                        _ => FromNode::Begun(asker),
                    });
                }
                Some(ToNode::Stop) => {
                    agent.report(FromNode::Leaving);
                    break Ended::Stopped;
                }
                None => break Ended::Dismissed,
            }
        };
        kill_all.cancel();
        supervisors.join_all().await;
        agent.relays.close();
        let _ = timeout(DRAIN_GRACE, agent.relays.wait()).await;
        ended
    }

    fn report(&self, message: FromNode) {
        let _ = self.head.send(message);
    }

    async fn supervise(
        self: Arc<Self>,
        order: Box<Launch>,
        told: mpsc::UnboundedReceiver<Order>,
        kill: CancellationToken,
        crashed: CancellationToken,
    ) -> ProcessId {
        let (id, name, _counted) = (order.id, order.name.clone(), self.workers.token());
        let is_worker = order.submitted.is_none();
        // tokio panics when it needs a thread for a file or a name, and can have none.
        let no_thread = || Err(name_limit(Errno::AGAIN.into()).to_string().into());
        let start = async {
            AssertUnwindSafe(self.start(*order)).catch_unwind().await.ok().unwrap_or_else(no_thread)
        };
        let death = match kill.run_until_cancelled(start).await {
            Some(Ok(launched)) => {
                self.attend(id, name.into(), is_worker, launched, told, &kill).await
            }
            Some(Err(cause)) => {
                DeathCause::Crashed(format!("node {} cannot start it: {cause}", self.name)).into()
            }
            None => DeathCause::Killed.into(),
        };
        if !crashed.is_cancelled() {
            self.report(FromNode::Exit(id, death));
        }
        id
    }

    async fn start(&self, order: Launch) -> Result<Launched, StartError> {
        let Launch { id, name, job, env, spawner, devices, submitted } = order;
        let program = match (&job.program, &self.site) {
            (Some(program), Site::Remote(downloader, ..)) => {
                let report =
                    |why: &StartError| self.report(FromNode::Programless(id, why.to_string()));
                downloader.fetch(program).await.inspect_err(report)?
            }
            (None, _) if submitted.is_some() => job.name.clone().into(),
            (None, Site::Remote(..)) => return Err("its job has no program".into()),
            (_, Site::Embedded(_, executable)) => executable.clone(),
        };
        if let Some(number) = submitted {
            let launched = launch_submitted(&program, (number, &job), &self.config);
            return Ok(launched.map_err(|cause| format!("{program:?}: {cause}"))?);
        }
        let context = Context {
            node: Some(self.name.clone()),
            namespace: job.namespace.clone(),
            leaves_records: matches!(self.site, Site::Remote(..)),
            detection: Duration::from_millis(self.detection.load(Ordering::Relaxed)),
        };
        let folder = job.folder.clone().filter(|folder| folder.is_dir()).unwrap_or_default();
        let Config { process: config, net_devices, .. } =
            self.config.for_worker(&job.env, &env, &folder)?;
        let (secret, network) =
            (self.secret.clone(), Network { net_devices, ..self.network.clone() });
        let gpu_order = match &devices {
            Some((kind, _)) if kind == cuda::KIND => discover(kind.clone()).await.ok(),
            _ => None,
        };
        let boot = Boot { id, name, secret, network, config, spawner, devices, context };
        let env = [&job.env[..], &env].concat();
        Ok(launch(&program, &boot, &job, &env, gpu_order).map_err(|cause| match cause.kind() {
            std::io::ErrorKind::NotFound => format!("{cause}: the node lacks the binary's loader"),
            std::io::ErrorKind::PermissionDenied => format!(
                "{cause}: {program:?} may not be run; set state_dir to a folder that is not mounted noexec"
            ),
            _ => name_limit(cause).to_string(),
        })?)
    }
}

/// Asks a backend on a thread of its own, since a driver may take seconds, or hang.
pub(crate) async fn discover(kind: String) -> Result<Vec<String>, Unavailable> {
    let (reply, found) = oneshot::channel();
    let ask = move || drop(reply.send(Kind::find(&kind).and_then(Kind::discover)));
    thread::Builder::new()
        .name("stayput-discover".into())
        .spawn(ask)
        .map_err(|cause| cause.to_string())?;
    let found =
        timeout(DISCOVERY_TIMEOUT, found).await.map_err(|_| "its driver does not answer")?;
    Ok(found
        .map_err(|_| "its backend panicked")??
        .iter()
        .map(|device| device.id().to_owned())
        .collect())
}
