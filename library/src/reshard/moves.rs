//! One line of a plan: a slice of a source, and where it goes.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use stayput_gpu_objects::{DType, Tensor, TensorError};

use super::block::Block;
use super::piece::check_rank;
use super::{Result, Scales, mismatch, share};

pub(crate) type Hook = Arc<dyn Fn(Tensor) -> Result<Tensor, TensorError> + Send + Sync>;

#[derive(Clone)]
enum Narrowing {
    Slice(Range<usize>),
    Share(usize, usize),
}

/// Copies a sharded tensor, or a slice of it, into a buffer.
#[derive(Clone)]
#[must_use = "add it to a plan"]
pub struct Move {
    pub(super) source: String,
    narrowings: Vec<(usize, Narrowing)>,
    pub(super) buffer: String,
    offsets: Vec<(usize, usize)>,
    pub(super) dtype: Option<DType>,
    pub(super) scales: Option<Scales>,
    /// With the shape of its result.
    pub(super) transform: Option<(Vec<usize>, Hook)>,
}

impl Move {
    /// All of a tensor, to the start of the buffer with the same name.
    pub fn of(name: impl Into<String>) -> Self {
        let source = name.into();
        let (narrowings, offsets, dtype, scales, transform) = Default::default();
        Self { buffer: source.clone(), source, narrowings, offsets, dtype, scales, transform }
    }

    /// Only these positions along `dim`, counted within what has been picked so far.
    pub fn slice(mut self, dim: usize, range: Range<usize>) -> Self {
        self.narrowings.push((dim, Narrowing::Slice(range)));
        self
    }

    /// Only one rank's [`share`] of that along `dim`.
    pub fn share(mut self, dim: usize, rank: usize, ranks: usize) -> Self {
        self.narrowings.push((dim, Narrowing::Share(rank, ranks)));
        self
    }

    /// Into the buffer with this name.
    pub fn to(mut self, buffer: impl Into<String>) -> Self {
        self.buffer = buffer.into();
        self
    }

    /// From this position on along the buffer's dimension `dim`.
    pub fn at(mut self, dim: usize, offset: usize) -> Self {
        self.offsets.push((dim, offset));
        self
    }

    /// Has the holders [cast](Tensor::to_dtype) it before it moves.
    pub fn cast(mut self, dtype: DType) -> Self {
        self.dtype = Some(dtype);
        self
    }

    /// Has the holders quantise it to FP8 (E4M3) before it moves, after any cast. The scales go to a
    /// buffer of `f32` beside its own, and an element times its scale is the original again.
    ///
    /// The values and the scales are slices of those of the whole tensor, however it is split.
    pub fn quantize(mut self, scales: Scales) -> Self {
        self.scales = Some(scales);
        self
    }

    /// Passes the whole slice, after any cast, through `hook`, which gives a tensor of this `shape`
    /// and the same type. The slice must fit in half of the plan's scratch memory.
    pub fn transform(
        mut self,
        shape: &[usize],
        hook: impl Fn(Tensor) -> Result<Tensor, TensorError> + Send + Sync + 'static,
    ) -> Self {
        self.transform = Some((shape.into(), Arc::new(hook)));
        self
    }

    /// What it takes of a source with this shape.
    pub(super) fn wanted(&self, shape: &[usize]) -> Result<Block> {
        let (mut block, name) = (Block::whole(shape), &self.source);
        for (dim, narrowing) in &self.narrowings {
            let Some(range) = block.0.get_mut(*dim) else {
                return mismatch(format!("{name:?} is {shape:?}, with no dimension {dim}"));
            };
            let part = match *narrowing {
                Narrowing::Slice(ref part) => part.clone(),
                Narrowing::Share(rank, ranks) => {
                    check_rank(rank, ranks).map(|()| share(range.len(), rank, ranks))?
                }
            };
            if part.start > part.end || part.end > range.len() {
                return mismatch(format!("dimension {dim} of {name:?} has no range {part:?}"));
            }
            *range = range.start + part.start..range.start + part.end;
        }
        Ok(block)
    }

    /// Where something of this shape goes in the buffer.
    pub(super) fn place(&self, shape: &[usize]) -> Result<Block> {
        let mut offsets = vec![0; shape.len()];
        for &(dim, offset) in &self.offsets {
            match offsets.get_mut(dim) {
                Some(known) => *known = offset,
                None => return mismatch(format!("{:?} has no dimension {dim}", self.buffer)),
            }
        }
        Ok(Block::at(&offsets, shape))
    }
}

impl fmt::Debug for Move {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Move({:?} to {:?})", self.source, self.buffer)
    }
}
