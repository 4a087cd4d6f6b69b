//! A plan: the moves of one consumer, and the buffers that they need.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use stayput_gpu_objects::{DType, Device, Tensor, random_bytes};

use super::block::Block;
use super::schedule::{Limits, Schedule, cover};
use super::step::{Spot, Step};
use super::targets::{Spoilt, Targets};
use super::transfer::Transfer;
use super::{Buffers, Layout, Move, Result, Sharded, mismatch};

pub(crate) const DEFAULT_SCRATCH_BYTES: usize = 256 << 20;
const LEAST_SCRATCH_BYTES: usize = 4096;

/// What one consumer reads of sharded tensors, and where it puts each part. Make it once. Then give
/// it to a [`Replica`](crate::versions::Replica), or [run](Self::run) it on every version that is
/// split the same way.
#[derive(Clone)]
pub struct Plan {
    layout: Layout,
    pub(crate) scratch_bytes: usize,
    pub(crate) steps: Vec<Step>,
    /// Each buffer's type, and the blocks that are written to it.
    buffers: BTreeMap<String, (DType, Vec<Block>)>,
    /// For [`run`](Self::run).
    schedule: OnceLock<Result<Arc<Schedule>>>,
    spoilt: Spoilt,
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
        let (steps, buffers, schedule, spoilt) = Default::default();
        Self { layout, scratch_bytes, steps, buffers, schedule, spoilt }
    }

    /// Adds a move. It fails, and adds nothing, if no holder has some of the slice, or if the move
    /// does not fit with the others to its buffer.
    pub fn add(&mut self, step: Move) -> Result<()> {
        let earlier = self.buffers.get(&step.buffer).map_or(0, |(_, blocks)| blocks.len());
        let step = Step::of(&step, &self.layout, earlier)?;
        let read = match step.quantized {
            Some((scales, _)) => &scales.around(&step.wanted, &step.whole),
            None => &step.wanted,
        };
        cover(&step, read, &self.layout, 0)?;
        step.spots().try_for_each(|spot| self.check_free(spot))?;
        let len_bytes = step.wanted.len_bytes(step.dtype);
        if step.hook.is_some() && len_bytes > self.scratch_bytes / 2 {
            return mismatch(format!(
                "the transform of {:?} needs {} bytes of scratch memory; use with_scratch()",
                step.source,
                2 * len_bytes
            ));
        }
        for Spot { buffer, dtype, block } in step.spots() {
            self.buffers
                .entry(buffer.clone())
                .or_insert((*dtype, Vec::new()))
                .1
                .push(block.clone());
        }
        self.steps.push(step);
        self.schedule.take();
        Ok(())
    }

    fn check_free(&self, Spot { buffer, dtype, block }: &Spot) -> Result<()> {
        let Some((known, blocks)) = self.buffers.get(buffer) else { return Ok(()) };
        if (known, blocks[0].0.len()) != (dtype, block.0.len()) {
            return mismatch(format!("the moves to {buffer:?} differ in type or dimensions"));
        }
        if blocks.iter().any(|taken| taken.overlap(block).is_some()) {
            return mismatch(format!("two moves write the same part of {buffer:?}; use at()"));
        }
        Ok(())
    }

    /// How many bytes it writes, which is what a run moves.
    pub fn len_bytes(&self) -> u64 {
        let spots = self.steps.iter().flat_map(Step::spots);
        spots.map(|spot| spot.block.len_bytes(spot.dtype) as u64).sum()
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
        let (planned, holders) = (self.layout.splits.len(), version.0.len());
        if planned != holders {
            return mismatch(format!("the plan is for {planned} holders, and there are {holders}"));
        }
        self.check(buffers)?;
        let schedule = self.schedule.get_or_init(|| {
            let turn = usize::from(u16::from_le_bytes(random_bytes()));
            let limits = Limits { scratch_bytes: self.scratch_bytes, may_cut: true, turn };
            Schedule::new(self.steps.clone(), &self.layout, limits).map(Arc::new)
        });
        let (schedule, is_due) = (&schedule.clone()?, &vec![true; self.steps.len()]);
        let written = buffers.iter_mut().filter(|(name, _)| self.writes_to(name));
        let ends = Targets::new(version, schedule, written, &self.spoilt);
        Transfer { schedule, is_due, old_scales: &[], ends: &ends }.run().await?;
        ends.finish()
    }

    pub(crate) fn writes_to(&self, buffer: &str) -> bool {
        self.buffers.contains_key(buffer)
    }

    pub(crate) fn check(&self, buffers: &Buffers) -> Result<()> {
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

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({} bytes to {} buffers)", self.len_bytes(), self.buffers.len())
    }
}
