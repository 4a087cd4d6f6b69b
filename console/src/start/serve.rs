//! The life of a `stayput start`: a node, the head if it is one, and the head's program if it has one.
//!
//! The node runs on the main thread, since workers die with the thread that started them. The head
//! has a thread of its own, so that starting workers does not hold it up. A head with a store and no
//! program ends alone at a signal, and its cluster waits for it.

use std::net::SocketAddr;
use std::path::{PathBuf, absolute};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use stayput_scheduler::config::Config;
use stayput_scheduler::{HeadServer, Standing, run_node, secret};
use stayput_transports::link::Secret;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::announce::Announcer;
use super::launcher::is_of_this_machine;
use super::report::State;
use super::signals::Signals;
use super::{Options, orphans};
use crate::commands::POLL;
use crate::machine::Daemon;
use crate::settings::Flags;
use crate::text::note;
use crate::{dashboard, program};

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
    let mut signals = Signals::catch()?;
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

    let (ended, workers) = (CancellationToken::new(), TaskTracker::new());
    let jobs_ended = OptionFuture::from(head.as_mut().and_then(|head| head.idle.take()));
    let idle = async {
        jobs_ended.await;
        workers.close();
        workers.wait().await;
    };
    let node = async {
        let mut announcer =
            Announcer { options, config: &config, head: address, store, dashboard, last: None };
        let tell = |standing: Standing<'_>| {
            if announcer.announce(standing) == State::Joined {
                joined.cancel();
            }
        };
        let served =
            run_node(&config, &secret, options.head, &workers, ended.cancelled(), tell).await;
        // A head goes on if its own node is stopped.
        if served.is_err() || !options.head {
            stop.cancel();
        }
        served.map_err(Error::msg)
    };
    let control = async {
        let status = supervise(options, &config, flags, &joined, &stop, &mut signals, idle).await;
        stop.cancel();
        // The head goes first, so that it knows why this node's workers end, or hears nothing of it.
        if let Some(head) = &mut head {
            let _ = (&mut head.task).await;
        }
        ended.cancel();
        status
    };
    let runtime = Builder::new_current_thread().enable_all().build()?;
    runtime.spawn(orphans::reap());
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

struct Head {
    /// Where other machines reach it.
    address: SocketAddr,
    store: Option<PathBuf>,
    /// Ends when no job runs.
    idle: Option<BoxFuture<'static, ()>>,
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
        let idle = Some(server.idle().boxed());
        let (stop, is_last) = (stop.clone(), !options.program.is_empty());
        let task = runtime.spawn(async move {
            server.run(stop.cancelled(), is_last).await;
            stop.cancel();
        });
        Ok(Self { address, store, idle, runtime, task })
    }
}

/// Returns when it is time to stop.
async fn supervise(
    options: &Options,
    config: &Config,
    flags: &Flags,
    joined: &CancellationToken,
    stop: &CancellationToken,
    signals: &mut Signals,
    idle: impl Future<Output = ()>,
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
    // A program must not start once it has been asked to end.
    let grace = if options.program.is_empty() { config.process.grace } else { Duration::ZERO };
    tokio::select! {
        biased;
        () = stop.cancelled() => {}
        () = signals.until_end(grace, idle) => {}
        ready = ready => {
            ready?;
            return signals.run_program(program::command(&options.program, config, flags)?).await;
        }
    }
    if !options.program.is_empty() {
        bail!("the cluster was stopped before its program could start");
    }
    Ok(ExitCode::SUCCESS)
}
