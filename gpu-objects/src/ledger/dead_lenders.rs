//! When a keeper may let go of a dead process's holds, which are its *dead lender*.
//!
//! Invariant: a dead lender is open while a live process may have a ref from the dead one, directly or by
//! way of other dead ones, of which the keeper has not heard.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::ProcessId;

#[derive(Default)]
pub(super) struct DeadLenders {
    /// By lender. Each is alive or has an open dead lender. A dead lender's are those yet to answer.
    borrowers: FxHashMap<ProcessId, FxHashSet<ProcessId>>,
    open: FxHashSet<ProcessId>,
}

impl DeadLenders {
    pub fn is_open(&self, process: ProcessId) -> bool {
        self.open.contains(&process)
    }

    pub fn add_borrower(&mut self, lender: ProcessId, borrower: ProcessId) {
        self.borrowers.entry(lender).or_default().insert(borrower);
    }

    /// Gives those who must answer for it.
    pub fn open(&mut self, dead: ProcessId) -> Vec<ProcessId> {
        self.open.insert(dead);
        self.borrowers.get(&dead).into_iter().flatten().copied().collect()
    }

    pub fn note_answer(&mut self, dead: ProcessId, borrower: ProcessId) {
        self.borrowers.get_mut(&dead).map(|borrowers| borrowers.remove(&borrower));
    }

    /// Closes those that wait for nobody, and gives them.
    pub fn close(&mut self) -> FxHashSet<ProcessId> {
        let mut closed = self.open.clone();
        let waits = |dead: &ProcessId, closed: &FxHashSet<ProcessId>| {
            self.borrowers.get(dead).is_some_and(|borrowers| !borrowers.is_subset(closed))
        };
        loop {
            let waiting = Vec::from_iter(closed.iter().copied().filter(|it| waits(it, &closed)));
            if waiting.is_empty() {
                break;
            }
            waiting.iter().for_each(|dead| _ = closed.remove(dead));
        }
        for dead in &closed {
            self.open.remove(dead);
            self.borrowers.remove(dead);
            self.borrowers.values_mut().for_each(|borrowers| _ = borrowers.remove(dead));
        }
        closed
    }
}
