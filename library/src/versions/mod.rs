//! Weights that are published under a name, version after version. Only what has changed moves.
//!
//! A [`Publisher`] publishes any serde value, and a [`ShardPublisher`] one rank's pieces of a model.
//! A [`Replica`] takes each version into buffers of its own, under any layout, all or nothing. A
//! [`Reader`] takes a publisher's value as it is.

mod error;
mod follower;
mod link;
mod protocol;
mod publisher;
mod reader;
mod registry;
mod replica;
mod store;
mod taking;

pub use error::VersionError;
pub use publisher::{Publisher, ShardPublisher};
pub use reader::{Reader, Version, layout};
pub use replica::{BuffersMut, Replica, Weights};

pub use crate::agreement::VersionId;
