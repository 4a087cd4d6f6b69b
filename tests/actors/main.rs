//! Actors as a user meets them, each in a process of its own.
//!
//! What needs a whole program as the driver is tested in `tests/programs`.

#[path = "../support/mod.rs"]
mod support;

mod background;
mod batches;
mod blocking;
mod builds;
mod cast;
mod deadlock;
mod death;
mod errors;
mod handles;
mod harness;
mod interfaces;
mod lanes;
mod mailbox;
mod methods;
mod names;
mod order;
mod packed;
mod payloads;
mod placement;
mod pools;
mod pressure;
mod spawning;
mod tasks;
mod traces;
mod traits;
mod waiting;
mod waking;
