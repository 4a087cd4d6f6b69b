//! The producer's side of a stream: it matches connections with transfers, and writes the bytes.

use std::io;
use std::io::ErrorKind::{InvalidData, TimedOut};
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::fork::withhold;
use stayput_gpu_objects::{BoxError, ProcessId, Region};
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::{JoinSet, spawn_blocking};

use super::wire::{CHUNK_BYTES, GATHER_BYTES, Handshake, Wanted, Wire, is_broken};
use crate::door::{Door, Refusals};
use crate::{Transfer, TransferId};

/// Where a described transfer's connection and its send meet, whichever comes first.
struct Meeting {
    connected: Option<oneshot::Sender<(Wire, Wanted)>>,
    connection: Option<oneshot::Receiver<(Wire, Wanted)>>,
    sources: Arc<[Region]>,
    /// They serve later connections, since one can break after the send has written its last byte.
    resends: JoinSet<Result<(), BoxError>>,
}

#[derive(Clone, Default)]
pub(super) struct Giver(Arc<Mutex<FxHashMap<(ProcessId, TransferId), Meeting>>>);

fn key(transfer: &Transfer) -> (ProcessId, TransferId) {
    (transfer.remote().process(), transfer.id())
}

impl Giver {
    pub async fn listen(self, listener: TcpListener, handshake: Arc<Handshake>) {
        static REFUSALS: Refusals = Refusals::new("a tensor stream");
        let door = Door::default();
        loop {
            let ((socket, from), place) = door.next(|| listener.accept()).await;
            withhold(&socket);
            let (handshake, giver) = (handshake.clone(), self.clone());
            tokio::spawn(async move {
                match place.prove(handshake.answer(socket)).await {
                    Ok(wire) => drop(giver.attend(wire).await),
                    Err(cause) if matches!(cause.kind(), InvalidData | TimedOut) => {
                        REFUSALS.log(from, cause);
                    }
                    // It has hung up, as a member does whose fetch is dropped.
                    Err(_) => {}
                }
            });
        }
    }

    pub fn expect(&self, transfer: &Transfer, sources: &[Region]) {
        let (connected, connection) = oneshot::channel();
        let (connected, connection) = (Some(connected), Some(connection));
        let meeting =
            Meeting { connected, connection, sources: sources.into(), resends: JoinSet::new() };
        self.0.lock().insert(key(transfer), meeting);
    }

    pub fn release(&self, transfer: &Transfer) {
        let meeting = self.0.lock().remove(&key(transfer));
        drop(meeting);
    }

    /// A connection that breaks is no failure, since the consumer asks again.
    pub async fn send(&self, transfer: &Transfer, sources: &[Region]) -> Result<(), BoxError> {
        let meeting = self.0.lock().get_mut(&key(transfer)).and_then(|it| it.connection.take());
        let (socket, wanted) = meeting.ok_or("the transfer was not described")?.await?;
        let written = self.write(socket, wanted, sources).await;
        written.or_else(|cause| if is_broken(&cause) { Ok(()) } else { Err(cause) })
    }

    /// Hands a connection to the next transfer that is named on it.
    fn attend(self, mut socket: Wire) -> BoxFuture<'static, io::Result<()>> {
        async move {
            let wanted = Wanted::read(&mut socket).await?;
            if let Some(meeting) = self.0.lock().get_mut(&(wanted.consumer, wanted.transfer)) {
                if let Some(connected) = meeting.connected.take() {
                    let _ = connected.send((socket, wanted));
                } else {
                    let (giver, sources) = (self.clone(), meeting.sources.clone());
                    while meeting.resends.try_join_next().is_some() {}
                    meeting
                        .resends
                        .spawn(async move { giver.write(socket, wanted, &sources).await });
                }
                return Ok(());
            }
            if wanted.is_resumed {
                socket.write_u8(false.into()).await?;
            }
            socket.flush().await
        }
        .boxed()
    }

    async fn write(
        &self,
        socket: Wire,
        wanted: Wanted,
        sources: &[Region],
    ) -> Result<(), BoxError> {
        let mut socket = BufWriter::with_capacity(GATHER_BYTES, socket);
        if wanted.is_resumed {
            socket.write_u8(true.into()).await?;
        }
        let mut skipped = wanted.from_byte;
        for source in sources {
            let start = skipped.min(source.len_bytes());
            skipped -= start;
            match source.as_host() {
                Some(bytes) => socket.write_all(&bytes[start..]).await?,
                None if start == source.len_bytes() => {}
                None => write_staged(source, start, &mut socket).await?,
            }
        }
        socket.flush().await?;
        tokio::spawn(self.clone().attend(socket.into_inner()));
        Ok(())
    }
}

/// Sends device memory in chunks, each while the next is being copied to the host.
async fn write_staged(
    source: &Region,
    start: usize,
    socket: &mut BufWriter<Wire>,
) -> Result<(), BoxError> {
    let stage = |offset: usize, mut chunk: Vec<u8>| {
        let source = source.clone();
        spawn_blocking(move || {
            chunk.resize(CHUNK_BYTES.min(source.len_bytes() - offset), 0);
            source.read(offset, &mut chunk).map(|()| chunk)
        })
    };
    let (mut staged, mut spare) = (stage(start, Vec::new()).await??, Vec::new());
    for offset in (start + CHUNK_BYTES..source.len_bytes()).step_by(CHUNK_BYTES) {
        let next = stage(offset, spare);
        socket.write_all(&staged).await?;
        spare = std::mem::replace(&mut staged, next.await??);
    }
    Ok(socket.write_all(&staged).await?)
}
