//! What goes into the placer, and what comes out.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::Unavailable;

use super::room::Need;
use crate::Refusal;

/// A node. The caller picks the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

/// The share of one actor or task. The caller picks the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClaimId(pub u64);

/// The bundles of one placement group. The caller picks the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ReservationId(pub u64);

/// What a node has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capacity {
    /// What [`Strategy::OnNode`] and messages call it.
    pub name: String,
    /// What a [`Demand`] can select it by.
    pub labels: BTreeMap<String, String>,
    /// `cpu`, `memory` in bytes, and custom resources.
    pub resources: BTreeMap<String, f64>,
    /// For each kind of device, the ids, or why there are none.
    pub devices: BTreeMap<String, Result<Vec<String>, Unavailable>>,
}

/// What a claim or a bundle asks of one node. Amounts round down to a multiple of 0.0001.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Demand {
    /// `cpu`, `memory` in bytes, and custom resources.
    pub resources: BTreeMap<String, f64>,
    /// A kind of device, with a fraction of one device or a number of whole ones.
    pub accelerator: Option<(String, f64)>,
    /// The labels that the node must have.
    pub labels: BTreeMap<String, String>,
}

impl Demand {
    /// Says what is wrong with an amount or a name, if anything.
    pub fn check(&self) -> Result<(), Refusal> {
        Need::new(self).map(drop)
    }
}

impl fmt::Display for Demand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let accelerator = self.accelerator.iter().map(|(kind, amount)| (kind, amount));
        let amounts: Vec<_> = (self.resources.iter().chain(accelerator))
            .filter(|(_, amount)| **amount != 0.0)
            .map(|(name, amount)| quantity(name, *amount))
            .collect();
        f.write_str(&if amounts.is_empty() { "no resources".into() } else { amounts.join(", ") })?;
        for (position, (key, value)) in self.labels.iter().enumerate() {
            let lead = if position == 0 { " with label" } else { " and" };
            write!(f, "{lead} {}={}", key.escape_debug(), value.escape_debug())?;
        }
        Ok(())
    }
}

/// Such as "0.5 cpu" or "2 GiB memory".
pub(super) fn quantity(name: &str, amount: f64) -> String {
    if name != "memory" {
        return format!("{amount} {}", name.escape_debug());
    }
    let mut units = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)].into_iter();
    match units.find(|(_, shift)| amount >= 2f64.powi(*shift)) {
        Some((unit, shift)) => {
            format!("{} {unit} memory", (amount / 2f64.powi(shift) * 100.0).round() / 100.0)
        }
        None => format!("{amount} B memory"),
    }
}

/// Where a claim may go, and where it would rather go.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Strategy {
    /// A node with few claims. A fraction goes to a device that is shared already, if one has room.
    #[default]
    Any,
    /// A node with few other claims of this key.
    Spread(String),
    /// Only a node of this name.
    OnNode(String),
    /// Never this node.
    AwayFrom(NodeId),
    /// This node if it has room now, else any.
    Near(NodeId),
    /// This bundle of a reservation, or any of its bundles.
    Bundle(ReservationId, Option<usize>),
}

/// How the bundles of a placement group are laid over the nodes.
///
/// One bundle is always on one node, and a group gets all of its bundles or none.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[non_exhaustive]
pub enum Packing {
    /// All on one node if one has room. Otherwise a node is filled before the next is used.
    #[default]
    Pack,
    /// Each on a node of its own if enough have room. Otherwise the nodes take turns.
    Spread,
    /// All on one node. The group waits until one has room, and fails if none is large enough.
    StrictPack,
    /// Each on a node of its own. The group waits until enough have room, and fails if the
    /// cluster has too few.
    StrictSpread,
}

/// A request that can wait or be refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Subject {
    /// An actor or a task.
    Claim(ClaimId),
    /// A placement group.
    Reservation(ReservationId),
}

/// What the placer has decided.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Decision {
    /// The claim has its share until it is released.
    Placed {
        /// Which claim.
        claim: ClaimId,
        /// Where it runs.
        node: NodeId,
        /// The ids of its devices.
        devices: Vec<String>,
    },
    /// Every bundle has its share.
    Reserved {
        /// Which reservation.
        reservation: ReservationId,
        /// The node of each bundle, in the order asked.
        nodes: Vec<NodeId>,
    },
    /// It must wait, and why. Said once.
    Waiting(Subject, String),
    /// It can never be met, with what was asked and what exists. The placer has forgotten it.
    Refused(Subject, String),
}

/// How much of one resource or kind of device is taken on a node. Bundles count as taken.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ResourceUsage {
    /// The resource or kind.
    pub name: String,
    /// How much the node has.
    pub total: f64,
    /// How much is taken, which can exceed the total after a task unblocks.
    pub used: f64,
}
