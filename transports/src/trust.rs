//! The rule for libraries whose traffic is neither encrypted nor authenticated, NIXL and NCCL among
//! them: between hosts they run only on a network that the user has named, or when asked for by name.

use crate::{Setup, TransportError};

/// How the user gives their word.
pub const TRUST_REMEDY: &str = "if you trust the network with plaintext, add `--net-devices all` to \
    `stayput run`, or set STAYPUT_NET_DEVICES=all";

/// What a user is told when the libraries in `faster` wait for that.
pub fn trust_advice(faster: &str) -> String {
    format!("between hosts {faster} would be faster than stream; {TRUST_REMEDY}")
}

/// What keeps a transport that opens a door from starting unless the user wants it.
#[derive(Clone, Copy)]
pub(crate) struct Guard {
    /// Whether it may be the automatic choice. This may block, and opens nothing.
    pub allows_unasked: fn(&Setup) -> Result<(), Withheld>,
    /// Whether it could start. This may block, and opens nothing.
    pub check: fn(&Setup) -> Result<(), TransportError>,
}

/// Why a library is not the automatic choice.
#[derive(Debug, PartialEq)]
pub(crate) enum Withheld {
    /// It would not work, or not be faster, for this reason.
    Useless(TransportError),
    /// This would be faster, but the user has named no network.
    Untrusted(String),
}

impl Withheld {
    pub fn reason(&self) -> String {
        match self {
            Self::Useless(reason) => reason.to_string(),
            Self::Untrusted(what) => trust_advice(what),
        }
    }

    /// What the job's user should hear, once.
    pub fn advice(&self) -> Option<String> {
        matches!(self, Self::Untrusted(_)).then(|| self.reason())
    }
}

/// What the user has said about such libraries in one process.
#[derive(Clone, Debug, Default)]
pub struct Consent {
    /// Whether `net_devices` is set.
    pub(crate) is_network_named: bool,
    /// The transport that all its fetches must use.
    pub(crate) transport: Option<String>,
}
