//! What `start` says once its node has joined, or has begun to wait.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::text::{json, note, say, word};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Joined,
    Waiting,
}

/// It is also what `--json` prints.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub state: State,
    pub is_head: bool,
    /// The head's.
    pub address: String,
    pub node: Option<String>,
    /// Why it waits.
    pub reason: Option<String>,
    /// The URL of a head's dashboard.
    pub dashboard: Option<String>,
    /// The same with the token, unless this goes to a job's output.
    pub dashboard_sign_in: Option<String>,
    pub dashboard_needs_token: bool,
    /// Why a head has none, unless it is off.
    pub dashboard_error: Option<String>,
    pub pid: u32,
    pub secret_file: PathBuf,
    pub log_file: Option<PathBuf>,
}

impl Report {
    pub fn dashboard_line(&self) -> Option<String> {
        let plain = |url| format!("{url} (`stayput dashboard-token` prints the password)");
        self.dashboard_sign_in.clone().or(self.dashboard.as_ref().map(plain))
    }

    pub fn print(&self, as_json: bool) -> io::Result<()> {
        self.dashboard_error.iter().for_each(note);
        if as_json {
            return json(self);
        }
        let (address, node) = (&self.address, self.node.as_deref().unwrap_or_default());
        let row = |what: &str, how: &str| say(format_args!("  {what:<14}{how}"));
        if self.state == State::Waiting {
            say(format_args!("Waiting for the head at {address}, to join it when it comes."))?;
            row("Reason", self.reason.as_deref().unwrap_or_default())?;
            row("Stop", "stayput stop --local")?;
        } else if self.is_head {
            say(format_args!("Started a head at {address}, and its node {node}."))?;
            row("Add a node", &format!("stayput start --address {}", word(address)))?;
            if address.parse().is_ok_and(|address: SocketAddr| address.ip().is_loopback()) {
                row("", "on this machine only; for others, start the head with --host ADDRESS")?;
            }
            row("Secret", &format!("{}; every machine needs a copy", self.secret_file.display()))?;
            self.dashboard_line().iter().try_for_each(|line| row("Dashboard", line))?;
            row("Run a program", "stayput run ./my-app")?;
            row("Stop", "stayput stop")?;
        } else {
            say(format_args!("Node {node} has joined the head at {address}."))?;
            row("Stop", &format!("stayput stop --node {}", word(node)))?;
        }
        self.log_file.iter().try_for_each(|file| row("Log", &file.display().to_string()))
    }
}
