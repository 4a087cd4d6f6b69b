//! An arena whose owner has ended is an *orphan*. Its readers give back all that none of them views.
//!
//! They need not know of each other, since they agree through locks on its file. Invariants:
//! 1. The owner locks the second byte past the end, for as long as it or a fork of it runs.
//! 2. A reader has a shared lock on all that it may read. Until it finds the arena an orphan that is
//!    every page and the first byte past the end; then it is the pages of its views.
//! 3. A page is given back only under an exclusive lock.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{io, mem, thread};

use rustix::fs::{self, FallocateFlags, OFlags};

use super::Arena;
use super::locks::Lock;
use crate::fork::Moment;

/// What one reader has of an arena.
#[derive(Debug, Default)]
pub(super) struct Viewed {
    /// How many claims each range of pages has.
    claims: BTreeMap<(usize, usize), usize>,
    is_orphan: bool,
    /// Whether a thread gives memory back, and whether it has more to do.
    is_tended: bool,
    is_due: bool,
}

impl Viewed {
    fn gaps(&self, len_bytes: usize) -> Vec<Range<usize>> {
        let mut covered = 0;
        let gap = |&(start, end): &(usize, usize)| {
            let from = covered;
            covered = end.max(covered);
            (from < start).then_some(from..start)
        };
        self.claims.keys().chain([&(len_bytes, len_bytes)]).filter_map(gap).collect()
    }
}

/// Keeps the pages of one view.
pub(super) struct Claim {
    arena: Arc<Arena>,
    pages: (usize, usize),
    made: Moment,
}

impl Claim {
    pub fn new(arena: Arc<Arena>, range: &Range<usize>) -> io::Result<Self> {
        let page_bytes = rustix::param::page_size();
        let (start, end) =
            (range.start - range.start % page_bytes, range.end.next_multiple_of(page_bytes));
        let mut viewed = arena.viewed.lock();
        if viewed.is_orphan && start < end {
            Lock::Shared.set(arena.file(), &(start..end))?;
        }
        *viewed.claims.entry((start, end)).or_default() += 1;
        drop(viewed);
        Ok(Self { arena, pages: (start, end), made: Moment::now() })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.made.is_inherited() {
            return;
        }
        let mut viewed = self.arena.viewed.lock();
        let count = viewed.claims.get_mut(&self.pages).expect("it was counted");
        *count -= 1;
        if *count == 0 {
            viewed.claims.remove(&self.pages);
            if viewed.is_orphan {
                self.arena.tend(&mut viewed);
            }
        }
    }
}

impl Arena {
    fn whole(&self) -> Range<usize> {
        0..self.len_bytes() + 1
    }

    fn readers_mark(&self) -> Range<usize> {
        self.len_bytes()..self.len_bytes() + 1
    }

    fn owners_mark(&self) -> Range<usize> {
        self.len_bytes() + 1..self.len_bytes() + 2
    }

    pub(super) fn lock_as_owner(&self) -> io::Result<()> {
        Lock::Exclusive.set(self.file(), &self.owners_mark())
    }

    pub(super) fn lock_as_reader(&self) -> io::Result<()> {
        let locked = Lock::Shared.set(self.file(), &self.whole());
        if self.has_owner() {
            return locked;
        }
        self.viewed.lock().is_orphan = true;
        Lock::None.set(self.file(), &self.whole())
    }

    fn has_owner(&self) -> bool {
        !matches!(Lock::Shared.obstacle(self.file(), &self.owners_mark()), Ok(None))
    }

    /// If so, a new view has the owner's bytes only where some process still had a view.
    pub fn is_orphan(&self) -> bool {
        self.viewed.lock().is_orphan
    }

    /// Once its owner has ended, gives back the memory that no process views. It never waits.
    pub fn expect_owners_end(self: &Arc<Self>) {
        let mut viewed = self.viewed.lock();
        if !viewed.claims.is_empty() {
            self.tend(&mut viewed);
        }
    }

    /// Likewise, if the owner has ended already.
    pub fn check_owner(self: &Arc<Self>) {
        if !self.has_owner() {
            self.expect_owners_end();
        }
    }

    fn tend(self: &Arc<Self>, viewed: &mut Viewed) {
        viewed.is_due = true;
        if !viewed.is_tended {
            let arena = self.clone();
            let work = move || {
                // After a failure the memory merely stays.
                if arena.give_back().is_err() {
                    arena.viewed.lock().is_tended = false;
                }
            };
            let thread = thread::Builder::new().name("stayput-orphan".into());
            viewed.is_tended = thread.spawn(work).is_ok();
        }
    }

    fn give_back(&self) -> io::Result<()> {
        Lock::Shared.wait(self.file(), &self.owners_mark())?;
        if self.has_owner() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let writable = self.reopen(OFlags::RDWR)?;
        loop {
            let mut viewed = self.viewed.lock();
            viewed.is_tended = mem::take(&mut viewed.is_due);
            if !viewed.is_tended {
                return Ok(());
            }
            viewed.is_orphan = true;
            let gaps = viewed.gaps(self.len_bytes());
            for gap in gaps.iter().chain([&self.readers_mark()]) {
                Lock::None.set(self.file(), gap)?;
            }
            drop(viewed);
            // Each other reader has done the same by then, or has let go of the arena.
            Lock::Exclusive.wait(writable.as_fd(), &self.readers_mark())?;
            Lock::None.set(writable.as_fd(), &self.readers_mark())?;
            punch_unlocked(writable.as_fd(), gaps)?;
        }
    }
}

fn punch_unlocked(file: BorrowedFd<'_>, mut ranges: Vec<Range<usize>>) -> io::Result<()> {
    while let Some(range) = ranges.pop() {
        if let Some(taken) = Lock::Exclusive.obstacle(file, &range)? {
            let around = [range.start..taken.start, taken.end..range.end];
            ranges.extend(around.into_iter().filter(|rest| !rest.is_empty()));
            continue;
        }
        match Lock::Exclusive.set(file, &range) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => ranges.push(range),
            locked => {
                locked?;
                let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let punched = fs::fallocate(file, flags, range.start as u64, range.len() as u64);
                Lock::None.set(file, &range)?;
                punched?;
            }
        }
    }
    Ok(())
}
