//! The consumer's side of a stream: its connections to one producer, and who reads on which.
//!
//! A large transfer is read by several *readers*, each with a thread and a connection. Each takes the
//! next piece when it is free, so a slow interface carries less.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stayput_cpu_kernels::{cores, in_parallel};
use stayput_gpu_objects::{BoxError, ProcessId, RegionMut};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, SetOnce};
use tokio::task::{block_in_place, yield_now};
use tokio::time::timeout;

use super::pieces::{PIECE_BYTES, Piece, cut};
use super::wire::{Handshake, Wanted, Wire, is_broken};
use crate::Transfer;

/// How many pieces from one producer come at once. The rest wait their turn.
const CONNECTIONS_PER_PRODUCER: usize = 8;
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// Readers borrow the targets, so their threads end this often, to let the transfer be dropped.
const ROUND: Duration = Duration::from_millis(50);

/// One of the producer's addresses.
struct Route {
    address: SocketAddr,
    idle: Mutex<Vec<Wire>>,
}

pub(super) struct Taker {
    producer: ProcessId,
    handshake: Arc<Handshake>,
    /// How long connections may go on breaking. Past the stall timeout, the cause would be lost.
    patience: Duration,
    /// Only the first must work.
    routes: Vec<Route>,
    turns: Semaphore,
}

/// The pieces that no reader has taken yet.
struct Untaken<'a> {
    pieces: Mutex<VecDeque<Piece<'a>>>,
    is_empty: SetOnce<()>,
}

impl<'a> Untaken<'a> {
    fn take(&self) -> Option<Piece<'a>> {
        let mut pieces = self.pieces.lock();
        if pieces.len() == 1 {
            let _ = self.is_empty.set(());
        }
        pieces.pop_front()
    }
}

impl Taker {
    pub async fn connect(
        producer: ProcessId,
        addresses: impl Iterator<Item = SocketAddr>,
        handshake: Arc<Handshake>,
        patience: Duration,
    ) -> Result<Self, BoxError> {
        let routes = addresses.map(|address| Route { address, idle: Mutex::default() }).collect();
        let turns = Semaphore::new(CONNECTIONS_PER_PRODUCER);
        let taker = Self { producer, handshake, patience, routes, turns };
        let wire = taker.dial(&mut None).await?;
        taker.routes[0].idle.lock().push(wire);
        Ok(taker)
    }

    /// Fills the targets. `nothing` names the transfer.
    pub async fn receive(
        &self,
        (transfer, nothing): (&Transfer, Wanted),
        targets: &mut [RegionMut],
    ) -> Result<(), BoxError> {
        let len_bytes: usize = targets.iter().map(RegionMut::len_bytes).sum();
        let readers = (len_bytes / PIECE_BYTES).clamp(1, cores().min(CONNECTIONS_PER_PRODUCER));
        let pieces = cut(targets, nothing, if readers > 1 { PIECE_BYTES } else { usize::MAX });
        let routes = self.routes.iter().cycle().take(readers.min(pieces.len()));
        let untaken = Untaken { pieces: Mutex::new(pieces), is_empty: SetOnce::new() };
        let mut readers =
            Vec::from_iter(routes.map(|it| Box::pin(self.read(it, transfer, &untaken))));
        let threads = Handle::current();
        while readers.len() > 1 {
            let ends = block_in_place(|| {
                in_parallel(readers.iter_mut(), len_bytes, |reader| {
                    threads.block_on(async { timeout(ROUND, reader).await.ok() })
                })
            });
            let mut have_ended = ends.iter().map(Option::is_some);
            readers.retain(|_| have_ended.next() == Some(false));
            ends.into_iter().flatten().collect::<Result<(), _>>()?;
            yield_now().await;
        }
        if let Some(last) = readers.pop() { last.await } else { Ok(()) }
    }

    /// One reader. It takes a piece only once it has a connection for it.
    async fn read(
        &self,
        route: &Route,
        transfer: &Transfer,
        untaken: &Untaken<'_>,
    ) -> Result<(), BoxError> {
        loop {
            let connected = async { (self.turns.acquire().await, self.connection(route).await) };
            let (_turn, wire) = tokio::select! {
                biased;
                _ = untaken.is_empty.wait() => return Ok(()),
                connected = connected => connected,
            };
            let Some(wire) = wire? else { return Ok(()) };
            match untaken.take() {
                Some(piece) => self.read_piece((route, wire), piece, transfer).await?,
                None => route.idle.lock().push(wire),
            }
        }
    }

    /// `None` if a route that need not work does not.
    async fn connection(&self, route: &Route) -> Result<Option<Wire>, BoxError> {
        let idle = route.idle.lock().pop();
        match idle {
            Some(wire) => Ok(Some(wire)),
            None if std::ptr::eq(route, &self.routes[0]) => self.dial(&mut None).await.map(Some),
            None => Ok(self.handshake.dial(route.address, self.producer).await.ok()),
        }
    }

    /// If the connection breaks, the rest comes by the first route.
    async fn read_piece<'a>(
        &'a self,
        (mut route, mut wire): (&'a Route, Wire),
        mut piece: Piece<'_>,
        transfer: &Transfer,
    ) -> Result<(), BoxError> {
        let mut trouble = None;
        loop {
            let before = piece.wanted.from_byte;
            let cause = match piece.read_rest(wire, transfer).await {
                Ok(wire) => {
                    route.idle.lock().push(wire);
                    return Ok(());
                }
                Err(cause) => cause,
            };
            trouble = trouble.filter(|_| piece.wanted.from_byte == before);
            self.bear(cause, &mut trouble).await?;
            piece.wanted.is_resumed = true;
            (route, wire) = (&self.routes[0], self.dial(&mut trouble).await?);
        }
    }

    /// A new connection by the first route. `trouble` is when connections began to break.
    async fn dial(&self, trouble: &mut Option<Instant>) -> Result<Wire, BoxError> {
        let address = self.routes[0].address;
        loop {
            match self.handshake.dial(address, self.producer).await {
                Ok(wire) => return Ok(wire),
                Err(cause) => (self.bear(cause, trouble).await)
                    .map_err(|cause| format!("cannot connect to TCP {address}: {cause}"))?,
            }
        }
    }

    /// Waits until it is time to try again, or gives the cause back.
    async fn bear(&self, cause: BoxError, trouble: &mut Option<Instant>) -> Result<(), BoxError> {
        let lasted = trouble.get_or_insert_with(Instant::now).elapsed();
        if !is_broken(&cause) || lasted > self.patience {
            return Err(cause);
        }
        tokio::time::sleep(lasted.min(LONGEST_PAUSE)).await;
        Ok(())
    }
}
