//! Views: tensors that share another's storage under a different layout.

use std::ops::{Range, RangeBounds};

use super::Tensor;
use crate::TensorError;
use crate::layout::{Dims, Layout};

impl Tensor {
    /// The same elements under another shape. A strided view is copied first.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self, TensorError> {
        let layout = Layout::contiguous(shape)?;
        if layout.numel() != self.numel() {
            return Err(TensorError::shape(
                shape,
                format!("the tensor has {} elements", self.numel()),
            ));
        }
        Ok(Self { layout, ..self.contiguous()? })
    }

    /// A view with dimensions `a` and `b` swapped.
    pub fn transpose(&self, a: usize, b: usize) -> Result<Self, TensorError> {
        self.layout.dim_len(a.max(b))?;
        let mut order: Dims = (0..self.shape().len()).collect();
        order.swap(a, b);
        self.permute(&order)
    }

    /// A view whose dimension `i` is this tensor's dimension `order[i]`.
    pub fn permute(&self, order: &[usize]) -> Result<Self, TensorError> {
        let dims = self.shape().len();
        if order.len() != dims || !(0..dims).all(|dim| order.contains(&dim)) {
            return Err(self.bad_view(format!("{order:?} is not an order of its dimensions")));
        }
        let pick = |values: &[usize]| order.iter().map(|&dim| values[dim]).collect();
        self.view(0, pick(self.shape()), pick(self.strides()))
    }

    /// A view of the positions in `range` along dimension `dim`.
    pub fn slice(&self, dim: usize, range: impl RangeBounds<usize>) -> Result<Self, TensorError> {
        let Range { start, end } = self.layout.positions(dim, range)?;
        let mut shape: Dims = self.shape().into();
        shape[dim] = end - start;
        let skipped = if shape.contains(&0) { 0 } else { start * self.strides()[dim] };
        self.view(skipped, shape, self.strides().into())
    }

    /// A view of a range along each dimension.
    #[doc(hidden)]
    pub fn block(&self, ranges: &[Range<usize>]) -> Result<Self, TensorError> {
        if ranges.len() != self.shape().len() {
            return Err(self.bad_view(format!("it has no block {ranges:?}")));
        }
        let slice = |view: Self, (dim, range): (_, &Range<_>)| view.slice(dim, range.clone());
        ranges.iter().enumerate().try_fold(self.clone(), slice)
    }

    /// A view that repeats dimensions of length one, and adds leading ones, to reach `shape`.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self, TensorError> {
        let refuse = || self.bad_view(format!("it does not broadcast to {shape:?}"));
        let added = shape.len().checked_sub(self.shape().len()).ok_or_else(refuse)?;
        let mut strides: Dims = (0..added).map(|_| 0).collect();
        for ((&len, &stride), &wanted) in
            self.shape().iter().zip(self.strides()).zip(&shape[added..])
        {
            match len {
                _ if len == wanted => strides.push(stride),
                1 => strides.push(0),
                _ => return Err(refuse()),
            }
        }
        self.view(0, shape.into(), strides)
    }

    /// The same values with no gaps between them, so that sending the span sends nothing else.
    pub(crate) fn without_gaps(&self) -> Result<Self, TensorError> {
        let distinct = Self { layout: self.layout.without_broadcast(), ..self.clone() };
        if distinct.layout.span() <= distinct.numel() {
            return Ok(self.clone());
        }
        distinct.copy()?.broadcast_to(self.shape())
    }

    fn view(&self, skipped: usize, shape: Dims, strides: Dims) -> Result<Self, TensorError> {
        let layout = Layout::strided(shape, strides)?;
        layout.len_bytes(self.dtype)?;
        let skipped_bits = skipped * self.dtype.bits();
        if self.dtype.is_packed() && !(layout.is_contiguous() && skipped_bits.is_multiple_of(8)) {
            let dtype = self.dtype;
            return Err(self.bad_view(format!("a view of {dtype} must be one run of whole bytes")));
        }
        Ok(Self { offset_bytes: self.offset_bytes + skipped_bits / 8, layout, ..self.clone() })
    }

    fn bad_view(&self, reason: String) -> TensorError {
        TensorError::shape(self.shape(), reason)
    }
}
