//! Who holds which object: one process's part of the collection protocol, with no I/O.
//!
//! An object's *keeper* records the set of processes that hold it, and frees it when the set is
//! empty. Every process also counts its own holds, and tells the keeper of the first and the last.
//!
//! The shell must deliver notes between two processes in the order sent, and in order with the
//! calls and refs between them. Nothing is assumed about different pairs, or about when each
//! process learns of a death.
//!
//! Invariants:
//! 1. A ref in flight is covered by a *loan*: the sender's hold, kept until the receiver reports
//!    that every keeper has recorded it.
//! 2. A process releases only after its own acquisition was answered.
//! 3. A freed id never comes back. Each origin's objects are born at a keeper in rising order, so
//!    an unknown id is either freed or still to be born, and the keeper can tell which.
//! 4. A dead process is sent nothing, and nothing is taken from it.
//! 5. A loan outlasts its lender. A keeper is told once who borrows its refs from whom, before the
//!    first of them leaves, and keeps a dead process's holds until its borrowers have answered.

mod dead_lenders;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use self::dead_lenders::DeadLenders;
use crate::{ObjectId, ProcessId};

/// Names the loan that covers the refs of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Loan(u64);

/// A message between two ledgers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Note {
    /// To a keeper: the sender holds the object.
    Acquire(ObjectId),
    /// From a keeper: the hold is recorded, or the object is gone for good.
    Acquired(ObjectId),
    /// To a keeper: the sender no longer holds the object.
    Release(ObjectId),
    /// To the sender of refs: they no longer need its cover.
    Repay(Loan),
    /// To a keeper: the sender passes its refs to this process.
    Introduce(ProcessId),
    /// From a keeper: that is recorded.
    Introduced(ProcessId),
    /// To a keeper: this process has died with the ref on loan, and may have passed it on.
    Stranded(ObjectId, ProcessId),
    /// From a keeper: answer once nothing more is taken from this dead process.
    Inquire(ProcessId),
    /// To a keeper: the answer, which follows the acquisitions of all that came from it.
    Cleared(ProcessId),
}

/// What the shell must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Deliver a note.
    Send(ProcessId, Note),
    /// Nobody holds this object any more.
    Free(ObjectId),
    /// This object will never be born: its origin died before the call arrived.
    Orphan(ObjectId),
    /// Report this process's death, even if it has already happened.
    Watch(ProcessId),
}

#[derive(Default)]
struct Kept {
    holders: SmallVec<[ProcessId; 2]>,
    born: bool,
}

struct Holding {
    keeper: ProcessId,
    /// Local holds, loans, and one for an unanswered acquisition.
    count: usize,
}

/// One process's ledger.
pub struct Ledger {
    me: ProcessId,
    kept: FxHashMap<ObjectId, Kept>,
    /// For each origin, the sequence number of its latest object born here.
    latest: FxHashMap<ProcessId, u64>,
    holdings: FxHashMap<ObjectId, Holding>,
    /// For each holding whose acquisition is unanswered, the loans that wait for that.
    acquiring: FxHashMap<ObjectId, Vec<(ProcessId, Loan)>>,
    lent: FxHashMap<Loan, (ProcessId, Vec<ObjectId>)>,
    /// For each loan from another process, how many acquisitions are unanswered.
    owed: FxHashMap<(ProcessId, Loan), usize>,
    /// By keeper, the borrowers that it has been told of, and whether it has answered.
    introduced: FxHashMap<ProcessId, FxHashMap<ProcessId, bool>>,
    dead_lenders: DeadLenders,
    /// The keepers that know of a death before this process does, by the dead one.
    inquiries: FxHashMap<ProcessId, Vec<ProcessId>>,
    dead: FxHashSet<ProcessId>,
    loans_made: u64,
    actions: VecDeque<Action>,
}

impl Ledger {
    /// The empty ledger of process `me`.
    pub fn new(me: ProcessId) -> Self {
        Self {
            me,
            kept: FxHashMap::default(),
            latest: FxHashMap::default(),
            holdings: FxHashMap::default(),
            acquiring: FxHashMap::default(),
            lent: FxHashMap::default(),
            owed: FxHashMap::default(),
            introduced: FxHashMap::default(),
            dead_lenders: DeadLenders::default(),
            inquiries: FxHashMap::default(),
            dead: FxHashSet::default(),
            loans_made: 0,
            actions: VecDeque::new(),
        }
    }

    /// The next thing to do.
    #[inline]
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Whether this process keeps `object`, or expects to.
    #[inline]
    pub fn keeps(&self, object: ObjectId) -> bool {
        self.kept.contains_key(&object)
    }

    /// Whether `object` is held here ahead of the call that makes it.
    pub fn awaits_birth(&self, object: ObjectId) -> bool {
        self.kept.get(&object).is_some_and(|kept| !kept.born)
    }

    /// The holders of an object that this process keeps.
    pub fn holders(&self, object: ObjectId) -> &[ProcessId] {
        self.kept.get(&object).map_or(&[], |kept| &kept.holders)
    }

    /// The objects that this process keeps.
    pub fn kept(&self) -> impl Iterator<Item = ObjectId> {
        self.kept.keys().copied()
    }

    /// Whether some refs that `lender` has sent here still need its cover.
    pub fn owes(&self, lender: ProcessId) -> bool {
        self.owed.keys().any(|(from, _)| *from == lender)
    }

    /// Whether no other process depends on this one staying alive, but for dispensable objects.
    pub fn is_unneeded(&self, is_dispensable: impl Fn(ObjectId) -> bool) -> bool {
        let is_unneeded =
            |(&object, kept): (_, &Kept)| kept.holders[..] == [self.me] || is_dispensable(object);
        self.lent.is_empty() && self.kept.iter().all(is_unneeded)
    }

    /// This process becomes the keeper of a new object, which `holder` holds.
    pub fn handle_birth(&mut self, object: ObjectId, holder: ProcessId) {
        self.latest.insert(object.origin(), object.sequence());
        let kept = self.kept.entry(object).or_default();
        kept.born = true;
        kept.holders.push(holder);
        if self.dead.contains(&holder) {
            self.release(holder, object);
        }
    }

    /// This process holds a new object from its birth, so it need not tell the keeper. The message
    /// that causes the birth must precede anything that follows from this.
    pub fn handle_first_hold(&mut self, object: ObjectId, keeper: ProcessId) {
        self.holdings.insert(object, Holding { keeper, count: 1 });
    }

    /// Whether `keeper`'s refs can go to `borrower`, and outlast this process.
    pub fn is_introduced(&self, keeper: ProcessId, borrower: ProcessId) -> bool {
        let has_answered = || self.introduced.get(&keeper)?.get(&borrower).copied();
        keeper == borrower
            || has_answered() == Some(true)
            || [keeper, borrower].iter().any(|it| *it == self.me || self.dead.contains(it))
    }

    /// For a pair that is not [introduced](Self::is_introduced): the note that `keeper` must get
    /// before such a ref leaves, unless that has been given out already.
    pub fn introduce(&mut self, keeper: ProcessId, borrower: ProcessId) -> Option<Note> {
        let Entry::Vacant(new) = self.introduced.entry(keeper).or_default().entry(borrower) else {
            return None;
        };
        new.insert(false);
        Some(Note::Introduce(borrower))
    }

    /// Refs that this process holds are about to be sent to `to`, along with the returned loan.
    pub fn handle_send(&mut self, to: ProcessId, objects: Vec<ObjectId>) -> Loan {
        self.loans_made += 1;
        let loan = Loan(self.loans_made);
        if !self.dead.contains(&to) {
            for object in &objects {
                self.holdings.get_mut(object).expect("only a held ref is sent").count += 1;
            }
            self.lent.insert(loan, (to, objects));
        }
        loan
    }

    /// Refs arrived, each with its keeper. Each is one local hold until [dropped](Self::handle_drop).
    pub fn handle_receive(
        &mut self,
        from: ProcessId,
        loan: Loan,
        refs: impl IntoIterator<Item = (ObjectId, ProcessId)>,
    ) {
        let mut unanswered = 0;
        for (object, keeper) in refs {
            let first = !self.holdings.contains_key(&object);
            let holding = self.holdings.entry(object).or_insert(Holding { keeper, count: 0 });
            holding.count += 1;
            let ask = first && keeper != self.me && !self.dead.contains(&keeper);
            if ask {
                holding.count += 1;
                self.acquiring.insert(object, Vec::new());
            }
            if let Some(loans) = self.acquiring.get_mut(&object) {
                loans.push((from, loan));
                unanswered += 1;
            }
            if ask {
                self.send(keeper, Note::Acquire(object));
            } else if first && keeper == self.me {
                self.acquire(self.me, object);
            }
        }
        if unanswered == 0 {
            self.send(from, Note::Repay(loan));
        } else {
            self.owed.insert((from, loan), unanswered);
        }
    }

    /// This process takes a hold on an object that it keeps, or that something other than a loan
    /// covers until the keeper has recorded it.
    pub fn handle_covered_hold(&mut self, object: ObjectId, keeper: ProcessId) {
        // No loan has this number, so repaying it changes nothing.
        self.handle_receive(self.me, Loan(0), [(object, keeper)]);
    }

    /// This process takes one more hold on an object that it keeps.
    pub fn handle_own_hold(&mut self, object: ObjectId) {
        self.handle_covered_hold(object, self.me);
    }

    /// `holder` holds an object of this process's until it is dead. Another's hold covers this.
    pub fn handle_pin(&mut self, object: ObjectId, holder: ProcessId) {
        if !self.dead.contains(&holder) {
            self.acquire(holder, object);
        }
    }

    /// One local hold has ended.
    pub fn handle_drop(&mut self, object: ObjectId) {
        let Entry::Occupied(mut holding) = self.holdings.entry(object) else {
            unreachable!("only a held ref is dropped")
        };
        holding.get_mut().count -= 1;
        if holding.get().count == 0 {
            let keeper = holding.remove().keeper;
            self.send(keeper, Note::Release(object));
        }
    }

    /// A note arrived.
    pub fn handle_note(&mut self, from: ProcessId, note: Note) {
        if self.dead.contains(&from) {
            return;
        }
        match note {
            Note::Acquire(object) => {
                self.acquire(from, object);
                self.send(from, Note::Acquired(object));
            }
            Note::Acquired(object) => self.settle(object),
            Note::Release(object) => self.release(from, object),
            Note::Repay(loan) => self.end_loan(loan),
            Note::Introduce(borrower) => {
                if !self.is_settled(borrower) {
                    self.dead_lenders.add_borrower(from, borrower);
                    self.actions.push_back(Action::Watch(borrower));
                }
                self.send(from, Note::Introduced(borrower));
            }
            Note::Introduced(borrower) => {
                let borrowers = self.introduced.entry(from).or_default();
                borrowers.entry(borrower).and_modify(|has_answered| *has_answered = true);
            }
            Note::Stranded(_, borrower) if self.is_settled(borrower) => {}
            Note::Stranded(object, borrower) => {
                self.acquire(borrower, object);
                if !self.dead.contains(&borrower) {
                    self.actions.push_back(Action::Watch(borrower));
                }
            }
            Note::Inquire(dead) if self.dead.contains(&dead) => {
                self.send(from, Note::Cleared(dead))
            }
            Note::Inquire(dead) => {
                self.inquiries.entry(dead).or_default().push(from);
                self.actions.push_back(Action::Watch(dead));
            }
            Note::Cleared(dead) => {
                self.dead_lenders.note_answer(dead, from);
                self.close_dead_lenders();
            }
        }
    }

    /// A process is gone for good. Its holds go, as invariant 5 allows, and nobody else's do.
    pub fn handle_death(&mut self, process: ProcessId) {
        self.dead.insert(process);
        self.latest.remove(&process);
        self.introduced.remove(&process);
        self.introduced.values_mut().for_each(|borrowers| _ = borrowers.remove(&process));
        for keeper in self.inquiries.remove(&process).unwrap_or_default() {
            self.send(keeper, Note::Cleared(process));
        }
        for borrower in self.dead_lenders.open(process) {
            self.send(borrower, Note::Inquire(process));
        }

        let orphans = self.kept.extract_if(|object, kept| !kept.born && object.origin() == process);
        self.actions.extend(orphans.map(|(object, _)| Action::Orphan(object)));
        let unanswered = self.holdings.iter().filter(|(_, holding)| holding.keeper == process);
        for object in unanswered.map(|(&object, _)| object).collect::<Vec<_>>() {
            self.settle(object);
        }
        let unpaid = self.lent.iter().filter(|(_, (to, _))| *to == process);
        for loan in unpaid.map(|(&loan, _)| loan).collect::<Vec<_>>() {
            for object in self.lent[&loan].1.clone() {
                self.send(self.holdings[&object].keeper, Note::Stranded(object, process));
            }
            self.end_loan(loan);
        }
        self.close_dead_lenders();
    }

    /// Drops the record of an old death. The shell reports it again if the process comes up.
    pub fn forget_death(&mut self, process: ProcessId) {
        self.dead.remove(&process);
    }

    /// Whether a process is dead, and all that it has passed on is accounted for.
    fn is_settled(&self, process: ProcessId) -> bool {
        self.dead.contains(&process) && !self.dead_lenders.is_open(process)
    }

    fn close_dead_lenders(&mut self) {
        for dead in self.dead_lenders.close() {
            let held = self.kept.iter().filter(|(_, kept)| kept.holders.contains(&dead));
            for object in held.map(|(&object, _)| object).collect::<Vec<_>>() {
                self.release(dead, object);
            }
        }
    }

    fn send(&mut self, to: ProcessId, note: Note) {
        if to == self.me {
            self.handle_note(to, note);
        } else if !self.dead.contains(&to) {
            self.actions.push_back(Action::Send(to, note));
        }
    }

    fn acquire(&mut self, holder: ProcessId, object: ObjectId) {
        if !self.keeps(object) {
            // Invariant 3: the ref may have overtaken the call that makes its object.
            let origin = object.origin();
            let was_born =
                self.latest.get(&origin).is_some_and(|&latest| latest >= object.sequence());
            if was_born || origin == self.me || self.dead.contains(&origin) {
                return;
            }
            self.actions.push_back(Action::Watch(origin));
        }
        self.kept.entry(object).or_default().holders.push(holder);
    }

    fn release(&mut self, holder: ProcessId, object: ObjectId) {
        let Entry::Occupied(mut kept) = self.kept.entry(object) else { return };
        kept.get_mut().holders.retain(|process| *process != holder);
        if kept.get().holders.is_empty() && kept.remove().born {
            self.actions.push_back(Action::Free(object));
        }
    }

    fn settle(&mut self, object: ObjectId) {
        let Some(loans) = self.acquiring.remove(&object) else { return };
        for (lender, loan) in loans {
            if let Entry::Occupied(mut unanswered) = self.owed.entry((lender, loan)) {
                *unanswered.get_mut() -= 1;
                if *unanswered.get() == 0 {
                    unanswered.remove();
                    self.send(lender, Note::Repay(loan));
                }
            }
        }
        self.handle_drop(object);
    }

    fn end_loan(&mut self, loan: Loan) {
        for object in self.lent.remove(&loan).into_iter().flat_map(|(_, objects)| objects) {
            self.handle_drop(object);
        }
    }
}
