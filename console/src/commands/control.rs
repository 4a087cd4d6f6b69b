//! `stayput kill` and `stayput drain`.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::future::{Either, select};
use futures_timer::Delay;
use stayput_actor_core::console::Console;
use stayput_scheduler::{JobId, ProcessInfo, ProcessState, Query, Snapshot};

use super::until_gone;
use crate::actors;
use crate::settings::seconds;
use crate::text::{count, escaped, say};

#[derive(clap::Args)]
pub struct Kill {
    /// Its name, such as Trainer#0, its registered name, or its id
    #[arg(required_unless_present = "job")]
    actor: Option<String>,
    /// The actor's job. With no actor, end this job and all its actors, detached ones too
    #[arg(long, value_name = "N")]
    job: Option<u64>,
    /// How long the process of a packed or registered actor may take to answer
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = seconds)]
    timeout: Duration,
}

#[derive(clap::Args)]
pub struct Drain {
    /// The node's name
    node: String,
    /// Take the drain back
    #[arg(long)]
    undo: bool,
}

fn any_lives(snapshot: &Snapshot, chosen: impl Fn(&ProcessInfo) -> bool) -> bool {
    snapshot
        .processes
        .iter()
        .any(|each| chosen(each) && !matches!(each.state, ProcessState::Dead(_)))
}

/// It returns once they are gone.
pub async fn kill(Kill { actor, job, timeout }: Kill, console: &Console) -> Result<()> {
    let Some(actor) = actor else {
        let job = JobId(job.expect("one of the two is required"));
        console.ask(Query::KillJob(job)).await?;
        until_gone(console, &format!("job {job}"), |now| any_lives(now, |p| p.job == job)).await?;
        return Ok(say(format_args!("Killed job {job}."))?);
    };
    let actor = actors::find(console, &actor, job, timeout).await?;
    let snapshot = console.snapshot().await?;
    // It may have been named by the id of a process that it has left.
    let is_successor = |p: &&ProcessInfo| p.supervisor == actor.process.supervisor && !p.is_former;
    let successor = snapshot.processes.iter().find(is_successor);
    let has_moved = actor.process.is_former && actor.packed().is_none();
    let (name, process) = (actor.name(), successor.filter(|_| has_moved).unwrap_or(&actor.process));
    if let Some(error) = snapshot.store_error.as_ref().filter(|_| actor.packed().is_none()) {
        bail!("{}", escaped(error));
    }
    if let ProcessState::Dead(cause) = &process.state {
        return Ok(say(format_args!("{name} of job {} has already ended: {cause}.", process.job))?);
    }
    if let Some((guest, peer)) = actor.packed().zip(process.peer.as_ref()) {
        match select(pin!(console.kill_packed(peer, guest)), Delay::new(timeout)).await {
            Either::Left((killed, _)) => killed?,
            Either::Right(_) => {
                bail!("no answer from {}; kill that whole process", escaped(&process.name))
            }
        }
    } else {
        // A restartable actor ends with its supervisor, in whatever process it is by then.
        let id = process.supervisor.filter(|_| !process.is_former).unwrap_or(process.id);
        console.kill(id);
        let is_it = |p: &ProcessInfo| p.id == id || (p.supervisor == Some(id) && !p.is_former);
        until_gone(console, name, |now| any_lives(now, is_it)).await?;
    }
    Ok(say(format_args!("Killed {name} of job {}.", process.job))?)
}

pub async fn drain(Drain { node, undo }: Drain, console: &Console) -> Result<()> {
    if undo {
        console.ask(Query::Undrain(node.clone())).await?;
        return Ok(say(format_args!("Node {node} is not drained any more."))?);
    }
    console.ask(Query::Drain(node.clone())).await?;
    let nodes = console.snapshot().await?.nodes;
    let workers = nodes.iter().find(|each| each.name == node).map_or(0, |node| node.workers);
    Ok(say(format_args!("Node {node} takes nothing new. It has {}.", count(workers, "worker")))?)
}
