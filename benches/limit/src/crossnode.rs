//! `crossnode_512m`: a hand-off whose bytes go through bare TCP, between warm buffers.
//!
//! It tries one connection, and one for each of up to four cores. The faster is the limit.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};

use crate::handoff::{STRIDE_BYTES, strided_sum};
use crate::measure::{Figure, seconds_per_round};
use crate::memory::{Mapping, create_region};
use crate::writes::fill;

const CONNECTIONS_LIMIT: usize = 4;

pub fn run(size_bytes: usize) -> Result<Figure> {
    let mut source = Mapping::new(&create_region(size_bytes)?)?;
    let mut target = Mapping::new(&create_region(size_bytes)?)?;
    let several = thread::available_parallelism()?.get().min(CONNECTIONS_LIMIT);
    Ok(over(1, &mut source, &mut target)?.or_lower(over(several, &mut source, &mut target)?))
}

fn over(connections: usize, source: &mut Mapping, target: &mut Mapping) -> Result<Figure> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let connect = |_| Ok((TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0));
    let mut pairs = (0..connections).map(connect).collect::<Result<Vec<_>>>()?;
    let size_bytes = size_of_val(source.elements());
    let part_bytes = size_bytes.div_ceil(connections);
    seconds_per_round(|round| {
        fill(source.elements_mut(), round as f32);
        let from = cast_slice(source.elements()).chunks(part_bytes);
        let to = cast_slice_mut(target.elements_mut()).chunks_mut(part_bytes);
        thread::scope(|scope| {
            for ((sending, receiving), (from, to)) in pairs.iter_mut().zip(from.zip(to)) {
                scope.spawn(|| sending.write_all(from).expect("the other end reads"));
                scope.spawn(|| receiving.read_exact(to).expect("the other end writes"));
            }
        });
        let expected = f64::from(round) * (size_bytes / STRIDE_BYTES) as f64;
        ensure!(strided_sum(target.elements()) == expected, "wrong sum");
        Ok(())
    })
    .map(Figure::micros)
}
