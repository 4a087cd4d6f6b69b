//! The gather on a GPU: one launch of `gather.cu`, whose PTX is built in.

#![allow(unsafe_code)]

use cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use super::failed;
use super::gpu::Gpu;
use crate::gather::{GatherError, Table};
use crate::{BoxError, Tensor};

const BLOCK_THREADS: u32 = 256;
/// A warp copies one row at a time.
const BLOCK_ROWS: u64 = BLOCK_THREADS as u64 / 32;
const BLOCKS_LIMIT: u64 = 1 << 16;

fn kernel(gpu: Gpu) -> Result<CudaFunction, BoxError> {
    let mut loaded = gpu.gather.lock();
    if let Some(kernel) = &*loaded {
        return Ok(kernel.clone());
    }
    let module = gpu.context.load_module(Ptx::from_src(include_str!("gather.ptx")));
    let kernel = module.and_then(|module| module.load_function("gather_rows"));
    Ok(loaded.insert(kernel.map_err(failed("loading the gather kernel"))?).clone())
}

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
    let config = LaunchConfig {
        grid_dim: (count.div_ceil(BLOCK_ROWS).min(BLOCKS_LIMIT) as u32, 1, 1),
        block_dim: (BLOCK_THREADS, 1, 1),
        shared_mem_bytes: 0,
    };
    let kernel = kernel(gpu).map_err(|cause| device.error(cause))?;
    let mut launch = gpu.stream.launch_builder(&kernel);
    arguments.iter().for_each(|argument| _ = launch.arg(argument));
    // SAFETY: the arguments are the kernel's. It reads only rows below `rows`, which the shards
    // have, and writes `count` rows. The shards are borrowed until the wait below has ended.
    unsafe { launch.launch(config) }.map_err(|cause| device.error(failed("a gather")(cause)))?;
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
