//! The commands that talk to a running cluster, and what they share.

pub mod control;
pub mod list;
pub mod logs;
pub mod memory;
mod rows;
pub mod run;
pub mod status;
pub mod stop;
pub mod submit;
pub mod timeline;
pub mod why;

use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow, bail};
use futures::executor::block_on;
use futures_timer::Delay;
use stayput_actor_core::console::Console;
use stayput_scheduler::{Alone, ProcessInfo, Snapshot};

use crate::settings::{Flags, seconds};
use crate::text::{escaped, note, some_of};

/// How often a command looks again at something that it waits for.
pub const POLL: Duration = Duration::from_millis(50);
/// How long something that has been told to end may take.
const END_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
struct Format {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The options of a command that asks the processes themselves.
#[derive(clap::Args)]
struct Scope {
    /// Look only at the job with this number
    #[arg(long, value_name = "N")]
    job: Option<u64>,
    /// How long each process may take to answer
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = seconds)]
    timeout: Duration,
}

impl Scope {
    fn has(&self, process: &ProcessInfo) -> bool {
        self.job.is_none_or(|job| process.job.0 == job)
    }

    async fn snapshot(&self, console: &Console) -> Result<Snapshot> {
        let snapshot = console.snapshot().await?;
        match self.job.filter(|&job| snapshot.jobs.iter().all(|known| known.id.0 != job)) {
            Some(job) => bail!("there is no job {job}; `stayput list jobs --all` shows them"),
            None => Ok(snapshot),
        }
    }
}

pub fn with_console<T>(
    flags: &Flags,
    command: impl AsyncFnOnce(&Console) -> Result<T>,
) -> Result<T> {
    block_on(command(&connect(flags)?)).map_err(explain)
}

/// With no head named and none that answers, a command that only looks asks a program that runs alone.
fn connect(flags: &Flags) -> Result<Console> {
    let config = flags.load_for_client()?;
    let mut programs = if flags.may_visit { Alone::all(&config) } else { Vec::new() };
    let visit = |program| Console::visit(&config, program).map_err(Error::msg);
    if let Some(pid) = flags.pid {
        let found = programs.iter().find(|program| program.pid == pid);
        return visit(
            found.ok_or(anyhow!("process {pid} is no program of yours that runs alone"))?,
        );
    }
    let cause = match Console::connect(&config) {
        Ok(console) => return Ok(console),
        Err(cause) => Error::msg(cause),
    };
    programs.retain(|program| program.is_in_scope && !config.is_given("address"));
    match &programs[..] {
        [] => Err(cause),
        [program] => visit(program),
        _ => {
            let pids = some_of(programs.iter().map(|program| program.pid));
            bail!("no head answers, and several programs run alone; pick one with --pid: {pids}")
        }
    }
}

/// Puts the runtime's errors as someone outside a job sees them.
pub fn explain(error: Error) -> Error {
    match error.downcast_ref() {
        Some(stayput_actor_core::Error::Shutdown) => {
            anyhow!("the head has stopped, or does not answer")
        }
        _ => error,
    }
}

/// Waits until the head no longer knows of `what`.
async fn until_gone(
    console: &Console,
    what: &str,
    is_there: impl Fn(&Snapshot) -> bool,
) -> Result<()> {
    let start = Instant::now();
    while is_there(&console.snapshot().await?) {
        if start.elapsed() > END_TIMEOUT {
            bail!("{} was told to end, but after {END_TIMEOUT:?} it has not", escaped(what));
        }
        Delay::new(POLL).await;
    }
    Ok(())
}

/// Warns that what these processes have is left out.
fn note_silent<'a>(silent: impl IntoIterator<Item = &'a ProcessInfo>) {
    let names =
        some_of(silent.into_iter().map(|each| format!("{} of job {}", each.name, each.job)));
    if !names.is_empty() {
        note(format_args!("no answer from {}; --timeout gives them longer", escaped(&names)));
    }
}
