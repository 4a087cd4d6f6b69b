//! A whole cluster in one thread, on a clock and a network that a seed decides.
//!
//! The state machines are the product's own: the head with its placer, restarts, liveness and
//! records; each member's tether; and in each process the ledger, the link's sessions, the watch on
//! silent peers, the order of device operations and the course of retried calls. What stands around
//! them here is a model of their tokio shells.

mod calls;
mod collectives;
mod faults;
mod head;
mod links;
mod members;
mod objects;
mod processes;
mod promises;
mod schedule;
mod world;

// These machines are private to their crates, so their files are compiled here too.
#[path = "../../../actor-core/src/supervision/course.rs"]
#[allow(dead_code, reason = "its shell uses more of it")]
mod course;
#[path = "../../../actor-core/src/system/hearing.rs"]
#[allow(dead_code, reason = "its shell uses more of it")]
mod hearing;
#[path = "../../../transports/src/group/order.rs"]
#[allow(dead_code, reason = "its shell uses more of it")]
mod order;
#[path = "../../../transports/src/link/session.rs"]
#[allow(dead_code, reason = "its shell uses more of it")]
mod session;

pub use promises::{Broken, Promise};
pub use world::{Outcome, Simulation, Tally};
