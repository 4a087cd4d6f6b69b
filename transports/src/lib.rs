//! The link that carries messages between processes, and the transports that carry tensors.
//!
//! This crate knows nothing of actors. Programs use it through `stayput`; what that crate does not
//! re-export is internal and may change in any release.

mod blocking;
mod cuda_ipc;
mod descriptors;
mod door;
mod error;
pub mod group;
pub mod link;
mod network;
mod nixl;
mod password;
mod pick;
mod presence;
mod set;
mod shm;
mod stream;
mod transport;
mod trust;

pub use blocking::block_on;
pub use descriptors::{receive_file, send_file};
pub use door::{Door, Place};
pub use error::TransportError;
pub use network::{NetDevices, Network};
#[cfg(feature = "nixl")]
pub use nixl::NixlCounts;
pub use nixl::{NixlStatus, nixl_status};
pub use password::set_memory_domain;
pub use pick::{Candidate, Pick, Trial, pick};
pub use presence::Presence;
pub use set::{Instance, Moved, Path, PathChoice, TransportSet};
pub use transport::{
    Mapper, Remote, STAYPUT_TRANSPORTS, Setup, Transfer, TransferId, Transport, TransportSpec,
};
pub use trust::{Consent, TRUST_REMEDY, trust_advice};
