//! What a library of collective operations between accelerators must provide.
//!
//! The runtime does the hard parts. It runs an operation only when every rank has issued it and
//! all agree on it, when the work queued on its memory has ended, and in one order in all processes.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{BoxError, Device};
use crate::{DType, Region, RegionMut};

/// How a reduction combines the ranks' elements. Integers wrap around.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// Their sum over their count. It is for floats only.
    Mean,
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// One rank's part in an operation. No region is empty, and all are on the communicator's device.
///
/// A reduction's type is one of `u8`, `i8`, `u32`, `i32`, `u64`, `i64`, `f16`, `bf16`, `f32` and
/// `f64`. A backend returns an error for a variant that it does not know.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum Operation {
    /// Meets the next `Receive` from this rank at rank `to`, which may be this one.
    Send { to: usize, source: Region },
    /// Meets the next `Send` to this rank at rank `from`.
    Receive { from: usize, target: RegionMut },
    /// The root's part in a broadcast.
    Broadcast { source: Region },
    /// Any other rank's part in it.
    BroadcastFrom { root: usize, target: RegionMut },
    /// Every target gets the reduction of all sources, with the same bits.
    AllReduce { dtype: DType, op: ReduceOp, source: Region, target: RegionMut },
    /// Likewise, but only `root` has a target.
    Reduce { root: usize, dtype: DType, op: ReduceOp, source: Region, target: Option<RegionMut> },
    /// Every target gets all sources, in the order of their ranks.
    AllGather { source: Region, target: RegionMut },
    /// Each target gets its rank's equal share of the reduction of all sources.
    ReduceScatter { dtype: DType, op: ReduceOp, source: Region, target: RegionMut },
}

#[doc(hidden)]
impl Operation {
    pub fn is_empty(&self) -> bool {
        self.len_bytes() == 0
    }

    /// The size of its source, or else of its target.
    pub fn len_bytes(&self) -> usize {
        match self {
            Self::Receive { target, .. } | Self::BroadcastFrom { target, .. } => target.len_bytes(),
            Self::Send { source, .. }
            | Self::Broadcast { source }
            | Self::AllReduce { source, .. }
            | Self::Reduce { source, .. }
            | Self::AllGather { source, .. }
            | Self::ReduceScatter { source, .. } => source.len_bytes(),
        }
    }

    /// For a send or a receive: the other rank, and whether it is a send.
    pub fn route(&self) -> Option<(usize, bool)> {
        match *self {
            Self::Send { to, .. } => Some((to, true)),
            Self::Receive { from, .. } => Some((from, false)),
            _ => None,
        }
    }

    pub fn into_target(self) -> Option<RegionMut> {
        match self {
            Self::Send { .. } | Self::Broadcast { .. } => None,
            Self::Reduce { target, .. } => target,
            Self::Receive { target, .. }
            | Self::BroadcastFrom { target, .. }
            | Self::AllReduce { target, .. }
            | Self::AllGather { target, .. }
            | Self::ReduceScatter { target, .. } => Some(target),
        }
    }
}

/// Says whether to stop waiting, because a member has died or the time is up. Ask it often.
pub type GiveUp<'a> = &'a (dyn Fn() -> bool + Sync);

/// A library that does collective operations between the devices of one kind, as NCCL does.
///
/// Its methods run on threads that may block.
pub trait CollectiveBackend: Send + Sync + 'static {
    /// What users call it, in lower case.
    fn name(&self) -> &'static str;

    /// Loads the library and gives its version, or says why this process cannot use it.
    fn version(&self) -> Result<String, BoxError>;

    /// Says that the user lets this process's communicators use the network. Until then a library
    /// that can should keep to this host.
    ///
    /// It is called at the start of a worker that has `net_devices`, and before a rank joins a
    /// communicator of several hosts. An error says why the process cannot reach another host.
    fn allow_network(&self) -> Result<(), BoxError> {
        Ok(())
    }

    /// Makes what the ranks of one new communicator need to find each other. Rank 0 calls it.
    fn rendezvous(&self, device: Device) -> Result<Vec<u8>, BoxError>;

    /// Returns when all `size` ranks, each on a device of its own, have joined.
    fn join(
        &self,
        device: Device,
        rendezvous: &[u8],
        rank: usize,
        size: usize,
        give_up: GiveUp<'_>,
    ) -> Result<Box<dyn Communicator>, BoxError>;
}

/// One rank of a library's communicator. Dropping it frees it, whatever the other ranks are doing.
pub trait Communicator: Send {
    /// Runs the operations so that none waits for another, and not on the device's own stream.
    ///
    /// It returns when nothing touches their memory any more, even after an error or `give_up`.
    /// The runtime does not wait for that, and after an error it only drops the communicator.
    fn run(&mut self, operations: &mut [Operation], give_up: GiveUp<'_>) -> Result<(), BoxError>;

    /// Does what a [`run`](Self::run) of each launch in turn does. A library with a stream can queue
    /// them all before it waits. Other ranks have the same launches, but perhaps in separate calls.
    fn run_each(
        &mut self,
        launches: &mut [Vec<Operation>],
        give_up: GiveUp<'_>,
    ) -> Result<(), BoxError> {
        launches.iter_mut().try_for_each(|operations| self.run(operations, give_up))
    }

    /// Whether one launch may have several of the user's operations that were queued together. All
    /// ranks then have the same collectives in it, in the same order.
    fn can_merge(&self) -> bool {
        false
    }
}
