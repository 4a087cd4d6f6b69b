//! A model of GPT-2's shape whose weights come from a seed, for a machine with no network.

#[path = "../weight_sync/gpt2.rs"]
mod gpt2;

use anyhow::Result;
pub use gpt2::shapes;
use stayput::candle::candle_core::{Device, Tensor};

/// One of its tensors, the same in every process.
pub fn weight(name: &str, shape: &[usize], device: &Device) -> Result<Tensor> {
    let seed = name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(131) ^ u64::from(byte));
    // With small embeddings, the layers decide the next token, and it depends on all before it.
    let (middle, spread) = match name {
        _ if name.ends_with("bias") => (0.0, 0.0),
        _ if name.contains("ln_") => (1.0, 0.1),
        _ if name.starts_with("h.") => (0.0, 0.15),
        _ => (0.0, 0.02),
    };
    let mut random = fastrand::Rng::with_seed(seed);
    let numbers =
        (0..shape.iter().product()).map(|_: usize| middle + spread * (2.0 * random.f32() - 1.0));
    Ok(Tensor::from_vec(numbers.collect(), shape, device)?)
}
