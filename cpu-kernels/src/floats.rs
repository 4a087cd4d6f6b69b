//! Casts between float types, each by way of `f32`.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::processor::with_vectors;

/// How many elements are `f32` at a time.
pub(crate) const CHUNK: usize = 512;

/// A type of float. Bytes of one are aligned for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Float {
    F16,
    BF16,
    F32,
    F64,
}

#[inline(always)]
fn map<A: Pod, B: Pod>(from: &[A], to: &mut [B], convert: impl Fn(A) -> B) {
    to.iter_mut().zip(from).for_each(|(to, &from)| *to = convert(from));
}

impl Float {
    pub(crate) fn width(self) -> usize {
        match self {
            Self::F16 | Self::BF16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    /// At most [`CHUNK`] elements as `f32`.
    #[inline(always)]
    pub(crate) fn widen<'a>(self, from: &'a [u8], scratch: &'a mut [f32; CHUNK]) -> &'a [f32] {
        let to = &mut scratch[..from.len() / self.width()];
        match self {
            Self::F16 => cast_slice::<_, f16>(from).convert_to_f32_slice(to),
            Self::BF16 => map(cast_slice(from), to, bf16::to_f32),
            Self::F32 => return cast_slice(from),
            Self::F64 => map(cast_slice(from), to, |x: f64| x as f32),
        }
        to
    }

    #[inline(always)]
    fn narrow(self, from: &[f32], to: &mut [u8]) {
        match self {
            Self::F16 => cast_slice_mut::<_, f16>(to).convert_from_f32_slice(from),
            Self::BF16 => map(from, cast_slice_mut(to), bf16::from_f32),
            Self::F32 => to.copy_from_slice(cast_slice(from)),
            Self::F64 => map(from, cast_slice_mut(to), f64::from),
        }
    }
}

/// Both have as many elements. It rounds to the nearest even.
pub fn cast((from_type, from): (Float, &[u8]), (to_type, to): (Float, &mut [u8])) {
    let chunks = from.chunks(CHUNK * from_type.width()).zip(to.chunks_mut(CHUNK * to_type.width()));
    let mut scratch = [0.0; CHUNK];
    with_vectors(
        #[inline(always)]
        || {
            for (from, to) in chunks {
                to_type.narrow(from_type.widen(from, &mut scratch), to);
            }
        },
    );
}
