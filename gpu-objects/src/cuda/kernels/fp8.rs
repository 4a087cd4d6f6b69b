//! Quantising to FP8 on a GPU. Each block is contiguous and not empty, and has a float type.

#![allow(unsafe_code)]

use stayput_cpu_kernels::fp8::Grid;

use super::module::{BLOCK_THREADS, Module, argument};
use super::queue::queue;
use crate::{DType, Tensor, TensorError};

/// How many elements of a row a warp takes at a time.
const STRIP: usize = 1024;

fn blocks(block: &Tensor, grid: &Grid) -> u64 {
    let rows = grid.matrices * grid.rows.len;
    assert!(block.is_contiguous() && block.numel() == rows * grid.columns.len);
    ((rows * grid.columns.len.div_ceil(STRIP)) as u64).div_ceil(BLOCK_THREADS / 32)
}

/// The bits of each cell's largest magnitude. It waits for the device's stream.
pub(crate) fn maxima(block: &Tensor, grid: &Grid) -> Result<Vec<u32>, TensorError> {
    let mut maxima = Tensor::zeros(DType::U32, &[grid.cells()])?.to_device(block.device())?;
    let (from, to) = (block.device_address()?, maxima.device_address_mut()?);
    let (name, blocks) = (format!("maxima_{}", block.dtype()), blocks(block, grid));
    let arguments = [argument(&from), argument(grid), argument(&to)];
    // SAFETY: these are the kernel's arguments. The grid has the block's elements, and there is a
    // maximum for each of its cells.
    unsafe { queue(Module::Fp8, &name, blocks, &arguments, &[block, &maxima]) }?;
    maxima.to_vec()
}

/// Queues it on the device's stream.
pub(crate) fn quantize(block: &Tensor, grid: &Grid, scales: &[f32]) -> Result<Tensor, TensorError> {
    let scales = Tensor::from_slice(&[grid.cells()], scales)?.to_device(block.device())?;
    let mut target = Tensor::allocate(block.device(), DType::F8E4M3, block.shape())?;
    let (from, by, to) =
        (block.device_address()?, scales.device_address()?, target.device_address_mut()?);
    let (name, blocks) = (format!("quantize_{}", block.dtype()), blocks(block, grid));
    let arguments = [argument(&from), argument(grid), argument(&by), argument(&to)];
    // SAFETY: these are the kernel's arguments. The grid has the elements of the block and of the
    // target, and there is a scale for each of its cells.
    unsafe { queue(Module::Fp8, &name, blocks, &arguments, &[block, &scales, &target]) }?;
    Ok(target)
}
