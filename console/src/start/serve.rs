//! The life of a `stayput start`: a node, the head if it is one, and the head's program if it has one.
//!
//! The node runs on the main thread, since workers die with the thread that started them. The head
//! has a thread of its own, so that starting workers does not hold it up. A head with a store and no
//! program ends alone at a signal, and its cluster waits for it.

use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::path::{PathBuf, absolute};
use std::process::ExitCode;

use anyhow::{Context, Error, Result, anyhow, bail};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use stayput_scheduler::config::Config;
use stayput_scheduler::{HeadServer, Standing, run_node, secret};
use stayput_transports::link::Secret;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::Options;
use super::announce::Announcer;
use super::launcher::is_of_this_machine;
use super::report::State;
use crate::commands::POLL;
use crate::machine::Daemon;
use crate::settings::Flags;
use crate::text::note;
use crate::{dashboard, program};

/// The SIGTERMs and SIGINTs that this process gets.
type Interrupts = mpsc::UnboundedReceiver<Signal>;

/// Serves until it is stopped. Under a launcher, the head may not have made the secret yet.
pub fn run(
    options: &Options,
    mut config: Config,
    flags: &Flags,
    is_launched: bool,
) -> Result<ExitCode> {
    if is_launched && !options.head {
        wait_for_secret(options, &config)?;
    }
    // Such a cluster ends with its job, and the next job must not pick it up.
    if (is_launched || !options.program.is_empty()) && !config.is_given("store") {
        config.store = false;
    }
    let load = if options.head { secret::load_or_create } else { secret::load };
    let secret = load(&config.secret_file).map_err(Error::msg)?;
    let mut interrupts = catch_interrupts()?;
    let (stop, joined) = (CancellationToken::new(), CancellationToken::new());
    let mut head =
        options.head.then(|| Head::start(&mut config, options, &secret, &stop)).transpose()?;
    let address = head.as_ref().map(|head| head.address);
    let store = head.as_ref().and_then(|head| head.store.clone());
    let dashboard =
        address.map_or(Ok(None), |at| dashboard::start(&config, &secret, at.ip(), &stop));
    // This also deletes the records of those that have ended.
    Daemon::running(&config);
    Daemon::write(&config, address, store.as_deref(), None)
        .with_context(|| format!("cannot write in {:?}; set state_dir", config.state_dir))?;

    let ended = CancellationToken::new();
    let node = async {
        let mut announcer =
            Announcer { options, config: &config, head: address, store, dashboard, last: None };
        let tell = |standing: Standing<'_>| {
            if announcer.announce(standing) == State::Joined {
                joined.cancel();
            }
        };
        let served = run_node(&config, &secret, options.head, ended.cancelled(), tell).await;
        // A head goes on if its own node is stopped.
        if served.is_err() || !options.head {
            stop.cancel();
        }
        served.map_err(Error::msg)
    };
    let control = async {
        let status = supervise(options, &config, flags, &joined, &stop, &mut interrupts).await;
        stop.cancel();
        // The head goes first, so that it knows why this node's workers end, or hears nothing of it.
        if let Some(head) = &mut head {
            let _ = (&mut head.task).await;
        }
        ended.cancel();
        status
    };
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let (served, status) = runtime.block_on(async { tokio::join!(node, control) });
    // A name lookup cannot be cancelled.
    runtime.shutdown_background();
    head.into_iter().for_each(|head| head.runtime.shutdown_background());
    served.and(status)
}

fn wait_for_secret(options: &Options, config: &Config) -> Result<()> {
    let (start, path) = (std::time::Instant::now(), &config.secret_file);
    if !path.exists() {
        note(format_args!(
            "waiting for the head to make the secret at {path:?}, which all nodes must share"
        ));
    }
    while !path.exists() {
        if options.timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
            bail!("no secret has come at {path:?}; set secret_file to a path that all nodes share");
        }
        std::thread::sleep(POLL);
    }
    Ok(())
}

fn catch_interrupts() -> Result<Interrupts> {
    let (mut signals, (tell, told)) = (Signals::new([SIGTERM, SIGINT])?, mpsc::unbounded_channel());
    let relay = move || {
        signals.forever().filter_map(Signal::from_named_raw).for_each(|each| _ = tell.send(each));
    };
    std::thread::Builder::new().name("stayput-signals".into()).spawn(relay)?;
    Ok(told)
}

struct Head {
    /// Where other machines reach it.
    address: SocketAddr,
    store: Option<PathBuf>,
    runtime: Runtime,
    task: JoinHandle<()>,
}

impl Head {
    /// It serves until `stop`, which it also cancels when it ends, and it points `config` at itself.
    fn start(
        config: &mut Config,
        options: &Options,
        secret: &Secret,
        stop: &CancellationToken,
    ) -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).thread_name("stayput-head").enable_all().build()?;
        let server = runtime.block_on(HeadServer::bind(config, secret)).map_err(Error::msg)?;
        let (address, local) = (server.address(), server.local_address());
        // What joins over loopback would otherwise advertise loopback.
        let is_direct = local.ip().is_loopback() && is_of_this_machine(address.ip());
        let is_everywhere = config.resolve_host(None).is_ok_and(|(host, _)| host.is_unspecified());
        config.address = Some(if is_direct && is_everywhere { address } else { local }.to_string());

        let store = server.store().map(absolute).transpose()?;
        let (stop, is_last) = (stop.clone(), !options.program.is_empty());
        let task = runtime.spawn(async move {
            server.run(stop.cancelled(), is_last).await;
            stop.cancel();
        });
        Ok(Self { address, store, runtime, task })
    }
}

/// Returns when it is time to stop.
async fn supervise(
    options: &Options,
    config: &Config,
    flags: &Flags,
    joined: &CancellationToken,
    stop: &CancellationToken,
    interrupts: &mut Interrupts,
) -> Result<ExitCode> {
    let ready = async {
        if let Some(timeout) = options.timeout.filter(|_| !options.head) {
            let late = |_| anyhow!("after {timeout:?} no head has answered; check its address");
            tokio::time::timeout(timeout, joined.cancelled()).await.map_err(late)?;
        }
        joined.cancelled().await;
        if options.program.is_empty() {
            std::future::pending::<()>().await;
        }
        let (config, nodes, timeout) =
            (config.clone(), options.nodes.unwrap_or(1), options.timeout);
        let (tell, told) = oneshot::channel();
        std::thread::Builder::new()
            .spawn(move || _ = tell.send(program::wait_for_nodes(&config, nodes, timeout)))?;
        told.await?
    };
    tokio::select! {
        biased;
        () = stop.cancelled() => {}
        _ = interrupts.recv() => {}
        ready = ready => {
            ready?;
            return run_program(program::command(&options.program, config, flags)?, interrupts).await;
        }
    }
    if !options.program.is_empty() {
        bail!("the cluster was stopped before its program could start");
    }
    Ok(ExitCode::SUCCESS)
}

/// The first interrupt is passed on to the program, and the second kills it.
async fn run_program(
    command: std::process::Command,
    interrupts: &mut Interrupts,
) -> Result<ExitCode> {
    let mut command = tokio::process::Command::from(command);
    let mut child = command.spawn().map_err(|cause| program::failure(command.as_std(), cause))?;
    let mut was_interrupted = false;
    loop {
        tokio::select! {
            status = child.wait() => {
                let status = status?;
                let code = status.code().or(status.signal().map(|signal| 128 + signal));
                return Ok(code.map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)));
            }
            Some(signal) = interrupts.recv() => {
                if let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid as i32)) {
                    let _ = kill_process(pid, if was_interrupted { Signal::KILL } else { signal });
                }
                was_interrupted = true;
            }
        }
    }
}
