//! The cluster secret, and the mutual TLS that follows from it.
//!
//! Every process derives the same key from the secret and trusts that key alone, so holding the
//! secret is what makes a process a member. The certificate never expires, so clocks do not matter.

use std::fmt;
use std::sync::Arc;

use quinn::rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};
use quinn::rustls::server::WebPkiClientVerifier;
use quinn::rustls::{self, CipherSuite, ClientConfig, RootCertStore, ServerConfig};
use ring::hmac;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{BoxError, random_bytes};

/// The name in every member's certificate.
pub const SERVER_NAME: &str = "stayput";

/// PKCS#8 for an Ed25519 key, up to its 32-byte seed (RFC 8410).
const ED25519_PKCS8_PREFIX: [u8; 16] = [
    0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20,
];

/// What the processes of one cluster share. It never appears in arguments, variables or logs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret([u8; 32]);

impl Secret {
    /// The secret of a new cluster.
    pub fn random() -> Self {
        Self(random_bytes())
    }

    /// The secret that a text stands for.
    pub fn from_text(text: &[u8]) -> Self {
        let digest = ring::digest::digest(&ring::digest::SHA256, text);
        Self(digest.as_ref().try_into().expect("it has 32 bytes"))
    }

    /// A password for one `purpose`. It tells nothing of the secret, and makes no one a member.
    pub fn token(&self, purpose: &str) -> String {
        format!("{:032x}", self.number(purpose))
    }

    /// The [`token`](Self::token) as a number.
    pub(crate) fn number(&self, purpose: &str) -> u128 {
        let message = format!("stayput token for {purpose}");
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), message.as_bytes());
        u128::from_be_bytes(*tag.as_ref().first_chunk().expect("a tag is longer"))
    }

    /// Both ends' settings for TLS between members that name the same `protocol`.
    pub fn tls(&self, protocol: &[u8]) -> Result<(ServerConfig, ClientConfig), BoxError> {
        let seed = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), b"stayput link key");
        let key = PrivatePkcs8KeyDer::from([&ED25519_PKCS8_PREFIX, seed.as_ref()].concat());
        let pair = rcgen::KeyPair::from_pkcs8_der_and_sign_algo(&key, &rcgen::PKCS_ED25519)?;
        let certificate =
            rcgen::CertificateParams::new([SERVER_NAME.to_owned()])?.self_signed(&pair)?;
        let chain = vec![certificate.der().clone()];
        let key = PrivateKeyDer::from(key);

        let mut roots = RootCertStore::empty();
        roots.add(certificate.der().clone())?;
        let roots = Arc::new(roots);
        // ring lacks post-quantum key exchange, but builds in seconds with only a C compiler.
        #[allow(deprecated)]
        let mut provider = rustls::crypto::ring::default_provider();
        // The fastest suite goes first.
        provider
            .cipher_suites
            .sort_by_key(|it| it.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        let provider = Arc::new(provider);
        let versions = [&rustls::version::TLS13];

        let members =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)?
            .with_client_cert_verifier(members)
            .with_single_cert(chain.clone(), key.clone_key())?;
        server.alpn_protocols = vec![protocol.to_vec()];
        server.send_tls13_tickets = 0;

        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        client.alpn_protocols = vec![protocol.to_vec()];
        Ok((server, client))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
