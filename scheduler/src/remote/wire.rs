//! Connections to the head: dialling, the greeting, and frames.
//!
//! Whatever goes wrong on a connection, garbage included, costs that connection and nothing else.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::OptionFuture;
use futures::{SinkExt, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;
use stayput_transports::link::{SERVER_NAME, Secret, TICKS_PER_DETECTION};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::{TlsConnector, TlsStream, rustls};
use tokio_util::codec::{FramedRead, FramedWrite};

use crate::config::Config;
use crate::control::{MESSAGE_LIMIT_BYTES, codec};
use crate::membership::{Entrant, Position};
use crate::programs::Program;
use crate::{ConfigError, StartError};

/// Raised with every change to any message between processes, on the link too.
pub(super) const VERSION: u32 = 7;
pub(super) const ALPN: &[u8] = b"stayput-head";
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an end that has said all waits for the other to close.
const LINGER: Duration = Duration::from_secs(5);
const GREETING_LIMIT_BYTES: u32 = 1 << 20;

pub(super) type Stream = TlsStream<TcpStream>;

/// What a dialler says after the versions have been exchanged.
#[derive(Serialize, Deserialize)]
pub(super) enum Hello {
    /// With the address of its beacon, if it has one, and a node's [launch](Config::launch).
    Join(ProcessId, Entrant, Option<SocketAddr>, Option<String>),
    /// A member, on a new connection.
    Return(ProcessId, Position, Option<SocketAddr>),
    Download(Program),
    Upload(Program),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Welcome {
    /// The node's name, if it is one, and the terms. Frames follow.
    Joined(String, Terms),
    /// The driver's binary is to follow, and then another welcome.
    SendProgram,
    /// The binary follows, or after an upload, the head has it.
    Program,
    Refused(String),
    /// Refused for now.
    Later(String),
}

/// A connection that the head has welcomed.
pub(super) struct Reached {
    pub stream: Stream,
    pub head: SocketAddr,
    pub terms: Terms,
}

/// The head's settings that hold for all its members.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Terms {
    pub detection: Duration,
    pub head_timeout: Duration,
    /// It differs from one start of the head to the next.
    pub run: ProcessId,
}

impl Terms {
    pub fn tick(self) -> Duration {
        (self.detection / TICKS_PER_DETECTION).max(Duration::from_millis(1))
    }

    /// For how many ticks the head is waited for.
    pub fn patience_ticks(self) -> u32 {
        self.head_timeout.div_duration_f64(self.tick()) as u32
    }
}

/// Why the head was not joined.
pub(super) enum Failure {
    /// It may yet come.
    Absent(String),
    /// Trying again would not help.
    Refused(String),
}

impl From<Failure> for StartError {
    fn from((Failure::Absent(reason) | Failure::Refused(reason)): Failure) -> Self {
        reason.into()
    }
}

impl From<ConfigError> for Failure {
    fn from(cause: ConfigError) -> Self {
        Self::Refused(cause.into())
    }
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Self::Absent(format!("the connection to the head broke: {cause}"))
    }
}

pub(super) async fn write(stream: &mut Stream, greeting: &impl Serialize) -> io::Result<()> {
    let bytes = postcard::to_stdvec(greeting).map_err(io::Error::other)?;
    stream.write_all(&[&(bytes.len() as u32).to_be_bytes(), &bytes[..]].concat()).await?;
    stream.flush().await
}

pub(super) async fn read<T: DeserializeOwned>(stream: &mut Stream) -> io::Result<T> {
    let len_bytes = stream.read_u32().await?;
    if len_bytes > GREETING_LIMIT_BYTES {
        return Err(io::Error::other(format!("a greeting is over {GREETING_LIMIT_BYTES} bytes")));
    }
    let mut bytes = vec![0; len_bytes as usize];
    stream.read_exact(&mut bytes).await?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

pub(super) async fn introduce(stream: &mut Stream, hello: &Hello) -> Result<Welcome, Failure> {
    write(stream, hello).await?;
    match timeout(HANDSHAKE_TIMEOUT, read(stream)).await.map_err(io::Error::from)?? {
        Welcome::Later(reason) => Err(Failure::Absent(reason)),
        welcome => Ok(welcome),
    }
}

/// The error says how the two ends differ.
pub(super) async fn compare_versions(stream: &mut Stream) -> io::Result<Result<(), StartError>> {
    let release = env!("CARGO_PKG_VERSION");
    write(stream, &(VERSION, release)).await?;
    let (version, theirs): (u32, String) = read(stream).await?;
    Ok((version == VERSION).then_some(()).ok_or_else(|| {
        format!(
            "it speaks protocol version {version} (Stayput {}), and this speaks {VERSION} (Stayput \
             {release}); use one release everywhere",
            theirs.escape_debug()
        )
        .into()
    }))
}

/// Opens a connection to the first of the head's addresses that answers.
pub(super) async fn dial(
    config: &Config,
    secret: &Secret,
) -> Result<(Stream, SocketAddr), Failure> {
    let (socket, address) = connect(config, None).await?;
    Ok((greet(socket, address, secret).await?, address))
}

/// The first half of that. An address that is `known` is the only one tried.
pub(super) async fn connect(
    config: &Config,
    known: Option<SocketAddr>,
) -> Result<(TcpStream, SocketAddr), Failure> {
    let addresses = match known {
        Some(address) => vec![address],
        None => {
            let resolver = config.clone();
            let resolved = tokio::task::spawn_blocking(move || resolver.resolve_address()).await;
            resolved.map_err(io::Error::other)?.map_err(|cause| Failure::Absent(cause.into()))?
        }
    };
    let mut failure = "the head's name has no address".to_owned();
    for address in addresses {
        match timeout(HANDSHAKE_TIMEOUT, TcpStream::connect(address))
            .await
            .unwrap_or_else(|e| Err(e.into()))
            .inspect(stayput_gpu_objects::fork::withhold)
        {
            Ok(socket) => return Ok((socket, address)),
            Err(cause) => {
                failure = format!(
                    "no head answers at {address}: {cause}; start one with `stayput start --head`"
                );
            }
        }
    }
    Err(Failure::Absent(failure))
}

pub(super) async fn greet(
    socket: TcpStream,
    address: SocketAddr,
    secret: &Secret,
) -> Result<Stream, Failure> {
    let silent = |_| Failure::Absent(format!("{address} takes a connection, but says nothing"));
    timeout(HANDSHAKE_TIMEOUT, shake_hands(socket, address, secret)).await.map_err(silent)?
}

async fn shake_hands(
    socket: TcpStream,
    address: SocketAddr,
    secret: &Secret,
) -> Result<Stream, Failure> {
    socket.set_nodelay(true)?;
    let (_, client) = secret.tls(ALPN).map_err(io::Error::other)?;
    let name = ServerName::try_from(SERVER_NAME).map_err(io::Error::other)?;
    let connected = TlsConnector::from(Arc::new(client)).connect(name, socket).await;
    let mut stream = Stream::from(connected.map_err(|cause| {
        match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => Failure::Refused(format!(
                "the head at {address} has another secret; copy its secret file here"
            )),
            Some(_) => {
                Failure::Refused(format!("what listens at {address} is no Stayput head: {cause}"))
            }
            None => cause.into(),
        }
    })?);
    let compared = compare_versions(&mut stream).await?;
    compared.map_err(|how| {
        Failure::Refused(format!("the head at {address} cannot be joined: {how}"))
    })?;
    Ok(stream)
}

/// Whether the other end, or something on the way there, has closed the connection.
pub(super) fn is_closed(cause: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    matches!(cause.kind(), UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe)
}

/// Whether a frame was too large or malformed, so that another connection would not help.
pub(super) fn is_garbage(cause: &io::Error) -> bool {
    let is_of_tls = cause.get_ref().is_some_and(|inner| inner.is::<rustls::Error>());
    cause.kind() == io::ErrorKind::InvalidData && !is_of_tls
}

/// Carries frames both ways. It ends well when `outgoing` closes and is written, or the other end
/// closes in good order. After a frame for which `written` gives a time, it writes none until then.
pub(super) async fn carry<Out: Serialize, In: DeserializeOwned>(
    stream: impl AsyncRead + AsyncWrite,
    outgoing: &mut mpsc::UnboundedReceiver<Out>,
    written: impl Fn(&Out) -> Option<Instant>,
    heard: impl Fn(),
    mut received: impl FnMut(In),
) -> io::Result<()> {
    let garbage = |cause: String| io::Error::new(io::ErrorKind::InvalidData, cause);
    let (reader, writer) = tokio::io::split(stream);
    let (mut reader, mut writer) =
        (FramedRead::new(reader, codec()), FramedWrite::new(writer, codec()));
    let write = async {
        while let Some(frame) = outgoing.recv().await {
            let (bytes, pause) = (postcard::to_stdvec(&frame), written(&frame));
            let bytes = bytes.map_err(|cause| garbage(cause.to_string()))?;
            if bytes.len() > MESSAGE_LIMIT_BYTES {
                return Err(garbage(format!("a message is over {MESSAGE_LIMIT_BYTES} bytes")));
            }
            writer.feed(Bytes::from(bytes)).await?;
            if outgoing.is_empty() || pause.is_some() {
                SinkExt::<Bytes>::flush(&mut writer).await?;
            }
            OptionFuture::from(pause.map(sleep_until)).await;
        }
        SinkExt::<Bytes>::close(&mut writer).await?;
        // Closing the socket with unread bytes would discard what has just been written.
        tokio::time::sleep(LINGER).await;
        Ok(())
    };
    let read = async {
        loop {
            // A large frame may take longer than a silence does.
            let next = poll_fn(|context| {
                let before = reader.read_buffer().len();
                let polled = reader.poll_next_unpin(context);
                if polled.is_pending() && reader.read_buffer().len() != before {
                    heard();
                }
                polled
            });
            let Some(frame) = next.await.transpose()? else { return Ok(()) };
            received(postcard::from_bytes(&frame).map_err(|cause| garbage(cause.to_string()))?);
        }
    };
    // Unbiased, so that a flood in one direction cannot starve the other.
    let mut read = std::pin::pin!(read);
    tokio::select! {
        ended = &mut read => ended,
        ended = write => match ended {
            // What the other end said before it closed still counts.
            Err(cause) if is_closed(&cause) => read.await.and(Err(cause)),
            ended => ended,
        },
    }
}
