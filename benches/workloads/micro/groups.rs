//! The row that reserves placement groups and frees them.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use stayput::cluster::{LocalNode, nodes};
use stayput::{Needs, Packing, PlacementGroup};

use super::seconds_for_each;
use crate::measure::Samples;

const GROUPS: usize = 100;
const RESOURCE: &str = "slots";

async fn is_in_use() -> Result<bool> {
    let nodes = nodes().await?;
    Ok(nodes.iter().flat_map(|node| &node.resources).any(|it| it.name == RESOURCE && it.used > 0.0))
}

pub async fn reserve_and_free() -> Result<Samples> {
    let node = LocalNode::new("with-slots").resource(RESOURCE, 100.0).start()?;
    let reserve =
        |_| PlacementGroup::reserve([Needs::new().resource(RESOURCE, 0.001)], Packing::Pack);
    seconds_for_each(GROUPS, async || {
        let groups = try_join_all((0..GROUPS).map(reserve)).await?;
        ensure!(groups.iter().all(|group| group.nodes() == [node.as_str()]), "a wrong node");
        drop(groups);
        // A drop does not wait for the head.
        let start = Instant::now();
        while is_in_use().await? {
            ensure!(start.elapsed() < Duration::from_secs(30), "the groups are not freed");
        }
        Ok(())
    })
    .await
}
