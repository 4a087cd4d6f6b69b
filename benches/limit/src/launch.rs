//! `startup` and `spawn`: a bare `exec` and a first reply over a pipe.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::measure::{Figure, is_brief, warm_repeat};
use crate::process::{Child, Inherited, Role};

const GREETING: [u8; 1] = [1];

pub fn startup() -> Result<Figure> {
    warm_repeat(|| seconds_per_launch(Role::Program, 1)).map(Figure::millis)
}

pub fn spawn() -> Result<Figure> {
    let in_a_row = if is_brief() { 5 } else { 20 };
    warm_repeat(|| seconds_per_launch(Role::Actor, in_a_row)).map(Figure::millis)
}

/// Starts an actor and replies once that has.
pub fn program(files: Inherited) -> Result<()> {
    let _actor = launch(Role::Actor)?;
    actor(files)
}

/// Replies, and waits to be killed.
pub fn actor(mut files: Inherited) -> Result<()> {
    files.take()?.write_all(&GREETING)?;
    loop {
        thread::park();
    }
}

fn seconds_per_launch(role: Role, count: u32) -> Result<f64> {
    let start = Instant::now();
    let _children = (0..count).map(|_| launch(role)).collect::<Result<Vec<_>>>()?;
    Ok(start.elapsed().as_secs_f64() / f64::from(count))
}

fn launch(role: Role) -> Result<Child> {
    let (mut replies, output) = io::pipe()?;
    let child = Child::start(role, &[&File::from(OwnedFd::from(output))])?;
    let mut reply = [0];
    replies.read_exact(&mut reply)?;
    ensure!(reply == GREETING, "wrong reply {reply:?}");
    Ok(child)
}
