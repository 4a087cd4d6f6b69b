//! Asking the head.

use std::sync::Arc;

use stayput_gpu_objects::ProcessId;
use stayput_scheduler::placement::{Demand, Packing, ReservationId};
use stayput_scheduler::{Claim, Log, Query, QueryId, Reply, Snapshot, Supervision};
use stayput_transports::link::Peer;
use tokio::sync::oneshot;

use crate::runtime::Runtime;
use crate::system::Command;
use crate::{Error, Result};

/// An open query. Dropping it withdraws it, or gives back the name, the placement group or the
/// worker that it got.
pub(crate) struct Queried<T = Reply> {
    runtime: Runtime,
    pub id: QueryId,
    reply: oneshot::Receiver<Result<Reply, String>>,
    read: fn(Reply) -> Option<T>,
}

/// Reads one kind of reply.
macro_rules! only {
    ($kind:ident) => {
        |reply| if let Reply::$kind(it) = reply { Some(it) } else { None }
    };
}

/// Each of these sends its query at once.
impl Runtime {
    pub fn query(&self, query: Query) -> Queried {
        self.open_query(query, Some)
    }

    pub fn query_worker(&self, claim: Claim) -> Queried<Arc<Peer>> {
        self.open_query(Query::Lease(claim), only!(Leased))
    }

    /// The reply names each bundle's node.
    pub fn query_reservation(
        &self,
        id: ReservationId,
        bundles: Vec<Demand>,
        packing: Packing,
    ) -> Queried<Vec<String>> {
        self.open_query(Query::Reserve(id, bundles, packing), only!(Reserved))
    }

    /// The reply is the guardian.
    pub fn query_supervision(&self, supervision: Supervision) -> Queried<Arc<Peer>> {
        self.open_query(Query::Supervise(Box::new(supervision)), only!(Supervised))
    }

    pub fn query_log(&self, process: ProcessId, from_line: u64) -> Queried<Log> {
        self.open_query(Query::Log(process, from_line), only!(Log))
    }

    pub fn query_records(&self) -> Queried<Vec<Arc<[u8]>>> {
        self.open_query(Query::Records, only!(Records))
    }

    pub async fn snapshot(&self) -> Result<Snapshot> {
        Ok(*self.open_query(Query::Snapshot, only!(Snapshot)).reply().await?)
    }

    fn open_query<T>(&self, query: Query, read: fn(Reply) -> Option<T>) -> Queried<T> {
        let (id, (sender, reply)) = (QueryId(self.next_request()), oneshot::channel());
        self.submit(Command::Query { id, query: Box::new(query), reply: sender });
        Queried { runtime: self.clone(), id, reply, read }
    }
}

impl<T> Queried<T> {
    /// Cancel safe.
    pub async fn reply(&mut self) -> Result<T> {
        let reply = (&mut self.reply).await.map_err(|_| Error::Shutdown)?;
        let read = |reply| (self.read)(reply).ok_or("the head answered another question".into());
        reply.and_then(read).map_err(|reason| Error::Refused { reason })
    }
}

impl<T> Drop for Queried<T> {
    fn drop(&mut self) {
        self.runtime.submit(Command::EndQuery(self.id));
    }
}
