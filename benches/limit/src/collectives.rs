//! `sendrecv_*` and `allreduce*`: ranks that map each other's tensors.
//!
//! A round sets the first and the last element of its input, and checks those of its result.

use std::fs::File;

use anyhow::{Result, ensure};

use crate::measure::{Figure, seconds_per_round};
use crate::memory::{Mapping, create_region};
use crate::process::{Child, Inherited, Role};
use crate::signals::{End, create_queue, serve};
use crate::writes::copy;

/// So many elements of each rank stay in the nearest cache.
const BLOCK: usize = 1024;

/// Starts a rank that has these regions, and returns it with the queues to it and from it.
fn start(role: Role, regions: &[&File], ranks: usize) -> Result<(Child, End, End)> {
    let (signals, answers) = (create_queue()?, create_queue()?);
    let child = Child::start(role, &[regions, &[&signals, &answers]].concat())?;
    Ok((child, End::new(&signals, ranks)?, End::new(&answers, ranks)?))
}

fn mark(tensor: &mut [f32], value: f32) {
    (tensor[0], tensor[tensor.len() - 1]) = (value, value);
}

fn check(tensor: &[f32], value: f32) -> Result<()> {
    let marks = [tensor[0], tensor[tensor.len() - 1]];
    ensure!(marks == [value; 2], "expected {value}, got {marks:?}");
    Ok(())
}

/// Each way, the receiver makes one copy.
pub fn sendrecv(size_bytes: usize) -> Result<Figure> {
    let (ours, theirs) = (create_region(size_bytes)?, create_region(size_bytes)?);
    let (mut our_tensor, their_tensor) = (Mapping::new(&ours)?, Mapping::new(&theirs)?);
    let (_rank, mut signals, mut answers) = start(Role::Echo, &[&ours, &theirs], 2)?;
    seconds_per_round(|round| {
        mark(our_tensor.elements_mut(), round as f32);
        signals.send(round.into())?;
        answers.expect(round.into())?;
        mark(our_tensor.elements_mut(), 0.0);
        copy(their_tensor.elements(), our_tensor.elements_mut());
        check(our_tensor.elements(), round as f32)
    })
    .map(Figure::micros)
}

pub fn echo(mut files: Inherited) -> Result<()> {
    let (theirs, mut ours) = (Mapping::new(&files.take()?)?, Mapping::new(&files.take()?)?);
    serve(files.take_ends(2)?, |round| {
        copy(theirs.elements(), ours.elements_mut());
        Ok(round)
    })
}

/// Each rank sums one share of all the tensors, in place. A region has that share of each, one after
/// another. The first rank sets the others' inputs for them, which spares a signal.
pub fn allreduce(ranks: usize, size_bytes: usize) -> Result<Figure> {
    let regions = (0..ranks).map(|_| create_region(size_bytes)).collect::<Result<Vec<_>>>()?;
    let mut shares = regions.iter().map(Mapping::new).collect::<Result<Vec<_>>>()?;
    let others = regions[1..].iter().map(|region| start(Role::Summer, &[region], ranks));
    let mut others = others.collect::<Result<Vec<_>>>()?;
    let len = size_bytes / size_of::<f32>() / ranks;
    seconds_per_round(|round| {
        // Small enough for every sum to be exact.
        let input = (round % 1000) as f32;
        for at in [0, ranks - 1] {
            for (rank, part) in shares[at].elements_mut().chunks_mut(len).enumerate() {
                mark(part, if rank == 0 { input } else { 1.0 });
            }
        }
        others.iter_mut().try_for_each(|(_, signals, _)| signals.send(ranks as f64))?;
        sum_in_place(shares[0].elements_mut(), ranks);
        others.iter_mut().try_for_each(|(_, _, answers)| answers.expect(ranks as f64))?;
        let mut parts = [0, ranks - 1].into_iter().flat_map(|at| shares[at].elements().chunks(len));
        parts.try_for_each(|part| check(part, input + (ranks - 1) as f32))
    })
    .map(Figure::micros)
}

/// Each signal is the number of ranks.
pub fn summer(mut files: Inherited) -> Result<()> {
    let mut share = Mapping::new(&files.take()?)?;
    let (signals, answers) = (files.take()?, files.take()?);
    let ranks = End::new(&signals, usize::MAX)?.receive()? as usize;
    // A new end starts again at the first signal.
    serve([End::new(&signals, ranks)?, End::new(&answers, ranks)?], |signal| {
        sum_in_place(share.elements_mut(), ranks);
        Ok(signal)
    })
}

/// Leaves the sum of the ranks' parts in each of them.
fn sum_in_place(share: &mut [f32], ranks: usize) {
    let len = share.len() / ranks;
    let (first, rest) = share.split_at_mut(len);
    let (middle, last) = rest.split_at_mut(rest.len() - len);
    for (index, (sums, last)) in first.chunks_mut(BLOCK).zip(last.chunks_mut(BLOCK)).enumerate() {
        for part in middle.chunks(len) {
            sums.iter_mut().zip(&part[index * BLOCK..]).for_each(|(sum, it)| *sum += it);
        }
        for (sum, it) in sums.iter_mut().zip(last) {
            *sum += *it;
            *it = *sum;
        }
        for part in middle.chunks_mut(len) {
            part[index * BLOCK..][..sums.len()].copy_from_slice(sums);
        }
    }
}
