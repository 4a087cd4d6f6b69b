//! Quantising to FP8 (E4M3), with a scale for each cell of a grid.

use std::ops::Range;

use crate::floats::{CHUNK, Float};
use crate::processor::with_vectors;

/// The largest value of E4M3.
pub const LARGEST: f32 = 448.0;

/// How the cells lie over the rows, or the columns, of a block.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// The block's length.
    pub len: usize,
    /// A cell's length.
    pub cell: usize,
    /// How much of the first cell lies before the block.
    pub skipped: usize,
}

impl Axis {
    /// How many cells the block touches.
    pub fn cells(&self) -> usize {
        (self.skipped + self.len).div_ceil(self.cell)
    }
}

/// The cells over a block of matrices. Those that it touches are counted in row-major order.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Grid {
    pub matrices: usize,
    pub rows: Axis,
    pub columns: Axis,
}

impl Grid {
    /// How many cells the block touches.
    pub fn cells(&self) -> usize {
        self.matrices * self.rows.cells() * self.columns.cells()
    }

    /// Gives `visit` the elements in short runs, each with its cell.
    #[inline(always)]
    fn walk(
        &self,
        (float, from): (Float, &[u8]),
        mut visit: impl FnMut(Range<usize>, &[f32], usize),
    ) {
        let (Self { rows, columns, .. }, mut scratch) = (self, [0.0; CHUNK]);
        for row in 0..self.matrices * rows.len {
            let cell_row =
                row / rows.len * rows.cells() + (row % rows.len + rows.skipped) / rows.cell;
            let (mut at, end) = (row * columns.len, (row + 1) * columns.len);
            let (mut cell, mut left) = (cell_row * columns.cells(), columns.cell - columns.skipped);
            while at < end {
                let len = left.min(end - at).min(CHUNK);
                let bytes = &from[at * float.width()..][..len * float.width()];
                visit(at..at + len, float.widen(bytes, &mut scratch), cell);
                (at, left) = (at + len, left - len);
                if left == 0 {
                    (cell, left) = (cell + 1, columns.cell);
                }
            }
        }
    }

    /// Each cell's largest magnitude, as the bits of an `f32`. A NaN is larger than any number.
    pub fn maxima(&self, from: (Float, &[u8])) -> Vec<u32> {
        let mut maxima = vec![0; self.cells()];
        with_vectors(
            #[inline(always)]
            || {
                self.walk(
                    from,
                    #[inline(always)]
                    |_, run, cell| {
                        let larger = |most: u32, x: &f32| most.max(x.to_bits() & 0x7fff_ffff);
                        maxima[cell] = run.iter().fold(maxima[cell], larger);
                    },
                );
            },
        );
        maxima
    }

    /// Divides each element by its cell's scale, and casts it.
    pub fn quantize(&self, from: (Float, &[u8]), scales: &[f32], to: &mut [u8]) {
        with_vectors(
            #[inline(always)]
            || {
                self.walk(
                    from,
                    #[inline(always)]
                    |range, run, cell| {
                        let scale = scales[cell];
                        to[range].iter_mut().zip(run).for_each(|(to, x)| *to = e4m3(x / scale));
                    },
                );
            },
        );
    }
}

/// Rounds to the nearest even, and stops at [`LARGEST`].
#[inline(always)]
fn e4m3(x: f32) -> u8 {
    const LEAST_NORMAL: f32 = 1.0 / 64.0;
    /// In a sum with this, the last bit is worth the least E4M3.
    const SHIFTER: f32 = 16384.0;
    let size = (x.to_bits() & 0x7fff_ffff).min(LARGEST.to_bits());
    let normal = size.wrapping_sub(120 << 23).wrapping_add(0x7ffff + (size >> 20 & 1)) >> 20;
    let small = (f32::from_bits(size) + SHIFTER).to_bits() - SHIFTER.to_bits();
    let bits = if size < LEAST_NORMAL.to_bits() { small } else { normal };
    (if x.is_nan() { 0x7f } else { bits | x.to_bits() >> 24 & 0x80 }) as u8
}
