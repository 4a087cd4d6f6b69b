//! A stream's connection: who gets one, and whether it is encrypted.
//!
//! Every connection starts with mutual TLS from the cluster's secret, so nothing that crosses the
//! network lets a second one in. Inside it each end says whether it wants encryption. If neither
//! does they go on over the bare socket. They speak in turn, so no byte is left in a buffer then.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use stayput_gpu_objects::fork::withhold;
use stayput_gpu_objects::{BoxError, ProcessId};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::Setup;
use crate::link::SERVER_NAME;

const PROTOCOL: &[u8] = b"stayput-stream/1";
/// How much ciphertext one system call reads. rustls alone would ask for 4 KiB.
const READ_BYTES: usize = 256 << 10;
/// How much one system call writes.
const WRITE_BYTES: usize = 512 << 10;

pub(super) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// A connection to a member.
pub(super) type Wire = Box<dyn Duplex>;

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
