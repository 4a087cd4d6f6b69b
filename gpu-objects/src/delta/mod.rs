//! What has changed in a block of a tensor, on the host or on a GPU.
//!
//! A block's elements are counted in row-major order, in tiles of 4 KiB. A delta has three lists in
//! one tensor on the block's device: the new values, how many of them there are up to each tile's end
//! (`u32`), and each one's position in its tile (`u16`).

mod write;

use std::ops::Range;

use bytemuck::cast_slice;
use serde::{Deserialize, Serialize};
use stayput_cpu_kernels::checksum::TILE_BYTES;
use stayput_cpu_kernels::delta::{self as host, Changes};
pub use write::{Write, write_all};

use crate::{DType, Device, Tensor, TensorError, cuda};

/// A block's new content.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    /// All of it.
    Whole(Tensor),
    /// How it differs from the old.
    Delta(Delta),
}

/// The new block's checksum, how many elements have changed, and the lists if any has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Delta(u64, usize, Option<Tensor>);

/// Where a delta's lists lie in its tensor, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lists {
    pub width: usize,
    pub tiles: usize,
    pub count: usize,
}

impl Lists {
    pub fn of(block: &Tensor, count: usize) -> Self {
        let (width, tiles) = (block.dtype().size_bytes(), block.len_bytes().div_ceil(TILE_BYTES));
        Self { width, tiles, count }
    }

    fn values(self) -> Range<usize> {
        0..self.count * self.width
    }

    pub fn ends(self) -> Range<usize> {
        let start = self.values().end.next_multiple_of(4);
        start..start + 4 * self.tiles
    }

    pub fn offsets(self) -> Range<usize> {
        self.ends().end..self.ends().end + 2 * self.count
    }

    pub fn words(self) -> usize {
        self.offsets().end.div_ceil(8)
    }

    /// Whether a tensor has the form of these lists.
    pub fn fit(self, data: &Tensor) -> bool {
        u32::try_from(self.count).is_ok()
            && (data.dtype(), data.shape()) == (DType::U64, &[self.words()])
            && data.is_contiguous()
    }

    fn in_bytes(self, bytes: &[u8]) -> Changes<'_> {
        let (ends, offsets) = (cast_slice(&bytes[self.ends()]), cast_slice(&bytes[self.offsets()]));
        Changes { width: self.width, ends, offsets, values: &bytes[self.values()] }
    }
}

/// Whether a block's changes can be found, checked and written.
fn takes_deltas(block: &Tensor) -> bool {
    let repeats = block.shape().iter().zip(block.strides()).any(|(&len, &by)| len > 1 && by == 0);
    (block.device().is_cpu() || block.device().kind() == cuda::KIND)
        && !block.dtype().is_packed()
        && u32::try_from(block.numel()).is_ok_and(|numel| numel > 0)
        && !repeats
}

impl Change {
    /// A delta if that takes at most half the bytes of the new block, or else the block. On a GPU it
    /// waits for the device's stream.
    pub fn between(old: &Tensor, new: Tensor) -> Result<Self, TensorError> {
        let is_alike =
            (old.device(), old.dtype(), old.shape()) == (new.device(), new.dtype(), new.shape());
        if !is_alike || !takes_deltas(old) || !takes_deltas(&new) {
            return Ok(Self::Whole(new));
        }
        let (old, packed) = (old.contiguous()?, new.contiguous()?);
        let limit = new.len_bytes() / 2 / (new.dtype().size_bytes() + 2);
        let search = if new.device().is_cpu() { search_host } else { search_gpu };
        Ok(search(&old, &packed, limit)?.map_or(Self::Whole(packed), Self::Delta))
    }

    /// The tensor that it has, if any.
    pub fn tensor(&self) -> Option<&Tensor> {
        match self {
            Self::Whole(block) => Some(block),
            Self::Delta(Delta(.., data)) => data.as_ref(),
        }
    }

    /// The same, ready to be written on a device with no allocation.
    pub fn to_device(&self, device: Device) -> Result<Self, TensorError> {
        let moved = |tensor: &Tensor| tensor.to_device(device)?.contiguous();
        Ok(match self {
            Self::Whole(block) => Self::Whole(moved(block)?),
            Self::Delta(Delta(checksum, count, data)) => {
                Self::Delta(Delta(*checksum, *count, data.as_ref().map(moved).transpose()?))
            }
        })
    }
}

fn search_host(old: &Tensor, new: &Tensor, limit: usize) -> Result<Option<Delta>, TensorError> {
    let found = host::search(new.dtype().size_bytes(), old.as_bytes()?, new.as_bytes()?, limit);
    let Some(found) = found else { return Ok(None) };
    let lists = Lists::of(new, found.offsets.len());
    let fill = |bytes: &mut [u8]| {
        bytes.fill(0);
        bytes[lists.values()].copy_from_slice(&found.values);
        bytes[lists.ends()].copy_from_slice(cast_slice(&found.ends));
        bytes[lists.offsets()].copy_from_slice(cast_slice(&found.offsets));
        Ok(())
    };
    let data = (lists.count > 0).then(|| Tensor::on_host(DType::U64, &[lists.words()], fill));
    Ok(Some(Delta(found.checksum, lists.count, data.transpose()?)))
}

fn search_gpu(old: &Tensor, new: &Tensor, limit: usize) -> Result<Option<Delta>, TensorError> {
    let compared = cuda::Comparison::of(old, new)?;
    let count = compared.counts.iter().map(|&count| count as usize).sum();
    if count > limit {
        return Ok(None);
    }
    let data = (count > 0).then(|| compared.list(Lists::of(new, count))).transpose()?;
    Ok(Some(Delta(compared.checksum, count, data)))
}

impl Delta {
    /// The lists for a block, unless they are empty. The error is for those of another form or device.
    fn lists(&self, block: &Tensor) -> Result<Option<(Lists, &Tensor)>, TensorError> {
        let (Self(_, count, data), lists) = (self, Lists::of(block, self.1));
        match data {
            None if *count == 0 => Ok(None),
            Some(data) if lists.fit(data) && data.device() == block.device() => {
                Ok(Some((lists, data)))
            }
            _ => Err(TensorError::shape(block.shape(), "a delta does not fit it")),
        }
    }

    /// Whether writing this to a block would give the new one, by its checksum. Both are on one
    /// device. On a GPU it waits for the device's stream.
    pub fn mends(&self, block: &Tensor) -> Result<bool, TensorError> {
        let (true, Ok(lists)) = (takes_deltas(block), self.lists(block)) else { return Ok(false) };
        let checksum = match lists {
            _ if block.device().is_cpu() => {
                let width = block.dtype().size_bytes();
                let changes = match lists {
                    Some((lists, data)) => lists.in_bytes(data.as_bytes()?),
                    None => Changes { width, ends: &[], offsets: &[], values: &[] },
                };
                changes.checksum_over(block.span_bytes()?, &block.layout().place())
            }
            Some((lists, data)) => {
                let copy = block.copy()?;
                cuda::write_changes(&copy, lists, data)?;
                cuda::checksum(&copy)?
            }
            None => cuda::checksum(block)?,
        };
        Ok(checksum == self.0)
    }
}
