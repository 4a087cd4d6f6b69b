//! Packs and casts within one GPU, each beside a bare copy that reads and writes as many bytes.

use std::ops::Range;

use anyhow::Result;
use half::{bf16, f16};
use stayput::Element;
use stayput::prelude::*;

use super::{bare, check_bytes, element, pattern, scaled, time};

pub const NAMES: [&str; 9] = [
    "pack_transposed",
    "pack_sliced",
    "write_block",
    "cast_f32_bf16",
    "cast_f32_f16",
    "cast_bf16_f32",
    "cast_f16_f32",
    "cast_bf16_f16",
    "cast_f16_bf16",
];

/// The matrix has this many columns, and as many rows on a GPU: 256 MiB of `f32`, far past its cache.
const WIDTH: usize = 8192;
/// The columns that are packed or written.
const BLOCK: Range<usize> = WIDTH / 4..3 * WIDTH / 4;
/// How many operations are queued before each wait, so that the wait counts for little.
const QUEUED: u32 = 8;

#[derive(Default)]
struct KernelRunner;

#[stayput::actor]
impl KernelRunner {
    async fn run(&self, name: String) -> Result<(f64, f64)> {
        let shape = [scaled(WIDTH)?, WIDTH];
        match name.as_str() {
            "pack_transposed" => pack_transposed(shape).await,
            "pack_sliced" => pack_sliced(shape).await,
            "write_block" => write_block(shape).await,
            "cast_f32_bf16" => cast(shape, |x| x, bf16::from_f32).await,
            "cast_f32_f16" => cast(shape, |x| x, f16::from_f32).await,
            "cast_bf16_f32" => cast(shape, bf16::from_f32, bf16::to_f32).await,
            "cast_f16_f32" => cast(shape, f16::from_f32, f16::to_f32).await,
            "cast_bf16_f16" => cast(shape, bf16::from_f32, |x| f16::from_f32(x.to_f32())).await,
            "cast_f16_bf16" => cast(shape, f16::from_f32, |x| bf16::from_f32(x.to_f32())).await,
            _ => unreachable!("it is one of NAMES"),
        }
    }
}

/// The time of one operation, and that of its bare copy.
pub async fn run(name: &str) -> Result<(f64, f64)> {
    Ok(KernelRunner::spawn().gpus(0.25).await?.run(name).await?)
}

/// `moved_bytes` is what `operation` reads and writes together.
async fn beside_copy(
    moved_bytes: usize,
    mut operation: impl FnMut() -> Result<()>,
) -> Result<(f64, f64)> {
    let round = async |_| (0..QUEUED).try_for_each(|_| operation()).and_then(|()| bare::wait());
    let seconds = time(round).await? / f64::from(QUEUED);
    Ok((seconds, bare::copy_seconds(moved_bytes / 2, QUEUED).await?))
}

fn matrix(shape: [usize; 2], start: usize) -> Result<Tensor> {
    Ok(pattern(&shape, start, |x| x)?.to_device(Device::current())?)
}

/// `index_of` gives the matrix's element at each row and column of the view.
async fn pack(view: Tensor, index_of: impl Fn(usize, usize) -> usize) -> Result<(f64, f64)> {
    let width = view.shape()[1];
    let expected = Tensor::from_fn(view.shape(), |i| element(index_of(i / width, i % width)))?;
    check_bytes(&view.contiguous()?, &expected)?;
    beside_copy(2 * view.len_bytes(), || Ok(view.contiguous().map(drop)?)).await
}

async fn pack_transposed(shape: [usize; 2]) -> Result<(f64, f64)> {
    pack(matrix(shape, 0)?.transpose(0, 1)?, |row, column| column * WIDTH + row).await
}

async fn pack_sliced(shape: [usize; 2]) -> Result<(f64, f64)> {
    pack(matrix(shape, 0)?.slice(1, BLOCK)?, |row, column| row * WIDTH + BLOCK.start + column).await
}

async fn write_block(shape: [usize; 2]) -> Result<(f64, f64)> {
    let (mut whole, block) = (matrix(shape, 0)?, matrix([shape[0], BLOCK.len()], 1)?);
    let write = || Ok(whole.write_block(&[0, BLOCK.start], &block)?);
    let times = beside_copy(2 * block.len_bytes(), write).await?;
    let expected = Tensor::from_fn(&shape, |i| match (i / WIDTH, i % WIDTH) {
        (row, column) if BLOCK.contains(&column) => {
            element(1 + row * BLOCK.len() + column - BLOCK.start)
        }
        _ => element(i),
    })?;
    check_bytes(&whole, &expected).map(|()| times)
}

async fn cast<A: Element, B: Element>(
    shape: [usize; 2],
    make: impl Fn(f32) -> A,
    convert: impl Fn(A) -> B,
) -> Result<(f64, f64)> {
    let source = pattern(&shape, 0, &make)?.to_device(Device::current())?;
    let expected = pattern(&shape, 0, |x| convert(make(x)))?;
    check_bytes(&source.to_dtype(B::DTYPE)?, &expected)?;
    let moved_bytes = source.len_bytes() + expected.len_bytes();
    beside_copy(moved_bytes, || Ok(source.to_dtype(B::DTYPE).map(drop)?)).await
}
