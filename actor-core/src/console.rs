//! Looking at a running cluster from outside any job, as the commands and the dashboard do.

use std::sync::Arc;

use stayput_gpu_objects::ProcessId;
use stayput_scheduler::config::Config;
use stayput_scheduler::{Log, Query, Reply, Session, Snapshot};
use stayput_transports::link::Peer;

use crate::Result;
use crate::entry::Client;
pub use crate::inspection::*;
use crate::request;
use crate::system::Command;

/// A connection to a cluster. Its futures run on any executor, and are cancel safe.
pub struct Console(Client);

impl Console {
    /// Joins the cluster at `config.address`. It blocks, and must not be called in a tokio runtime.
    pub fn connect(config: &Config) -> Result<Self, String> {
        let (session, joined) = Session::remote(config, None)?;
        Client::start("console", config, session, joined, None).map(Self)
    }

    /// Asks the head. If the head is gone the error is [`Shutdown`](crate::Error::Shutdown).
    pub async fn ask(&self, query: Query) -> Result<Reply> {
        self.0.runtime.query(query).reply().await
    }

    /// The state of the cluster.
    pub async fn snapshot(&self) -> Result<Snapshot> {
        self.0.runtime.snapshot().await
    }

    /// Asks one process about itself. It waits for as long as that process is frozen.
    pub async fn inspect(&self, process: &Arc<Peer>, wanted: Wanted) -> Result<Inspection> {
        Ok(*self.0.runtime.ask(process, request::Inspect { wanted }).reply().await?)
    }

    /// A process's output, from a line on.
    pub async fn log(&self, process: ProcessId, from_line: u64) -> Result<Log> {
        self.0.runtime.query_log(process, from_line).reply().await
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
        let left = self.0.runtime.query_records().reply().await?;
        Ok(left.iter().filter_map(|bytes| postcard::from_bytes(bytes).ok()).collect())
    }
}
