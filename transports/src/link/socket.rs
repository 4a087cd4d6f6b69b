//! The UDP socket under the QUIC endpoint.
//!
//! quinn's own also asks the kernel to report when the socket is writable, which wakes the sender
//! again for every packet that its peer reads. This one is watched for reading alone.

use std::io::{self, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use quinn::udp::{RecvMeta, Transmit, UdpSocketState};
use quinn::{AsyncUdpSocket, UdpPoller};
use stayput_gpu_objects::fork::withhold;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Room for bursts to and from many peers at once. The kernel may grant less.
const BUFFER_BYTES: usize = 4 << 20;

/// Has tokio report when a descriptor is readable, and nothing else.
#[allow(unsafe_code)]
pub fn watch_for_reading<S: AsRawFd + Into<OwnedFd>>(socket: S) -> io::Result<AsyncFd<S>> {
    // SAFETY: the socket owns its descriptor, and is neither replaced nor closed while watched.
    Ok(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?)
}

#[derive(Debug)]
pub(super) struct Socket {
    socket: AsyncFd<UdpSocket>,
    state: UdpSocketState,
}

impl Socket {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = UdpSocket::bind(address).inspect(withhold)?;
        rustix::net::sockopt::set_socket_recv_buffer_size(&socket, BUFFER_BYTES)?;
        rustix::net::sockopt::set_socket_send_buffer_size(&socket, BUFFER_BYTES)?;
        let state = UdpSocketState::new((&socket).into())?;
        Ok(Self { socket: watch_for_reading(socket)?, state })
    }
}

#[derive(Debug)]
struct AlwaysWritable;

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    /// A packet that finds the buffer full is lost, as at any full queue, and QUIC sends it again.
    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        match self.state.send(self.socket.get_ref().into(), transmit) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            sent => sent,
        }
    }

    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut readable = ready!(self.socket.poll_read_ready(cx))?;
            if let Ok(Ok(count)) =
                readable.try_io(|socket| self.state.recv(socket.get_ref().into(), buffers, meta))
            {
                // A short batch has emptied the queue, so there is no need to ask again.
                if count < buffers.len() {
                    readable.clear_ready();
                }
                return Poll::Ready(Ok(count));
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.get_ref().local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.state.max_gso_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.state.gro_segments()
    }

    fn may_fragment(&self) -> bool {
        self.state.may_fragment()
    }
}
