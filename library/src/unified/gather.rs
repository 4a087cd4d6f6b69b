//! Gathering rows. A shard is *near* if this process reads it where it lies, and otherwise *far*.

use futures::future::try_join_all;
use stayput_actor_core::Error;
use stayput_gpu_objects::gather::{GatherError, Ids, Shard, Table};
use stayput_gpu_objects::{Device, Tensor, cuda};

use super::error::Result;
use super::{RowIds, ShardInfo, ShardMap, TableError, UnifiedTensor, far};

/// A table's shards, as this process has them.
pub(super) struct Opened {
    /// The current device, or the host if that has no gather of its own.
    pub reader: Device,
    /// `None` for a far one. Shards with no rows are left out.
    pub shards: Vec<(ShardInfo, Option<Shard>)>,
    /// On the reader if every shard is near, and otherwise on the host.
    pub places: Option<Tensor>,
}

impl UnifiedTensor {
    /// The rows with these ids, in the order asked, as a new tensor on the current device. Its
    /// shape is that of `ids`, then that of a row.
    ///
    /// The copying blocks the calling thread, also on a GPU. Cancel safe.
    pub async fn gather<'a>(&self, ids: impl Into<RowIds<'a>>) -> Result<Tensor> {
        let (ids, plan) = (ids.into(), &*self.plan);
        let opened = self.opened.get_or_try_init(|| Opened::new(plan)).await?;
        let near: Option<Vec<_>> = opened.shards.iter().map(|(_, near)| near.as_ref()).collect();
        let rows = match near {
            Some(shards) => {
                let table = plan.table(opened.reader, &shards, opened.places.as_ref());
                match ids.on(opened.reader) {
                    Some(ids) => table.gather(Ids::Reader(ids)),
                    None => table.gather(Ids::Host(&ids.on_host(plan.shape[0])?)),
                }
                .map_err(|error| plan.error(error))?
            }
            None => far::gather(plan, opened, &ids.on_host(plan.shape[0])?).await?,
        };
        let shape = [&ids.shape(), plan.row_shape()].concat();
        Ok(rows.reshape(&shape)?.to_device(self.device())?)
    }
}

impl ShardMap {
    pub(super) fn table<'a>(
        &'a self,
        reader: Device,
        shards: &'a [&'a Shard],
        places: Option<&'a Tensor>,
    ) -> Table<'a> {
        Table { reader, dtype: self.dtype, row_shape: self.row_shape(), shards, places }
    }

    pub(super) fn error(&self, error: GatherError) -> TableError {
        match error {
            GatherError::Id(id) => TableError::Id { id: id.into(), rows: self.shape[0] },
            GatherError::Tensor(error) => error.into(),
        }
    }
}

impl Opened {
    async fn new(plan: &ShardMap) -> Result<Self> {
        let is_gpu = Device::current().kind() == cuda::KIND;
        let reader = if is_gpu { Device::current() } else { Device::CPU };
        let open = async |info: &ShardInfo| Ok((info.clone(), map(info, reader).await?));
        let opened: Result<Vec<_>> =
            try_join_all(plan.shards.iter().filter(|info| info.rows > 0).map(open)).await;
        let shards = opened?;
        let mut places = None;
        if let Some(object) = &plan.places {
            let are_near = shards.iter().all(|(_, near)| near.is_some());
            places = Some(object.await?.to_device(if are_near { reader } else { Device::CPU })?);
        }
        Ok(Self { reader, shards, places })
    }
}

/// Only the transports that copy nothing are tried. What they cannot bring is far.
async fn map(info: &ShardInfo, reader: Device) -> Result<Option<Shard>> {
    let transport = if info.device == Device::CPU.kind() { "shm" } else { "cuda-ipc" };
    match info.tensor.fetch().transport(transport).await {
        Ok(tensor) => {
            let warn = |cause: &_| {
                stayput_gpu_objects::log!(WARN, "a shard's keeper will gather its rows: {cause}")
            };
            Ok(Shard::new(tensor, reader).inspect_err(warn).ok())
        }
        Err(Error::Transfer { .. }) => Ok(None),
        Err(error) => Err(error.into()),
    }
}
