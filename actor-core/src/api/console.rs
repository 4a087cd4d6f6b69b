//! Looking at a running cluster from outside any job, as the commands and the dashboard do.

use std::sync::Arc;

use stayput_gpu_objects::ProcessId;
use stayput_scheduler::config::Config;
use stayput_scheduler::{Alone, Log, Query, Reply, Session, Snapshot, StartError};
use stayput_transports::link::Peer;

use super::driver::Client;
use crate::Result;
pub use crate::proto::inspection::*;
use crate::proto::request;
use crate::shell::command::Command;
use crate::shell::query::{self, Queried};

/// A connection to a cluster. Its futures run on any executor, and are cancel safe.
pub struct Console(Client);

impl Console {
    /// Joins the cluster at `config.address`. It blocks, and must not be called in a tokio runtime.
    pub fn connect(config: &Config) -> Result<Self, StartError> {
        let (session, joined) = Session::remote(config, None)?;
        Client::start("console", config, session, joined, None).map(Self)
    }

    /// The same for a program's own cluster.
    pub fn visit(config: &Config, program: &Alone) -> Result<Self, StartError> {
        let (session, joined) = Session::visit(program)
            .map_err(|cause| format!("process {} cannot be asked: {cause}", program.pid))?;
        Client::start("console", config, session, joined, None).map(Self)
    }

    /// Asks the head. If the head is gone the error is [`Shutdown`](crate::Error::Shutdown).
    pub async fn ask(&self, query: Query) -> Result<Reply> {
        Queried::new(&self.0.runtime, query).reply().await
    }

    /// The state of the cluster.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        query::snapshot(&self.0.runtime).await
    }

    /// Asks one process about itself. It waits for as long as that process is frozen.
    pub async fn inspect(&self, process: &Arc<Peer>, wanted: Wanted) -> Result<Inspection> {
        Ok(*self.0.runtime.ask(process, request::Inspect { wanted }).reply().await?)
    }

    /// Where a running call's method is, innermost first. It is empty at an `.await`.
    pub async fn stack(
        &self,
        process: &Arc<Peer>,
        call: stayput_gpu_objects::ObjectId,
    ) -> Result<Vec<String>> {
        self.0.runtime.ask(process, request::Stack { call }).reply().await
    }

    /// A process's output, from a line on.
    pub async fn log(&self, process: ProcessId, from_line: u64) -> Result<Log> {
        query::log(&self.0.runtime, process, from_line).reply().await
    }

    /// Ends a worker at once, or a driver's part in the cluster. It does not wait for that.
    pub fn kill(&self, process: ProcessId) {
        self.0.runtime.submit(Command::Head(stayput_scheduler::ToHead::Kill(process)));
    }

    /// Ends one packed actor.
    pub async fn kill_packed(
        &self,
        process: &Arc<Peer>,
        actor: stayput_gpu_objects::ObjectId,
    ) -> Result<()> {
        self.0.runtime.ask(process, request::Kill { actor }).reply().await
    }

    /// The records of the latest processes to have ended in good order.
    pub async fn left_records(&self) -> Result<Vec<Records>> {
        let left = query::records(&self.0.runtime).reply().await?;
        Ok(left.iter().filter_map(|bytes| postcard::from_bytes(bytes).ok()).collect())
    }
}
