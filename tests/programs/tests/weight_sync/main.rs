//! The `weight_sync` example, run as a user runs it.

mod bad_input;
mod delivery;
mod example;
mod hub;
