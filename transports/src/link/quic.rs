//! The QUIC link: one endpoint for the process, and one stream on each connection.
//!
//! There are no keep-alives and no idle timeout, so an idle cluster sends nothing. Deaths are
//! reported by the node agent, not guessed from silence.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use quinn::{
    AckFrequencyConfig, AsyncUdpSocket, ClientConfig, Connection, ConnectionError, Endpoint,
    EndpointConfig, RecvStream, SendStream, ServerConfig, TokioRuntime, TransportConfig,
};
use rustc_hash::FxHashMap;

use super::secret::SERVER_NAME;
use super::socket::Socket;
use super::tls::LazyTls;
use super::{Link, Pipe, Secret, Traffic};
use crate::Network;
use crate::door::Refusals;

/// How many packets may wait for an acknowledgement to ride on an answer. QUIC's default of one
/// costs a packet, and a wake-up of the peer, in the middle of most exchanges.
const UNACKED_PACKETS: u32 = 8;

/// A QUIC endpoint with mutual TLS.
pub struct QuicLink {
    endpoint: Endpoint,
    address: SocketAddr,
    meter: Arc<Mutex<Meter>>,
}

#[derive(Default)]
struct Meter {
    open: FxHashMap<usize, Connection>,
    closed: Traffic,
}

fn add(traffic: Traffic, connection: &Connection) -> Traffic {
    let stats = connection.stats();
    traffic + Traffic { sent_bytes: stats.udp_tx.bytes, received_bytes: stats.udp_rx.bytes }
}

struct Guard {
    meter: Arc<Mutex<Meter>>,
    connection: Connection,
}

impl Drop for Guard {
    fn drop(&mut self) {
        let mut meter = self.meter.lock();
        meter.open.remove(&self.connection.stable_id());
        meter.closed = add(meter.closed, &self.connection);
        self.connection.close(0u32.into(), b"");
    }
}

fn pipe(
    meter: Arc<Mutex<Meter>>,
    connection: Connection,
    streams: (SendStream, RecvStream),
) -> Pipe {
    meter.lock().open.insert(connection.stable_id(), connection.clone());
    let guard = Box::new(Guard { meter, connection });
    Pipe { writer: Box::new(streams.0), reader: Box::new(streams.1), guard }
}

/// Only TLS refuses a stranger. A member that gives up on a handshake, or dies in it, is not logged.
fn log_if_refused(from: SocketAddr, cause: &ConnectionError) {
    static REFUSALS: Refusals = Refusals::new("a link");
    /// The codes that stand for TLS alerts (RFC 9001, section 4.8).
    const ALERTS: std::ops::Range<u64> = 0x100..0x200;
    let code = match cause {
        ConnectionError::TransportError(error) => error.code,
        ConnectionError::ConnectionClosed(close) => close.error_code,
        _ => return,
    };
    if ALERTS.contains(&code.into()) {
        REFUSALS.log(from, cause);
    }
}

impl QuicLink {
    /// Listens on a free port. It must be called inside a tokio runtime.
    pub fn bind(network: &Network, secret: &Secret) -> io::Result<Self> {
        let tls = Arc::new(LazyTls::new(secret.clone()));
        let mut acks = AckFrequencyConfig::default();
        acks.ack_eliciting_threshold(UNACKED_PACKETS.into());
        let mut transport = TransportConfig::default();
        transport
            .ack_frequency_config(Some(acks))
            .max_idle_timeout(None)
            .initial_rtt(Duration::from_millis(10))
            .max_concurrent_bidi_streams(1u32.into())
            .max_concurrent_uni_streams(0u32.into())
            .datagram_receive_buffer_size(None);
        let transport = Arc::new(transport);
        let mut server = ServerConfig::with_crypto(tls.clone());
        server.transport_config(transport.clone());
        let mut client = ClientConfig::new(tls);
        client.transport_config(transport);

        let socket = Arc::new(network.bind(Socket::bind)?);
        let address = network.advertise(socket.local_addr()?);
        let mut endpoint = Endpoint::new_with_abstract_socket(
            EndpointConfig::default(),
            Some(server),
            socket,
            Arc::new(TokioRuntime),
        )?;
        endpoint.set_default_client_config(client);
        Ok(Self { endpoint, address, meter: Arc::default() })
    }
}

#[async_trait(?Send)]
impl Link for QuicLink {
    fn address(&self) -> SocketAddr {
        self.address
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<Pipe> {
        let connection =
            self.endpoint.connect(address, SERVER_NAME).map_err(io::Error::other)?.await?;
        let streams = connection.open_bi().await?;
        Ok(pipe(self.meter.clone(), connection, streams))
    }

    async fn accept(&self) -> Option<LocalBoxFuture<'static, io::Result<Pipe>>> {
        let incoming = self.endpoint.accept().await?;
        let meter = self.meter.clone();
        Some(Box::pin(async move {
            let from = incoming.remote_address();
            let connection = incoming.await.inspect_err(|cause| log_if_refused(from, cause))?;
            let streams = connection.accept_bi().await?;
            Ok(pipe(meter, connection, streams))
        }))
    }

    fn traffic(&self) -> Traffic {
        let meter = self.meter.lock();
        meter.open.values().fold(meter.closed, add)
    }
}
