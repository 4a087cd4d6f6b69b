//! The faults of a real cluster, as the script `on-hosts` lays it out. This runs beside its switch.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::check;

pub struct Wires {
    head_pid: PathBuf,
    /// One cable is out at a time, and then all have a moment to be heard.
    cables: Mutex<Instant>,
    head: Mutex<()>,
}

async fn run(line: &str) -> Result<String> {
    let mut words = line.split(' ');
    let output = Command::new(words.next().context("no command")?).args(words).output().await?;
    ensure!(output.status.success(), "`{line}`: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

impl Wires {
    pub fn new(head_pid: PathBuf) -> Self {
        Self { head_pid, cables: Instant::now().into(), head: Mutex::default() }
    }

    /// Resets a node's TCP connections; or those of the head, this driver and the spared node.
    /// False if there was none.
    pub async fn reset(&self, node: Option<&str>) -> Result<bool> {
        let place = node.map(|node| format!(" --net {node}")).unwrap_or_default();
        Ok(!run(&format!("ss{place} --kill --tcp --no-header state established")).await?.is_empty())
    }

    /// False if another is out, or has just been.
    pub async fn pull_cable(&self, node: &str, duration: Duration) -> Result<bool> {
        let Ok(mut calm) = self.cables.try_lock() else { return Ok(false) };
        sleep_until(*calm).await;
        let back = sleep(duration);
        run(&format!("ip link set to-{node} nomaster")).await?;
        back.await;
        run(&format!("ip link set to-{node} master switch")).await?;
        *calm = Instant::now() + duration / 2;
        Ok(true)
    }

    /// Sends the head SIGINT, and returns when the next one serves. False if that is under way.
    pub async fn restart_head(&self) -> Result<bool> {
        let Ok(_turn) = self.head.try_lock() else { return Ok(false) };
        let pid = || std::fs::read_to_string(&self.head_pid);
        let old = pid()?;
        Command::new("sh").args(["-c", &format!("kill -INT {old}")]).status().await?;
        let is_back = async || {
            ensure!(pid()? != old, "the old one runs");
            Ok(stayput::cluster::nodes().await?)
        };
        check::until("the head is back", is_back).await.map(|_| true)
    }
}
