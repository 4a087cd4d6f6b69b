//! The scales of a tensor that is quantised to FP8: which elements share one, and its value.
//!
//! The elements that share a scale are a *cell*. The cells are those of the whole tensor, however it
//! is split on either side.

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::fp8::{Axis, Grid, LARGEST};

use super::block::Block;

const BLOCK_SIDE: usize = 128;
/// So that a cell of zeros has a scale to be divided by.
const LEAST_MAXIMUM: f32 = 1e-12;

/// Which elements share a scale when a move [quantises](super::Move::quantize) them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Scales {
    /// All. `BUFFER_scale` has one for each move to the buffer, in their order.
    PerTensor,
    /// Each row. `BUFFER_scale` has the buffer's rows, and one column.
    PerChannel,
    /// Each block of 128 by 128. `BUFFER_scale_inv` has one for each that the buffer touches.
    PerBlock,
}

impl Scales {
    /// The name of the buffer with the scales of another.
    pub(super) fn buffer_for(self, buffer: &str) -> String {
        format!("{buffer}_scale{}", if self == Self::PerBlock { "_inv" } else { "" })
    }

    /// A cell's length along each dimension of a whole tensor.
    pub(super) fn cell(self, whole: &[usize]) -> Vec<usize> {
        let side = |(dim, &len): (usize, &usize)| match (self, whole.len() - dim) {
            (Self::PerTensor, _) | (Self::PerChannel, 1) => len.max(1),
            (Self::PerBlock, 1 | 2) => BLOCK_SIDE,
            _ => 1,
        };
        whole.iter().enumerate().map(side).collect()
    }

    /// The cells that a block touches.
    pub(super) fn cells(self, block: &Block, whole: &[usize]) -> Block {
        let cells = block.0.iter().zip(self.cell(whole)).map(|(range, side)| match range.len() {
            0 => 0..0,
            _ => range.start / side..range.end.div_ceil(side),
        });
        Block(cells.collect())
    }

    /// The elements of those cells.
    pub(super) fn around(self, block: &Block, whole: &[usize]) -> Block {
        let dims = self.cells(block, whole).0.into_iter().zip(self.cell(whole)).zip(whole);
        Block(dims.map(|((it, side), &len)| it.start * side..len.min(it.end * side)).collect())
    }

    /// The same cells as the kernels take them.
    pub(super) fn grid(self, block: &Block, whole: &[usize]) -> Grid {
        let axis = |dim: usize| {
            let (range, cell) = (&block.0[dim], self.cell(whole)[dim]);
            Axis { len: range.len(), cell, skipped: range.start % cell }
        };
        match whole.len().checked_sub(2).filter(|_| self != Self::PerTensor) {
            Some(dim) => {
                let matrices = block.shape()[..dim].iter().product();
                Grid { matrices, rows: axis(dim), columns: axis(dim + 1) }
            }
            None => {
                let [rows, columns] =
                    [1, block.numel()].map(|len| Axis { len, cell: len, skipped: 0 });
                Grid { matrices: 1, rows, columns }
            }
        }
    }
}

/// The scale of a cell whose largest magnitude has these bits.
pub(super) fn scale(maximum: u32) -> f32 {
    f32::from_bits(maximum.max(LEAST_MAXIMUM.to_bits())) / LARGEST
}
