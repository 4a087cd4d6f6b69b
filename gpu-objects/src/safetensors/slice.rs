//! Reads a slice of a stored tensor: one run of bytes from each of its rows.

use std::ops::RangeBounds;

use super::file::{Entry, Reader};
use crate::layout::Dims;
use crate::{Tensor, TensorError};

/// A shorter gap is read with its neighbours. It spares the disk no page, and costs less than a
/// system call.
const SKIPPED_GAP_BYTES: usize = 4096;
const BUFFER_BYTES: usize = 1 << 20;

pub fn load(
    file: &Reader,
    entry: &Entry,
    dim: usize,
    range: impl RangeBounds<usize>,
) -> Result<Tensor, TensorError> {
    let (dtype, whole) = (entry.dtype, entry.layout.shape());
    let range = entry.layout.positions(dim, range)?;
    let mut shape: Dims = whole.into();
    shape[dim] = range.len();
    if shape.contains(&0) || range.len() == whole[dim] {
        return Tensor::on_host(dtype, &shape, |target| file.read(entry.offset_bytes, target));
    }
    let position_bits = entry.layout.strides()[dim] * dtype.bits();
    let bits = [range.start, range.len(), whole[dim]].map(|count| count * position_bits);
    if !bits.iter().all(|bits| bits.is_multiple_of(8)) {
        let reason = format!("a slice of {dtype} must start and end on whole bytes in every row");
        return Err(TensorError::shape(whole, reason));
    }
    let [skipped_bytes, run_bytes, row_bytes] = bits.map(|bits| bits / 8);
    let start_of = |row: usize| entry.offset_bytes + (row * row_bytes + skipped_bytes) as u64;
    let gap_bytes = row_bytes - run_bytes;
    let rows_at_once = if gap_bytes < SKIPPED_GAP_BYTES { BUFFER_BYTES / row_bytes } else { 1 };
    Tensor::on_host(dtype, &shape, |target| {
        if rows_at_once <= 1 {
            let mut runs = target.chunks_mut(run_bytes).enumerate();
            return runs.try_for_each(|(row, run)| file.read(start_of(row), run));
        }
        let mut rows = Vec::new();
        for (batch, runs) in target.chunks_mut(rows_at_once * run_bytes).enumerate() {
            rows.resize(runs.len() / run_bytes * row_bytes - gap_bytes, 0);
            file.read(start_of(batch * rows_at_once), &mut rows)?;
            for (run, row) in runs.chunks_mut(run_bytes).zip(rows.chunks(row_bytes)) {
                run.copy_from_slice(&row[..run_bytes]);
            }
        }
        Ok(())
    })
}
