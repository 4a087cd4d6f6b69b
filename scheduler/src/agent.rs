//! The node agent: it starts, reaps and kills workers, and relays between them and the head.
//!
//! It runs on one thread, which must outlive its workers. A death is reported only after the
//! process has been reaped, which is what makes it safe to reuse memory that the process had mapped.

use std::collections::VecDeque;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::pin::pin;
use std::process::ExitStatus;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use stayput_gpu_objects::{Kind, ProcessId};
use stayput_transports::Network;
use stayput_transports::link::Secret;
use tokio::io::AsyncRead;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::output::{Lines, Printer};
use crate::protocol::{FromNode, Launch, ToNode};
use crate::remote::Downloader;
use crate::worker::{Launched, launch};
use crate::{Boot, Channel, Context, Control, DeathCause, FromHead, ToHead};

/// How long a dead worker's channels may stay open, which a child of its own can cause.
const DRAIN_GRACE: Duration = Duration::from_millis(500);
/// How long a backend may take to list its devices.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(60);
/// How much of its standard error a worker that never got ready is quoted with.
const LAST_LINES: usize = 5;
const LAST_LINE_CHARS: usize = 500;

/// What differs between a node inside a driver and one of a cluster.
pub(crate) enum Site {
    /// Workers are this binary, and their output is shown here.
    Embedded(Printer),
    /// Programs come from the head, and output goes to it, a permit for each line on its way.
    Remote(Box<Downloader>, Arc<Semaphore>),
}

pub(crate) struct Agent {
    pub name: String,
    pub secret: Secret,
    pub network: Network,
    /// Variables for every worker.
    pub env: Vec<(String, String)>,
    pub site: Site,
    pub head: mpsc::UnboundedSender<FromNode>,
    pub relays: TaskTracker,
}

/// What a worker last wrote to standard error, until it is ready.
type LastLines = Arc<Mutex<Option<VecDeque<String>>>>;

impl Agent {
    /// Runs until told to stop, which gives true, or until the head is gone. Either way it kills
    /// every worker, and returns when they are reaped and their output is shown.
    pub async fn run(self, orders: &mut mpsc::UnboundedReceiver<ToNode>) -> bool {
        // Each worker takes four descriptors here, and the usual soft limit is 1,024.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });

        let (agent, kill_all) = (Arc::new(self), CancellationToken::new());
        let (mut workers, mut supervisors) = (FxHashMap::default(), JoinSet::new());
        let was_told = loop {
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
                    supervisors.spawn(agent.clone().supervise(launch, told, kill));
                }
                Some(ToNode::Kill(id)) => {
                    workers.get(&id).into_iter().for_each(|(_, kill)| kill.cancel())
                }
                Some(ToNode::Tell(id, message)) => {
                    drop(workers.get(&id).map(|(tell, _)| tell.send(message)))
                }
                Some(ToNode::Discover(kind)) => {
                    let head = agent.head.clone();
                    tokio::spawn(async move {
                        head.send(FromNode::Discovered(kind.clone(), discover(kind).await))
                    });
                }
                Some(ToNode::Stop) => break true,
                None => break false,
            }
        };
        kill_all.cancel();
        supervisors.join_all().await;
        agent.relays.close();
        let _ = timeout(DRAIN_GRACE, agent.relays.wait()).await;
        was_told
    }

    fn report(&self, message: FromNode) {
        let _ = self.head.send(message);
    }

    async fn supervise(
        self: Arc<Self>,
        order: Box<Launch>,
        told: mpsc::UnboundedReceiver<FromHead>,
        kill: CancellationToken,
    ) -> ProcessId {
        let (id, name) = (order.id, order.name.clone());
        let cause = match kill.run_until_cancelled(self.start(*order)).await {
            Some(Ok(launched)) => self.attend(id, name.into(), launched, told, &kill).await,
            Some(Err(cause)) => {
                DeathCause::Crashed(format!("node {} cannot start it: {cause}", self.name))
            }
            None => DeathCause::Killed,
        };
        self.report(FromNode::Exit(id, cause));
        id
    }

    async fn start(&self, order: Launch) -> Result<Launched, String> {
        let Launch { id, name, job, env, spawner, devices } = order;
        let program = match (&job.program, &self.site) {
            (Some(program), Site::Remote(downloader, _)) => downloader.fetch(program).await?,
            // This keeps working after the file is rebuilt or deleted.
            _ => PathBuf::from("/proc/self/exe"),
        };
        let context = Context {
            node: Some(self.name.clone()),
            namespace: job.namespace.clone(),
            leaves_records: matches!(self.site, Site::Remote(..)),
            detection: Duration::from_secs(5),
        };
        let (secret, network) = (self.secret.clone(), self.network.clone());
        let boot = Boot { id, name, secret, network, spawner, devices, context };
        let env = [&self.env[..], &job.env, &env].concat();
        launch(&program, &boot, &job, &env).map_err(|cause| match cause.kind() {
            std::io::ErrorKind::NotFound => format!("{cause}: the node lacks the binary's loader"),
            _ => cause.to_string(),
        })
    }

    /// Relays until the worker is reaped, and returns what its exit says.
    async fn attend(
        self: &Arc<Self>,
        id: ProcessId,
        name: Arc<str>,
        Launched { mut child, mut control, stdout, stderr }: Launched,
        mut told: mpsc::UnboundedReceiver<FromHead>,
        kill: &CancellationToken,
    ) -> DeathCause {
        self.report(FromNode::Launched(id, child.id().unwrap_or_default()));
        let last_lines: LastLines = Arc::new(Mutex::new(Some(VecDeque::new())));
        let relays = [
            self.relay(id, name.clone(), Channel::Stdout, stdout, LastLines::default()),
            self.relay(id, name, Channel::Stderr, stderr, last_lines.clone()),
        ];
        let mut reap = pin!(async {
            kill.run_until_cancelled(child.wait()).await;
            let _ = child.start_kill();
            child.wait().await
        });
        let status = tokio::select! {
            status = &mut reap => status,
            () = self.forward(id, &mut control, &mut told, &last_lines) => reap.await,
        };
        let drain = async {
            // Its last words may say why it ended.
            self.forward(id, &mut control, &mut told, &last_lines).await;
            // The head takes no output of a process that it knows to be gone.
            if matches!(self.site, Site::Remote(..)) || last_lines.lock().is_some() {
                futures::future::join_all(relays).await;
            }
        };
        let _ = timeout(DRAIN_GRACE, drain).await;
        let cause = status.map_or(DeathCause::Unknown, cause_of);
        match last_lines.lock().take().filter(|_| !kill.is_cancelled()) {
            None if kill.is_cancelled() => DeathCause::Killed,
            None => cause,
            Some(lines) => {
                let quoted: String = lines.iter().map(|line| format!(": {line}")).collect();
                DeathCause::Crashed(format!(
                    "its binary does not run on node {}: {cause}{quoted}",
                    self.name
                ))
            }
        }
    }

    /// Runs until the worker's socket closes. Cancel safe.
    async fn forward(
        &self,
        id: ProcessId,
        control: &mut Control<FromHead, ToHead>,
        told: &mut mpsc::UnboundedReceiver<FromHead>,
        last_lines: &LastLines,
    ) {
        loop {
            tokio::select! {
                Some(message) = told.recv() => control.send(message),
                message = control.receive() => {
                    let Some(message) = message else { return };
                    *last_lines.lock() = None;
                    self.report(FromNode::Message(id, message));
                }
            }
        }
    }

    /// A stalled terminal, or head, slows the worker that prints and never the agent.
    fn relay(
        self: &Arc<Self>,
        id: ProcessId,
        name: Arc<str>,
        channel: Channel,
        pipe: impl AsyncRead + Unpin + Send + 'static,
        last_lines: LastLines,
    ) -> JoinHandle<()> {
        let (agent, mut lines) = (self.clone(), Lines::new(pipe));
        self.relays.spawn(async move {
            while let Some(line) = lines.next().await {
                if let Some(last) = &mut *last_lines.lock() {
                    last.push_back(line.chars().take(LAST_LINE_CHARS).collect());
                    last.drain(..last.len().saturating_sub(LAST_LINES));
                }
                match &agent.site {
                    Site::Embedded(printer) => printer.print(&name, channel, &line).await,
                    Site::Remote(_, permits) => {
                        let Ok(permit) = permits.acquire().await else { return };
                        permit.forget();
                        agent.report(FromNode::Output(id, channel, line));
                    }
                }
            }
        })
    }
}

/// Asks a backend on a thread of its own, since a driver may take seconds, or hang.
pub(crate) async fn discover(kind: String) -> Result<Vec<String>, String> {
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

fn cause_of(status: ExitStatus) -> DeathCause {
    status
        .signal()
        .map_or_else(|| DeathCause::Exited(status.code().unwrap_or(-1)), DeathCause::Signal)
}
