//! The benchmark workloads with no runtime: the floor that this machine sets.
//!
//! `stayput-limit WORKLOAD...` prints one JSON line for each workload that has
//! such a floor and skips the others. Every other process of a workload is
//! this same program, started in a [`Role`].
//!
//! With `--nixl` first, which takes the `nixl` feature, the hand-offs go by a
//! bare NIXL read. With `--relayed`, a call passes through two threads at each end.

mod calls;
mod collectives;
mod crossnode;
mod handoff;
mod launch;
mod measure;
mod memory;
#[cfg(feature = "nixl")]
mod nixl;
mod process;
mod weight_sync;

use anyhow::{Context, Result, bail};

use crate::measure::Figure;
use crate::process::Role;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    if let Some((role, files)) = process::assume_role(&args)? {
        return play(role, files).with_context(|| format!("in the {role:?} process"));
    }
    let (system, run, workloads): (_, fn(&str) -> _, _) = match &args[..] {
        [] => bail!("usage: stayput-limit [--nixl | --relayed] WORKLOAD..."),
        #[cfg(feature = "nixl")]
        [flag, workloads @ ..] if flag == "--nixl" => ("limit-nixl", nixl::run, workloads),
        [flag, workloads @ ..] if flag == "--relayed" => ("limit-relayed", relayed, workloads),
        [flag, ..] if flag.starts_with('-') => bail!("this build has no option {flag}"),
        workloads => ("limit", run, workloads),
    };
    for workload in workloads {
        if let Some(figure) = run(workload).with_context(|| format!("{workload} failed"))? {
            figure.report(system, workload)?;
        }
    }
    Ok(())
}

fn run(workload: &str) -> Result<Option<Figure>> {
    let figure = match workload {
        "startup" => launch::startup(),
        "spawn" => launch::spawn(),
        "call_sync" => calls::run(1),
        "call_async" => calls::run(1000),
        "weight_sync" => weight_sync::run(),
        "crossnode_512m" => crossnode::run(512 << 20),
        "sendrecv_4k" => collectives::sendrecv(4 << 10),
        "sendrecv_64m" => collectives::sendrecv(64 << 20),
        "allreduce_4k" => collectives::allreduce(4 << 10),
        "allreduce_64m" => collectives::allreduce(64 << 20),
        _ => return handoff::size_bytes(workload).map(handoff::run).transpose(),
    };
    figure.map(Some)
}

fn relayed(workload: &str) -> Result<Option<Figure>> {
    (workload == "call_sync").then(calls::relayed).transpose()
}

fn play(role: Role, files: process::Inherited) -> Result<()> {
    match role {
        Role::Program => launch::program(),
        Role::Actor => launch::actor(),
        Role::Server => calls::server(),
        Role::RelayedServer => calls::relayed_server(),
        Role::Producer => handoff::producer(files),
        Role::Consumer => handoff::consumer(files),
        Role::Trainer => weight_sync::trainer(files),
        Role::Replica => weight_sync::replica(files),
        Role::Rank => collectives::second_rank(files),
        #[cfg(feature = "nixl")]
        Role::NixlProducer => nixl::producer(files),
        #[cfg(feature = "nixl")]
        Role::NixlConsumer => nixl::consumer(files),
    }
}
