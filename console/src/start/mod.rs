//! `stayput start`: what this machine is to be, and whether in the foreground.

mod announce;
mod background;
mod launcher;
mod log;
mod orphans;
mod report;
mod serve;
mod signals;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail};
use stayput_gpu_objects::ProcessId;
use stayput_scheduler::config::{Config, Launcher};
use stayput_transports::link::Secret;
use stayput_transports::{Network, TransportSet};

use crate::settings::{Flags, seconds};
use crate::text::note;

#[derive(clap::Args)]
#[command(
    after_help = "With neither --head nor --address, the variables of Slurm or torchrun decide."
)]
pub struct Options {
    /// Start a new cluster: its head, and a node beside it
    #[arg(long, conflicts_with = "address")]
    head: bool,
    /// Stay in the foreground, until SIGTERM, SIGINT or `stayput stop`
    #[arg(long)]
    block: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Start the program once there are this many nodes [default: the launcher's, or 1]
    #[arg(long, value_name = "N", requires = "program")]
    nodes: Option<usize>,
    /// Fail if the secret, the head or the other nodes take longer to come [default: never]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// A program for the head to run. The cluster stops when it ends
    #[arg(last = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
    /// This is the background process, and its standard error is this file.
    #[arg(long, hide = true)]
    logging_to: Option<PathBuf>,
}

pub fn run(mut options: Options, flags: &Flags) -> Result<ExitCode> {
    if let Some(log) = &options.logging_to {
        return background::serve(log, || serve::run(&options, flags.load()?, flags, false));
    }
    let mut config = flags.load()?;
    check(&config)?;
    let is_told = options.head || flags.get("address").is_some();
    let launcher = if is_told { None } else { Launcher::detect().map_err(Error::msg)? };
    match &launcher {
        Some(launcher) if !launcher.is_first_on_node => {
            note(format_args!(
                "the first process that {} started here runs this node",
                launcher.name
            ));
            return Ok(ExitCode::SUCCESS);
        }
        Some(launcher) => launcher::follow(launcher, &mut options, &mut config)?,
        None if options.head => {}
        None if config.address.is_none() => bail!(
            "give --head to start a cluster, or --address HOST:PORT to join one; \
             no variables of Slurm or torchrun are set"
        ),
        None if options.program.is_empty() => {}
        None => {
            bail!("only a head runs a program; start this node without it, and use `stayput run`")
        }
    }
    if options.block || launcher.is_some() || !options.program.is_empty() {
        serve::run(&options, config, flags, launcher.is_some())
    } else {
        background::start(&options, &config)
    }
}

/// Refuses what would only fail in a worker.
fn check(config: &Config) -> Result<()> {
    if let Some(name) = &config.process.transport {
        let (id, secret) = (ProcessId::random(), Secret::random());
        let known = TransportSet::new(id, Network::LOOPBACK, secret, Duration::ZERO);
        known.and_then(|known| known.check_name(name)).map_err(|cause| {
            anyhow!("transport: {cause}; set one of a program's own for that program alone")
        })?;
    }
    match &config.process.spill_dir {
        Some(folder) if !folder.is_dir() => bail!("spill_dir is {folder:?}, which is no folder"),
        _ => Ok(()),
    }
}
