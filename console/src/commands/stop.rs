//! `stayput stop`: through the head if it answers, and else by signals to this machine's processes.
//!
//! It returns once those of this machine have ended, so their ports are free for the next start.
//! A signal discards nothing, so a head that is ended by one keeps its store unless told to forget it.

use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures::executor::block_on;
use futures::future::{Either, select};
use futures_timer::Delay;
use rustix::process::Signal;
use stayput_actor_core::Error;
use stayput_actor_core::console::Console;
use stayput_scheduler::{Checkpoints, Query, Reply, Stopped, delete_store};

use super::{POLL, explain, until_gone};
use crate::machine::Daemon;
use crate::settings::Flags;
use crate::text::{count, escaped, note, say, some_of};

/// How long a process may take to stop in good order, and then to die.
const GRACE: Duration = Duration::from_secs(15);
/// When it says that it waits. A stop with no hooks takes a second.
const PATIENCE: Duration = Duration::from_secs(2);
const KEPT: &str = "The head picks up its store when it is started again.";

#[derive(clap::Args)]
pub struct Options {
    /// Stop only the node with this name
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Ask no head, and stop what `stayput start` runs on this machine with this state_dir
    #[arg(long, conflicts_with = "address")]
    local: bool,
    /// Keep the head's store, so that the next head restarts the detached actors from their checkpoints
    #[arg(long, conflicts_with_all = ["node", "forget"])]
    keep: bool,
    /// Delete the head's store, even if it has checkpoints of detached actors
    #[arg(long, conflicts_with = "node")]
    forget: bool,
    /// Kill the workers at once, without waiting for their actors' on_stop hooks
    #[arg(long)]
    now: bool,
}

pub fn run(Options { node, local, keep, forget, now }: Options, flags: &Flags) -> Result<()> {
    let checkpoints = match (keep, forget) {
        (true, _) => Checkpoints::Keep,
        (_, true) => Checkpoints::Forget,
        _ => Checkpoints::Guard,
    };
    let config = flags.load_for_client()?;
    let address = config.address.as_deref().unwrap_or_default();
    // To end a head's process would stop more than its node.
    let is_chosen = |daemon: &Daemon| {
        (local || daemon.is_of(address))
            && (node.is_none() || (daemon.node == node && !daemon.is_head))
    };
    let (mut chosen, others): (Vec<_>, Vec<_>) =
        Daemon::running(&config).into_iter().partition(is_chosen);
    if !local {
        let asked = Console::connect(&config).map_err(anyhow::Error::msg);
        let asked =
            asked.map(|console| block_on(ask(&console, &node, checkpoints, now)).map_err(explain));
        match asked {
            Ok(asked) => {
                let stopped = asked?;
                end(&chosen)?;
                return report(stopped, node, address);
            }
            Err(cause) if !chosen.is_empty() => note(cause),
            Err(cause) if others.is_empty() => return Err(cause),
            Err(cause) => bail!("{cause}\n`stayput stop --local` stops what runs on this machine"),
        }
    }
    if let Some(node) = node.filter(|_| chosen.is_empty()) {
        bail!("this machine runs no node {node:?}, unless as part of a head");
    }
    // A head that hears its nodes leave spends none of their actors' restarts.
    chosen.sort_by_key(|daemon| !daemon.is_head);
    let (heads, nodes) = chosen.split_at(chosen.partition_point(|daemon| daemon.is_head));
    end(nodes)?;
    end(heads)?;
    let counts = (count(heads.len(), "head"), count(chosen.len(), "node"));
    say(format_args!("Stopped {} and {} on this machine.", counts.0, counts.1))?;
    for store in heads.iter().filter_map(|head| head.store.as_ref()).filter(|it| it.exists()) {
        match forget {
            true => delete_store(store).with_context(|| format!("cannot delete {store:?}"))?,
            false => say(format_args!("{KEPT} It is at {store:?}."))?,
        }
    }
    Ok(())
}

async fn ask(
    console: &Console,
    node: &Option<String>,
    checkpoints: Checkpoints,
    now: bool,
) -> Result<Stopped> {
    let query = match now {
        true => node.clone().map_or(Query::Stop(checkpoints), Query::StopNode),
        false => Query::OrderlyStop(node.clone(), checkpoints),
    };
    let reply = match select(pin!(console.ask(query)), Delay::new(PATIENCE)).await {
        Either::Left((reply, _)) => reply,
        Either::Right(((), reply)) if now => reply.await,
        Either::Right(((), reply)) => {
            note(
                "waiting for on_stop hooks, for up to stop_timeout_ms; a stop with --now cuts them short",
            );
            reply.await
        }
    };
    let keeps_store = checkpoints == Checkpoints::Keep;
    let at_once = Stopped { failures: Vec::new(), checkpointed: Vec::new(), keeps_store };
    let stopped = match reply {
        Ok(Reply::Stopped(stopped)) => stopped,
        Ok(_) => at_once,
        // The head may be gone before its answer is read.
        Err(Error::Shutdown) if now && node.is_none() => at_once,
        Err(cause) => return Err(cause.into()),
    };
    if let Some(node) = node {
        until_gone(console, node, |now| now.nodes.iter().any(|each| each.name == *node)).await?;
    }
    Ok(stopped)
}

fn report(stopped: Stopped, node: Option<String>, address: &str) -> Result<()> {
    let Stopped { mut failures, checkpointed, keeps_store } = stopped;
    match node {
        Some(node) => say(format_args!("Stopped node {node}.")),
        None if keeps_store => say(format_args!("Stopped the cluster at {address}. {KEPT}")),
        None => say(format_args!("Stopped the cluster at {address}.")),
    }?;
    let names = escaped(&some_of(&checkpointed));
    match keeps_store {
        _ if checkpointed.is_empty() => {}
        true => say(format_args!("It was kept for the checkpoints just written by {names}."))?,
        false => failures.push(format!("{names}: no store keeps the checkpoints just written")),
    }
    if !failures.is_empty() {
        bail!("not every actor has stopped in good order:\n{}", failures.join("\n"));
    }
    Ok(())
}

fn end(daemons: &[Daemon]) -> Result<()> {
    // SIGCONT lets one that was suspended act on the SIGINT. After SIGTERM it would serve on.
    for signals in [&[Signal::INT, Signal::CONT][..], &[Signal::KILL]] {
        for daemon in daemons {
            signals.iter().for_each(|&signal| daemon.signal(signal));
        }
        let start = Instant::now();
        while daemons.iter().any(Daemon::is_running) && start.elapsed() < GRACE {
            std::thread::sleep(POLL / 5);
        }
    }
    match daemons.iter().find(|daemon| daemon.is_running()) {
        Some(daemon) => bail!("process {} does not end; it may be another user's", daemon.pid()),
        None => Ok(()),
    }
}
