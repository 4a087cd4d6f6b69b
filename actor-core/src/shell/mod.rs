//! The system lane: all the I/O, threads and timers around the machines in [`proto`](crate::proto).
//!
//! User code never runs in it, and nothing in it waits, so a process serves and frees its objects
//! whatever its actors are doing. `turns/` says which threads run it. It reaches the world only
//! through the traits in `io.rs`, and actors only through those in `hosting.rs`.

mod alike;
pub mod ask;
pub mod blocked;
pub mod calls;
pub mod circles;
pub mod command;
mod control;
mod copy_search;
mod exchange;
pub mod fetch;
pub mod groups;
pub mod hosting;
pub mod io;
pub mod journal;
pub mod needs;
mod producer;
pub mod proxy_call;
pub mod query;
mod relays;
mod residents;
pub mod room;
pub mod runtime;
pub mod service;
pub mod slot;
pub mod spill;
pub mod stack;
pub mod start;
pub mod streams;
pub mod supervision;
pub mod system;
pub mod traps;
pub mod turns;
