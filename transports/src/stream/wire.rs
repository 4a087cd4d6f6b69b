//! A stream's connection: who gets one, whether it is encrypted, and what is asked on it.
//!
//! Every connection starts with mutual TLS from the cluster's secret, so nothing that crosses the
//! network lets a second one in. Inside it each end says whether it wants encryption. If neither
//! does they go on over the bare socket. They speak in turn, so no byte is left in a buffer then.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use stayput_gpu_objects::fork::withhold;
use stayput_gpu_objects::{BoxError, ProcessId};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::link::SERVER_NAME;
use crate::{Setup, TransferId};

const PROTOCOL: &[u8] = b"stayput-stream/3";
/// How much ciphertext one system call reads. rustls alone would ask for 4 KiB.
const READ_BYTES: usize = 256 << 10;
/// How much one system call writes. rustls allocates that much and frees it again, and from 128 KiB
/// on glibc would give it back to the kernel each time.
const WRITE_BYTES: usize = 112 << 10;
/// The unit of progress, and of staging for device memory.
pub(super) const CHUNK_BYTES: usize = 2 << 20;
/// Small regions are gathered up to this size, to spare system calls.
pub(super) const GATHER_BYTES: usize = 64 << 10;
/// A consumer only reads, so without probes it would not notice that the other end was reset.
const PROBE_AFTER: Duration = Duration::from_secs(5);

pub(super) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// A connection to a member.
pub(super) type Wire = Box<dyn Duplex>;

/// Whether a new connection may do better.
pub(super) fn is_broken(cause: &BoxError) -> bool {
    use io::ErrorKind::*;
    cause.downcast_ref::<io::Error>().is_some_and(|cause| {
        matches!(cause.kind(), ConnectionReset | ConnectionAborted | BrokenPipe | UnexpectedEof)
            || matches!(
                cause.kind(),
                NotConnected | TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown
            )
    })
}

/// What a consumer asks for: a transfer's sources, or a piece of them, laid end to end.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub consumer: ProcessId,
    pub transfer: TransferId,
    pub from_byte: usize,
    pub to_byte: usize,
    /// Then the answer starts with a byte that is 0 if the transfer is over.
    pub is_resumed: bool,
}

impl Wanted {
    pub async fn write(self, wire: &mut Wire) -> Result<(), BoxError> {
        let numbers =
            [self.transfer.0, self.from_byte as u64, self.to_byte as u64].map(u64::to_le_bytes);
        wire.write_all(&postcard::to_stdvec(&(self.consumer, numbers, self.is_resumed))?).await?;
        Ok(wire.flush().await?)
    }

    pub async fn read(wire: &mut Wire) -> io::Result<Self> {
        let mut bytes = [0; 33];
        wire.read_exact(&mut bytes).await?;
        let (consumer, numbers, is_resumed): (_, [[u8; 8]; 3], _) =
            postcard::from_bytes(&bytes).map_err(io::Error::other)?;
        let [transfer, from_byte, to_byte] = numbers.map(u64::from_le_bytes);
        Ok(Self {
            consumer,
            transfer: TransferId(transfer),
            from_byte: from_byte as usize,
            to_byte: to_byte as usize,
            is_resumed,
        })
    }
}

/// Makes wires, at either end.
pub(super) struct Handshake {
    me: ProcessId,
    encrypt: bool,
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

impl Handshake {
    pub fn new(setup: &Setup) -> Result<Self, BoxError> {
        let (server, client) = setup.secret.tls(PROTOCOL)?;
        Ok(Self {
            me: setup.process,
            encrypt: setup.network.encrypt,
            acceptor: Arc::new(server).into(),
            connector: Arc::new(client).into(),
        })
    }

    /// A socket with one address at both ends never leaves its host.
    fn wants_encryption(&self, socket: &TcpStream) -> io::Result<bool> {
        Ok(self.encrypt && socket.local_addr()?.ip() != socket.peer_addr()?.ip())
    }

    /// The consumer's half.
    pub async fn dial(&self, address: SocketAddr, producer: ProcessId) -> Result<Wire, BoxError> {
        let socket = TcpStream::connect(address).await.inspect(withhold)?;
        socket.set_nodelay(true)?;
        sockopt::set_tcp_keepidle(&socket, PROBE_AFTER)?;
        sockopt::set_tcp_keepintvl(&socket, PROBE_AFTER)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        let is_wanted = self.wants_encryption(&socket)?;
        let socket = BufReader::with_capacity(READ_BYTES, socket);
        let mut tls = self.connector.connect(SERVER_NAME.try_into()?, socket).await?;
        tls.write_u8(is_wanted.into()).await?;
        tls.flush().await?;
        let mut answer = [0; 9];
        tls.read_exact(&mut answer).await?;
        let (answerer, is_wanted_there): (ProcessId, bool) = postcard::from_bytes(&answer)?;
        if answerer != producer {
            return Err("another process listens there".into());
        }
        Ok(match is_wanted || is_wanted_there {
            true => Box::new(tls),
            false => Box::new(tls.into_inner().0.into_inner()),
        })
    }

    /// The producer's half.
    pub async fn answer(&self, socket: TcpStream) -> io::Result<Wire> {
        socket.set_nodelay(true)?;
        let is_wanted = self.wants_encryption(&socket)?;
        let mut tls = self.acceptor.accept(socket).await?;
        let is_wanted_there = tls.read_u8().await? != 0;
        let answer = postcard::to_stdvec(&(self.me, is_wanted)).map_err(io::Error::other)?;
        tls.write_all(&answer).await?;
        tls.flush().await?;
        tls.get_mut().1.set_buffer_limit(Some(WRITE_BYTES));
        Ok(match is_wanted || is_wanted_there {
            true => Box::new(tls),
            false => Box::new(tls.into_inner().0),
        })
    }
}
