//! The host twin of the kernel in `gpu-objects/src/cuda/gather.cu`.

use crate::devices::Device;
use crate::driver::driver;
use crate::error::{Result, ensure};
use crate::ffi::Arguments;
use crate::queue::Work;
use crate::space::{Access, Engine, Span};

const WORD_BYTES: usize = 8;

fn bytes(device: Device, start: usize, len: usize, access: Access) -> Result<Span> {
    driver()?.resolve(start, len, Engine::Kernel(device), access)
}

fn words(device: Device, start: usize, count: usize) -> Result<Vec<usize>> {
    ensure!(start.is_multiple_of(WORD_BYTES), MISALIGNED_ADDRESS, "a word at {start:#x}");
    let mut words = vec![0; count];
    bytes(device, start, count * WORD_BYTES, Access::Read)?
        .read(0, bytemuck::cast_slice_mut(&mut words));
    Ok(words)
}

pub fn gather_rows(device: Device, arguments: &Arguments) -> Result<Work> {
    let arguments = (0..7).map(|i| arguments.get::<usize>(i)).collect::<Result<Vec<_>>>()?;
    let [plan, ids, count, places, rows, row_bytes, out] = arguments[..] else { unreachable!() };
    Ok(Box::new(move || {
        let head = words(device, plan, 2)?;
        let (mut first_bad, shards) = (head[0], words(device, plan + 2 * WORD_BYTES, 2 * head[1])?);
        let shards = shards.as_chunks::<2>().0;
        for (i, mut row) in words(device, ids, count)?.into_iter().enumerate() {
            if places != 0 && row < rows {
                row = words(device, places + row * WORD_BYTES, 1)?[0];
            }
            if row >= rows {
                first_bad = first_bad.min(i);
                continue;
            }
            let shard = shards.partition_point(|&[end, _]| end <= row);
            let first = shard.checked_sub(1).map_or(0, |before| shards[before][0]);
            let from = shards[shard][1] + (row - first) * row_bytes;
            bytes(device, out + i * row_bytes, row_bytes, Access::Write)?.copy_from(&bytes(
                device,
                from,
                row_bytes,
                Access::Read,
            )?);
        }
        bytes(device, plan, WORD_BYTES, Access::Write)?.write(0, &first_bad.to_ne_bytes());
        Ok(())
    }))
}
