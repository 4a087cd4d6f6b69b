//! Made-up weights with GPT-2's shapes.

use stayput::{Tensor, TensorError};

use super::gpt2;

/// Numbers from 0 to 1 that differ with each tensor and each place in it.
pub fn tensors() -> impl Iterator<Item = Result<(String, Tensor), TensorError>> {
    gpt2::shapes().into_iter().zip(1u32..).map(|((name, shape), seed)| {
        let mixed = |index: usize| {
            (index as u32 ^ seed.wrapping_mul(0x85eb_ca6b)).wrapping_mul(0x9e37_79b1)
        };
        Ok((name, Tensor::from_fn(&shape, |index| (mixed(index) >> 8) as f32 / 16_777_216.0)?))
    })
}
