//! Which holder has which part of each tensor.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use stayput_gpu_objects::DType;

use super::block::Block;
use super::serve::{Description, describe};
use super::{Result, Sharded, mismatch};

#[derive(Clone, Debug)]
pub(super) struct Whole {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Each with its holder's position.
    pieces: Vec<(usize, Block)>,
}

/// The names, types and whole shapes of sharded tensors, and how they are split.
#[derive(Clone, Debug)]
pub struct Layout {
    pub(super) holders: usize,
    pub(super) tensors: BTreeMap<String, Whole>,
}

impl Sharded {
    /// Asks every holder what it has. No tensor moves. Cancel safe.
    pub async fn layout(&self) -> Result<Layout> {
        let mut tensors = BTreeMap::<String, Whole>::new();
        let described = try_join_all(self.0.iter().map(describe)).await?;
        for (holder, pieces) in described.into_iter().enumerate() {
            for Description { name, dtype, whole: shape, block } in pieces {
                let new = || Whole { dtype, shape: shape.clone(), pieces: Vec::new() };
                let whole = tensors.entry(name.clone()).or_insert_with(new);
                if (whole.dtype, &whole.shape) != (dtype, &shape)
                    || !Block::whole(&shape).contains(&block)
                {
                    return mismatch(format!(
                        "holder {holder} has {:?} of {name:?} as {dtype} {shape:?}, and the first \
                         that has it takes it for {} {:?}",
                        block.0, whole.dtype, whole.shape
                    ));
                }
                whole.pieces.push((holder, block));
            }
        }
        Ok(Layout { holders: self.0.len(), tensors })
    }
}

impl Layout {
    /// Each tensor's name, type and whole shape, in the order of the names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, DType, &[usize])> {
        self.tensors.iter().map(|(name, whole)| (name.as_str(), whole.dtype, &whole.shape[..]))
    }
}

impl Whole {
    /// Disjoint blocks that cover `wanted`, each with a holder; or else a block that nobody has. Of
    /// holders that have the same part, `turn` picks one.
    pub fn cover(&self, wanted: &Block, turn: usize) -> Result<Vec<(usize, Block)>, Block> {
        let mut missing = Vec::from_iter((wanted.numel() > 0).then(|| wanted.clone()));
        let mut found = Vec::new();
        let (earlier, later) = self.pieces.split_at(turn % self.pieces.len());
        for (holder, piece) in later.iter().chain(earlier) {
            for gap in std::mem::take(&mut missing) {
                match gap.overlap(piece) {
                    Some(overlap) => {
                        missing.extend(gap.without(&overlap));
                        found.push((*holder, overlap));
                    }
                    None => missing.push(gap),
                }
            }
        }
        missing.pop().map_or(Ok(found), Err)
    }
}
