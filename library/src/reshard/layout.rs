//! Which holder has which part of each tensor.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use stayput_cpu_kernels::checksum;
use stayput_gpu_objects::DType;

use super::block::Block;
use super::piece::Description;
use super::{Result, mismatch};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Whole {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Each with its holder's position, and its own among that holder's.
    pieces: Vec<(usize, usize, Block)>,
}

/// The names, types and whole shapes of sharded tensors, and how they are split.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout {
    /// For each holder, the fingerprint of its pieces' descriptions.
    pub(crate) splits: Vec<u64>,
    pub(crate) tensors: BTreeMap<String, Whole>,
}

/// Tells plain data apart, alike in every process.
pub(crate) fn fingerprint(data: &(impl Serialize + ?Sized)) -> u64 {
    checksum::of(&postcard::to_stdvec(data).expect("plain data serializes"))
}

impl Layout {
    /// From what each holder has.
    pub(crate) fn of<'a>(holders: impl Iterator<Item = &'a [Description]>) -> Result<Self> {
        let (mut tensors, mut splits) = (BTreeMap::<String, Whole>::new(), Vec::new());
        for (holder, pieces) in holders.enumerate() {
            splits.push(fingerprint(pieces));
            for (at, Description { name, dtype, whole: shape, block }) in pieces.iter().enumerate()
            {
                let new = || Whole { dtype: *dtype, shape: shape.clone(), pieces: Vec::new() };
                let whole = tensors.entry(name.clone()).or_insert_with(new);
                if (&whole.dtype, &whole.shape) != (dtype, shape)
                    || !Block::whole(shape).contains(block)
                {
                    return mismatch(format!(
                        "holder {holder} has {:?} of {name:?} as {dtype} {shape:?}, and the first \
                         that has it takes it for {} {:?}",
                        block.0, whole.dtype, whole.shape
                    ));
                }
                whole.pieces.push((holder, at, block.clone()));
            }
        }
        Ok(Self { splits, tensors })
    }

    /// Each tensor's name, type and whole shape, in the order of the names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, DType, &[usize])> {
        self.tensors.iter().map(|(name, whole)| (name.as_str(), whole.dtype, &whole.shape[..]))
    }

    /// Fails unless every element of every tensor has a holder.
    pub(crate) fn check_covered(&self) -> Result<()> {
        for (name, whole) in &self.tensors {
            if let Err(gap) = whole.cover(&Block::whole(&whole.shape), 0) {
                return mismatch(format!("no holder has {:?} of {name:?}", gap.0));
            }
        }
        Ok(())
    }
}

impl Whole {
    /// Each holder that has a piece of it, and that piece's position among the holder's.
    pub fn holders(&self) -> impl Iterator<Item = (usize, usize)> {
        self.pieces.iter().map(|&(holder, at, _)| (holder, at))
    }

    /// Disjoint blocks that cover `wanted`, each with a holder and its piece; or else a block that
    /// nobody has. Of holders that have the same part, `turn` picks one.
    pub fn cover(&self, wanted: &Block, turn: usize) -> Result<Vec<(usize, usize, Block)>, Block> {
        let mut missing = Vec::from_iter((wanted.numel() > 0).then(|| wanted.clone()));
        let mut found = Vec::new();
        let (earlier, later) = self.pieces.split_at(turn % self.pieces.len().max(1));
        for (holder, at, piece) in later.iter().chain(earlier) {
            for gap in std::mem::take(&mut missing) {
                match gap.overlap(piece) {
                    Some(overlap) => {
                        missing.extend(gap.without(&overlap));
                        found.push((*holder, *at, overlap));
                    }
                    None => missing.push(gap),
                }
            }
        }
        missing.pop().map_or(Ok(found), Err)
    }
}
