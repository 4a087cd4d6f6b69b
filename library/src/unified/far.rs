//! Rows of shards that this process cannot read. Their keepers gather them, a batch for each shard.

use futures::future::try_join_all;
use rustc_hash::FxHashMap;
use serde::de::Error as _;
use stayput_actor_core::Error;
use stayput_actor_core::generated::register;
use stayput_actor_core::internal::Service;
use stayput_gpu_objects::gather::{GatherError, Ids, Shard, Table};
use stayput_gpu_objects::{CodecError, Device, Envelope, Tensor, cuda};

use super::error::Result;
use super::gather::Opened;
use super::{ShardInfo, ShardMap, TableError};

/// Their numbers travel in one message.
const BATCH_LIMIT_ROWS: usize = 1 << 24;

const ROWS: Service = Service { name: "stayput::unified::rows", run: serve };
register!(STAYPUT_SERVICES, Service, ROWS);

/// The distinct rows that are wanted of one shard.
#[derive(Default)]
struct Batch {
    rows: Vec<i64>,
    positions: FxHashMap<i64, i64>,
}

/// Gathers from a smaller table, in which each far shard is replaced by its batch.
pub(super) async fn gather(plan: &ShardMap, opened: &Opened, ids: &[i64]) -> Result<Tensor> {
    let Opened { reader, shards, places } = opened;
    let firsts = starts(shards.iter().map(|(info, _)| info.rows));
    let places = places.as_ref().map(Tensor::as_slice::<i64>).transpose()?;
    let mut batches: Vec<_> = shards.iter().map(|_| Batch::default()).collect();
    let mut found = Vec::with_capacity(ids.len());
    for &id in ids {
        if id as u64 >= plan.shape[0] as u64 {
            return Err(plan.error(GatherError::Id(id)));
        }
        let row = places.map_or(id, |places| places[id as usize]);
        let shard = firsts.partition_point(|&first| first <= row) - 1;
        let (row, Batch { rows, positions }) = (row - firsts[shard], &mut batches[shard]);
        let add = || {
            rows.push(row);
            rows.len() as i64 - 1
        };
        let is_near = shards[shard].1.is_some();
        found.push((shard, if is_near { row } else { *positions.entry(row).or_insert_with(add) }));
    }

    let asked = shards.iter().zip(&batches).map(|((info, _), batch)| fetch(info, batch, *reader));
    let fetched = try_join_all(asked).await?;
    let parts: Vec<_> = shards
        .iter()
        .zip(&fetched)
        .map(|((_, near), far)| near.as_ref().or(far.as_ref()))
        .collect();
    let firsts = starts(parts.iter().map(|part| part.map_or(0, |part| part.tensor().shape()[0])));
    let ids: Vec<_> = found.into_iter().map(|(shard, row)| firsts[shard] + row).collect();
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    plan.table(*reader, &parts, None).gather(Ids::Host(&ids)).map_err(|error| plan.error(error))
}

fn starts(lens: impl Iterator<Item = usize>) -> Vec<i64> {
    lens.scan(0, |next, len| Some(std::mem::replace(next, *next + len as i64))).collect()
}

async fn fetch(info: &ShardInfo, batch: &Batch, reader: Device) -> Result<Option<Shard>> {
    if batch.rows.is_empty() {
        return Ok(None);
    }
    if batch.rows.len() > BATCH_LIMIT_ROWS {
        return Err(TableError::usage(format!(
            "one gather takes at most {BATCH_LIMIT_ROWS} rows of a shard on another node; split it"
        )));
    }
    let rows: Tensor = ROWS.call(&info.tensor, &batch.rows).await?.await?;
    Ok(Some(Shard::new(rows.to_device(reader)?, reader)?))
}

/// The keeper's side.
fn serve(shard: &Envelope, _: Option<&Envelope>, argument: &[u8]) -> Result<Envelope, Error> {
    let rows: Vec<i64> = Service::argument(argument)?;
    match select(&shard.decode()?, &rows) {
        Ok(rows) => Envelope::encode(&rows),
        Err(GatherError::Tensor(error)) => Err(error.into()),
        Err(GatherError::Id(row)) => Err(CodecError::custom(format!("no row {row}")).into()),
    }
}

/// Some rows of one contiguous tensor, on its own device if that has a gather.
pub(super) fn select(tensor: &Tensor, rows: &[i64]) -> Result<Tensor, GatherError> {
    let (reader, dtype, row_shape) = (tensor.device(), tensor.dtype(), &tensor.shape()[1..]);
    if reader.is_cpu() || reader.kind() == cuda::KIND {
        let shards = &[&Shard::new(tensor.clone(), reader)?];
        return Table { reader, dtype, row_shape, shards, places: None }.gather(Ids::Host(rows));
    }
    let mut selected = Tensor::allocate(Device::CPU, dtype, &[&[rows.len()], row_shape].concat())?;
    for (i, &row) in rows.iter().enumerate() {
        let row = tensor.slice(0, row as usize..=row as usize)?.to_device(Device::CPU)?;
        selected.write_bytes(i * row.len_bytes(), row.as_bytes()?)?;
    }
    Ok(selected)
}
