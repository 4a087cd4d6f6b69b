//! The actors and nodes that several modules use.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use stayput::cluster::{self, LocalNode};
use stayput::prelude::*;

use crate::support::Gate;

pub const MIB: usize = 1 << 20;

/// Like [`Gate::pass`], but it leaves the lane's thread free.
pub async fn pass_async(gate: PathBuf) {
    tokio::task::spawn_blocking(move || Gate::pass(&gate)).await.unwrap();
}

/// Adds nodes `a`, `b` and so on, each with two of the resource `slot`.
pub fn add_nodes(count: u8) {
    for name in (b'a'..).take(count.into()).map(|letter| char::from(letter).to_string()) {
        LocalNode::new(&name).cpus(2.0).resource("slot", 2.0).label("rack", &name).start().unwrap();
    }
}

pub async fn used(resource: &str) -> f64 {
    let nodes = cluster::nodes().await.unwrap();
    nodes
        .iter()
        .flat_map(|node| &node.resources)
        .filter(|each| each.name == resource)
        .map(|each| each.used)
        .sum()
}

/// Records the calls that it runs.
#[derive(Default)]
pub struct Log(Vec<u32>);

#[stayput::actor]
impl Log {
    pub fn push(&mut self, entry: u32) -> u32 {
        self.0.push(entry);
        entry
    }

    pub fn push_len(&mut self, tensor: Tensor) -> u32 {
        self.push(tensor.len_bytes() as u32)
    }

    pub fn push_after(&mut self, gate: &Path, entry: u32) -> u32 {
        Gate::pass(gate);
        self.push(entry)
    }

    pub fn entries(&self) -> Vec<u32> {
        self.0.clone()
    }

    pub fn pid(&self) -> u32 {
        std::process::id()
    }

    pub fn ones(&self, len: usize) -> Result<Tensor> {
        Ok(Tensor::full(&[len], 1u8)?)
    }

    pub fn ones_after(&self, gate: &Path, len: usize) -> Result<Tensor> {
        Gate::pass(gate);
        self.ones(len)
    }

    pub fn fail_after(&self, gate: &Path) -> Result<u32> {
        Gate::pass(gate);
        Err(std::io::Error::other("the disk is full")).context("cannot save")
    }

    pub fn panic_after(&mut self, gate: &Path) -> u32 {
        Gate::pass(gate);
        panic!("{} entries are too few", self.0.len());
    }
}

/// A second caller.
#[derive(Default)]
pub struct Relay(Option<LogHandle>);

#[stayput::actor]
impl Relay {
    pub async fn push(&self, log: LogHandle, entry: u32) -> Result<u32> {
        Ok(log.push(entry).await?)
    }

    pub fn keep(&mut self, log: Option<LogHandle>) {
        self.0 = log;
    }

    pub fn kept(&self) -> Option<LogHandle> {
        self.0.clone()
    }

    /// Starts a log, keeps it, and returns its process id.
    pub async fn start(&mut self) -> Result<u32> {
        Ok(self.0.insert(Log::spawn().await?).pid().await?)
    }

    pub fn pid(&self) -> u32 {
        std::process::id()
    }
}
