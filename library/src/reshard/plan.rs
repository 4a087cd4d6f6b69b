//! A plan: the overlaps that some moves need, in batches for each holder.
//!
//! Half of the scratch memory is for the batches under way, and half for the slice that a transform
//! is given.

use std::collections::BTreeMap;
use std::fmt;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use stayput_gpu_objects::{DType, Device, Tensor, random_bytes};

use super::block::Block;
use super::moves::Hook;
use super::serve::{Cut, cut};
use super::targets::{Buffers, Spoilt, Targets};
use super::{Layout, Move, Result, Sharded, mismatch};

const DEFAULT_SCRATCH_BYTES: usize = 256 << 20;
const LEAST_SCRATCH_BYTES: usize = 4096;
const BATCHES_AT_ONCE: usize = 4;
/// So that a batch's description stays small.
const BATCH_LIMIT_CUTS: usize = 4096;

#[derive(Clone, Default)]
struct Batch {
    cuts: Vec<Cut>,
    /// For each cut, its buffer and its offsets there.
    places: Vec<(String, Vec<usize>)>,
    len_bytes: usize,
}

/// Batches, by holder.
#[derive(Clone, Default)]
struct Reads(BTreeMap<usize, Vec<Batch>>);

/// A slice that is read into scratch memory, and goes to its buffer through a hook.
#[derive(Clone)]
struct Transform {
    reads: Reads,
    shape: Vec<usize>,
    hook: Hook,
    buffer: String,
    place: Block,
}

/// What one consumer reads of sharded tensors, and where it puts each part. Make it once, and
/// [run](Self::run) it on every version that is split the same way.
#[derive(Clone)]
pub struct Plan {
    layout: Layout,
    scratch_bytes: usize,
    /// Spreads the consumers over holders that have the same parts.
    turn: usize,
    reads: Reads,
    transforms: Vec<Transform>,
    /// Each buffer's type, and the blocks that are written to it.
    buffers: BTreeMap<String, (DType, Vec<Block>)>,
    len_bytes: u64,
    spoilt: Spoilt,
}

fn size(block: &Block, dtype: DType) -> usize {
    block.numel().saturating_mul(dtype.bits()).div_ceil(8)
}

fn extent(blocks: &[Block]) -> Vec<usize> {
    let end = |dim: usize| blocks.iter().map(|block| block.0[dim].end).max().unwrap_or(0);
    (0..blocks[0].0.len()).map(end).collect()
}

impl Plan {
    /// An empty plan, with 256 MiB of scratch memory.
    pub fn new(layout: Layout) -> Self {
        Self::with_scratch(layout, DEFAULT_SCRATCH_BYTES)
    }

    /// An empty plan whose runs take at most this much memory beside the buffers, here and at each
    /// holder. The least is 4 KiB.
    pub fn with_scratch(layout: Layout, scratch_bytes: usize) -> Self {
        let scratch_bytes = scratch_bytes.max(LEAST_SCRATCH_BYTES);
        let turn = usize::from(u16::from_le_bytes(random_bytes()));
        let (reads, transforms, buffers, spoilt) = Default::default();
        Self { layout, scratch_bytes, turn, reads, transforms, buffers, len_bytes: 0, spoilt }
    }

    /// Adds a move. It fails, and adds nothing, if no holder has some of the slice, or if the move
    /// does not fit with the others to its buffer.
    pub fn add(&mut self, step: Move) -> Result<()> {
        let Move { source: name, buffer, .. } = &step;
        let Some(whole) = self.layout.tensors.get(name) else {
            return mismatch(format!("no holder has a tensor {name:?}"));
        };
        let (wanted, dtype) = (step.wanted(&whole.shape)?, step.dtype.unwrap_or(whole.dtype));
        Tensor::zeros(whole.dtype, &[0])?.to_dtype(dtype)?;
        let place = step.place(step.transform.as_ref().map_or(&wanted.shape(), |it| &it.0))?;
        if let Some((known, blocks)) = self.buffers.get(buffer) {
            if (*known, blocks[0].0.len()) != (dtype, place.0.len()) {
                return mismatch(format!("the moves to {buffer:?} differ in type or dimensions"));
            }
            if blocks.iter().any(|block| block.overlap(&place).is_some()) {
                return mismatch(format!("two moves write the same part of {buffer:?}; use at()"));
            }
        }
        let found = whole.cover(&wanted, self.turn + self.buffers.len());
        let found =
            found.or_else(|gap| mismatch(format!("no holder has {:?} of {name:?}", gap.0)))?;

        let (mut reads, mut origin) =
            (&mut self.reads, place.offsets_in(&Block::whole(&place.shape())));
        if let Some((_, hook)) = step.transform.clone() {
            if size(&wanted, dtype) > self.scratch_bytes / 2 {
                return mismatch(format!(
                    "the transform of {name:?} needs {} bytes of scratch memory; use with_scratch()",
                    2 * size(&wanted, dtype)
                ));
            }
            let (shape, buffer, place) = (wanted.shape(), buffer.clone(), place.clone());
            self.transforms.push(Transform { reads: Reads::default(), shape, hook, buffer, place });
            reads = &mut self.transforms.last_mut().expect("it was just added").reads;
            origin.clear();
        }
        let limit_bytes = self.scratch_bytes / 2 / BATCHES_AT_ONCE;
        for (holder, overlap) in found {
            for block in overlap.cut(limit_bytes * 8 / whole.dtype.bits()) {
                let mut offsets = block.offsets_in(&wanted);
                offsets.iter_mut().zip(&origin).for_each(|(offset, origin)| *offset += origin);
                let len_bytes = size(&block, whole.dtype);
                let cut = Cut { name: name.clone(), whole: whole.shape.clone(), block, dtype };
                let batch = reads.batch_with_room(holder, limit_bytes.saturating_sub(len_bytes));
                batch.cuts.push(cut);
                batch.places.push((buffer.clone(), offsets));
                batch.len_bytes += len_bytes;
            }
        }
        self.len_bytes += size(&wanted, dtype) as u64;
        self.buffers.entry(buffer.clone()).or_insert((dtype, Vec::new())).1.push(place);
        Ok(())
    }

    /// How many bytes one run moves.
    pub fn len_bytes(&self) -> u64 {
        self.len_bytes
    }

    /// Zeroed buffers on a device, just large enough for the moves.
    pub fn buffers(&self, device: Device) -> Result<BTreeMap<String, Tensor>> {
        let make = |(name, (dtype, blocks)): (&String, &(DType, Vec<Block>))| {
            Ok((name.clone(), Tensor::zeros(*dtype, &extent(blocks))?.to_device(device)?))
        };
        self.buffers.iter().map(make).collect()
    }

    /// Reads one version into the buffers, in place unless something else holds one.
    ///
    /// Buffers that do not fit are refused before any is written. If it fails or is dropped after
    /// its first write, all that it writes to are [invalid](Tensor::is_valid) until a run succeeds.
    pub async fn run(
        &self,
        version: &Sharded,
        buffers: &mut BTreeMap<String, Tensor>,
    ) -> Result<()> {
        self.check(version, buffers)?;
        let mut targets =
            Targets::new(buffers, |name| self.buffers.contains_key(name), &self.spoilt);
        self.reads.run(version, |name, offsets, block| targets.write(name, offsets, block)).await?;
        for Transform { reads, shape, hook, buffer, place } in &self.transforms {
            let (device, dtype) = (targets.get(buffer).device(), targets.get(buffer).dtype());
            let mut scratch = Tensor::allocate(device, dtype, shape)?;
            reads
                .run(version, |_, offsets, block| Ok(scratch.write_block(offsets, block)?))
                .await?;
            let result = hook(scratch)?;
            if result.shape() != place.shape() {
                return mismatch(format!(
                    "the transform for {buffer:?} gave {result:?}, not {:?}",
                    place.shape()
                ));
            }
            let offsets = place.offsets_in(&Block::whole(targets.get(buffer).shape()));
            targets.write(buffer, &offsets, &result)?;
        }
        targets.finish()
    }

    fn check(&self, version: &Sharded, buffers: &Buffers) -> Result<()> {
        let (planned, holders) = (self.layout.holders, version.0.len());
        if planned != holders {
            return mismatch(format!("the plan is for {planned} holders, and there are {holders}"));
        }
        for (name, (dtype, blocks)) in &self.buffers {
            let (buffer, shape) = (buffers.get(name), extent(blocks));
            let fits = |it: &Tensor| {
                it.dtype() == *dtype && Block::whole(it.shape()).contains(&Block::whole(&shape))
            };
            if !buffer.is_some_and(fits) {
                return mismatch(format!(
                    "buffer {name:?} must hold {dtype} {shape:?}, and is {buffer:?}"
                ));
            }
            let written: usize = blocks.iter().map(Block::numel).sum();
            let stays_mixed =
                |it: &Tensor| !it.is_valid() && written < it.numel() && !self.spoilt.has(it);
            if buffer.is_some_and(stays_mixed) {
                return mismatch(format!(
                    "buffer {name:?} is invalid, and this plan writes only a part of it; first run \
                     the plan that failed again, or overwrite the buffer"
                ));
            }
        }
        Ok(())
    }
}

impl Reads {
    /// The holder's last batch if that has at most `used_bytes`, or else a new one.
    fn batch_with_room(&mut self, holder: usize, used_bytes: usize) -> &mut Batch {
        let batches = self.0.entry(holder).or_default();
        if batches
            .last()
            .is_none_or(|it| it.len_bytes > used_bytes || it.cuts.len() == BATCH_LIMIT_CUTS)
        {
            batches.push(Batch::default());
        }
        batches.last_mut().expect("there is one now")
    }

    /// Gives `write` each block, with its buffer's name and its offsets there.
    async fn run(
        &self,
        version: &Sharded,
        mut write: impl FnMut(&str, &[usize], &Tensor) -> Result<()>,
    ) -> Result<()> {
        // The holders take turns, so that all work at once.
        let mut waiting = Vec::new();
        for (&holder, batches) in &self.0 {
            waiting.extend(batches.iter().enumerate().map(|(turn, batch)| (turn, holder, batch)));
        }
        waiting.sort_by_key(|&(turn, holder, _)| std::cmp::Reverse((turn, holder)));
        let mut under_way = FuturesUnordered::new();
        loop {
            while under_way.len() < BATCHES_AT_ONCE
                && let Some((_, holder, batch)) = waiting.pop()
            {
                under_way.push(async move { (batch, cut(&version.0[holder], &batch.cuts).await) });
            }
            let Some((batch, blocks)) = under_way.next().await else { return Ok(()) };
            for (block, (buffer, offsets)) in blocks?.iter().zip(&batch.places) {
                write(buffer, offsets, block)?;
            }
        }
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} bytes to {} buffers)", self.len_bytes, self.buffers.len())
    }
}
