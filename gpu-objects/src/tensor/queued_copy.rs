//! A copy within one accelerator, queued on its stream.

#![allow(unsafe_code)]

use crate::cuda::{self, Strided};
use crate::device::OtherStreams;
use crate::layout::Layout;
use crate::storage::Storage;
use crate::{DType, Device, TensorError};

/// On a device with no kernel for it, a view with more runs than this goes through the host.
const RUNS_LIMIT: usize = 1 << 16;

/// Elements of a storage: the offset of the first in bytes, and a layout that lies inside it.
pub(super) struct Elements<'a, S>(pub S, pub usize, pub &'a Layout);

/// Whether a copy with such a layout on one side goes on a stream, and so is in order with the
/// work on its target.
pub(super) fn is_queued(source: Device, layout: &Layout, dtype: DType, target: Device) -> bool {
    source == target
        && !target.is_cpu()
        && (target.kind() == cuda::KIND || layout.runs(dtype).len() <= RUNS_LIMIT)
}

/// The layouts have one shape, and the target's elements are distinct. Unless the device is a
/// GPU, one of the layouts is contiguous.
pub(super) fn queue_copy(
    Elements(to, to_start, to_layout): Elements<'_, &mut Storage>,
    Elements(from, from_start, from_layout): Elements<'_, &Storage>,
    dtype: DType,
) -> Result<(), TensorError> {
    let (device, others) = (to.device(), OtherStreams::of([to, from]));
    let Some((to, from)) = to.device_memory_mut().zip(from.device_memory()) else { return Ok(()) };
    if device.kind() == cuda::KIND {
        let to = Strided { address: to.address() + to_start as u64, strides: to_layout.strides() };
        let from =
            Strided { address: from.address() + from_start as u64, strides: from_layout.strides() };
        // SAFETY: each layout lies inside its storage, which is freed only after the work on the
        // stream. The target's has one owner.
        let queue = || unsafe { cuda::queue_copy(device, to, from, dtype, to_layout.shape()) };
        return others.around(queue);
    }
    let is_packing = to_layout.is_contiguous();
    let mut done = 0;
    for run in if is_packing { from_layout } else { to_layout }.runs(dtype) {
        let (to_at, from_at) = if is_packing { (done, run.start) } else { (run.start, done) };
        if !run.is_empty() {
            to.queue_copy(to_start + to_at, from, from_start + from_at, run.len())
                .map_err(|cause| device.error(cause))?;
        }
        done += run.len();
    }
    Ok(())
}
