//! A whole cluster in one thread, on a clock and a network that a seed decides.
//!
//! Each process runs the product's own system lane, with its fetches, proxy calls and followers, over the
//! link's real sessions. So does the head, with each member's end of its membership. The simulator
//! brings only what they get from outside: sockets, threads, the clock, the disk, two transports, and
//! a program with its actors.

mod actor;
mod collectives;
mod faults;
mod head;
mod kernel;
mod links;
mod members;
mod memory;
mod processes;
mod program;
mod promises;
mod schedule;
mod tally;
mod trace;
mod values;
pub mod weights;
mod world;

pub use promises::{Broken, Promise};
pub use tally::Tally;
pub use world::{Outcome, Simulation};
