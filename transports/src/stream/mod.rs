//! The `stream` transport: TCP between the two processes. It works wherever the link does.
//!
//! The consumer keeps a few connections to each producer. It names a transfer on one, and the
//! producer's send writes that transfer's bytes there. A connection that is dropped halfway is
//! closed, never reused, so a pair cannot get out of step. When one breaks, the consumer asks for
//! the rest on a new one.

mod giving;
mod wire;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use giving::Giver;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::fork::withhold;
use stayput_gpu_objects::{BoxError, ProcessId, Region, RegionMut};
use tokio::io::{AsyncReadExt, BufReader};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use wire::{CHUNK_BYTES, GATHER_BYTES, Handshake, Wanted, Wire, is_broken};

use crate::transport::{decode_description, encode_description};
use crate::{Remote, Setup, Transfer, Transport, TransportSpec};

const NAME: &str = "stream";
/// How many transfers from one producer run at once. The rest wait their turn.
const CONNECTIONS_PER_PRODUCER: usize = 4;
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub(crate) const SPEC: TransportSpec = TransportSpec::two_sided(NAME, Stream::start).rank(0);

struct Connections {
    turns: Semaphore,
    idle: Mutex<Vec<Wire>>,
}

struct Stream {
    me: ProcessId,
    address: SocketAddr,
    /// How long connections may go on breaking. Past the stall timeout, the cause would be lost.
    patience: Duration,
    handshake: Arc<Handshake>,
    giver: Giver,
    pools: Mutex<FxHashMap<ProcessId, Arc<Connections>>>,
}

impl Stream {
    fn start(setup: &Setup) -> Result<Arc<dyn Transport>, BoxError> {
        let listener = setup.network.bind(std::net::TcpListener::bind).inspect(withhold)?;
        listener.set_nonblocking(true)?;
        let address = setup.network.advertise(listener.local_addr()?);
        let (handshake, giver) = (Arc::new(Handshake::new(setup)?), Giver::default());
        tokio::spawn(giver.clone().listen(TcpListener::from_std(listener)?, handshake.clone()));
        let (me, patience) = (setup.process(), setup.stall_timeout / 3);
        Ok(Arc::new(Self { me, address, patience, handshake, giver, pools: Mutex::default() }))
    }

    /// `trouble` is when connections began to break.
    async fn connect(
        &self,
        producer: &Remote,
        trouble: &mut Option<Instant>,
    ) -> Result<Wire, BoxError> {
        let address = postcard::from_bytes(producer.contact())?;
        loop {
            match self.handshake.dial(address, producer.process()).await {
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

/// Fills the targets from the byte that is wanted, which it advances by whole chunks.
async fn read_rest(
    mut socket: Wire,
    wanted: &mut Wanted,
    transfer: &Transfer,
    targets: &mut [RegionMut],
) -> Result<Wire, BoxError> {
    wanted.write(&mut socket).await?;
    let mut socket = BufReader::with_capacity(GATHER_BYTES, socket);
    if wanted.is_resumed && socket.read_u8().await? == 0 {
        return Err("the connection closed before the last byte".into());
    }
    let (mut staged, mut skipped) = (Vec::new(), wanted.from_byte);
    for target in targets {
        let start = skipped.min(target.len_bytes());
        skipped -= start;
        for offset in (start..target.len_bytes()).step_by(CHUNK_BYTES) {
            let len = CHUNK_BYTES.min(target.len_bytes() - offset);
            if let Some(bytes) = target.as_host_mut() {
                socket.read_exact(&mut bytes[offset..][..len]).await?;
            } else {
                staged.resize(len, 0);
                socket.read_exact(&mut staged).await?;
                // Meanwhile the next chunk fills the socket's buffer.
                block_in_place(|| target.write(offset, &staged))?;
            }
            wanted.from_byte += len;
            transfer.report_progress();
        }
    }
    Ok(socket.into_inner())
}

#[async_trait]
impl Transport for Stream {
    fn contact(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.address).expect("a contact encodes")
    }

    async fn probe(&self, producer: &Remote) -> Result<(), BoxError> {
        let idle = Mutex::new(vec![self.connect(producer, &mut None).await?]);
        let pool = Connections { turns: Semaphore::new(CONNECTIONS_PER_PRODUCER), idle };
        self.pools.lock().insert(producer.process(), Arc::new(pool));
        Ok(())
    }

    fn describe(&self, transfer: &Transfer, sources: &[Region]) -> Result<Vec<u8>, BoxError> {
        self.giver.expect(transfer, sources);
        encode_description(NAME, &sources.iter().map(Region::len_bytes).collect::<Vec<_>>())
    }

    async fn send(&self, transfer: &Transfer, sources: &[Region]) -> Result<(), BoxError> {
        self.giver.send(transfer, sources).await
    }

    async fn receive(
        &self,
        transfer: &Transfer,
        description: &[u8],
        targets: &mut [RegionMut],
    ) -> Result<(), BoxError> {
        let lens: Vec<usize> = decode_description(NAME, description, targets.len())?;
        if !lens.into_iter().eq(targets.iter().map(RegionMut::len_bytes)) {
            return Err("the sources and the targets differ in size".into());
        }
        let producer = transfer.remote();
        let pool =
            self.pools.lock().get(&producer.process()).cloned().ok_or("the producer is gone")?;
        let _turn = pool.turns.acquire().await?;
        let mut wanted =
            Wanted { consumer: self.me, transfer: transfer.id(), from_byte: 0, is_resumed: false };
        let (mut idle, mut trouble) = (pool.idle.lock().pop(), None);
        let socket = loop {
            let socket = match idle.take() {
                Some(socket) => socket,
                None => self.connect(producer, &mut trouble).await?,
            };
            let before = wanted.from_byte;
            match read_rest(socket, &mut wanted, transfer, targets).await {
                Ok(socket) => break socket,
                Err(cause) => {
                    trouble = trouble.filter(|_| wanted.from_byte == before);
                    self.bear(cause, &mut trouble).await?;
                }
            }
            wanted.is_resumed = true;
        };
        pool.idle.lock().push(socket);
        Ok(())
    }

    fn release(&self, transfer: &Transfer) {
        self.giver.release(transfer);
    }

    fn forget(&self, process: ProcessId) {
        self.pools.lock().remove(&process);
    }
}
