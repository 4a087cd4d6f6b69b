//! The producer's side of a stream: it matches connections with transfers, and writes the bytes.

use std::io;
use std::io::ErrorKind::{InvalidData, TimedOut};
use std::ops::Range;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::fork::withhold;
use stayput_gpu_objects::{BoxError, ProcessId, Region};
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::net::TcpListener;
use tokio::sync::SetOnce;
use tokio::task::{JoinSet, spawn_blocking};

use super::wire::{CHUNK_BYTES, GATHER_BYTES, Handshake, Wanted, Wire, is_broken};
use crate::door::{Door, Refusals};
use crate::{Transfer, TransferId};

/// A described transfer. It serves connections until it is released, since one can break after its
/// last byte was written.
struct Offer {
    sources: Arc<[Region]>,
    writes: JoinSet<()>,
    /// Set once the last piece has been written, or any has failed.
    ended: Arc<SetOnce<Result<(), String>>>,
}

#[derive(Clone, Default)]
pub(super) struct Giver(Arc<Mutex<FxHashMap<(ProcessId, TransferId), Offer>>>);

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
        let offer =
            Offer { sources: sources.into(), writes: JoinSet::new(), ended: Arc::default() };
        self.0.lock().insert(key(transfer), offer);
    }

    pub fn release(&self, transfer: &Transfer) {
        let offer = self.0.lock().remove(&key(transfer));
        offer.inspect(|it| drop(it.ended.set(Err("the transfer was given up".into()))));
    }

    pub async fn send(&self, transfer: &Transfer) -> Result<(), BoxError> {
        let ended = self.0.lock().get(&key(transfer)).map(|offer| offer.ended.clone());
        Ok(ended.ok_or("the transfer was not described")?.wait().await.clone()?)
    }

    /// Hands a connection to the next transfer that is named on it.
    fn attend(self, mut socket: Wire) -> BoxFuture<'static, io::Result<()>> {
        async move {
            let wanted = Wanted::read(&mut socket).await?;
            if let Some(offer) = self.0.lock().get_mut(&(wanted.consumer, wanted.transfer)) {
                let (giver, sources, ended) =
                    (self.clone(), offer.sources.clone(), offer.ended.clone());
                while offer.writes.try_join_next().is_some() {}
                offer.writes.spawn(async move {
                    let is_last = wanted.to_byte >= sources.iter().map(Region::len_bytes).sum();
                    let written = giver.write(socket, wanted, sources).await;
                    // A connection that breaks is no failure, since the consumer asks again.
                    let failure = written.err().filter(|cause| !is_broken(cause));
                    if is_last || failure.is_some() {
                        let _ = ended.set(failure.map_or(Ok(()), |cause| Err(cause.to_string())));
                    }
                });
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
        sources: Arc<[Region]>,
    ) -> Result<(), BoxError> {
        let mut socket = BufWriter::with_capacity(GATHER_BYTES, socket);
        if wanted.is_resumed {
            socket.write_u8(true.into()).await?;
        }
        let mut at = 0;
        for source in sources.iter() {
            let [start, end] = [wanted.from_byte, wanted.to_byte]
                .map(|byte| byte.saturating_sub(at).min(source.len_bytes()));
            at += source.len_bytes();
            match source.as_host() {
                _ if start >= end => {}
                Some(bytes) => socket.write_all(&bytes[start..end]).await?,
                None => write_staged(source, start..end, &mut socket).await?,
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
    Range { start, end }: Range<usize>,
    socket: &mut BufWriter<Wire>,
) -> Result<(), BoxError> {
    let stage = |offset: usize, mut chunk: Vec<u8>| {
        let source = source.clone();
        spawn_blocking(move || {
            chunk.resize(CHUNK_BYTES.min(end - offset), 0);
            source.read(offset, &mut chunk).map(|()| chunk)
        })
    };
    let (mut staged, mut spare) = (stage(start, Vec::new()).await??, Vec::new());
    for offset in (start + CHUNK_BYTES..end).step_by(CHUNK_BYTES) {
        let next = stage(offset, spare);
        socket.write_all(&staged).await?;
        spare = std::mem::replace(&mut staged, next.await??);
    }
    Ok(socket.write_all(&staged).await?)
}
