//! `weight_sync`: two processes copy GPT-2's parameters out of shared memory.
//!
//! The trainer updates the parameters in place. A round is three hops: driver
//! to trainer, to both replicas at once, to driver.

use std::ops::Range;

use anyhow::Result;

use crate::measure::{Figure, seconds_per_round};
use crate::memory::{Mapping, create_region};
use crate::process::{Child, Inherited, Role};
use crate::signals::{End, create_queue, serve};
use crate::writes::copy;

const PROCESSES: usize = 4;
const TENSORS: usize = 148;
const ELEMENTS: usize = 124_439_808;

pub fn run() -> Result<Figure> {
    let region = create_region(ELEMENTS * size_of::<f32>())?;
    // Processes that ask for huge pages at once would get in each other's way.
    drop(Mapping::new(&region)?);
    let (rounds, first, second) = (create_queue()?, create_queue()?, create_queue()?);
    let (first_sums, second_sums) = (create_queue()?, create_queue()?);
    let _trainer = Child::start(Role::Trainer, &[&region, &second, &rounds, &first])?;
    let _first = Child::start(Role::Replica, &[&region, &first, &first_sums])?;
    let _second = Child::start(Role::Replica, &[&region, &second, &second_sums])?;
    let end = |queue| End::new(queue, PROCESSES);
    let (mut rounds, mut sums) = (end(&rounds)?, [end(&first_sums)?, end(&second_sums)?]);
    seconds_per_round(|round| {
        rounds.send(round.into())?;
        // Every element starts at 1, and each tensor's first gains 1 a round.
        let checksum = TENSORS as f64 * f64::from(round + 2);
        sums.iter_mut().try_for_each(|sums| sums.expect(checksum))
    })
    .map(Figure::millis)
}

/// Adds 1 to the first element of each tensor and signals both replicas.
pub fn trainer(mut files: Inherited) -> Result<()> {
    let mut weights = Mapping::new(&files.take()?)?;
    let mut second_replica = End::new(&files.take()?, PROCESSES)?;
    let layout = layout();
    weights.elements_mut().fill(1.0);
    serve(files.take_ends(PROCESSES)?, |round| {
        for tensor in &layout {
            weights.elements_mut()[tensor.start] += 1.0;
        }
        second_replica.send(round)?;
        Ok(round)
    })
}

/// Copies each tensor into one of its own, and sums their first and last elements.
pub fn replica(mut files: Inherited) -> Result<()> {
    let weights = Mapping::new(&files.take()?)?;
    let layout = layout();
    let mut own = Mapping::new(&create_region(ELEMENTS * size_of::<f32>())?)?;
    serve(files.take_ends(PROCESSES)?, |_| {
        let own = own.elements_mut();
        for tensor in &layout {
            copy(&weights.elements()[tensor.clone()], &mut own[tensor.clone()]);
        }
        Ok(layout.iter().map(|tensor| f64::from(own[tensor.start] + own[tensor.end - 1])).sum())
    })
}

/// Where each of GPT-2's parameter tensors lies in the region, in elements.
fn layout() -> Vec<Range<usize>> {
    const WIDTH: usize = 768;
    const BLOCKS: usize = 12;
    let linear = |inputs, outputs| [inputs * outputs, outputs];
    let norm = [WIDTH, WIDTH];
    let embeddings = [50_257 * WIDTH, 1024 * WIDTH];
    let block = [
        norm,
        linear(WIDTH, 3 * WIDTH),
        linear(WIDTH, WIDTH),
        norm,
        linear(WIDTH, 4 * WIDTH),
        linear(4 * WIDTH, WIDTH),
    ];
    let mut end = 0;
    let layout: Vec<_> = [vec![embeddings], block.repeat(BLOCKS), vec![norm]]
        .concat()
        .into_iter()
        .flatten()
        .map(|elements| {
            end += elements;
            end - elements..end
        })
        .collect();
    assert_eq!((layout.len(), end), (TENSORS, ELEMENTS));
    layout
}
