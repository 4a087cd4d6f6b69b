//! The elements in which two blocks differ: finding, checking and writing them.
//!
//! Elements are compared as bits, and have 1, 2, 4 or 8 bytes.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::checksum::{self, TILE_BYTES, padded};
use crate::processor::{prefetch_line, with_vectors};

/// So many runs of [`SAMPLE_BYTES`] show whether a block has changed throughout.
const SAMPLES: usize = 32;
const SAMPLE_BYTES: usize = 64;

macro_rules! by_width {
    ($width:expr, $function:ident($($argument:expr),*)) => {
        match $width {
            1 => $function::<u8>($($argument),*),
            2 => $function::<u16>($($argument),*),
            4 => $function::<u32>($($argument),*),
            _ => $function::<u64>($($argument),*),
        }
    };
}

/// The changes to one block. They may come from a peer, so no position is known to be in range.
#[derive(Clone, Copy)]
pub struct Changes<'a> {
    /// The size of an element, in bytes.
    pub width: usize,
    /// For each tile, how many changes there are up to its end.
    pub ends: &'a [u32],
    /// For each change, its element's position in its tile.
    pub offsets: &'a [u16],
    /// For each change, the new element.
    pub values: &'a [u8],
}

/// What a search has found. The lists are those of [`Changes`].
#[derive(Default)]
#[allow(missing_docs)]
pub struct Found {
    /// Of the new block.
    pub checksum: u64,
    pub ends: Vec<u32>,
    pub offsets: Vec<u16>,
    pub values: Vec<u8>,
}

/// A block inside a larger one.
#[derive(Clone, Debug)]
pub struct Place {
    /// The length of each run of neighbouring elements.
    pub run: usize,
    /// The length and the stride of each dimension around the runs, the innermost first.
    pub outer: Vec<(usize, usize)>,
}

impl Place {
    /// How far the element with this position in the block is from the first.
    #[inline(always)]
    pub fn offset(&self, position: usize) -> usize {
        let Some(((_, last_stride), inner)) = self.outer.split_last() else { return position };
        let (mut offset, mut rest) = (position % self.run, position / self.run);
        for &(len, stride) in inner {
            (offset, rest) = (offset + rest % len * stride, rest / len);
        }
        offset + rest * last_stride
    }

    fn numel(&self) -> usize {
        self.outer.iter().fold(self.run, |count, &(len, _)| count * len)
    }
}

/// The changes between two blocks of one size, unless there are more than `limit`.
pub fn search(width: usize, old: &[u8], new: &[u8], limit: usize) -> Option<Found> {
    by_width!(width, search_as(old, new, limit))
}

fn search_as<T: Pod + Eq>(old: &[u8], new: &[u8], limit: usize) -> Option<Found> {
    if is_dense::<T>(cast_slice(old), cast_slice(new), limit) {
        return None;
    }
    let mut found = Found::default();
    let ((old_tiles, old_rest), (new_tiles, new_rest)) = (old.as_chunks(), new.as_chunks());
    let last = (!new_rest.is_empty()).then(|| [old_rest, new_rest].map(padded));
    let tiles =
        old_tiles.iter().zip(new_tiles).chain(last.iter().map(|[old, new]| (&old.0, &new.0)));
    with_vectors(
        #[inline(always)]
        || {
            for (index, (old, new)) in tiles.enumerate() {
                search_tile::<T>(old, new, &mut found);
                found.checksum = found.checksum.wrapping_add(checksum::of_tile(index, new));
                if found.offsets.len() > limit {
                    return None;
                }
                found.ends.push(found.offsets.len() as u32);
            }
            Some(found)
        },
    )
}

/// Whether a sample has twice the share of changes that is allowed, which spares the search.
fn is_dense<T: Eq>(old: &[T], new: &[T], limit: usize) -> bool {
    let (step, len) = (new.len() / SAMPLES, SAMPLE_BYTES / size_of::<T>());
    if step < len {
        return false;
    }
    // They are unevenly apart, so that they fall in different columns.
    let starts = (0..SAMPLES).map(|sample| sample * step + sample * 7919 % (step - len + 1));
    let samples = starts.flat_map(|start| start..start + len);
    let changed = samples.filter(|&at| old[at] != new[at]).count();
    changed * new.len() > 2 * limit * SAMPLES * len
}

#[inline(always)]
fn search_tile<T: Pod + Eq>(old: &[u8; TILE_BYTES], new: &[u8; TILE_BYTES], found: &mut Found) {
    let (old, new): (&[T], &[T]) = (cast_slice(old), cast_slice(new));
    // A bit for each element, and one for each 64 that has any. With no branch in it, the loop that
    // waits for memory runs far ahead.
    let (mut masks, mut changed) = ([0u64; TILE_BYTES / 64], 0u64);
    let groups = old.as_chunks::<64>().0.iter().zip(new.as_chunks::<64>().0);
    for (group, (old, new)) in groups.enumerate() {
        let flags: [u8; 64] = std::array::from_fn(|at| u8::from(old[at] != new[at]));
        for (at, eight) in flags.as_chunks().0.iter().enumerate() {
            // The product has the low bit of each byte in its top byte.
            let bits = u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
            masks[group] |= bits << (8 * at);
        }
        changed |= u64::from(masks[group] != 0) << group;
    }
    while changed != 0 {
        let group = changed.trailing_zeros() as usize % 64;
        let at = group * 64 + masks[group].trailing_zeros() as usize;
        masks[group] &= masks[group] - 1;
        changed &= changed - u64::from(masks[group] == 0);
        found.offsets.push(at as u16);
        found.values.extend_from_slice(bytemuck::bytes_of(&new[at]));
    }
}

impl<'a> Changes<'a> {
    #[inline(always)]
    fn of_tile<T: Pod>(&self, tile: usize) -> impl Iterator<Item = (usize, T)> + use<'a, T> {
        let end = |tile: usize| self.ends.get(tile).map_or(0, |&end| end as usize);
        let range = end(tile.wrapping_sub(1))..end(tile);
        let offsets = self.offsets.get(range.clone()).unwrap_or_default();
        // An empty list need not be aligned.
        let values: &[T] = bytemuck::try_cast_slice(self.values).unwrap_or_default();
        let values = values.get(range).unwrap_or_default();
        offsets.iter().map(|&offset| usize::from(offset)).zip(values.iter().copied())
    }

    /// The checksum that a block would have with these changes. `span` starts at its first element.
    pub fn checksum_over(&self, span: &[u8], place: &Place) -> u64 {
        by_width!(self.width, checksum_as(self, span, place))
    }

    /// Makes the changes.
    pub fn write(&self, span: &mut [u8], place: &Place) {
        by_width!(self.width, write_as(self, span, place));
    }
}

fn checksum_as<T: Pod>(changes: &Changes<'_>, span: &[u8], place: &Place) -> u64 {
    let (span, numel, tile_len): (&[T], _, _) =
        (cast_slice(span), place.numel(), TILE_BYTES / size_of::<T>());
    let (mut tile, mut sum) = (padded(&[]), 0u64);
    with_vectors(
        #[inline(always)]
        || {
            for (index, start) in (0..numel).step_by(tile_len).enumerate() {
                let (elements, padding) =
                    cast_slice_mut::<_, T>(&mut tile.0).split_at_mut(tile_len.min(numel - start));
                padding.fill(T::zeroed());
                let mut done = 0;
                while done < elements.len() {
                    let len = (place.run - (start + done) % place.run).min(elements.len() - done);
                    elements[done..][..len]
                        .copy_from_slice(&span[place.offset(start + done)..][..len]);
                    done += len;
                }
                for (offset, value) in changes.of_tile(index) {
                    if let Some(element) = elements.get_mut(offset) {
                        *element = value;
                    }
                }
                sum = sum.wrapping_add(checksum::of_tile(index, &tile.0));
            }
            sum
        },
    )
}

fn write_as<T: Pod>(changes: &Changes<'_>, span: &mut [u8], place: &Place) {
    /// Every write misses the cache, so each waits here while the lines of so many are loaded.
    const AHEAD: usize = 32;
    let (span, numel, tile_len): (&mut [T], _, _) =
        (cast_slice_mut(span), place.numel(), TILE_BYTES / size_of::<T>());
    let (mut waiting, mut count) = ([(usize::MAX, T::zeroed()); AHEAD], 0);
    let write = |span: &mut [T], (offset, value): (usize, T)| {
        if let Some(element) = span.get_mut(offset) {
            *element = value;
        }
    };
    for (index, start) in (0..numel).step_by(tile_len).enumerate() {
        let len = tile_len.min(numel - start);
        for (offset, value) in changes.of_tile(index).filter(|&(offset, _)| offset < len) {
            let offset = place.offset(start + offset);
            prefetch_line(span.as_ptr().wrapping_add(offset).cast());
            write(span, std::mem::replace(&mut waiting[count % AHEAD], (offset, value)));
            count += 1;
        }
    }
    (count..count + AHEAD).for_each(|at| write(span, waiting[at % AHEAD]));
}
