//! Finding, checking and writing a block's changes on a GPU.

#![allow(unsafe_code)]

use stayput_cpu_kernels::checksum::TILE_BYTES;
use stayput_cpu_kernels::delta::Place;

use super::module::{BLOCK_THREADS, Module, argument};
use super::queue::queue;
use crate::delta::Lists;
use crate::layout::DIMS_LIMIT;
use crate::{DType, Device, Tensor, TensorError};

/// Each block of threads ends with an atomic addition for each thread, so it takes several tiles.
const BLOCK_TILES: u64 = 8;
const SUM_WORDS: usize = BLOCK_THREADS as usize;

/// The kernels load 16 bytes at a time.
fn aligned(block: &Tensor) -> Result<Tensor, TensorError> {
    let is_aligned = block.is_contiguous() && block.device_address()?.is_multiple_of(16);
    if is_aligned { Ok(block.clone()) } else { block.copy() }
}

fn blocks(len_bytes: usize) -> u64 {
    (len_bytes.div_ceil(TILE_BYTES) as u64).div_ceil(BLOCK_TILES)
}

/// Two blocks of one type and shape on one GPU, which are not empty.
pub(crate) struct Comparison {
    old: Tensor,
    new: Tensor,
    /// Of the new block.
    pub checksum: u64,
    /// The changes in each tile.
    pub counts: Vec<u32>,
}

impl Comparison {
    /// It waits for the device's stream.
    pub fn of(old: &Tensor, new: &Tensor) -> Result<Self, TensorError> {
        let (old, new) = (aligned(old)?, aligned(new)?);
        let (checksum, counts) = count(Some(&old), &new)?;
        Ok(Self { old, new, checksum, counts })
    }

    /// Queues the listing of the changes.
    pub fn list(&self, lists: Lists) -> Result<Tensor, TensorError> {
        let Self { old, new, counts, .. } = self;
        assert_eq!(lists, Lists::of(new, counts.iter().map(|&count| count as usize).sum()));
        let starts = counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count)));
        let mut data = Tensor::allocate(new.device(), DType::U64, &[lists.words()])?;
        data.write_bytes(lists.ends().start, bytemuck::cast_slice(&Vec::from_iter(starts)))?;
        let start = data.device_address_mut()?;
        let arguments = [
            old.device_address()?,
            new.device_address()?,
            new.len_bytes() as u64,
            lists.width as u64,
            start,
            start + lists.ends().start as u64,
            start + lists.offsets().start as u64,
        ];
        let (arguments, blocks) = (arguments.each_ref().map(argument), blocks(new.len_bytes()));
        // SAFETY: these are the kernel's arguments. The blocks are aligned, and have not changed
        // since they were counted, so the lists have room for what it finds.
        unsafe { queue(Module::Delta, "list_changes", blocks, &arguments, &[old, new, &data]) }?;
        Ok(data)
    }
}

/// Both are aligned, and of one size.
fn count(old: Option<&Tensor>, new: &Tensor) -> Result<(u64, Vec<u32>), TensorError> {
    let tiles = old.map_or(0, |_| new.len_bytes().div_ceil(TILE_BYTES));
    let mut totals =
        Tensor::zeros(DType::U64, &[SUM_WORDS + tiles.div_ceil(2)])?.to_device(new.device())?;
    let start = totals.device_address_mut()?;
    let arguments = [
        old.map_or(Ok(0), Tensor::device_address)?,
        new.device_address()?,
        new.len_bytes() as u64,
        new.dtype().size_bytes() as u64,
        start,
        start + 8 * SUM_WORDS as u64,
    ];
    let (arguments, blocks) = (arguments.each_ref().map(argument), blocks(new.len_bytes()));
    let used = [old.unwrap_or(new), new, &totals];
    // SAFETY: these are the kernel's arguments. It reads the blocks, and adds to a sum for each
    // thread and, given `old`, a count for each tile.
    unsafe { queue(Module::Delta, "count_changes", blocks, &arguments, &used) }?;
    let totals = totals.to_device(Device::CPU)?;
    let (sums, counts) = totals.as_slice::<u64>()?.split_at(SUM_WORDS);
    let checksum = sums.iter().fold(0u64, |sum, &part| sum.wrapping_add(part));
    Ok((checksum, bytemuck::cast_slice(counts)[..tiles].to_vec()))
}

/// Of a block that is not empty. It waits for the device's stream.
pub(crate) fn checksum(block: &Tensor) -> Result<u64, TensorError> {
    Ok(count(None, &aligned(block)?)?.0)
}

/// The `Place` of `delta.cu`.
#[repr(C)]
struct RawPlace {
    numel: usize,
    run: usize,
    dims: usize,
    outer: [[usize; 2]; DIMS_LIMIT],
}

/// Queues the writing of changes to a block. `data` has the lists, on the same GPU.
///
/// `block` is a view of a tensor that is unique but for it. A kernel is the only reader that could
/// tell if it were not.
pub(crate) fn write_changes(
    block: &Tensor,
    lists: Lists,
    data: &Tensor,
) -> Result<(), TensorError> {
    assert!(lists == Lists::of(block, lists.count) && lists.fit(data));
    assert_eq!(block.device(), data.device());
    let Place { run, outer } = block.layout().place();
    let mut place = RawPlace { numel: block.numel(), run, dims: outer.len(), outer: [[0; 2]; _] };
    place.outer.iter_mut().zip(outer).for_each(|(raw, dim)| *raw = dim.into());
    let (to, start) = (block.device_address()?, data.device_address()?);
    let rest = [
        lists.width as u64,
        lists.count as u64,
        start,
        start + lists.ends().start as u64,
        start + lists.offsets().start as u64,
    ];
    let arguments =
        [&[argument(&to), argument(&place)][..], &rest.each_ref().map(argument)].concat();
    let blocks = (lists.tiles as u64).div_ceil(BLOCK_THREADS / 32);
    // SAFETY: these are the kernel's arguments. It reads only inside the lists, which `data` has,
    // and writes only elements of the block.
    unsafe { queue(Module::Delta, "write_changes", blocks, &arguments, &[block, data]) }
}
