//! `stayput logs`: the end of a worker's output, which the head keeps.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use futures_timer::Delay;
use serde::Serialize;
use stayput_actor_core::console::Console;
use stayput_gpu_objects::ProcessId;
use stayput_scheduler::{Channel, plain};

use super::submit::find_job;
use super::{Format, POLL, Scope};
use crate::actors;
use crate::text::{escaped, note};

#[derive(clap::Args)]
pub struct Options {
    /// Its name, such as Trainer#0, its registered name, or its id. With none, --job names a
    /// submitted job
    #[arg(required_unless_present = "job")]
    actor: Option<String>,
    /// Go on until it ends
    #[arg(long, short)]
    follow: bool,
    /// Start with only the last N lines
    #[arg(long, short = 'n', value_name = "N")]
    tail: Option<usize>,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Line<'a> {
    channel: &'static str,
    text: &'a str,
}

async fn process_of(actor: &str, scope: &Scope, console: &Console) -> Result<ProcessId> {
    let actor = actors::find(console, actor, scope.job, scope.timeout).await?;
    if actor.packed().is_some() {
        note(format_args!("this is the output of all of {}", escaped(&actor.process.name)));
    }
    let process = actor.process.id;
    if actor.process.supervisor != Some(process) {
        return Ok(process);
    }
    // It is between two incarnations, and the last one's output may say why.
    let mut all = console.snapshot().await?.processes.into_iter();
    Ok(all.rfind(|it| it.supervisor == Some(process) && it.is_former).map_or(process, |it| it.id))
}

pub async fn run(options: Options, console: &Console) -> Result<()> {
    let Options { actor, follow, mut tail, scope, format } = options;
    let process = match (actor, scope.job) {
        (None, Some(job)) => find_job(console, job).await?.submitted.with_context(|| {
            format!(
                "job {job} was not submitted, so its output is where it was started; name an actor"
            )
        })?,
        (actor, _) => process_of(&actor.unwrap_or_default(), &scope, console).await?,
    };
    let mut from = 0;
    loop {
        let log = console.log(process, from).await?;
        let lost = log.next.saturating_sub(from + log.lines.len() as u64);
        let shown = tail.take().unwrap_or(usize::MAX);
        if lost > 0 && shown > log.lines.len() {
            note(format_args!("{lost} earlier lines are no longer kept"));
        }
        let mut out = BufWriter::new(io::stdout());
        for (channel, text) in &log.lines[log.lines.len().saturating_sub(shown)..] {
            let channel = if *channel == Channel::Stdout { "stdout" } else { "stderr" };
            let line = if format.json {
                serde_json::to_string(&Line { channel, text })?
            } else {
                plain(text)
            };
            writeln!(out, "{line}")?;
        }
        out.flush()?;
        if !follow || !log.is_open {
            return Ok(());
        }
        from = log.next;
        if log.lines.is_empty() {
            Delay::new(2 * POLL).await;
        }
    }
}
