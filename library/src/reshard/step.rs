//! A move once its source is known: the blocks that it reads and writes.

use serde::Serialize;
use stayput_gpu_objects::{DType, Tensor};

use super::block::Block;
use super::layout::{Layout, Whole};
use super::moves::Hook;
use super::{Move, Result, Scales, mismatch};

/// A block of a buffer.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Spot {
    pub buffer: String,
    pub dtype: DType,
    pub block: Block,
}

#[derive(Clone, Serialize)]
pub(crate) struct Step {
    pub source: String,
    pub whole: Vec<usize>,
    pub wanted: Block,
    /// The type that the source is cast to, before any quantising.
    pub dtype: DType,
    pub spot: Spot,
    /// With the place of the scales.
    pub quantized: Option<(Scales, Spot)>,
    #[serde(serialize_with = "whether")]
    pub hook: Option<Hook>,
}

fn whether<S: serde::Serializer>(hook: &Option<Hook>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(hook.is_some())
}

fn source<'a>(layout: &'a Layout, name: &str) -> Result<&'a Whole> {
    layout
        .tensors
        .get(name)
        .map_or_else(|| mismatch(format!("no holder has a tensor {name:?}")), Ok)
}

impl Step {
    /// `earlier` is how many moves there are to its buffer already.
    pub fn of(step: &Move, layout: &Layout, earlier: usize) -> Result<Self> {
        let whole = source(layout, &step.source)?;
        let (wanted, dtype) = (step.wanted(&whole.shape)?, step.dtype.unwrap_or(whole.dtype));
        let block = step.place(step.transform.as_ref().map_or(&wanted.shape(), |it| &it.0))?;
        let mut resolved = Self {
            source: step.source.clone(),
            whole: whole.shape.clone(),
            wanted,
            dtype,
            spot: Spot { buffer: step.buffer.clone(), dtype, block },
            quantized: None,
            hook: step.transform.as_ref().map(|it| it.1.clone()),
        };
        if let Some(scales) = step.scales {
            resolved.quantized = Some((scales, resolved.place_scales(scales, earlier)?));
            resolved.spot.dtype = DType::F8E4M3;
        }
        Ok(resolved)
    }

    fn place_scales(&self, scales: Scales, earlier: usize) -> Result<Spot> {
        let Self { source, whole, wanted, spot, .. } = self;
        let refuse = |why: &str| mismatch(format!("{source:?} cannot be quantised: {why}"));
        if Tensor::zeros(self.dtype, &[0])?.to_dtype(DType::F32).is_err() {
            return refuse(&format!("it holds {}", self.dtype));
        }
        if self.hook.is_some() {
            return refuse("the move has a transform; take one or the other");
        }
        let block = if scales == Scales::PerTensor {
            Block::at(&[earlier], &[wanted.numel().min(1)])
        } else {
            if whole.len() < 2 {
                return refuse(&format!("it is {whole:?}, with no rows; use Scales::PerTensor"));
            }
            let dims = spot.block.0.iter().zip(scales.cell(whole));
            let starts =
                dims.map(|(it, side)| it.start.is_multiple_of(side).then(|| it.start / side));
            let Some(starts) = starts.collect::<Option<Vec<_>>>() else {
                return refuse("at() puts it inside a row or a block, which has only one scale");
            };
            Block::at(&starts, &scales.cells(wanted, whole).shape())
        };
        Ok(Spot { buffer: scales.buffer_for(&spot.buffer), dtype: DType::F32, block })
    }

    /// The source in a layout, which need not be the one that the step was made for.
    pub fn source_in<'a>(&self, layout: &'a Layout) -> Result<&'a Whole> {
        let whole = source(layout, &self.source)?;
        if whole.shape != self.whole {
            let Self { source, whole: planned, .. } = self;
            return mismatch(format!(
                "{source:?} is {:?}, and was {planned:?} when the plan was made; make a new one",
                whole.shape
            ));
        }
        Tensor::zeros(whole.dtype, &[0])?.to_dtype(self.dtype)?;
        Ok(whole)
    }

    pub fn spots(&self) -> impl Iterator<Item = &Spot> {
        [&self.spot].into_iter().chain(self.quantized.as_ref().map(|it| &it.1))
    }

    /// Where a part of what it wants goes in the buffer, if it has no hook.
    pub fn place_of(&self, part: &Block) -> Block {
        let dims = part.offsets_in(&self.wanted).into_iter().zip(&self.spot.block.0);
        Block::at(&Vec::from_iter(dims.map(|(offset, to)| to.start + offset)), &part.shape())
    }
}
