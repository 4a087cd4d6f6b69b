//! The benchmark workloads with no runtime: the floor that this machine sets.
//!
//! `stayput-limit WORKLOAD...` prints one JSON line for each workload that has
//! such a floor and skips the others. Every other process of a workload is
//! this same program, started in a [`Role`].
//!
//! With `--nixl` first, which takes the `nixl` feature, the hand-offs go by a bare NIXL read.

mod calls;
mod collectives;
mod crossnode;
mod first;
mod handoff;
mod launch;
mod measure;
mod memory;
#[cfg(feature = "nixl")]
mod nixl;
mod process;
mod signals;
mod weight_sync;
mod writes;

use anyhow::{Context, Result, bail, ensure};

use crate::measure::Figure;
use crate::process::Role;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    if let Some((role, files)) = process::assume_role(&args)? {
        return play(role, files).with_context(|| format!("in the {role:?} process"));
    }
    let (system, run, workloads): (_, fn(&str) -> _, _) = match &args[..] {
        [] => bail!("usage: stayput-limit [--nixl] WORKLOAD..."),
        #[cfg(feature = "nixl")]
        [flag, workloads @ ..] if flag == "--nixl" => ("limit-nixl", nixl::run, workloads),
        [flag, ..] if flag.starts_with('-') => bail!("this build has no option {flag}"),
        workloads => ("limit", run, workloads),
    };
    let mut failed = Vec::new();
    for workload in workloads {
        match run(workload) {
            Ok(Some(figure)) => figure.report(system, workload)?,
            Ok(None) => {}
            Err(error) => failed.push(format!("{workload} failed: {error:#}")),
        }
    }
    ensure!(failed.is_empty(), "{}", failed.join("\n"));
    Ok(())
}

fn run(workload: &str) -> Result<Option<Figure>> {
    let figure = match workload {
        "startup" => launch::startup(),
        "spawn" => launch::spawn(),
        "call_sync" => calls::run(1),
        "call_async" => calls::run(1000),
        "first_512m" => first::run(512 << 20),
        "weight_sync" => weight_sync::run(),
        "crossnode_512m" | "crossnode_512m_tls" => crossnode::run(512 << 20),
        "sendrecv_4k" => collectives::sendrecv(4 << 10),
        "sendrecv_64m" => collectives::sendrecv(64 << 20),
        "allreduce_4k" => collectives::allreduce(2, 4 << 10),
        "allreduce_64m" => collectives::allreduce(2, 64 << 20),
        "allreduce8_4k" => collectives::allreduce(8, 4 << 10),
        "allreduce8_64m" => collectives::allreduce(8, 64 << 20),
        _ => return handoff::size_bytes(workload).map(handoff::run).transpose(),
    };
    figure.map(Some)
}

fn play(role: Role, files: process::Inherited) -> Result<()> {
    match role {
        Role::Program => launch::program(files),
        Role::Actor => launch::actor(files),
        Role::Server => calls::server(files),
        Role::Producer => handoff::producer(files),
        Role::Consumer => handoff::consumer(files),
        Role::Trainer => weight_sync::trainer(files),
        Role::Replica => weight_sync::replica(files),
        Role::Echo => collectives::echo(files),
        Role::Summer => collectives::summer(files),
        #[cfg(feature = "nixl")]
        Role::NixlProducer => nixl::producer(files),
        #[cfg(feature = "nixl")]
        Role::NixlConsumer => nixl::consumer(files),
    }
}
