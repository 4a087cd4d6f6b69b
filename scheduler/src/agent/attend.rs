//! One worker, from its start until it is reaped: its messages, its output and its signals.

use std::collections::VecDeque;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use stayput_gpu_objects::ProcessId;
use tokio::io::AsyncRead;
use tokio::process::Child;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::{Agent, DRAIN_GRACE, Site, after, oom};
use crate::output::Lines;
use crate::protocol::FromNode;
use crate::signals::FOR_SUBMITTED;
use crate::worker::Launched;
use crate::{Channel, Death, DeathCause, FromHead};

/// How long a death waits for the end of standard error, which a child may hold open.
const STDERR_GRACE: Duration = Duration::from_millis(50);
/// How much of its standard error a death is told with.
const LAST_LINES: usize = 10;
const LAST_LINE_CHARS: usize = 500;
/// How many of those lines are part of the cause, for a worker that never got ready.
const QUOTED_LINES: usize = 5;

/// What is to be done to a worker. A fault's sender is dropped once it has begun.
pub(super) enum Order {
    Tell(FromHead),
    Crash(oneshot::Sender<()>),
    Freeze(Duration, oneshot::Sender<()>),
}

type LastLines = Arc<Mutex<VecDeque<String>>>;

/// A child that has not been reaped still has its process id.
fn signal(child: &Child, signal: Signal) {
    if let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid as i32)) {
        let _ = kill_process(pid, signal);
    }
}

impl Agent {
    /// Relays until the worker is reaped, and returns what its exit says.
    pub(super) async fn attend(
        self: &Arc<Self>,
        id: ProcessId,
        name: Arc<str>,
        is_worker: bool,
        Launched { mut child, tether, mut control, stdout, stderr }: Launched,
        mut orders: mpsc::UnboundedReceiver<Order>,
        kill: &CancellationToken,
    ) -> Death {
        self.report(FromNode::Launched(id, child.id().unwrap_or_default()));
        let (last_lines, oom_kills) = (LastLines::default(), oom::kills());
        let stdout = self.relay(id, name.clone(), Channel::Stdout, stdout, None);
        let stderr = self.relay(id, name, Channel::Stderr, stderr, Some(last_lines.clone()));
        let (mut has_spoken, mut is_open, mut is_shot) = (false, true, false);
        let mut thaw: Option<Instant> = None;
        let mut warnings = FOR_SUBMITTED.subscribe();
        let status = loop {
            tokio::select! {
                status = child.wait() => break status,
                () = kill.cancelled() => {
                    signal(&child, Signal::KILL);
                    break child.wait().await;
                }
                Some(order) = orders.recv() => match order {
                    Order::Tell(message) => control.send(message),
                    Order::Crash(_begun) => {
                        is_shot = true;
                        signal(&child, Signal::KILL);
                    }
                    Order::Freeze(time, _begun) => {
                        thaw = thaw.max(Some(after(time)));
                        signal(&child, Signal::STOP);
                    }
                },
                () = async { sleep_until(thaw.expect("it was checked")).await }, if thaw.is_some() => {
                    thaw = None;
                    signal(&child, Signal::CONT);
                }
                Ok(warning) = warnings.recv(), if !is_worker => signal(&child, warning),
                message = control.receive(), if is_open => match message {
                    Some(message) => {
                        has_spoken = true;
                        self.report(FromNode::Message(id, message));
                    }
                    None => is_open = false,
                },
            }
        };
        drop(tether);
        let drain = async {
            // Its last words may say why it ended.
            while let Some(message) = control.receive().await {
                has_spoken = true;
                self.report(FromNode::Message(id, message));
            }
            // The head takes no output of a process that it knows to be gone.
            if matches!(self.site, Site::Remote(..)) || !has_spoken {
                let _ = tokio::join!(stdout, stderr);
            } else {
                let _ = timeout(STDERR_GRACE, stderr).await;
            }
        };
        let _ = timeout(DRAIN_GRACE, drain).await;
        let stderr = Vec::from(std::mem::take(&mut *last_lines.lock()));
        let cause = match status.map_or(DeathCause::Unknown, cause_of) {
            _ if kill.is_cancelled() => DeathCause::Killed,
            cause if is_shot => cause,
            DeathCause::Signal(9) if oom::is_to_blame(oom_kills) => DeathCause::OutOfMemory,
            cause @ DeathCause::Signal(9) => cause,
            cause if has_spoken || !is_worker => cause,
            cause => {
                let lines = &stderr[stderr.len().saturating_sub(QUOTED_LINES)..];
                let quoted: String = lines.iter().map(|line| format!(": {line}")).collect();
                let node = &self.name;
                DeathCause::Crashed(format!(
                    "its binary does not run on node {node}: {cause}{quoted}"
                ))
            }
        };
        Death { cause, stderr, is_reaped: true }
    }

    /// A stalled terminal, or head, slows the worker that prints and never the agent.
    fn relay(
        self: &Arc<Self>,
        id: ProcessId,
        name: Arc<str>,
        channel: Channel,
        pipe: impl AsyncRead + Unpin + Send + 'static,
        last_lines: Option<LastLines>,
    ) -> JoinHandle<()> {
        let (agent, mut lines) = (self.clone(), Lines::new(pipe));
        self.relays.spawn(async move {
            while let Some(line) = lines.next().await {
                if let Some(mut last) = last_lines.as_ref().map(|last| last.lock()) {
                    last.push_back(line.chars().take(LAST_LINE_CHARS).collect());
                    if last.len() > LAST_LINES {
                        last.pop_front();
                    }
                }
                match &agent.site {
                    Site::Embedded(printer, _) => printer.print(&name, channel, &line).await,
                    Site::Remote(_, permits) => {
                        if let Ok(permit) = permits.acquire().await {
                            permit.forget();
                            agent.report(FromNode::Output(id, channel, line));
                        }
                    }
                }
            }
        })
    }
}

fn cause_of(status: ExitStatus) -> DeathCause {
    status
        .signal()
        .map_or_else(|| DeathCause::Exited(status.code().unwrap_or(-1)), DeathCause::Signal)
}
