//! The protocol between processes, as state machines with no I/O, no clock and no threads.
//!
//! Each owns its state, lists its invariants, takes events through `handle_*`, and says what must be
//! done through `poll_action`. They deal in ids. Where one keeps something of the shell's, such as a
//! waker, that is a type parameter which it only hands back.

pub mod actors;
pub mod bookings;
pub mod broadcast;
pub mod calls;
pub mod error;
pub mod faults;
pub mod following;
pub mod incarnation;
pub mod inspection;
pub mod leases;
pub mod message;
pub mod objects;
pub mod outbox;
pub mod peers;
pub mod request;
pub mod retries;
mod silence;
pub mod spec;
pub mod timers;
