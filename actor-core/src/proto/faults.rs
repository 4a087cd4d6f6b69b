//! The steps of the protocol at which a test can put a fault.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A step of the object protocol at which a fault can be [injected](crate::chaos::Process::fail_at).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Point {
    /// A call has reached its actor's process.
    Call,
    /// Its method has returned, and nobody has been told.
    Publish,
    /// Refs are about to be sent.
    Lend,
    /// Refs have arrived, and their keepers have not been told.
    Adopt,
    /// A keeper is about to record a new holder.
    Acquire,
    /// A keeper is about to lease an object to a consumer.
    Lease,
    /// It is about to describe a transfer.
    Describe,
    /// It has answered, and the consumer has yet to get the bytes.
    Serve,
    /// A consumer is about to map or receive the bytes.
    Receive,
    /// It has them, and has yet to check that they count.
    Land,
    /// A keeper is about to end a lease.
    Close,
    /// It is about to take a holder off an object.
    Release,
    /// It is about to free an object.
    Free,
}

impl Point {
    /// Every point, in the order in which an object passes them.
    pub const ALL: &[Self] = &[
        Self::Call,
        Self::Publish,
        Self::Lend,
        Self::Adopt,
        Self::Acquire,
        Self::Lease,
        Self::Describe,
        Self::Serve,
        Self::Receive,
        Self::Land,
        Self::Close,
        Self::Release,
        Self::Free,
    ];
}

/// What happens at a [`Point`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Effect {
    /// The process gets SIGKILL.
    Crash,
    /// The thread that takes the step stands still for this long.
    Stall(Duration),
    /// The transfer fails. It is for `Describe`, `Receive` and `Land`.
    Error,
}
