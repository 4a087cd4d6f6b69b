//! How the kernel tells a keeper that a process which may map its memory has ended.
//!
//! Before it maps anything a process listens on a Unix socket, whose name every member can work
//! out, and never accepts. A connection to it succeeds even while the process is frozen, and closes
//! when the process ends. Only processes that could share memory reach each other's sockets, so a
//! process that refuses a connection has no view of this host's memory.
//!
//! A forked child that inherits a view inherits the socket too, and so counts as its parent.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use stayput_gpu_objects::ProcessId;
use stayput_gpu_objects::fork::{withhold, withhold_unless_viewing};
use tokio::io::AsyncReadExt;

use crate::link::Secret;
use crate::password::abstract_name;

/// How long to wait when no connection can be made, for lack of descriptors or of room in its queue.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// The sign that one process may have views of memory on this host.
pub struct Presence(String);

impl Presence {
    pub(crate) fn of(secret: &Secret, process: ProcessId) -> Self {
        Self(abstract_name(secret.number(&format!("the presence of {process}"))))
    }

    /// It shows for as long as the socket is kept.
    pub(crate) fn show(&self) -> io::Result<UnixListener> {
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(&self.0)?)
            .inspect(withhold_unless_viewing)
    }

    /// `None` if the process is not there.
    fn knock(&self) -> Option<io::Result<UnixStream>> {
        let connect = || {
            let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
            let socket =
                rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
            withhold(&socket);
            rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(self.0.as_bytes())?)?;
            io::Result::Ok(socket.into())
        };
        match connect() {
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => None,
            other => Some(other),
        }
    }

    /// Whether the process is known to have no view. It never waits.
    pub fn has_ended(&self) -> bool {
        self.knock().is_none()
    }

    /// Waits until that is so. Cancel safe.
    pub async fn ended(&self) {
        while let Some(socket) = self.knock() {
            match socket.and_then(tokio::net::UnixStream::from_std) {
                Ok(mut socket) => drop(socket.read_u8().await),
                Err(_) => tokio::time::sleep(RETRY_DELAY).await,
            }
        }
    }
}
