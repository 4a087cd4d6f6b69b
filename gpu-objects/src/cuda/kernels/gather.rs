//! The gather on a GPU: one launch.

#![allow(unsafe_code)]

use super::module::{BLOCK_THREADS, Module, argument};
use crate::Tensor;
use crate::cuda::gpu::Gpu;
use crate::device::OtherStreams;
use crate::gather::{GatherError, Table};

/// A warp copies one row at a time.
const BLOCK_ROWS: u64 = BLOCK_THREADS / 32;

/// The table has been checked, `ids` is not empty, and `out` has a row for each.
pub(crate) fn gather(table: &Table<'_>, ids: &Tensor, out: &mut Tensor) -> Result<(), GatherError> {
    let device = table.reader;
    let gpu = *device.context::<Gpu>()?;
    let (mut plan, mut rows) = (vec![u64::MAX, table.shards.len() as u64], 0);
    for shard in table.shards {
        rows += shard.rows();
        plan.extend([rows, shard.reach.as_ref().map_or(0, |reach| reach.address())]);
    }
    let mut plan = Tensor::from_slice(&[plan.len()], &plan)?.to_device(device)?;

    let count = ids.numel() as u64;
    let arguments = [
        plan.device_address_mut()?,
        ids.device_address()?,
        count,
        table.places.map_or(Ok(0), Tensor::device_address)?,
        rows,
        table.row_bytes() as u64,
        out.device_address_mut()?,
    ];
    let launch = || {
        let kernel = gpu.kernels.get(gpu.context, Module::Gather, "gather_rows")?;
        let (blocks, arguments) = (count.div_ceil(BLOCK_ROWS), arguments.each_ref().map(argument));
        // SAFETY: the arguments are the kernel's. It reads only rows below `rows`, which the shards
        // have, and writes `count` rows. The shards are borrowed until the wait below has ended.
        unsafe { kernel.launch(&gpu.stream, blocks, &arguments) }
    };
    let shards = table.shards.iter().map(|shard| shard.tensor()).filter(|it| it.device() == device);
    OtherStreams::of(shards.chain([ids]).map(Tensor::storage)).go_first()?;
    launch().map_err(|cause| device.error(cause.into()))?;
    plan.storage().wait_for_stream()?;

    match plan.slice(0, ..1)?.to_vec::<u64>()?[0] {
        u64::MAX => Ok(()),
        position => {
            let id =
                ids.reshape(&[ids.numel()])?.slice(0, position as usize..=position as usize)?;
            Err(GatherError::Id(id.to_vec()?[0]))
        }
    }
}
