//! Reading one version by a schedule. Plans, readers and replicas all do it through here, and differ
//! in where they get a batch and what they do with it.

use std::collections::BTreeMap;
use std::ops::Range;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use stayput_gpu_objects::delta::{Change, Write};
use stayput_gpu_objects::{Device, Tensor};

use super::block::Block;
use super::scales::scale;
use super::schedule::{BATCHES_AT_ONCE, Read, Schedule};
use super::serve::{Form, Item, Order};
use super::step::Spot;
use super::{ReshardError, mismatch};

/// By the name of their buffer.
pub(crate) type Writes = BTreeMap<String, Vec<Write>>;

/// For each step, the scales of the cells that it touches. Most have none.
pub(crate) type StepScales = Vec<Vec<f32>>;

/// Some of the reads of one batch.
pub(crate) struct Request {
    pub batch: usize,
    /// Positions in the batch, one for each item of the order.
    pub reads: Vec<usize>,
    pub order: Order,
}

/// The two ends of a transfer.
pub(crate) trait Ends {
    type Error: From<ReshardError>;

    /// A change for each read. It is whole unless the read [has a place](Schedule::place_of).
    async fn fetch(&self, request: &Request) -> Result<Vec<Change>, Self::Error>;

    /// Takes what a batch has brought, or else scales or a hook's result.
    async fn land(&self, writes: Writes, batch: Option<usize>) -> Result<(), Self::Error>;

    /// Where a buffer is.
    fn device(&self, buffer: &str) -> Device;
}

pub(crate) struct Transfer<'a, E> {
    pub schedule: &'a Schedule,
    /// For each step, whether its source may have changed.
    pub is_due: &'a [bool],
    /// Those that the buffers were last quantised with, if they are known.
    pub old_scales: &'a [Vec<f32>],
    pub ends: &'a E,
}

fn whole_write(Spot { buffer, block, .. }: &Spot, tensor: Tensor) -> (String, Write) {
    (buffer.clone(), Write { block: block.0.clone(), change: Change::Whole(tensor) })
}

fn by_buffer(writes: impl IntoIterator<Item = (String, Write)>) -> Writes {
    let mut all = Writes::new();
    writes.into_iter().for_each(|(buffer, write)| all.entry(buffer).or_default().push(write));
    all
}

fn expect_whole(change: &Change) -> Result<&Tensor, ReshardError> {
    match change {
        Change::Whole(tensor) => Ok(tensor),
        Change::Delta(_) => mismatch("a holder gave changes for what has no base".into()),
    }
}

impl<E: Ends> Transfer<'_, E> {
    pub async fn run(&self) -> Result<StepScales, E::Error> {
        let scales = self.find_scales().await?;
        let mut batches = Batches::new(self, self.schedule.blocks.clone(), &scales);
        while let Some((request, changes)) = batches.next(|it| self.fetch(it)).await? {
            let write = |(read, change): (&Read, Change)| {
                let (buffer, block) =
                    self.schedule.place_of(read).expect("these batches have places");
                (buffer.to_owned(), Write { block: block.0, change })
            };
            let writes = by_buffer(self.reads(&request).zip(changes).map(write));
            self.ends.land(writes, Some(request.batch)).await?;
        }
        drop(batches);
        for (step, batches) in self.schedule.transforms.iter().filter(|it| self.is_due[it.0]) {
            self.transform(*step, batches.clone()).await?;
        }
        let writes = self.scale_writes(&scales)?;
        if !writes.is_empty() {
            self.ends.land(writes, None).await?;
        }
        Ok(scales)
    }

    fn reads<'b>(&'b self, request: &'b Request) -> impl Iterator<Item = &'b Read> + Send {
        request.reads.iter().map(|&at| &self.schedule.batches[request.batch].reads[at])
    }

    async fn fetch(&self, request: Request) -> Result<(Request, Vec<Change>), E::Error> {
        let changes = self.ends.fetch(&request).await?;
        if changes.len() != request.reads.len() {
            mismatch::<()>("a holder gave other blocks than it was asked for".into())?;
        }
        Ok((request, changes))
    }

    /// For each cell of a cut, its position among those of its step.
    fn cells_of(&self, Read { step, cut }: &Read) -> Vec<usize> {
        let step = &self.schedule.steps[*step];
        let (Form::Maxima(kind) | Form::Fp8(kind)) = cut.form else { return Vec::new() };
        kind.cells(&cut.block, &step.whole).positions_in(&kind.cells(&step.wanted, &step.whole))
    }

    /// A cell's largest magnitude is the largest of those in the cuts that share it.
    async fn find_scales(&self) -> Result<StepScales, E::Error> {
        let cells = self.schedule.steps.iter().map(|step| step.quantized.as_ref());
        let mut maxima =
            Vec::from_iter(cells.map(|it| vec![0; it.map_or(0, |it| it.1.block.numel())]));
        let mut batches = Batches::new(self, self.schedule.maxima.clone(), &[]);
        while let Some((request, changes)) = batches.next(|it| self.fetch(it)).await? {
            for (read, change) in self.reads(&request).zip(&changes) {
                let found = expect_whole(change)?.to_vec::<u32>().map_err(ReshardError::from)?;
                for (cell, found) in self.cells_of(read).into_iter().zip(found) {
                    maxima[read.step][cell] = found.max(maxima[read.step][cell]);
                }
            }
        }
        let scales = |(step, maxima): (usize, Vec<u32>)| match self.is_due[step] {
            true => maxima.into_iter().map(scale).collect(),
            false => self.old_scales.get(step).cloned().unwrap_or_default(),
        };
        Ok(maxima.into_iter().enumerate().map(scales).collect())
    }

    fn scale_writes(&self, scales: &StepScales) -> Result<Writes, ReshardError> {
        let mut writes = Vec::new();
        for ((step, scales), &is_due) in self.schedule.steps.iter().zip(scales).zip(self.is_due) {
            if let Some((_, spot)) = step.quantized.as_ref().filter(|_| is_due) {
                writes.push(whole_write(spot, Tensor::from_slice(&spot.block.shape(), scales)?));
            }
        }
        Ok(by_buffer(writes))
    }

    /// Reads a step's slice into scratch memory, and lands what its hook makes of that.
    async fn transform(&self, step: usize, batches: Range<usize>) -> Result<(), E::Error> {
        let step = &self.schedule.steps[step];
        let (Spot { buffer, block, .. }, wanted) = (&step.spot, &step.wanted);
        let mut scratch = Tensor::allocate(self.ends.device(buffer), step.dtype, &wanted.shape())
            .map_err(ReshardError::from)?;
        let mut batches = Batches::new(self, batches, &[]);
        while let Some((request, changes)) = batches.next(|it| self.fetch(it)).await? {
            for (read, change) in self.reads(&request).zip(&changes) {
                let offsets = Block::offsets_in(&read.cut.block, wanted);
                scratch.write_block(&offsets, expect_whole(change)?).map_err(ReshardError::from)?;
            }
        }
        let hook = step.hook.as_ref().expect("it is among the transforms");
        let result = hook(scratch).map_err(ReshardError::from)?;
        if (result.dtype(), result.shape()) != (step.dtype, &block.shape()[..]) {
            let (dtype, shape) = (step.dtype, block.shape());
            mismatch::<()>(format!(
                "the transform for {buffer:?} gave {result:?}, not {dtype} {shape:?}"
            ))?;
        }
        self.ends.land(by_buffer([whole_write(&step.spot, result)]), None).await
    }

    /// `None` if none of the batch's reads is due.
    fn request(&self, at: usize, scales: &[Vec<f32>]) -> Option<Request> {
        let batch = &self.schedule.batches[at];
        let is_due = |read: &usize| self.is_due[batch.reads[*read].step];
        let reads = Vec::from_iter((0..batch.reads.len()).filter(is_due));
        let item = |&read: &usize| {
            let read = &batch.reads[read];
            let cells = self.cells_of(read);
            let of_cut = |all: &[Vec<f32>]| {
                let all = all.get(read.step).map_or(&[][..], Vec::as_slice);
                Vec::from_iter(cells.iter().filter_map(|&cell| all.get(cell).copied()))
            };
            let (scales, old) = (of_cut(scales), of_cut(self.old_scales));
            let differs = |(at, old): &(usize, f32)| scales.get(*at).is_some_and(|new| new != old);
            let old_scales = old.into_iter().enumerate().filter(differs).collect();
            Item { cut: read.cut.clone(), scales, old_scales }
        };
        let order = Order {
            split: self.schedule.splits[batch.holder],
            items: reads.iter().map(item).collect(),
        };
        (!reads.is_empty()).then_some(Request { batch: at, reads, order })
    }
}

/// Some batches, of which a few are under way at a time.
struct Batches<'a, E, F> {
    transfer: &'a Transfer<'a, E>,
    waiting: Range<usize>,
    scales: &'a [Vec<f32>],
    under_way: FuturesUnordered<F>,
}

impl<'a, E: Ends, T, F: Future<Output = Result<T, E::Error>>> Batches<'a, E, F> {
    fn new(transfer: &'a Transfer<'a, E>, waiting: Range<usize>, scales: &'a [Vec<f32>]) -> Self {
        Self { transfer, waiting, scales, under_way: FuturesUnordered::new() }
    }

    async fn next(&mut self, fetch: impl Fn(Request) -> F) -> Result<Option<T>, E::Error> {
        while self.under_way.len() < BATCHES_AT_ONCE
            && let Some(batch) = self.waiting.next()
        {
            self.under_way.extend(self.transfer.request(batch, self.scales).map(&fetch));
        }
        self.under_way.next().await.transpose()
    }
}
