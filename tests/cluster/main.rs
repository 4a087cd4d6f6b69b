//! Clusters of real `stayput` processes, and the commands that work on them.

#![cfg(feature = "cli")]

#[macro_use]
mod harness;
#[path = "../support/mod.rs"]
mod support;

mod browser;
mod causes;
mod dashboard;
mod departures;
mod growth;
mod hangs;
mod head;
mod hooks;
mod hosts;
mod inside;
mod jobs;
mod launchers;
mod listings;
mod machines;
mod nccl;
mod operating;
mod outages;
mod output;
mod paths;
mod preemption;
mod proxy;
mod pruning;
mod returns;
mod settings;
mod silence;
mod starting;
mod storing;
mod submitting;
mod subprocesses;
mod tally;
mod trust;
mod upgrading;
mod views;
