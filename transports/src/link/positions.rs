//! The positions and signals of one direction of a ring, apart from its bytes.
//!
//! Invariants:
//! 1. Each end keeps its own position in private memory, and checks the other's before use. So
//!    whatever the other end writes, no access leaves the ring.
//! 2. An end that asks for a signal looks again afterwards, and one that moves a position looks at
//!    the request afterwards, all in one total order. So no signal is missed.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, SeqCst};

/// An atomic number. A model checker brings its own.
pub trait Word: Default {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
}

impl Word for AtomicU64 {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }
}

/// Keeps what different ends write out of one cache line, and of the pair that a core prefetches.
#[derive(Default)]
#[repr(C, align(128))]
struct Apart<W>(W);

/// What the two ends share, for a ring of `CAPACITY` bytes.
#[derive(Default)]
#[repr(C)]
pub struct Positions<W, const CAPACITY: usize> {
    written: Apart<W>,
    read: Apart<W>,
    reader_wants_signal: Apart<W>,
    writer_wants_signal: Apart<W>,
}

fn take(request: &Apart<impl Word>) -> bool {
    request.0.load(SeqCst) != 0 && request.0.swap(0, SeqCst) != 0
}

impl<W: Word, const CAPACITY: usize> Positions<W, CAPACITY> {
    /// How far `later` is ahead of `earlier`, one of which is the other end's word.
    fn lead_bytes(earlier: u64, later: u64) -> io::Result<usize> {
        let lead = usize::try_from(later.wrapping_sub(earlier)).ok();
        let fault =
            || io::Error::new(io::ErrorKind::InvalidData, "a ring's position is impossible");
        lead.filter(|&lead| lead <= CAPACITY).ok_or_else(fault)
    }

    /// How many of `len_bytes` may be written now. If that is not all, the reader is to signal more
    /// room. `taken` is how much it was last seen to have read.
    #[inline]
    pub fn room(&self, written: u64, taken: &mut u64, len_bytes: usize) -> io::Result<usize> {
        if CAPACITY - Self::lead_bytes(*taken, written)? < len_bytes {
            *taken = self.read.0.load(Acquire);
        }
        if CAPACITY - Self::lead_bytes(*taken, written)? < len_bytes {
            self.writer_wants_signal.0.store(1, SeqCst);
            *taken = self.read.0.load(SeqCst);
        }
        Ok(len_bytes.min(CAPACITY - Self::lead_bytes(*taken, written)?))
    }

    pub fn note_written(&self, written: u64) {
        self.written.0.store(written, SeqCst);
    }

    /// How many bytes may be read now.
    pub fn ready(&self, read: u64) -> io::Result<usize> {
        Self::lead_bytes(read, self.written.0.load(Acquire))
    }

    pub fn note_read(&self, read: u64) {
        self.read.0.store(read, SeqCst);
    }

    #[inline]
    pub fn has_bytes(&self, read: u64) -> bool {
        self.written.0.load(SeqCst) != read
    }

    /// Asks the writer to signal its next write. True if there are bytes already.
    pub fn arm(&self, read: u64) -> bool {
        self.reader_wants_signal.0.store(1, SeqCst);
        self.has_bytes(read)
    }

    pub fn disarm(&self) {
        self.reader_wants_signal.0.store(0, Relaxed);
    }

    /// After a write, whether the reader has asked to be told.
    pub fn must_signal_write(&self) -> bool {
        take(&self.reader_wants_signal)
    }

    /// After a read, likewise.
    pub fn must_signal_read(&self) -> bool {
        take(&self.writer_wants_signal)
    }
}
