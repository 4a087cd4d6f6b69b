//! Blocks of a tensor: a range along each dimension.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::DType;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Block(pub Vec<Range<usize>>);

impl Block {
    pub fn at(offsets: &[usize], shape: &[usize]) -> Self {
        Self(
            offsets
                .iter()
                .zip(shape)
                .map(|(&start, &len)| start..start.saturating_add(len))
                .collect(),
        )
    }

    pub fn whole(shape: &[usize]) -> Self {
        Self(shape.iter().map(|&len| 0..len).collect())
    }

    pub fn shape(&self) -> Vec<usize> {
        self.0.iter().map(ExactSizeIterator::len).collect()
    }

    pub fn numel(&self) -> usize {
        self.0.iter().fold(1, |count, range| count.saturating_mul(range.len()))
    }

    pub fn len_bytes(&self, dtype: DType) -> usize {
        self.numel().saturating_mul(dtype.bits()).div_ceil(8)
    }

    pub fn contains(&self, inner: &Self) -> bool {
        let contains = |(outer, inner): (&Range<_>, &Range<_>)| {
            outer.start <= inner.start && inner.start <= inner.end && inner.end <= outer.end
        };
        self.0.len() == inner.0.len() && self.0.iter().zip(&inner.0).all(contains)
    }

    /// Where this starts inside a block that contains it.
    pub fn offsets_in(&self, outer: &Self) -> Vec<usize> {
        self.0.iter().zip(&outer.0).map(|(inner, outer)| inner.start - outer.start).collect()
    }

    /// The same block, counted from the start of one that contains it.
    pub fn within(&self, outer: &Self) -> Self {
        Self::at(&self.offsets_in(outer), &self.shape())
    }

    /// Each element's row-major position in a block that contains it.
    pub fn positions_in(&self, outer: &Self) -> Vec<usize> {
        let dims = self.within(outer).0.into_iter().zip(outer.shape());
        dims.fold(vec![0], |outer, (range, len)| {
            outer.iter().flat_map(|at| range.clone().map(move |inner| at * len + inner)).collect()
        })
    }

    pub fn overlap(&self, other: &Self) -> Option<Self> {
        let overlap = |(a, b): (&Range<usize>, &Range<usize>)| {
            Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
        };
        self.0.iter().zip(&other.0).map(overlap).collect::<Option<_>>().map(Self)
    }

    /// Disjoint blocks that cover what is left without `inner`, which this contains.
    pub fn without(mut self, inner: &Self) -> Vec<Self> {
        let mut rest = Vec::new();
        for (dim, kept) in inner.0.iter().enumerate() {
            let whole = self.0[dim].clone();
            for side in [whole.start..kept.start, kept.end..whole.end] {
                self.0[dim] = side;
                rest.extend((self.numel() > 0).then(|| self.clone()));
            }
            self.0[dim] = kept.clone();
        }
        rest
    }

    /// Cuts it, along its outer dimensions, into blocks of at most `limit` elements.
    pub fn cut(self, limit: usize) -> Vec<Self> {
        let dim = self.0.iter().position(|range| range.len() > 1).filter(|_| self.numel() > limit);
        let Some(dim) = dim else { return vec![self] };
        let whole = self.0[dim].clone();
        let step = (limit / (self.numel() / whole.len())).max(1);
        let part = |start: usize| {
            let mut part = self.clone();
            part.0[dim] = start..whole.end.min(start + step);
            part.cut(limit)
        };
        whole.clone().step_by(step).flat_map(part).collect()
    }
}
