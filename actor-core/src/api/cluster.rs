//! The nodes of the cluster that a program runs on.

use stayput_scheduler::placement::{Capacity, Demand};
use stayput_scheduler::{LocalCluster, NodeInfo, Query};

use crate::shell::needs::{CPU, MEMORY};
use crate::shell::query::{ask, snapshot};
use crate::shell::runtime::Runtime;
use crate::{Error, Result};

/// The cluster's nodes, in the order in which they joined. Cancel safe.
pub async fn nodes() -> Result<Vec<NodeInfo>> {
    Ok(snapshot(&Runtime::current()?).await?.nodes)
}

/// The name of this process's node. A driver that has joined a running cluster has none.
pub fn this_node() -> Option<String> {
    Runtime::current().ok()?.context.node.clone()
}

/// Places nothing more on a node. What runs there goes on. The drain holds for the node's name
/// until `stayput drain --undo`. If the wait is dropped, the node may still be drained.
pub async fn drain(node: &str) -> Result<()> {
    ask(Query::Drain(node.to_owned())).await
}

/// Another node for a driver's own cluster, to try on one machine what would run on several.
///
/// Its actors share no memory with those of other nodes. By default it claims all of this machine,
/// accelerators included, as the first node does.
#[derive(Clone, Debug)]
#[must_use = "the node joins when it is started"]
pub struct LocalNode(pub(super) Capacity);

impl LocalNode {
    /// A node with this name.
    pub fn new(name: &str) -> Self {
        Self(LocalCluster::machine(name))
    }

    /// How many CPUs it has.
    pub fn cpus(self, amount: f64) -> Self {
        self.resource(CPU, amount)
    }

    /// How much memory it has.
    pub fn memory_bytes(self, bytes: u64) -> Self {
        self.resource(MEMORY, bytes as f64)
    }

    /// How much it has of a resource of the program's own.
    pub fn resource(mut self, name: impl Into<String>, amount: f64) -> Self {
        self.0.resources.insert(name.into(), amount);
        self
    }

    /// Gives it a label.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.labels.insert(key.into(), value.into());
        self
    }

    /// Adds it to the cluster, and returns its name, which gets a number if another node has it.
    /// Only a driver with no `STAYPUT_ADDRESS` can.
    pub fn start(self) -> Result<String> {
        let Capacity { name, resources, labels, .. } = self.0.clone();
        Demand { resources, labels, accelerator: None }.check().map_err(Error::usage)?;
        crate::api::names::checked(&name, &name).map_err(Error::usage)?;
        let runtime = Runtime::current()?;
        let local = runtime.local.as_ref().ok_or_else(|| {
            Error::usage(
                "only a driver with a cluster of its own can add a local node; use `stayput start`",
            )
        })?;
        local.add_node(self.0).ok_or(Error::Shutdown)
    }
}
