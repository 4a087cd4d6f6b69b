//! One holder's part of one tensor.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{DType, Tensor};

use super::block::Block;
use super::{Pieces, Result, mismatch};

/// The part of `len` positions that falls to `rank` of `ranks`. The first ranks get one more if they
/// do not divide evenly, and a rank that is out of range gets none.
pub fn share(len: usize, rank: usize, ranks: usize) -> Range<usize> {
    if rank >= ranks {
        return len..len;
    }
    let start = |rank: usize| rank * (len / ranks) + rank.min(len % ranks);
    start(rank)..start(rank + 1)
}

pub(super) fn check_rank(rank: usize, ranks: usize) -> Result<()> {
    if rank < ranks { Ok(()) } else { mismatch(format!("there is no rank {rank} among {ranks}")) }
}

/// A tensor, and where it lies in a larger one. Several holders may have the same part.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Piece {
    pub(super) tensor: Tensor,
    pub(super) whole: Vec<usize>,
    offsets: Vec<usize>,
}

impl Piece {
    /// A piece that starts at `offsets` in a tensor of the shape `whole`.
    pub fn new(tensor: Tensor, whole: &[usize], offsets: &[usize]) -> Result<Self> {
        let piece = Self { tensor, whole: whole.into(), offsets: offsets.into() };
        let is_alike = [whole.len(), offsets.len()] == [piece.tensor.shape().len(); 2];
        if !is_alike || !Block::whole(whole).contains(&piece.block()) {
            let shape = piece.tensor.shape();
            return mismatch(format!("a piece {shape:?} at {offsets:?} lies outside {whole:?}"));
        }
        Ok(piece)
    }

    /// A tensor that is not split.
    pub fn whole(tensor: Tensor) -> Self {
        Self { whole: tensor.shape().into(), offsets: vec![0; tensor.shape().len()], tensor }
    }

    /// A copy of one rank's [`share`] of a tensor along `dim`.
    pub fn share_of(whole: &Tensor, dim: usize, rank: usize, ranks: usize) -> Result<Self> {
        check_rank(rank, ranks)?;
        let range = share(whole.shape().get(dim).copied().unwrap_or(0), rank, ranks);
        let (tensor, mut offsets) =
            (whole.slice(dim, range.clone())?.copy()?, vec![0; whole.shape().len()]);
        offsets[dim] = range.start;
        Self::new(tensor, whole.shape(), &offsets)
    }

    /// The part itself.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// The shape of the tensor that it is a part of.
    pub fn whole_shape(&self) -> &[usize] {
        &self.whole
    }

    /// Where it starts in that.
    pub fn offsets(&self) -> &[usize] {
        &self.offsets
    }

    /// The part itself, for writing. It must keep its shape and type.
    pub fn tensor_mut(&mut self) -> &mut Tensor {
        &mut self.tensor
    }

    /// Whether both are the same part, in the same memory.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        (&self.whole, &self.offsets) == (&other.whole, &other.offsets)
            && self.tensor.key() == other.tensor.key()
    }

    pub(super) fn block(&self) -> Block {
        Block::at(&self.offsets, self.tensor.shape())
    }
}

/// A piece without its elements.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Description {
    pub name: String,
    pub dtype: DType,
    pub whole: Vec<usize>,
    pub block: Block,
}

pub(crate) fn describe(pieces: &Pieces) -> Vec<Description> {
    let describe = |(name, piece): (&String, &Piece)| Description {
        name: name.clone(),
        dtype: piece.tensor.dtype(),
        whole: piece.whole.clone(),
        block: piece.block(),
    };
    pieces.iter().map(describe).collect()
}
