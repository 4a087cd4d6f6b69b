//! Resources that are reserved together, or not at all.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{Envelope, random_bytes};
use stayput_scheduler::placement::{Packing, ReservationId};

use crate::host::note_call_blocked;
use crate::shell::command::Command;
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;
use crate::{Error, Needs, ObjectRef, Result};

const BUNDLES_LIMIT: usize = 10_000;

/// Bundles of resources, each on one node, that actors and tasks can be placed in.
///
/// It can be cloned and sent to actors. What is not in use goes back to the cluster when the last
/// clone is dropped, or the process that reserved it is gone.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[must_use = "the resources go back when this is dropped"]
pub struct PlacementGroup {
    id: ReservationId,
    nodes: Vec<String>,
    token: ObjectRef<()>,
}

impl PlacementGroup {
    /// Waits until all the bundles can be had at once, and holds none meanwhile. If the cluster
    /// could never hold them it fails at once. Cancel safe.
    pub async fn reserve(
        bundles: impl IntoIterator<Item = Needs>,
        packing: Packing,
    ) -> Result<Self> {
        let demand = |Needs(bundle)| match bundle.placement {
            Some(_) => Err("a bundle is placed by its group's packing, and by its labels".into()),
            None => bundle.demand(),
        };
        let demands = bundles.into_iter().take(BUNDLES_LIMIT + 1).map(demand);
        let demands = demands.collect::<Result<Vec<_>, _>>().map_err(Error::usage)?;
        if !(1..=BUNDLES_LIMIT).contains(&demands.len()) {
            return Err(Error::usage(format!(
                "a placement group has 1 to {BUNDLES_LIMIT} bundles"
            )));
        }
        let (runtime, id) =
            (Runtime::current()?, ReservationId(u64::from_le_bytes(random_bytes())));
        let _blocked = note_call_blocked(&runtime);
        let mut query = crate::shell::query::reservation(&runtime, id, demands, packing);
        let nodes = query.reply().await?;
        let token = ObjectRef::new(Slot::publish(&runtime, Envelope::encode(&())));
        runtime.submit(Command::Tie { token: token.id(), query });
        Ok(Self { id, nodes, token })
    }

    /// The name of each bundle's node.
    pub fn nodes(&self) -> &[String] {
        &self.nodes
    }

    pub(crate) fn reservation(&self) -> (ReservationId, Arc<Slot>) {
        (self.id, self.token.slot.clone())
    }
}
