//! `stayput submit` and `stayput wait`: a program that a node runs, and its end.

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, bail};
use futures_timer::Delay;
use stayput_actor_core::console::Console;
use stayput_scheduler::{DeathCause, JobInfo, JobSpec, Query, Reply, upload};

use super::{Format, POLL, with_console};
use crate::settings::{Flags, seconds};
use crate::text::{json, note, say};

#[derive(clap::Args)]
pub struct Submit {
    /// Run it on the node with this name [default: any]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Set a variable for it
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    #[command(flatten)]
    format: Format,
    /// A file of this machine's if it has a slash, and else a command of the node's; and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    program: Vec<String>,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').filter(|(name, _)| !name.is_empty());
    parts.map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}

pub fn submit(Submit { node, env, format, mut program }: Submit, flags: &Flags) -> Result<()> {
    let (config, command) = (flags.load_for_client()?, program.remove(0));
    let file = command.contains('/').then_some(Path::new(&command));
    let name = file.and_then(Path::file_name).map(|name| name.to_string_lossy().into_owned());
    let inherited = |name: &str| Some((name.to_owned(), std::env::var(name).ok()?));
    let inherited = ["RUST_LOG", "RUST_BACKTRACE"].into_iter().filter_map(inherited);
    let spec = JobSpec {
        program: file.map(|file| upload(&config, file)).transpose().map_err(Error::msg)?,
        name: name.unwrap_or(command),
        worker_args: program,
        env: config.job_variables().into_iter().chain(inherited).chain(env).collect(),
        folder: std::env::current_dir().ok().filter(|folder| folder.to_str().is_some()),
        namespace: config.namespace,
    };
    with_console(flags, async |console| {
        let Reply::Submitted(job) = console.ask(Query::Submit(Box::new(spec), node)).await? else {
            bail!("the head answered another question");
        };
        Ok(if format.json { json(&serde_json::json!({ "job": job })) } else { say(job) }?)
    })
}

#[derive(clap::Args)]
pub struct Wait {
    /// The job's number
    job: u64,
    /// Give up after this long, with the status 124 [default: never]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
}

pub async fn find_job(console: &Console, job: u64) -> Result<JobInfo> {
    match console.snapshot().await?.jobs.into_iter().find(|it| it.id.0 == job) {
        Some(found) => Ok(found),
        None => bail!("there is no job {job}; `stayput list jobs --all` shows them"),
    }
}

pub async fn wait(Wait { job, timeout }: Wait, console: &Console) -> Result<ExitCode> {
    let start = Instant::now();
    let ended = loop {
        let found = find_job(console, job).await?;
        if !found.is_running {
            break found;
        } else if timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
            note(format_args!("job {job} still runs"));
            return Ok(ExitCode::from(124));
        }
        Delay::new((start.elapsed() / 10).clamp(POLL, 20 * POLL)).await;
    };
    let cause = ended.end.unwrap_or(DeathCause::Unknown);
    let code = match cause {
        DeathCause::Stopped => 0,
        DeathCause::Exited(code) => code,
        DeathCause::Signal(signal) => 128 + signal,
        DeathCause::Killed | DeathCause::OutOfMemory => 137,
        _ => 1,
    };
    if code != 0 {
        note(format_args!("job {job} has failed: {cause}"));
    }
    Ok(ExitCode::from(code as u8))
}
