//! Crossings that stay on one GPU, in order with candle's stream.

mod copy;
mod loans;
mod slices;

pub(super) use copy::{from_candle, to_candle};
pub(super) use loans::{lend, take_back};
