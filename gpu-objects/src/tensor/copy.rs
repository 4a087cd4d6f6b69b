//! Copying elements between any two devices, in order with the work on their streams.

use std::borrow::Cow;

use super::check_fit;
use super::queued_copy::{Elements, is_queued, queue_copy};
use crate::layout::Layout;
use crate::{DType, Device, Region, RegionMut, TensorError};

/// Copies the elements that `layout` picks from `source` into `target`, in row-major order.
///
/// Within one accelerator the copy is queued on its stream. Otherwise it waits for the source's
/// stream, and the caller sees to it that no queued work uses the target.
pub(crate) fn copy_elements(
    source: &Region,
    dtype: DType,
    layout: &Layout,
    target: &mut RegionMut,
) -> Result<(), TensorError> {
    check_fit(source, dtype, layout)?;
    if is_queued(source.device(), layout, dtype, target.device()) {
        let (packed, (storage, start)) =
            (Layout::contiguous(layout.shape())?, target.storage_mut());
        let from = Elements(&source.storage, source.range.start, layout);
        return queue_copy(Elements(storage, start, &packed), from, dtype);
    }
    source.storage.wait_for_stream()?;
    if let (true, Some(target)) = (layout.is_contiguous(), target.as_host_mut()) {
        return source.read(0, target);
    }
    let span = match source.as_host() {
        Some(bytes) => Cow::Borrowed(bytes),
        None => {
            let mut staged = vec![0; source.len_bytes()];
            source.read(0, &mut staged)?;
            Cow::Owned(staged)
        }
    };
    if layout.is_contiguous() {
        return target.write(0, &span);
    }
    let gather = |ordered: &mut [u8]| {
        layout.runs(dtype).fold(0, |at, run| {
            ordered[at..][..run.len()].copy_from_slice(&span[run.clone()]);
            at + run.len()
        });
    };
    if let Some(ordered) = target.as_host_mut() {
        gather(ordered);
        return Ok(());
    }
    let mut staged = RegionMut::allocate(Device::CPU, target.len_bytes())?;
    let ordered = staged.as_host_mut().expect("it was allocated on the host");
    gather(ordered);
    target.write(0, ordered)
}
