//! `call_sync` and `call_async`: echoes between two processes, through shared memory.

use anyhow::Result;

use crate::measure::{Figure, seconds_per_round};
use crate::process::{Child, Inherited, Role};
use crate::signals::{End, SLOTS, create_queue, serve};

const PROCESSES: usize = 2;

/// Times rounds that send `calls` signals and then receive their echoes.
pub fn run(calls: u32) -> Result<Figure> {
    assert!(calls as usize <= SLOTS);
    let (requests, replies) = (create_queue()?, create_queue()?);
    let _server = Child::start(Role::Server, &[&requests, &replies])?;
    let (mut requests, mut replies) =
        (End::new(&requests, PROCESSES)?, End::new(&replies, PROCESSES)?);
    // A round trip takes little longer than reading the clock, so a round has many.
    let batches = 1000u32.div_ceil(calls);
    let seconds = seconds_per_round(|round| {
        for batch in 0..batches {
            let mut messages = (0..calls).map(|call| f64::from(round + batch + call));
            messages.clone().try_for_each(|message| requests.send(message))?;
            messages.try_for_each(|message| replies.expect(message))?;
        }
        Ok(())
    })?;
    Ok(Figure::micros(seconds).per(batches * calls))
}

pub fn server(mut files: Inherited) -> Result<()> {
    serve(files.take_ends(PROCESSES)?, Ok)
}
