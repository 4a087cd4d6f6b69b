//! Asking the head.

use std::sync::Arc;

use stayput_gpu_objects::ProcessId;
use stayput_scheduler::placement::{Demand, Packing, ReservationId};
use stayput_scheduler::{Claim, Log, Query, QueryId, Refusal, Reply, Snapshot, Supervision};
use stayput_transports::link::Peer;
use tokio::sync::oneshot;

use super::command::Command;
use super::runtime::Runtime;
use crate::{Error, Result};

/// An open query. Dropping it withdraws it, or gives back the name, the placement group or the
/// worker that it got.
pub struct Queried<T = Reply> {
    runtime: Runtime,
    pub id: QueryId,
    reply: oneshot::Receiver<Result<Reply, Refusal>>,
    read: fn(Reply) -> Option<T>,
}

/// Reads one kind of reply.
macro_rules! only {
    ($kind:ident) => {
        |reply| if let Reply::$kind(it) = reply { Some(it) } else { None }
    };
}

impl Queried {
    /// Sends a query at once, as all the functions below do.
    pub fn new(runtime: &Runtime, query: Query) -> Self {
        open(runtime, query, Some)
    }
}

pub fn worker(runtime: &Runtime, claim: Claim) -> Queried<Arc<Peer>> {
    open(runtime, Query::Booking(claim), only!(Booked))
}

/// The reply names each bundle's node.
pub fn reservation(
    runtime: &Runtime,
    id: ReservationId,
    bundles: Vec<Demand>,
    packing: Packing,
) -> Queried<Vec<String>> {
    open(runtime, Query::Reserve(id, bundles, packing), only!(Reserved))
}

/// The reply is the supervisor.
pub fn supervision(runtime: &Runtime, supervision: Supervision) -> Queried<Arc<Peer>> {
    open(runtime, Query::Supervise(Box::new(supervision)), only!(Supervised))
}

pub fn log(runtime: &Runtime, process: ProcessId, from_line: u64) -> Queried<Log> {
    open(runtime, Query::Log(process, from_line), only!(Log))
}

pub fn records(runtime: &Runtime) -> Queried<Vec<Arc<[u8]>>> {
    open(runtime, Query::Records, only!(Records))
}

pub async fn snapshot(runtime: &Runtime) -> Result<Snapshot> {
    Ok(*open(runtime, Query::Snapshot, only!(Snapshot)).reply().await?)
}

/// For a query whose reply says only that it is done.
pub async fn ask(query: Query) -> Result<()> {
    Queried::new(&Runtime::current()?, query).reply().await.map(drop)
}

fn open<T>(runtime: &Runtime, query: Query, read: fn(Reply) -> Option<T>) -> Queried<T> {
    let (id, (sender, reply)) = (QueryId(runtime.next_request()), oneshot::channel());
    runtime.submit(Command::Query { id, query: Box::new(query), reply: sender });
    Queried { runtime: runtime.clone(), id, reply, read }
}

impl<T> Queried<T> {
    /// Cancel safe.
    pub async fn reply(&mut self) -> Result<T> {
        let reply = (&mut self.reply).await.map_err(|_| Error::Shutdown)?;
        let read = |reply| (self.read)(reply).ok_or("the head answered another question".into());
        reply.and_then(read).map_err(|reason| Error::Refused { reason: reason.into() })
    }
}

impl<T> Drop for Queried<T> {
    fn drop(&mut self) {
        self.runtime.submit(Command::EndQuery(self.id));
    }
}
