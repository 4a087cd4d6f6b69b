//! The model, and what stands in for an optimizer.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::Result;
use stayput::prelude::*;
use stayput::reshard::{Piece, Pieces, share};
use stayput::safetensors::Checkpoint;

use super::seeded;

/// Types of under a byte cannot be cut just anywhere, and a scalar not at all.
pub fn can_split(dtype: DType, shape: &[usize]) -> bool {
    dtype.bits() >= 8 && !shape.is_empty()
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Training {
    /// Without one, seeded tensors with GPT-2's shapes.
    pub model: Option<PathBuf>,
    /// The share of each tensor's elements that a step changes. Without one, only the first.
    pub changed: Option<f64>,
}

impl Training {
    /// One rank's rows of every tensor. It reads no others.
    pub fn load(&self, rank: usize, ranks: usize) -> Result<Pieces> {
        let mut pieces = Pieces::new();
        let Some(model) = &self.model else {
            for named in seeded::tensors() {
                let (name, whole) = named?;
                pieces.insert(name, Piece::share_of(&whole, 0, rank, ranks)?);
            }
            return Ok(pieces);
        };
        let checkpoint = Checkpoint::open(model)?;
        for (name, dtype, whole) in checkpoint.iter() {
            let piece = if can_split(dtype, whole) {
                let (rows, mut offsets) = (share(whole[0], rank, ranks), vec![0; whole.len()]);
                offsets[0] = rows.start;
                Piece::new(checkpoint.load_slice(name, 0, rows)?, whole, &offsets)?
            } else {
                Piece::whole(checkpoint.load(name)?)
            };
            pieces.insert(name.to_owned(), piece);
        }
        Ok(pieces)
    }

    /// Takes some rows of a tensor through these steps. Each flips one bit in some elements, at places
    /// that depend only on the name and the step.
    pub fn train(&self, name: &str, piece: &mut Piece, steps: Range<u64>) -> Result<()> {
        let (dtype, device) = (piece.tensor().dtype(), piece.tensor().device());
        // Elements that share a byte count as one.
        let width = dtype.bits().div_ceil(8);
        let count = |shape: &[usize]| shape.iter().product::<usize>() * dtype.bits() / 8 / width;
        let whole = piece.whole_shape();
        let first = piece.offsets().first().map_or(0, |row| row * count(&whole[1..]));
        let count = count(whole);
        // The lowest bit that a cast to bf16 keeps.
        let bit = match dtype {
            DType::F16 => 3,
            DType::F32 => 16,
            DType::F64 => 45,
            _ => 0,
        };
        let mut tensor = piece.tensor().to_device(Device::CPU)?;
        // What is published is never written, so this makes a copy.
        let bytes = tensor.make_mut_bytes()?;
        for step in steps {
            let seed = BuildHasherDefault::<DefaultHasher>::new().hash_one((name, step));
            let mut flip = |place: usize| {
                let byte =
                    place.checked_sub(first).and_then(|at| bytes.get_mut(at * width + bit / 8));
                byte.into_iter().for_each(|byte| *byte ^= 1 << (bit % 8));
            };
            match self.changed {
                Some(share) => pick((share * count as f64).ceil() as usize, count, seed, flip),
                None => flip(0),
            }
        }
        *piece.tensor_mut() = tensor.to_device(device)?;
        Ok(())
    }
}

/// Gives `visit` so many different places out of `count`, each set as likely as any other.
fn pick(wanted: usize, count: usize, seed: u64, mut visit: impl FnMut(usize)) {
    if wanted == count {
        return (0..count).for_each(visit);
    }
    let (mut random, mut taken) = (fastrand::Rng::with_seed(seed), vec![0u64; count.div_ceil(64)]);
    // Robert Floyd's way, which needs no second tries.
    for last in count - wanted..count {
        let drawn = random.usize(..=last);
        let place = if taken[drawn / 64] >> (drawn % 64) & 1 == 1 { last } else { drawn };
        taken[place / 64] |= 1 << (place % 64);
        visit(place);
    }
}
