//! The link: ordered, exactly-once messages between authenticated processes.
//!
//! A [`Link`] makes byte pipes. A session above it numbers and acknowledges what is sent, so a pipe
//! can break and be replaced with nothing lost or repeated. A [`Mesh`] drives one session per peer.
//! Between processes of one host it takes a *shortcut* through shared memory instead of the link.

mod carry;
mod channels;
mod dial;
mod impairment;
mod liveness;
mod mesh;
#[doc(hidden)]
pub mod positions;
mod quic;
mod ring;
mod secret;
#[doc(hidden)]
pub mod session;
mod shortcut;
mod socket;
mod tls;
mod window;

use std::any::Any;
use std::io;
use std::net::SocketAddr;

use async_trait::async_trait;
pub use channels::Inbox;
use futures::future::LocalBoxFuture;
pub use impairment::Impairment;
pub use liveness::{Liveness, SILENT_TICKS, TICKS_PER_DETECTION};
pub use mesh::{Mail, Mesh, Poller, Urgency};
pub use quic::QuicLink;
pub use secret::{SERVER_NAME, Secret};
use serde::{Deserialize, Serialize};
pub use socket::watch_for_reading;
use stayput_gpu_objects::ProcessId;
use tokio::io::{AsyncRead, AsyncWrite};
pub use window::{OutOfStep, Position, Window};

/// A process, and how to reach it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    /// Its identity.
    pub id: ProcessId,
    /// What people call it: `driver`, or an actor's name.
    pub name: String,
    /// Where its link listens.
    pub address: SocketAddr,
}

/// Bytes that a link has put on, and taken off, the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// Sent, with all of the link's own overhead.
    pub sent_bytes: u64,
    /// Received, likewise.
    pub received_bytes: u64,
}

impl std::ops::Add for Traffic {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self {
            sent_bytes: self.sent_bytes + more.sent_bytes,
            received_bytes: self.received_bytes + more.received_bytes,
        }
    }
}

/// An authenticated two-way byte stream to one process.
pub struct Pipe {
    /// The incoming half.
    pub reader: Box<dyn AsyncRead + Unpin>,
    /// The outgoing half.
    pub writer: Box<dyn AsyncWrite + Unpin>,
    /// Dropping this closes the pipe.
    pub guard: Box<dyn Any>,
}

/// Makes pipes to the processes that share a cluster's secret.
#[async_trait(?Send)]
pub trait Link: Send + Sync + 'static {
    /// Where this end listens.
    fn address(&self) -> SocketAddr;

    /// Opens a pipe. Cancel safe.
    async fn connect(&self, address: SocketAddr) -> io::Result<Pipe>;

    /// Waits for a peer to knock, and returns its handshake. `None` once the link is closed.
    async fn accept(&self) -> Option<LocalBoxFuture<'static, io::Result<Pipe>>>;

    /// What this end has carried so far.
    fn traffic(&self) -> Traffic;
}
