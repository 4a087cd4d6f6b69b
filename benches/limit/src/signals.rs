//! One-way queues of numbers between two processes, in shared memory.
//!
//! A receiver spins, then yields its core, and sleeps only when the wait is long enough to hide the
//! cost of waking. Nothing stops a sender from overrunning it: a workload keeps at most [`SLOTS`]
//! signals under way.

use std::fs::File;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};
use std::{hint, thread};

use anyhow::{Result, ensure};
use rustix::thread::futex::{self, Flags, Timespec};

use crate::memory::{Mapping, create_region};

pub const SLOTS: usize = 1024;
/// Long enough for an answer from another core.
const SPINS: u32 = 64;
const YIELD_TIME: Duration = Duration::from_micros(500);
const GIVE_UP_TIME: Duration = Duration::from_secs(60);

#[repr(C)]
struct Slot {
    /// The number of the signal that `value` belongs to, counted from 1.
    turn: AtomicU32,
    value: AtomicU64,
}

/// What both ends map. It starts as zeros.
#[repr(C)]
pub struct Queue {
    slots: [Slot; SLOTS],
    is_asleep: AtomicBool,
}

/// Creates the region of a queue, for one process to send into and one to receive from.
pub fn create_queue() -> Result<File> {
    create_region(size_of::<Queue>())
}

/// One end of a queue.
pub struct End {
    mapping: Mapping,
    turn: u32,
    spins: u32,
}

impl End {
    /// With more `processes` in the workload than cores, spinning would hold up the sender.
    pub fn new(queue: &File, processes: usize) -> Result<Self> {
        let spins = if processes <= thread::available_parallelism()?.get() { SPINS } else { 0 };
        Ok(Self { mapping: Mapping::new(queue)?, turn: 0, spins })
    }

    fn next(&mut self) -> (u32, &Slot, &AtomicBool) {
        self.turn = self.turn.wrapping_add(1);
        let queue = self.mapping.queue();
        (self.turn, &queue.slots[self.turn as usize % SLOTS], &queue.is_asleep)
    }

    pub fn send(&mut self, value: f64) -> Result<()> {
        let (turn, slot, is_asleep) = self.next();
        slot.value.store(value.to_bits(), Relaxed);
        slot.turn.store(turn, SeqCst);
        if is_asleep.load(SeqCst) {
            futex::wake(&slot.turn, Flags::empty(), 1)?;
        }
        Ok(())
    }

    pub fn receive(&mut self) -> Result<f64> {
        let spins = self.spins;
        let (turn, slot, is_asleep) = self.next();
        let has_come = || slot.turn.load(Acquire) == turn;
        for _ in (0..spins).take_while(|_| !has_come()) {
            hint::spin_loop();
        }
        if !has_come() {
            let start = Instant::now();
            while !has_come() && start.elapsed() < YIELD_TIME {
                thread::yield_now();
            }
            while !has_come() {
                ensure!(start.elapsed() < GIVE_UP_TIME, "the other process sends nothing");
                is_asleep.store(true, SeqCst);
                let seen = slot.turn.load(SeqCst);
                if seen != turn {
                    // However it ends, the loop looks again.
                    let second = Timespec { tv_sec: 1, tv_nsec: 0 };
                    let _ = futex::wait(&slot.turn, Flags::empty(), seen, Some(&second));
                }
                is_asleep.store(false, Relaxed);
            }
        }
        Ok(f64::from_bits(slot.value.load(Relaxed)))
    }

    /// Receives one signal and checks its value.
    pub fn expect(&mut self, expected: f64) -> Result<()> {
        let value = self.receive()?;
        ensure!(value == expected, "expected {expected}, got {value}");
        Ok(())
    }
}

/// Answers each signal of one queue with a signal in another, until this process is killed.
pub fn serve(
    [mut input, mut output]: [End; 2],
    mut answer: impl FnMut(f64) -> Result<f64>,
) -> Result<()> {
    loop {
        output.send(answer(input.receive()?)?)?;
    }
}
