//! What signals do to a `stayput start`, and to its program.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use stayput_scheduler::signals::{FOR_SUBMITTED, is_default};
use tokio::sync::mpsc;

use crate::program;
use crate::text::note;

/// Those that this process gets.
pub struct Signals(mpsc::UnboundedReceiver<Signal>);

/// The others are for the program alone.
fn is_ending(signal: Signal) -> bool {
    ![Signal::USR1, Signal::USR2].contains(&signal)
}

impl Signals {
    pub fn catch() -> Result<Self> {
        let caught = [SIGTERM, SIGINT, SIGUSR1, SIGUSR2].into_iter();
        let caught = caught.chain(is_default(SIGHUP).then_some(SIGHUP));
        let (mut signals, (tell, told)) =
            (signal_hook::iterator::Signals::new(caught)?, mpsc::unbounded_channel());
        let relay = move || {
            for signal in signals.forever().filter_map(Signal::from_named_raw) {
                let _ = (FOR_SUBMITTED.send(signal), tell.send(signal));
            }
        };
        std::thread::Builder::new().name("stayput-signals".into()).spawn(relay)?;
        Ok(Self(told))
    }

    /// The next that asks this process to end. Cancel safe.
    async fn ending(&mut self) -> Signal {
        loop {
            match self.0.recv().await {
                Some(signal) if is_ending(signal) => return signal,
                Some(_) => {}
                None => std::future::pending().await,
            }
        }
    }

    /// Returns when it is time to end: at SIGINT, or after another signal once this is `idle`.
    pub async fn until_end(&mut self, grace: Duration, idle: impl Future<Output = ()>) {
        if self.ending().await == Signal::INT || grace.is_zero() {
            return;
        }
        let serve_on = async {
            note(format_args!(
                "serving on while there is work, for up to {grace:?}; a second signal ends it now"
            ));
            tokio::time::timeout(grace, self.ending()).await
        };
        tokio::select! {
            biased;
            () = idle => {}
            _ = serve_on => {}
        }
    }

    /// Each signal is passed on to the program, but the second that asks for an end kills it.
    pub async fn run_program(&mut self, command: Command) -> Result<ExitCode> {
        let mut command = tokio::process::Command::from(command);
        let mut child =
            command.spawn().map_err(|cause| program::failure(command.as_std(), cause))?;
        let mut is_asked_to_end = false;
        loop {
            tokio::select! {
                status = child.wait() => {
                    let status = status?;
                    let code = status.code().or(status.signal().map(|signal| 128 + signal));
                    return Ok(code.map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)));
                }
                Some(signal) = self.0.recv() => {
                    let is_second = is_ending(signal) && std::mem::replace(&mut is_asked_to_end, true);
                    if let Some(pid) = child.id().and_then(|pid| Pid::from_raw(pid as i32)) {
                        let _ = kill_process(pid, if is_second { Signal::KILL } else { signal });
                    }
                }
            }
        }
    }
}
