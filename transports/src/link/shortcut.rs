//! A pipe between two processes of one host: frames pass through a [`Ring`], with no system call.
//!
//! A Unix socket proves that the two share a host, hands the ring over, and is then its *bell*: a
//! byte wakes an end that has asked for that, and its closing ends the pipe.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use rustix::net::SendFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::Traffic;
use super::ring::Ring;
use super::session::{HEADER_BYTES, Header};
use super::socket::watch_for_reading;
use crate::{receive_file, send_file};

/// The most memory that is kept for incoming frames once a large one has passed.
const KEPT_BYTES: usize = 128 << 10;

#[derive(Clone)]
pub(super) struct Bell(Arc<AsyncFd<UnixStream>>);

impl Bell {
    /// If this fails the socket is full of earlier rings, or closed.
    fn ring(&self) {
        let _ = rustix::net::send(self.0.get_ref(), &[0], SendFlags::NOSIGNAL);
    }

    /// Waits for the other end to ring. False once the pipe has closed. Cancel safe.
    pub async fn heard(&self) -> bool {
        let mut rings = [0; 256];
        while let Ok(mut readable) = self.0.readable().await {
            let Ok(read) = readable.try_io(|socket| socket.get_ref().read(&mut rings)) else {
                continue;
            };
            let count = read.unwrap_or(0);
            // A short read has emptied the socket, so there is no need to ask again.
            if count < rings.len() {
                readable.clear_ready();
            }
            return count > 0;
        }
        false
    }
}

pub(super) struct Shortcut {
    pub ring: Ring,
    pub bell: Bell,
    /// The start of a frame that has not all come.
    incoming: Vec<u8>,
    /// The rest of a frame for which there was no room.
    outgoing: Bytes,
    is_broken: bool,
    /// Whether the other end has written, and so is known to have the ring.
    is_answered: bool,
}

impl Shortcut {
    /// The dialler's end, on an authenticated socket.
    pub async fn offer(socket: tokio::net::UnixStream) -> io::Result<Self> {
        let (ring, file) = Ring::create()?;
        socket.async_io(Interest::WRITABLE, || send_file(socket.as_fd(), file.as_fd())).await?;
        Self::new(ring, socket)
    }

    /// The listener's.
    pub async fn take(socket: tokio::net::UnixStream) -> io::Result<Self> {
        let file = socket.async_io(Interest::READABLE, || receive_file(socket.as_fd())).await?;
        Self::new(Ring::open(&file)?, socket)
    }

    fn new(ring: Ring, socket: tokio::net::UnixStream) -> io::Result<Self> {
        let bell = Bell(Arc::new(watch_for_reading(socket.into_std()?)?));
        let (incoming, outgoing) = Default::default();
        Ok(Self { ring, bell, incoming, outgoing, is_broken: false, is_answered: false })
    }

    /// Writes the frames that `next` gives, until there is no room. The bell rings when there is.
    pub fn write(&mut self, mut next: impl FnMut() -> Option<Bytes>) -> Traffic {
        let mut sent_bytes = 0;
        while !self.is_broken {
            if self.outgoing.is_empty() {
                let Some(frame) = next() else { break };
                self.outgoing = frame;
            }
            match self.ring.write(&self.outgoing) {
                Ok(len_bytes) if len_bytes == self.outgoing.len() => {
                    sent_bytes += len_bytes;
                    self.outgoing = Bytes::new();
                }
                Ok(len_bytes) => {
                    sent_bytes += len_bytes;
                    self.outgoing.advance(len_bytes);
                    break;
                }
                Err(_) => self.break_off(),
            }
        }
        if sent_bytes > 0 && self.ring.must_signal_write() {
            self.bell.ring();
        }
        Traffic { sent_bytes: sent_bytes as u64, received_bytes: 0 }
    }

    /// Whether some of a frame waits for room.
    pub fn is_behind(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// Whether the other end can read all that it has been given, whatever becomes of this one.
    pub fn has_delivered(&self) -> bool {
        self.is_answered && !self.is_broken && !self.is_behind()
    }

    /// Gives each frame that has all come to `take`. An error costs the pipe.
    pub fn read(&mut self, take: impl FnMut(Header, &[u8]) -> io::Result<()>) -> Traffic {
        let received_bytes = self.try_to_read(take).unwrap_or_else(|_| {
            self.break_off();
            0
        });
        Traffic { sent_bytes: 0, received_bytes: received_bytes as u64 }
    }

    fn try_to_read(
        &mut self,
        mut take: impl FnMut(Header, &[u8]) -> io::Result<()>,
    ) -> io::Result<usize> {
        let len_bytes = if self.is_broken { 0 } else { self.ring.read(&mut self.incoming)? };
        if len_bytes == 0 {
            return Ok(0);
        }
        self.is_answered = true;
        if self.ring.must_signal_read() {
            self.bell.ring();
        }
        let mut rest = &self.incoming[..];
        while let Some((header, after)) = rest.split_first_chunk::<HEADER_BYTES>() {
            let header = Header::parse(*header)?;
            let Some((payload, after)) = after.split_at_checked(header.len_bytes) else { break };
            take(header, payload)?;
            rest = after;
        }
        let taken_bytes = self.incoming.len() - rest.len();
        if taken_bytes > 0 {
            self.incoming.drain(..taken_bytes);
            self.incoming.shrink_to(KEPT_BYTES);
        }
        Ok(len_bytes)
    }

    /// Both ends then hear the bell close.
    fn break_off(&mut self) {
        self.is_broken = true;
        let _ = self.bell.0.get_ref().shutdown(Shutdown::Both);
    }
}
