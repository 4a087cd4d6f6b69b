//! Going to the background: the command starts itself again, and hears one line from that process.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Error, Result};
use stayput_scheduler::config::Config;

use super::report::Report;
use super::{Options, log};
use crate::text::json;

/// Returns once the background process has joined, begun to wait, or failed.
pub fn start(options: &Options, config: &Config) -> Result<ExitCode> {
    let (path, log) = log::create(&config.state_dir, options.head)?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["start", "--logging-to"]).arg(&path).args(std::env::args_os().skip(2));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
    let mut child = command.spawn().context("cannot start the background process")?;
    let mut line = String::new();
    BufReader::new(child.stdout.take().expect("it was piped")).read_line(&mut line)?;
    let cause = match serde_json::from_str::<Result<Report, String>>(&line) {
        Ok(Ok(report)) => {
            report.print(options.json)?;
            return Ok(ExitCode::SUCCESS);
        }
        Ok(Err(cause)) => child.wait().map(|_| cause)?,
        Err(_) => {
            let (status, log) = (child.wait()?, fs::read_to_string(&path).unwrap_or_default());
            format!("the background process ended as it started ({status})\n{log}")
        }
    };
    let _ = fs::remove_file(path);
    Err(Error::msg(cause))
}

/// Runs in the background process.
pub fn serve(log: &Path, serve: impl FnOnce() -> Result<ExitCode>) -> Result<ExitCode> {
    // The terminal's signals, and its closing, no longer concern it.
    let _ = rustix::process::setsid();
    log::tend(log.into())?;
    serve().inspect_err(|cause| tell(Err(format!("{cause:#}"))))
}

/// The first reaches the command that waits, and later ones the log.
pub fn tell(outcome: Result<&Report, String>) {
    let _ = json(&outcome);
    let _ = rustix::stdio::dup2_stdout(io::stderr());
}
