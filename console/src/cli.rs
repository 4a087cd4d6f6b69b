//! The command line's grammar, and what each command leads to.

use std::io;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::{CommandFactory, FromArgMatches, Parser};

use crate::commands::{
    control, list, logs, memory, run, status, stop, submit, timeline, why, with_console,
};
use crate::settings::{self, Flags};
use crate::text::note;
use crate::{dashboard, start};

/// Starts Stayput clusters, runs programs on them, and looks inside
#[derive(Parser)]
#[command(name = "stayput", version, arg_required_else_help = true, after_help = AFTER_HELP)]
enum Command {
    /// Start a head or a node on this machine
    Start(start::Options),
    /// Run a program on the cluster
    Run(run::Options),
    /// Have a node run a program, and print its job's number
    Submit(submit::Submit),
    /// Wait for a job's program to end, and exit with its status
    Wait(submit::Wait),
    /// Show the nodes, their resources, and what waits
    Status(status::Options),
    /// List actors, nodes, objects or jobs
    List(list::Options),
    /// Show the output of an actor, or of a submitted job
    Logs(logs::Options),
    /// End an actor or a job
    Kill(control::Kill),
    /// Place nothing more on a node
    Drain(control::Drain),
    /// Stop the cluster, or one node
    Stop(stop::Options),
    /// Show who holds each object, and which call made it
    Memory(memory::Options),
    /// Show what the oldest calls, an actor or a ref are waiting for
    Why(why::Options),
    /// Write the latest calls and transfers as a trace that Perfetto opens
    Timeline(timeline::Options),
    /// Print the dashboard's token
    DashboardToken,
    /// List the drivers and libraries, and measure the path that each kind of pair gets
    Doctor,
}

const AFTER_HELP: &str =
    "A setting comes from its flag, else its STAYPUT_* variable, else the TOML file.";

/// Runs the command in this process's arguments. `doctor` is listed, and is the caller's to run.
pub fn main() -> ExitCode {
    let mut grammar = Command::command().mut_subcommands(settings::add_flags);
    let matches = grammar.get_matches_mut();
    let command = Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let (name, matches) = matches.subcommand().expect("a command is required");
    execute(command, &Flags::of(name, matches)).unwrap_or_else(|error| {
        let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
        if kind == Some(io::ErrorKind::BrokenPipe) {
            // Its reader has had enough, as `head` does.
            return ExitCode::SUCCESS;
        }
        note(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

fn execute(command: Command, flags: &Flags) -> Result<ExitCode> {
    match command {
        Command::Start(options) => return start::run(options, flags),
        Command::Run(options) => run::run(options, flags),
        Command::Submit(options) => submit::submit(options, flags),
        Command::Wait(options) => {
            return with_console(flags, async |c| submit::wait(options, c).await);
        }
        Command::Status(options) => with_console(flags, async |c| status::run(options, c).await),
        Command::List(options) => with_console(flags, async |c| list::run(options, c).await),
        Command::Logs(options) => with_console(flags, async |c| logs::run(options, c).await),
        Command::Kill(options) => with_console(flags, async |c| control::kill(options, c).await),
        Command::Drain(options) => with_console(flags, async |c| control::drain(options, c).await),
        Command::Stop(options) => stop::run(options, flags),
        Command::Memory(options) => with_console(flags, async |c| memory::run(options, c).await),
        Command::Why(options) => with_console(flags, async |c| why::run(options, c).await),
        Command::Timeline(options) => {
            with_console(flags, async |c| timeline::run(options, c).await)
        }
        Command::DashboardToken => dashboard::print_token(flags),
        Command::Doctor => bail!("this program has no doctor; run `stayput doctor`"),
    }?;
    Ok(ExitCode::SUCCESS)
}
