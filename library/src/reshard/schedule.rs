//! The blocks that some steps read under one layout, in batches for each holder.
//!
//! Half of the scratch memory is for the batches under way, and half for the slice that a transform
//! is given.

use std::collections::BTreeMap;
use std::ops::Range;

use super::block::Block;
use super::layout::{Layout, fingerprint};
use super::serve::{Cut, Form};
use super::step::Step;
use super::{Result, mismatch};

pub(super) const BATCHES_AT_ONCE: usize = 4;
/// So that a batch's description stays small.
const BATCH_LIMIT_CUTS: usize = 4096;
/// With so many batches, searching, sending and checking overlap well.
const BATCHES: usize = 32;
/// A smaller batch spends too much of its time on messages.
const LEAST_BATCH_BYTES: usize = 8 << 20;
/// So that cores can share a batch, and a cut stays in a core's cache while it is cast and compared.
const CUTS_IN_A_BATCH: usize = 8;

pub(crate) struct Read {
    /// Its position among the steps.
    pub step: usize,
    pub cut: Cut,
}

pub(crate) struct Batch {
    pub holder: usize,
    pub reads: Vec<Read>,
    len_bytes: usize,
}

/// How a schedule is cut up.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub scratch_bytes: usize,
    /// False if each step must be one read, even of no elements.
    pub may_cut: bool,
    /// Spreads consumers over holders that have the same parts.
    pub turn: usize,
}

pub(crate) struct Schedule {
    pub steps: Vec<Step>,
    pub batches: Vec<Batch>,
    /// The batches that find the scales, and those that go straight to the buffers.
    pub(super) maxima: Range<usize>,
    pub(super) blocks: Range<usize>,
    /// Each step that has a hook, with its batches.
    pub(super) transforms: Vec<(usize, Range<usize>)>,
    /// The [`Layout::splits`] that it was made for.
    pub(super) splits: Vec<u64>,
    /// Equal for schedules that have the same batches.
    pub key: u64,
}

/// Batches that are being filled, by holder.
#[derive(Default)]
struct Stage(BTreeMap<usize, Vec<Batch>>);

impl Stage {
    fn add(&mut self, holder: usize, read: Read, len_bytes: usize, limit_bytes: usize) {
        let batches = self.0.entry(holder).or_default();
        let is_full = |it: &Batch| {
            it.len_bytes + len_bytes > limit_bytes || it.reads.len() == BATCH_LIMIT_CUTS
        };
        if batches.last().is_none_or(is_full) {
            batches.push(Batch { holder, reads: Vec::new(), len_bytes: 0 });
        }
        let batch = batches.last_mut().expect("there is one now");
        batch.reads.push(read);
        batch.len_bytes += len_bytes;
    }

    /// The holders take turns, so that all work at once.
    fn append_to(self, all: &mut Vec<Batch>) -> Range<usize> {
        let mut batches =
            Vec::from_iter(self.0.into_values().flat_map(|it| it.into_iter().enumerate()));
        batches.sort_by_key(|(turn, _)| *turn);
        let start = all.len();
        all.extend(batches.into_iter().map(|(_, batch)| batch));
        start..all.len()
    }
}

/// The parts of a block of a step's source, each with its holder and its piece there.
pub(super) fn cover(
    step: &Step,
    block: &Block,
    layout: &Layout,
    turn: usize,
) -> Result<Vec<(usize, usize, Block)>> {
    let found = step.source_in(layout)?.cover(block, turn);
    found.or_else(|gap| mismatch(format!("no holder has {:?} of {:?}", gap.0, step.source)))
}

impl Schedule {
    pub fn new(steps: Vec<Step>, layout: &Layout, limits: Limits) -> Result<Self> {
        let total_bytes: usize = steps.iter().map(|it| it.wanted.len_bytes(it.dtype)).sum();
        let most_bytes = limits.scratch_bytes / 2 / BATCHES_AT_ONCE;
        let batch_bytes = (total_bytes / BATCHES).max(LEAST_BATCH_BYTES).min(most_bytes);
        let add = |stage: &mut Stage, at: usize, block: &Block, form| -> Result<()> {
            let (step, stored) = (&steps[at], steps[at].source_in(layout)?.dtype);
            let widest = if step.dtype.bits() > stored.bits() { step.dtype } else { stored };
            let cut_bytes = match widest.bits() {
                _ if !limits.may_cut => usize::MAX,
                // Those cannot be cut just anywhere.
                ..8 => most_bytes,
                _ => batch_bytes / CUTS_IN_A_BATCH,
            };
            let mut found = cover(step, block, layout, limits.turn + at)?;
            if !limits.may_cut && found.is_empty() {
                let first = step.source_in(layout)?.holders().next();
                found.extend(first.map(|(holder, piece)| (holder, piece, block.clone())));
            }
            for (holder, piece, overlap) in found {
                for block in overlap.cut(cut_bytes.saturating_mul(8) / widest.bits()) {
                    let len_bytes = block.len_bytes(widest);
                    let cut = Cut { piece, block, dtype: step.dtype, form };
                    stage.add(holder, Read { step: at, cut }, len_bytes, batch_bytes);
                }
            }
            Ok(())
        };
        let (mut batches, mut transforms) = (Vec::new(), Vec::new());
        let (mut maxima, mut blocks) = (Stage::default(), Stage::default());
        for (at, step) in steps.iter().enumerate() {
            if let Some((scales, _)) = step.quantized {
                let around = scales.around(&step.wanted, &step.whole);
                add(&mut maxima, at, &around, Form::Maxima(scales))?;
                add(&mut blocks, at, &step.wanted, Form::Fp8(scales))?;
            } else if step.hook.is_some() {
                let mut stage = Stage::default();
                add(&mut stage, at, &step.wanted, Form::Plain)?;
                transforms.push((at, stage.append_to(&mut batches)));
            } else {
                add(&mut blocks, at, &step.wanted, Form::Plain)?;
            }
        }
        let (maxima, blocks) = (maxima.append_to(&mut batches), blocks.append_to(&mut batches));
        let splits = layout.splits.clone();
        let key = fingerprint(&(&steps, &splits, batch_bytes, limits.may_cut, limits.turn));
        Ok(Self { steps, batches, maxima, blocks, transforms, splits, key })
    }

    /// The buffer and the block of it that a read goes to, if it goes there as it is.
    pub fn place_of(&self, Read { step, cut }: &Read) -> Option<(&str, Block)> {
        let step = &self.steps[*step];
        let is_direct = step.hook.is_none() && !matches!(cut.form, Form::Maxima(_));
        is_direct.then(|| (&*step.spot.buffer, step.place_of(&cut.block)))
    }
}
