//! How the two ends of a Unix socket prove to each other that they are cluster members.
//!
//! A listener's password either travels over the link or follows from the cluster's secret.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::fork::withhold;
use stayput_gpu_objects::{ProcessId, random_bytes};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::link::Secret;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Password {
    challenge: u128,
    answer: u128,
}

fn check(given: u128, expected: u128) -> io::Result<()> {
    if given == expected {
        Ok(())
    } else {
        Err(io::Error::other("the other end is not a cluster member"))
    }
}

impl Password {
    pub fn random() -> Self {
        Self {
            challenge: u128::from_le_bytes(random_bytes()),
            answer: u128::from_le_bytes(random_bytes()),
        }
    }

    /// The dialler's half.
    pub async fn give(self, socket: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
        socket.write_u128(self.challenge).await?;
        check(socket.read_u128().await?, self.answer)
    }

    /// The listener's half.
    pub async fn admit(self, socket: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
        check(socket.read_u128().await?, self.challenge)?;
        socket.write_u128(self.answer).await
    }
}

static MEMORY_DOMAIN: OnceLock<u64> = OnceLock::new();

/// Makes this process's Unix sockets reach only those of processes with the same `name`, so that
/// it shares memory with no others. Only a call before the first socket counts.
pub fn set_memory_domain(name: &str) {
    let digest = ring::digest::digest(&ring::digest::SHA256, name.as_bytes());
    let first = digest.as_ref().first_chunk().expect("a digest is longer");
    MEMORY_DOMAIN.get_or_init(|| u64::from_le_bytes(*first));
}

/// How to reach a Unix socket, and get in.
///
/// The socket has an abstract name, so there is no file to leave behind. That it can be reached at
/// all is the proof that two processes share a host; host names prove nothing.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct LocalContact {
    name: u128,
    pub password: Password,
}

impl LocalContact {
    pub fn listen() -> io::Result<(Self, UnixListener)> {
        let contact =
            Self { name: u128::from_le_bytes(random_bytes()), password: Password::random() };
        Ok((contact, contact.bind()?))
    }

    /// That of a process's shortcut, which every member can work out and no one else can guess.
    pub fn of(secret: &Secret, process: ProcessId) -> Self {
        let [name, challenge, answer] = ["name", "challenge", "answer"]
            .map(|part| secret.number(&format!("the {part} of the shortcut to {process}")));
        Self { name, password: Password { challenge, answer } }
    }

    pub fn bind(self) -> io::Result<UnixListener> {
        UnixListener::bind(self.path()).inspect(withhold)
    }

    pub async fn connect(self) -> io::Result<UnixStream> {
        let mut socket = UnixStream::connect(self.path()).await.inspect(withhold)?;
        self.password.give(&mut socket).await?;
        Ok(socket)
    }

    fn path(self) -> String {
        format!("\0{}", abstract_name(self.name))
    }
}

pub(crate) fn abstract_name(name: u128) -> String {
    format!("stayput-{:x}-{name:032x}", MEMORY_DOMAIN.get_or_init(|| 0))
}

/// Shows whether another process shares this host: only then can it find the mark's socket.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct HostMark(u128);

impl HostMark {
    /// The mark can be found while its socket is kept. Nothing is ever read from that.
    pub fn place() -> io::Result<(Self, UnixDatagram)> {
        let mark = Self(u128::from_le_bytes(random_bytes()));
        Ok((mark, UnixDatagram::bind_addr(&mark.address()?).inspect(withhold)?))
    }

    pub fn is_here(self) -> bool {
        let find = || UnixDatagram::unbound()?.connect_addr(&self.address()?);
        find().is_ok()
    }

    fn address(self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(abstract_name(self.0))
    }
}
