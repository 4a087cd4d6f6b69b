//! How a tensor's elements lie in memory: a shape and strides, in elements.
//!
//! Invariant: a `Layout` has at most [`DIMS_LIMIT`] dimensions, and neither its element count nor
//! its span overflows when counted in bits. So arithmetic on one needs no further checks.

use std::ops::{Bound, Range, RangeBounds};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use stayput_cpu_kernels::delta::Place;

use crate::{DType, TensorError};

pub(crate) const DIMS_LIMIT: usize = 16;
const ELEMENTS_LIMIT: usize = 1 << 56;

pub(crate) type Dims = SmallVec<[usize; 4]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "(Dims, Dims)", into = "(Dims, Dims)")]
pub(crate) struct Layout {
    shape: Dims,
    strides: Dims,
}

impl Layout {
    pub fn contiguous(shape: &[usize]) -> Result<Self, TensorError> {
        let mut strides: Dims = shape.iter().map(|_| 0).collect();
        let mut stride = 1usize;
        for (slot, &len) in strides.iter_mut().zip(shape).rev() {
            *slot = stride;
            stride = stride.saturating_mul(len.max(1));
        }
        Self::strided(shape.into(), strides)
    }

    pub fn strided(shape: Dims, strides: Dims) -> Result<Self, TensorError> {
        if shape.len() > DIMS_LIMIT {
            return Err(TensorError::shape(&shape, format!("more than {DIMS_LIMIT} dimensions")));
        }
        if shape.len() != strides.len() {
            return Err(TensorError::shape(&shape, "it needs one stride for each dimension"));
        }
        let count = shape.iter().fold(1usize, |count, &len| count.saturating_mul(len.max(1)));
        let span = shape.iter().zip(&strides).fold(1usize, |span, (&len, &stride)| {
            span.saturating_add(len.saturating_sub(1).saturating_mul(stride))
        });
        if count.max(span) > ELEMENTS_LIMIT {
            return Err(TensorError::shape(&shape, "its size overflows"));
        }
        Ok(Self { shape, strides })
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn dim_len(&self, dim: usize) -> Result<usize, TensorError> {
        let len = self.shape.get(dim).copied();
        len.ok_or_else(|| TensorError::shape(&self.shape, format!("it has no dimension {dim}")))
    }

    /// The positions that `range` picks along dimension `dim`.
    pub fn positions(
        &self,
        dim: usize,
        range: impl RangeBounds<usize>,
    ) -> Result<Range<usize>, TensorError> {
        let len = self.dim_len(dim)?;
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        if start > end || end > len {
            return Err(TensorError::shape(
                &self.shape,
                format!("dimension {dim} has no range {start}..{end}"),
            ));
        }
        Ok(start..end)
    }

    fn dims(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// The number of elements from the first to the last, gaps included.
    pub fn span(&self) -> usize {
        if self.numel() == 0 {
            return 0;
        }
        1 + self.dims().map(|(len, stride)| (len - 1) * stride).sum::<usize>()
    }

    pub fn span_bytes(&self, dtype: DType) -> usize {
        (self.span() * dtype.bits()).div_ceil(8)
    }

    /// The size of the elements when laid out in order.
    pub fn len_bytes(&self, dtype: DType) -> Result<usize, TensorError> {
        let bits = self.numel() * dtype.bits();
        if !bits.is_multiple_of(8) {
            let reason = format!("that many {dtype} elements do not fill whole bytes");
            return Err(TensorError::shape(&self.shape, reason));
        }
        Ok(bits / 8)
    }

    pub fn is_contiguous(&self) -> bool {
        self.numel() == 0 || self.innermost_run().0 == 0
    }

    /// How many outer dimensions are left around the longest run of neighbouring elements, and
    /// that run's length.
    fn innermost_run(&self) -> (usize, usize) {
        let (mut outer, mut run) = (self.shape.len(), 1);
        for (len, stride) in self.dims().rev() {
            if len != 1 && stride != run {
                break;
            }
            outer -= 1;
            run *= len;
        }
        (outer, run)
    }

    /// Where the elements lie within the span. There must be some.
    pub fn place(&self) -> Place {
        let (outer, run) = self.innermost_run();
        let outer = self.shape[..outer].iter().copied().zip(self.strides[..outer].iter().copied());
        Place { run, outer: outer.rev().collect() }
    }

    /// The same elements with each broadcast dimension cut to one.
    pub fn without_broadcast(&self) -> Self {
        let shape = self.dims().map(|(len, stride)| if stride == 0 { len.min(1) } else { len });
        Self { shape: shape.collect(), strides: self.strides.clone() }
    }

    /// The elements in row-major order, as runs of neighbouring bytes within the span.
    pub fn runs(&self, dtype: DType) -> impl ExactSizeIterator<Item = Range<usize>> {
        let (outer, run) = if self.numel() == 0 { (0, 0) } else { self.innermost_run() };
        let (size, run_bytes) = (dtype.size_bytes(), run * dtype.bits() / 8);
        let mut index: Dims = (0..outer).map(|_| 0).collect();
        let mut at = 0;
        (0..self.shape[..outer].iter().product::<usize>()).map(move |_| {
            let start = at * size;
            for dim in (0..outer).rev() {
                if index[dim] + 1 < self.shape[dim] {
                    index[dim] += 1;
                    at += self.strides[dim];
                    break;
                }
                at -= index[dim] * self.strides[dim];
                index[dim] = 0;
            }
            start..start + run_bytes
        })
    }
}

impl TryFrom<(Dims, Dims)> for Layout {
    type Error = TensorError;

    fn try_from((shape, strides): (Dims, Dims)) -> Result<Self, TensorError> {
        Self::strided(shape, strides)
    }
}

impl From<Layout> for (Dims, Dims) {
    fn from(layout: Layout) -> Self {
        (layout.shape, layout.strides)
    }
}
