//! Two queues of bytes, one each way, in memory that two processes of one host share.
//!
//! Invariant: the file is sealed against shrinking before it is mapped, so no access can raise SIGBUS.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::positions::Positions;

/// Each way. It holds a thousand small calls; a larger frame passes in pieces.
const CAPACITY_BYTES: usize = 64 << 10;
const STATES_BYTES: usize = size_of::<[State; 2]>();
const FILE_BYTES: usize = STATES_BYTES + 2 * CAPACITY_BYTES;

type State = Positions<AtomicU64, CAPACITY_BYTES>;

/// One end.
pub(super) struct Ring {
    base: NonNull<u8>,
    /// The direction in which this end writes.
    side: usize,
    written: u64,
    read: u64,
    /// How much the other end was last seen to have read.
    taken: u64,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Ring {}

/// Where `len_bytes` from `position` start, and how many of them lie before the wrap.
fn place(position: u64, len_bytes: usize) -> (usize, usize) {
    let start = (position % CAPACITY_BYTES as u64) as usize;
    (start, len_bytes.min(CAPACITY_BYTES - start))
}

impl Ring {
    /// One end, and the file from which the other is opened.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file =
            fs::memfd_create("stayput-ring", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, FILE_BYTES as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&file, 0)?, file))
    }

    pub fn open(file: &OwnedFd) -> io::Result<Self> {
        let is_sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !is_sealed || fs::fstat(file)?.st_size != FILE_BYTES as i64 {
            return Err(io::Error::other("the file is no ring"));
        }
        Self::map(file, 1)
    }

    fn map(file: &OwnedFd, side: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: with a null hint the kernel picks unused addresses.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), FILE_BYTES, access, MapFlags::SHARED, file, 0) }?;
        // SAFETY: the range is the new mapping. A forked child, which would garble it, never uses it.
        let _ = unsafe { mm::madvise(base, FILE_BYTES, Advice::LinuxDontFork) };
        let base = NonNull::new(base.cast()).expect("no mapping is at zero");
        Ok(Self { base, side, written: 0, read: 0, taken: 0 })
    }

    fn states(&self) -> &[State; 2] {
        // SAFETY: the mapping starts on a page and with these, which are atomics that any bytes suit.
        unsafe { self.base.cast().as_ref() }
    }

    fn outgoing(&self) -> &State {
        &self.states()[self.side]
    }

    fn incoming(&self) -> &State {
        &self.states()[1 - self.side]
    }

    fn bytes(&self, side: usize) -> *mut u8 {
        self.base.as_ptr().wrapping_add(STATES_BYTES + side * CAPACITY_BYTES)
    }

    /// Writes as much as there is room for. If that is not all, the reader is to signal more room.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut taken = self.taken;
        let len_bytes = self.outgoing().room(self.written, &mut taken, bytes.len())?;
        self.taken = taken;
        let (start, first_bytes) = place(self.written, len_bytes);
        let (first, rest) = bytes[..len_bytes].split_at(first_bytes);
        // SAFETY: both pieces lie in this direction's bytes, where the reader is done. No reference
        // to those is ever made.
        unsafe {
            ptr::copy_nonoverlapping(first.as_ptr(), self.bytes(self.side).add(start), first.len());
            ptr::copy_nonoverlapping(rest.as_ptr(), self.bytes(self.side), rest.len());
        }
        self.written += len_bytes as u64;
        self.outgoing().note_written(self.written);
        Ok(len_bytes)
    }

    /// Appends all that has been written, and says how much that was.
    pub fn read(&mut self, into: &mut Vec<u8>) -> io::Result<usize> {
        let len_bytes = self.incoming().ready(self.read)?;
        if len_bytes == 0 {
            return Ok(0);
        }
        let ((start, first_bytes), source) =
            (place(self.read, len_bytes), self.bytes(1 - self.side));
        into.reserve(len_bytes);
        // SAFETY: both pieces lie in the other direction's bytes, which the writer leaves alone until
        // they are marked as read. They fill the room just reserved, and only that copy is parsed.
        unsafe {
            let target = into.as_mut_ptr().add(into.len());
            ptr::copy_nonoverlapping(source.add(start), target, first_bytes);
            ptr::copy_nonoverlapping(source, target.add(first_bytes), len_bytes - first_bytes);
            into.set_len(into.len() + len_bytes);
        }
        self.read += len_bytes as u64;
        self.incoming().note_read(self.read);
        Ok(len_bytes)
    }

    #[inline]
    pub fn has_bytes(&self) -> bool {
        self.incoming().has_bytes(self.read)
    }

    /// Asks the writer to signal its next write. True if there are bytes already.
    pub fn arm(&self) -> bool {
        self.incoming().arm(self.read)
    }

    pub fn disarm(&self) {
        self.incoming().disarm();
    }

    /// After a write, whether the other end has asked to be told.
    pub fn must_signal_write(&self) -> bool {
        self.outgoing().must_signal_write()
    }

    /// After a read, likewise.
    pub fn must_signal_read(&self) -> bool {
        self.incoming().must_signal_read()
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `map`, and references into it borrow `self`.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), FILE_BYTES) };
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn ends() -> [Ring; 2] {
        let (first, file) = Ring::create().unwrap();
        [first, Ring::open(&file).unwrap()]
    }

    #[test]
    fn a_signal_is_due_once_and_only_when_it_was_asked_for() {
        let [mut writer, mut reader] = ends();
        writer.write(b"a").unwrap();
        assert!(!writer.must_signal_write() && reader.arm());
        reader.read(&mut Vec::new()).unwrap();
        assert!(!reader.must_signal_read() && !reader.arm());
        assert_eq!(writer.write(&[0; CAPACITY_BYTES + 1]).unwrap(), CAPACITY_BYTES);
        assert!(writer.must_signal_write() && !writer.must_signal_write());
        reader.read(&mut Vec::new()).unwrap();
        assert!(reader.must_signal_read() && !reader.must_signal_read());
    }

    #[test]
    fn a_file_that_could_shrink_or_is_short_is_refused() {
        for (len_bytes, seals) in [(FILE_BYTES, SealFlags::GROW), (4096, SealFlags::SHRINK)] {
            let file = fs::memfd_create("other", MemfdFlags::ALLOW_SEALING).unwrap();
            fs::ftruncate(&file, len_bytes as u64).unwrap();
            fs::fcntl_add_seals(&file, seals).unwrap();
            assert!(Ring::open(&file).is_err());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), cases: 32, ..Default::default() })]

        #[test]
        fn bytes_arrive_whole_across_the_wrap(
            steps in prop::collection::vec((0..2usize, any::<bool>(), 0..CAPACITY_BYTES * 5 / 4), 0..40),
        ) {
            let source: Vec<u8> = (0..CAPACITY_BYTES * 2).map(|at| (at % 251) as u8).collect();
            let mut ends = ends();
            let (mut sent, mut received) = ([vec![], vec![]], [vec![], vec![]]);
            for (end, reads, len_bytes) in steps {
                if reads {
                    ends[end].read(&mut received[end]).unwrap();
                    prop_assert!(received[end] == sent[1 - end]);
                } else {
                    let bytes = &source[len_bytes % 251..][..len_bytes];
                    let room_bytes = CAPACITY_BYTES - (sent[end].len() - received[1 - end].len());
                    let written = ends[end].write(bytes).unwrap();
                    prop_assert_eq!(written, len_bytes.min(room_bytes));
                    sent[end].extend_from_slice(&bytes[..written]);
                }
            }
        }

        #[test]
        fn an_impossible_position_is_an_error(position in CAPACITY_BYTES as u64 + 1..u64::MAX / 2) {
            let [mut ours, theirs] = ends();
            theirs.outgoing().note_written(position);
            theirs.incoming().note_read(position);
            prop_assert!(ours.read(&mut Vec::new()).is_err());
            prop_assert!(ours.write(&[0; CAPACITY_BYTES + 1]).is_err());
        }
    }
}
