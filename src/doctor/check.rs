//! One check in a process of its own, as the doctor and as that process see it.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stayput_scheduler::config::Config;
use stayput_transports::TRUST_REMEDY;

use super::libraries::{self, Finding};
use super::pairs::{self, Pair};

pub const FLAG: &str = "--run-check";
/// Starts the line with the answer. Libraries write to standard output too.
const MARK: &str = "stayput-finding:";
/// How long a check may take to end in good order, once it has answered or closed its output.
const EXIT_GRACE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub enum Check {
    /// The driver of a kind of device.
    Driver(String),
    /// The library of collective operations of one.
    Collectives(String),
    Nixl,
    Pair {
        pair: Pair,
        gpus: usize,
    },
}

pub struct Checker {
    variables: Vec<(String, String)>,
    timeout: Duration,
}

impl Checker {
    pub fn new(config: &Config, timeout: Duration) -> Self {
        // A transport that hangs is then given up in time for the next one to be seen.
        let stall_ms = config.process.stall_timeout.min(timeout / 3).as_millis();
        let mut variables = config.to_variables();
        variables.push(("STAYPUT_STALL_TIMEOUT_MS".to_owned(), stall_ms.to_string()));
        // The file may name a cluster, and the checks are of this machine.
        variables.push(("STAYPUT_CONFIG".to_owned(), "/dev/null".to_owned()));
        Self { variables, timeout }
    }

    pub fn ask<T: DeserializeOwned>(&self, check: &Check) -> Finding<T> {
        let answer = self.run(check).and_then(|answer| Ok(serde_json::from_str(&answer)?));
        answer.unwrap_or_else(|cause| Finding::Failed(cause.to_string()))
    }

    fn run(&self, check: &Check) -> io::Result<String> {
        let is_setting = |name: &str| Config::settings().iter().any(|it| it.variable() == name);
        let mut command = Command::new("/proc/self/exe");
        for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            if is_setting(&name) {
                command.env_remove(name);
            }
        }
        let (output, input) = io::pipe()?;
        let mut child = command
            .arg0("stayput")
            .args(["doctor", FLAG, &serde_json::to_string(check)?])
            .envs(self.variables.iter().cloned())
            .stdin(Stdio::null())
            .stdout(input.try_clone()?)
            .stderr(input)
            .spawn()?;
        // The command has the pipe open, which would hide the check's end.
        drop(command);
        let (answer, answered) = mpsc::channel();
        thread::spawn(move || {
            for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line);
                match line.strip_prefix(MARK) {
                    Some(finding) => answer.send(finding.to_owned()).ok()?,
                    // Each check is a job, and the report gives their advice once for all.
                    None if line.is_empty() || line.ends_with(TRUST_REMEDY) => {}
                    None => drop(writeln!(io::stderr(), "{line}")),
                }
            }
            Some(())
        });

        let answer = answered.recv_timeout(self.timeout);
        let has_hung = answer == Err(RecvTimeoutError::Timeout);
        let deadline = Instant::now() + EXIT_GRACE;
        while !has_hung && child.try_wait()?.is_none() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
        // It is not waited for, since a process that is stuck in a driver does not die.
        let status = child.try_wait()?;
        child.kill()?;
        answer.map_err(|_| {
            io::Error::other(match status {
                Some(status) => format!("the check ended with {status}"),
                None => format!("the check hung, or needs a --timeout over {:?}", self.timeout),
            })
        })
    }
}

/// Runs a check in this process.
pub fn serve(check: &str) -> Result<(), String> {
    // A check that hangs must not outlive a doctor that is killed.
    let _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    let config = Config::load(&[])?;
    config.process.libraries.set_for_process();
    match serde_json::from_str(check).map_err(|_| format!("{FLAG} is for the doctor's own use"))? {
        Check::Driver(kind) => answer(libraries::driver(&kind).into()),
        Check::Collectives(kind) => answer(libraries::collectives(&kind).into()),
        Check::Nixl => answer(stayput_transports::nixl_status(&config.net_devices).into()),
        Check::Pair { pair, gpus } => {
            // The doctor goes by the answer, and not by the exit code.
            let _ = stayput::__generated::run_main(|| async move {
                answer(match pairs::measure(pair, gpus).await {
                    Ok(measured) => Finding::Found(measured),
                    Err(cause) => Finding::Failed(cause.to_string()),
                })
            });
            Ok(())
        }
    }
}

fn answer<T: Serialize>(finding: Finding<T>) -> Result<(), String> {
    let finding = serde_json::to_string(&finding).map_err(|cause| cause.to_string())?;
    super::print(format!("\n{MARK}{finding}\n"))
}
