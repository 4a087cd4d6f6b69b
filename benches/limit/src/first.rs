//! `first_512m`: filling a new `Vec`, whose pages come fresh from the kernel.

use std::hint::black_box;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::handoff::{STRIDE_BYTES, strided_sum};
use crate::measure::{Figure, warm_repeat};

pub fn run(size_bytes: usize) -> Result<Figure> {
    warm_repeat(|| {
        let start = Instant::now();
        let elements = black_box(vec![1f32; size_bytes / size_of::<f32>()]);
        let seconds = start.elapsed().as_secs_f64();
        ensure!(strided_sum(&elements) == (size_bytes / STRIDE_BYTES) as f64, "wrong sum");
        Ok(seconds)
    })
    .map(Figure::millis)
}
