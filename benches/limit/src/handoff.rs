//! `handoff_*`: a fill and a strided read of one warm shared region.
//!
//! A round is three hops: driver to producer, to consumer, to driver.

use std::fs::File;

use anyhow::Result;

use crate::measure::{Figure, seconds_per_round};
use crate::memory::{Mapping, create_region};
use crate::process::{Child, Inherited, Role};
use crate::signals::{End, create_queue, serve};
use crate::writes::fill;

pub const PROCESSES: usize = 3;
pub const STRIDE_BYTES: usize = 4096;

/// The size of the tensor, if the workload is a hand-off.
pub fn size_bytes(workload: &str) -> Option<usize> {
    match workload {
        "handoff_4k" => Some(4 << 10),
        "handoff_1m" => Some(1 << 20),
        "handoff_64m" => Some(64 << 20),
        "handoff_512m" => Some(512 << 20),
        _ => None,
    }
}

pub fn run(size_bytes: usize) -> Result<Figure> {
    let region = create_region(size_bytes)?;
    // Two processes that ask for huge pages at once would get in each other's way.
    drop(Mapping::new(&region)?);
    between((Role::Producer, &[&region]), (Role::Consumer, &[&region]), size_bytes)
}

/// Times the rounds of a producer and a consumer. Each inherits its files, and then its two queues.
pub fn between(
    producer: (Role, &[&File]),
    consumer: (Role, &[&File]),
    size_bytes: usize,
) -> Result<Figure> {
    let (rounds, filled, sums) = (create_queue()?, create_queue()?, create_queue()?);
    let _producer = Child::start(producer.0, &[producer.1, &[&rounds, &filled]].concat())?;
    let _consumer = Child::start(consumer.0, &[consumer.1, &[&filled, &sums]].concat())?;
    let (mut rounds, mut sums) = (End::new(&rounds, PROCESSES)?, End::new(&sums, PROCESSES)?);
    let reads = size_bytes.div_ceil(STRIDE_BYTES) as f64;
    seconds_per_round(|round| {
        rounds.send(round.into())?;
        sums.expect(f64::from(round) * reads)
    })
    .map(Figure::micros)
}

/// Fills the region with each round's number.
pub fn producer(mut files: Inherited) -> Result<()> {
    let mut tensor = Mapping::new(&files.take()?)?;
    serve(files.take_ends(PROCESSES)?, |round| {
        fill(tensor.elements_mut(), round as f32);
        Ok(round)
    })
}

pub fn consumer(mut files: Inherited) -> Result<()> {
    let tensor = Mapping::new(&files.take()?)?;
    serve(files.take_ends(PROCESSES)?, |_| Ok(strided_sum(tensor.elements())))
}

/// Sums one element in every stride.
pub fn strided_sum(elements: &[f32]) -> f64 {
    elements.iter().step_by(STRIDE_BYTES / size_of::<f32>()).copied().map(f64::from).sum()
}
