//! The link's TLS settings, made when the first QUIC handshake needs them.
//!
//! Deriving the key and signing its certificate is the largest piece of computing in a process's
//! start, and a process whose peers are all on its host never shakes hands.

use std::sync::{Arc, OnceLock};

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::crypto::{ClientConfig, Keys, ServerConfig, Session, UnsupportedVersion};
use quinn::{ConnectError, ConnectionId};
use quinn_proto::transport_parameters::TransportParameters;

use super::Secret;

/// The protocol version. TLS refuses a peer that names another.
const PROTOCOL: &[u8] = b"stayput/1";

const SOUND: &str = "any secret is a key, and the settings are otherwise fixed";

struct Ends {
    server: Arc<QuicServerConfig>,
    client: Arc<QuicClientConfig>,
}

/// Both ends' settings.
pub(super) struct LazyTls {
    secret: Secret,
    ends: OnceLock<Ends>,
}

impl LazyTls {
    pub fn new(secret: Secret) -> Self {
        Self { secret, ends: OnceLock::new() }
    }

    fn ends(&self) -> &Ends {
        self.ends.get_or_init(|| {
            let (server, client) = self.secret.tls(PROTOCOL).expect(SOUND);
            Ends {
                server: Arc::new(server.try_into().expect(SOUND)),
                client: Arc::new(client.try_into().expect(SOUND)),
            }
        })
    }
}

impl ClientConfig for LazyTls {
    fn start_session(
        self: Arc<Self>,
        version: u32,
        server_name: &str,
        params: &TransportParameters,
    ) -> Result<Box<dyn Session>, ConnectError> {
        self.ends().client.clone().start_session(version, server_name, params)
    }
}

impl ServerConfig for LazyTls {
    fn initial_keys(&self, version: u32, id: &ConnectionId) -> Result<Keys, UnsupportedVersion> {
        self.ends().server.initial_keys(version, id)
    }

    fn retry_tag(&self, version: u32, id: &ConnectionId, packet: &[u8]) -> [u8; 16] {
        self.ends().server.retry_tag(version, id, packet)
    }

    fn start_session(
        self: Arc<Self>,
        version: u32,
        params: &TransportParameters,
    ) -> Box<dyn Session> {
        self.ends().server.clone().start_session(version, params)
    }
}
