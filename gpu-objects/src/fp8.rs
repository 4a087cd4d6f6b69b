//! Quantising a block of floats to FP8 (E4M3), with the same bits on every device.

pub use stayput_cpu_kernels::fp8::{Axis, Grid, LARGEST};

use crate::{DType, Device, Tensor, TensorError, cuda};

/// The block in order, on its GPU or else on the host.
fn readable(block: &Tensor, grid: &Grid) -> Result<Tensor, TensorError> {
    block.dtype().as_float(DType::F8E4M3)?;
    let is_sound = |axis: &Axis| axis.skipped < axis.cell && axis.cell < 1 << 56 && axis.len > 0;
    let numel = grid.matrices.saturating_mul(grid.rows.len).saturating_mul(grid.columns.len);
    if numel != block.numel() || numel == 0 || ![grid.rows, grid.columns].iter().all(is_sound) {
        return Err(TensorError::shape(block.shape(), format!("it does not fit {grid:?}")));
    }
    match block.device().kind() {
        cuda::KIND => block.contiguous(),
        _ => block.to_device(Device::CPU)?.contiguous(),
    }
}

/// The largest magnitude in each cell that the block touches, as the bits of an `f32`.
pub fn maxima(block: &Tensor, grid: &Grid) -> Result<Vec<u32>, TensorError> {
    let block = readable(block, grid)?;
    if !block.device().is_cpu() {
        return cuda::maxima(&block, grid);
    }
    Ok(grid.maxima((block.dtype().as_float(DType::F8E4M3)?, block.as_bytes()?)))
}

/// Divides each element by its cell's scale, and rounds it to the nearest even within ±448.
pub fn quantize(block: &Tensor, grid: &Grid, scales: &[f32]) -> Result<Tensor, TensorError> {
    let (device, block) = (block.device(), readable(block, grid)?);
    if scales.len() != grid.cells() {
        let reason = format!("it takes {} scales, and has {}", grid.cells(), scales.len());
        return Err(TensorError::shape(block.shape(), reason));
    }
    if !block.device().is_cpu() {
        return cuda::quantize(&block, grid, scales);
    }
    let from = (block.dtype().as_float(DType::F8E4M3)?, block.as_bytes()?);
    let fill = |to: &mut [u8]| {
        grid.quantize(from, scales, to);
        Ok(())
    };
    Tensor::on_host(DType::F8E4M3, block.shape(), fill)?.to_device(device)
}
