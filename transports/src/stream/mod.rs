//! The `stream` transport: TCP between the two processes. It works wherever the link does.
//!
//! The consumer keeps a few connections to each producer. It names a transfer on one, and the
//! producer's send writes that transfer's bytes there. A connection that is dropped halfway is
//! closed, never reused, so a pair cannot get out of step.

mod wire;

use std::io;
use std::io::ErrorKind::{InvalidData, TimedOut};
use std::net::SocketAddr;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::fork::withhold;
use stayput_gpu_objects::{BoxError, ProcessId, Region, RegionMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::{block_in_place, spawn_blocking};
use wire::{Handshake, Wire};

use crate::door::{Door, Refusals};
use crate::transport::{decode_description, encode_description};
use crate::{Remote, Setup, Transfer, TransferId, Transport, TransportSpec};

const NAME: &str = "stream";
/// How many transfers from one producer run at once. The rest wait their turn.
const CONNECTIONS_PER_PRODUCER: usize = 4;
/// The unit of progress, and of staging for device memory.
const CHUNK_BYTES: usize = 2 << 20;
/// Small regions are gathered up to this size, to spare system calls.
const GATHER_BYTES: usize = 64 << 10;

pub(crate) const SPEC: TransportSpec = TransportSpec::two_sided(NAME, Stream::start).rank(0);

/// Where a described transfer's connection and its send meet, whichever comes first.
struct Meeting {
    connected: Option<oneshot::Sender<Wire>>,
    connection: Option<oneshot::Receiver<Wire>>,
}

type Meetings = Mutex<FxHashMap<(ProcessId, TransferId), Meeting>>;

struct Pool {
    turns: Semaphore,
    idle: Mutex<Vec<Wire>>,
}

struct Stream {
    me: ProcessId,
    address: SocketAddr,
    handshake: Arc<Handshake>,
    meetings: Arc<Meetings>,
    pools: Mutex<FxHashMap<ProcessId, Arc<Pool>>>,
}

impl Stream {
    fn start(setup: &Setup) -> Result<Arc<dyn Transport>, BoxError> {
        let listener = setup.network.bind(std::net::TcpListener::bind).inspect(withhold)?;
        listener.set_nonblocking(true)?;
        let address = setup.network.advertise(listener.local_addr()?);
        let (handshake, meetings) = (Arc::new(Handshake::new(setup)?), Arc::<Meetings>::default());
        tokio::spawn(listen(TcpListener::from_std(listener)?, handshake.clone(), meetings.clone()));
        let me = setup.process();
        Ok(Arc::new(Self { me, address, handshake, meetings, pools: Mutex::default() }))
    }

    async fn connect(&self, producer: &Remote) -> Result<Wire, BoxError> {
        let address = postcard::from_bytes(producer.contact())?;
        let dialled = self.handshake.dial(address, producer.process()).await;
        Ok(dialled.map_err(|cause| format!("cannot connect to TCP {address}: {cause}"))?)
    }
}

async fn listen(listener: TcpListener, handshake: Arc<Handshake>, meetings: Arc<Meetings>) {
    static REFUSALS: Refusals = Refusals::new("a tensor stream");
    let door = Door::default();
    loop {
        let ((socket, from), place) = door.next(|| listener.accept()).await;
        withhold(&socket);
        let (handshake, meetings) = (handshake.clone(), meetings.clone());
        tokio::spawn(async move {
            match place.prove(handshake.answer(socket)).await {
                Ok(wire) => drop(hand_to_next_send(wire, meetings).await),
                Err(cause) if matches!(cause.kind(), InvalidData | TimedOut) => {
                    REFUSALS.log(from, cause);
                }
                // It has hung up, as a member does whose fetch is dropped.
                Err(_) => {}
            }
        });
    }
}

async fn hand_to_next_send(mut socket: Wire, meetings: Arc<Meetings>) -> io::Result<()> {
    let mut named = [0; 16];
    socket.read_exact(&mut named).await?;
    let (consumer, id) =
        postcard::from_bytes::<(ProcessId, [u8; 8])>(&named).map_err(io::Error::other)?;
    let key = (consumer, TransferId(u64::from_le_bytes(id)));
    if let Some(connected) =
        meetings.lock().get_mut(&key).and_then(|meeting| meeting.connected.take())
    {
        let _ = connected.send(socket);
    }
    Ok(())
}

/// Sends device memory in chunks, each while the next is being copied to the host.
async fn send_staged(source: &Region, socket: &mut BufWriter<Wire>) -> Result<(), BoxError> {
    let stage = |offset: usize, mut chunk: Vec<u8>| {
        let source = source.clone();
        spawn_blocking(move || {
            chunk.resize(CHUNK_BYTES.min(source.len_bytes() - offset), 0);
            source.read(offset, &mut chunk).map(|()| chunk)
        })
    };
    let (mut staged, mut spare) = (stage(0, Vec::new()).await??, Vec::new());
    for offset in (CHUNK_BYTES..source.len_bytes()).step_by(CHUNK_BYTES) {
        let next = stage(offset, spare);
        socket.write_all(&staged).await?;
        spare = std::mem::replace(&mut staged, next.await??);
    }
    Ok(socket.write_all(&staged).await?)
}

fn broken(cause: io::Error) -> BoxError {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => "the connection closed before the last byte".into(),
        _ => cause.into(),
    }
}

fn key(transfer: &Transfer) -> (ProcessId, TransferId) {
    (transfer.remote().process(), transfer.id())
}

#[async_trait]
impl Transport for Stream {
    fn contact(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.address).expect("a contact encodes")
    }

    async fn probe(&self, producer: &Remote) -> Result<(), BoxError> {
        let idle = Mutex::new(vec![self.connect(producer).await?]);
        let pool = Pool { turns: Semaphore::new(CONNECTIONS_PER_PRODUCER), idle };
        self.pools.lock().insert(producer.process(), Arc::new(pool));
        Ok(())
    }

    fn describe(&self, transfer: &Transfer, sources: &[Region]) -> Result<Vec<u8>, BoxError> {
        let (connected, connection) = oneshot::channel();
        let meeting = Meeting { connected: Some(connected), connection: Some(connection) };
        self.meetings.lock().insert(key(transfer), meeting);
        encode_description(NAME, &sources.iter().map(Region::len_bytes).collect::<Vec<_>>())
    }

    async fn send(&self, transfer: &Transfer, sources: &[Region]) -> Result<(), BoxError> {
        let meeting = self
            .meetings
            .lock()
            .get_mut(&key(transfer))
            .and_then(|meeting| meeting.connection.take());
        let socket = meeting.ok_or("the transfer was not described")?.await?;
        let mut socket = BufWriter::with_capacity(GATHER_BYTES, socket);
        for source in sources {
            match source.as_host() {
                Some(bytes) => socket.write_all(bytes).await?,
                None => send_staged(source, &mut socket).await?,
            }
        }
        socket.flush().await?;
        tokio::spawn(hand_to_next_send(socket.into_inner(), self.meetings.clone()));
        Ok(())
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
        let idle = pool.idle.lock().pop();
        let mut socket = match idle {
            Some(socket) => socket,
            None => self.connect(producer).await?,
        };
        socket.write_all(&postcard::to_stdvec(&(self.me, transfer.id().0.to_le_bytes()))?).await?;
        socket.flush().await?;

        let mut socket = BufReader::with_capacity(GATHER_BYTES, socket);
        let mut staged = Vec::new();
        for target in targets {
            for offset in (0..target.len_bytes()).step_by(CHUNK_BYTES) {
                let len = CHUNK_BYTES.min(target.len_bytes() - offset);
                if let Some(bytes) = target.as_host_mut() {
                    socket.read_exact(&mut bytes[offset..][..len]).await.map_err(broken)?;
                } else {
                    staged.resize(len, 0);
                    socket.read_exact(&mut staged).await.map_err(broken)?;
                    // Meanwhile the next chunk fills the socket's buffer.
                    block_in_place(|| target.write(offset, &staged))?;
                }
                transfer.report_progress();
            }
        }
        pool.idle.lock().push(socket.into_inner());
        Ok(())
    }

    fn release(&self, transfer: &Transfer) {
        self.meetings.lock().remove(&key(transfer));
    }

    fn forget(&self, process: ProcessId) {
        self.pools.lock().remove(&process);
    }
}
