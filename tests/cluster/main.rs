//! Clusters of real `stayput` processes, and the commands that work on them.

#![cfg(feature = "cli")]

#[macro_use]
mod harness;
#[path = "../support/mod.rs"]
mod support;

mod causes;
mod dashboard;
mod departures;
mod growth;
mod head;
mod hooks;
mod hosts;
mod inside;
mod jobs;
mod launchers;
mod listings;
mod machines;
mod nccl;
mod outages;
mod output;
mod preemption;
mod proxy;
mod pruning;
mod returns;
mod settings;
mod silence;
mod starting;
mod storing;
mod subprocesses;
mod tally;
mod trust;
mod upgrading;
mod views;
