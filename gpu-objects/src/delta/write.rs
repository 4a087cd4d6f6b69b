//! Writing many changes to many tensors at once.

use std::ops::Range;

use stayput_cpu_kernels::delta::{Changes, Place};
use stayput_cpu_kernels::{copy_past_cache, in_parallel};

use super::{Change, takes_deltas};
use crate::layout::Layout;
use crate::{DType, Tensor, TensorError, cuda};

/// A write to the host costs about as much as a copy of this many bytes.
const SCATTERED_BYTES: usize = 64;
/// More than this does not stay in the cache anyway.
const CACHE_BYTES: usize = 4 << 20;

/// A change, and the block of a tensor that it is for. Both are on one device.
#[derive(Clone, Debug)]
pub struct Write {
    /// A range along each dimension.
    pub block: Vec<Range<usize>>,
    /// It comes from [`Change::to_device`].
    pub change: Change,
}

/// One write to the host, and the bytes of its tensor from the block's first element to its last.
struct HostWrite<'a>(Range<usize>, Source<'a>);

enum Source<'a> {
    Whole(&'a [u8], Layout, DType),
    Delta(Changes<'a>, Place),
}

/// Makes the writes, whose blocks do not overlap: on the host with all cores, and on a GPU by
/// queueing them. A tensor that is not [unique](Tensor::is_unique) becomes a copy first.
///
/// The host's are all checked before the first is made.
pub fn write_all<'a>(
    tensors: impl IntoIterator<Item = (&'a mut Tensor, &'a [Write])>,
) -> Result<(), TensorError> {
    let (mut jobs, mut cost_bytes) = (Vec::new(), 0);
    for (tensor, writes) in tensors {
        let writes = Vec::from_iter(writes.iter().filter(|it| it.change.tensor().is_some()));
        if writes.is_empty() {
            continue;
        }
        tensor.make_unique()?;
        if !tensor.device().is_cpu() {
            writes.into_iter().try_for_each(|write| write_to_device(tensor, write))?;
            continue;
        }
        let checked = writes.into_iter().map(|write| HostWrite::of(tensor, write));
        let checked = checked.collect::<Result<Vec<_>, _>>()?;
        cost_bytes += checked.iter().map(HostWrite::cost_bytes).sum::<usize>();
        split(tensor.make_mut_bytes()?, checked, &mut jobs);
    }
    let copy = match cost_bytes {
        ..CACHE_BYTES => |from: &[u8], to: &mut [u8]| to.copy_from_slice(from),
        _ => copy_past_cache,
    };
    in_parallel(jobs.into_iter(), cost_bytes, |(start, bytes, writes)| {
        for HostWrite(span, source) in writes {
            source.write(&mut bytes[span.start - start..span.end - start], copy);
        }
    });
    Ok(())
}

/// Some bytes of a tensor, where they start in it, and the writes that lie inside them.
type Job<'a> = (usize, &'a mut [u8], Vec<HostWrite<'a>>);

/// Writes whose spans overlap, as columns' do, are one job.
fn split<'a>(mut bytes: &'a mut [u8], mut writes: Vec<HostWrite<'a>>, jobs: &mut Vec<Job<'a>>) {
    writes.sort_by_key(|write| write.0.start);
    let (mut writes, mut start) = (writes.into_iter().peekable(), 0);
    while let Some(first) = writes.next() {
        let (mut end, mut together) = (first.0.end, vec![first]);
        while let Some(next) = writes.next_if(|next| next.0.start < end) {
            end = end.max(next.0.end);
            together.push(next);
        }
        let (ours, rest) = bytes.split_at_mut(end - start);
        jobs.push((start, ours, together));
        (bytes, start) = (rest, end);
    }
}

impl<'a> HostWrite<'a> {
    fn of(tensor: &Tensor, write: &'a Write) -> Result<Self, TensorError> {
        let block = checked_block(tensor, write)?;
        let source = match &write.change {
            Change::Whole(new) => {
                Source::Whole(new.as_bytes()?, block.layout().clone(), block.dtype())
            }
            Change::Delta(delta) => {
                let (lists, data) = delta.lists(&block)?.expect("empty ones were left out");
                Source::Delta(lists.in_bytes(data.as_bytes()?), block.layout().place())
            }
        };
        let (span, origin) = (block.region_key().1, tensor.region_key().1.start);
        Ok(Self(span.start - origin..span.end - origin, source))
    }

    fn cost_bytes(&self) -> usize {
        match &self.1 {
            Source::Whole(bytes, ..) => bytes.len(),
            Source::Delta(changes, _) => changes.offsets.len() * SCATTERED_BYTES,
        }
    }
}

impl Source<'_> {
    fn write(self, span: &mut [u8], copy: fn(&[u8], &mut [u8])) {
        match self {
            Self::Whole(mut bytes, layout, dtype) => {
                for run in layout.runs(dtype) {
                    let (part, rest) = bytes.split_at(run.len());
                    copy(part, &mut span[run]);
                    bytes = rest;
                }
            }
            Self::Delta(changes, place) => changes.write(span, &place),
        }
    }
}

fn checked_block(tensor: &Tensor, Write { block, change }: &Write) -> Result<Tensor, TensorError> {
    tensor.check_valid()?;
    let block = tensor.block(block)?;
    let fits = match change {
        Change::Whole(new) => (new.dtype(), new.shape()) == (block.dtype(), block.shape()),
        Change::Delta(_) => takes_deltas(&block),
    };
    if !fits {
        return Err(TensorError::shape(block.shape(), format!("{change:?} does not fit it")));
    }
    Ok(block)
}

fn write_to_device(tensor: &mut Tensor, write: &Write) -> Result<(), TensorError> {
    let block = checked_block(tensor, write)?;
    match &write.change {
        Change::Whole(new) => {
            drop(block);
            tensor.write_block(&Vec::from_iter(write.block.iter().map(|range| range.start)), new)
        }
        Change::Delta(delta) => {
            let (lists, data) = delta.lists(&block)?.expect("empty ones were left out");
            cuda::write_changes(&block, lists, data)
        }
    }
}
