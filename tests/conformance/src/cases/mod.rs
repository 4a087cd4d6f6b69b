//! The cases. Each is listed by name in [`transport_suite!`](crate::transport_suite).

#![allow(missing_docs, reason = "a case is named for what it proves")]

mod bytes;
mod deaths;
mod overlap;
mod points;

pub use bytes::*;
pub use deaths::*;
pub use overlap::*;
pub use points::*;

/// More than a socket buffers, so that a sender must wait for its receiver.
const LARGE_BYTES: usize = 24 << 20;
