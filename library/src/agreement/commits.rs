//! When the parts that a trainer's ranks publish become a version.
//!
//! Invariants:
//! 1. A version has one part from each rank's present holder, and all are of the same step.
//! 2. A rank has at most two parts waiting: its oldest that can still be completed, and its newest.
//!    So versions keep coming however far one rank runs ahead, and the last step always becomes one.

use std::collections::BTreeMap;

use super::seats::Seats;
use super::{MemberId, Rank};

const WAITING_LIMIT: usize = 2;

struct Publisher<P> {
    /// By rising step.
    waiting: Vec<(u64, P)>,
    /// Its part of the last version that it had one in.
    committed: Option<(u64, P)>,
}

/// The ranks of one name's trainer. `P` is a part.
pub struct Commits<P> {
    seats: Seats,
    publishers: BTreeMap<MemberId, Publisher<P>>,
}

impl<P> Default for Commits<P> {
    fn default() -> Self {
        Self { seats: Seats::default(), publishers: BTreeMap::new() }
    }
}

impl<P: Clone> Commits<P> {
    /// It takes the rank from whoever has it.
    pub fn handle_join(&mut self, member: MemberId, rank: Rank) {
        self.seats.join(member, rank);
        self.publishers.insert(member, Publisher { waiting: Vec::new(), committed: None });
    }

    /// Its waiting parts go with it.
    pub fn handle_leave(&mut self, member: MemberId) {
        self.seats.leave(member);
        self.publishers.remove(&member);
    }

    /// False if another has taken its place.
    pub fn is_seated(&self, member: MemberId) -> bool {
        self.seats.rank_of(member).is_some()
    }

    /// Gives every rank's part if this was the last of its step.
    ///
    /// A rank that has started again may publish the step of the latest version, whose other parts
    /// then make a whole version with the new one.
    pub fn handle_publish(&mut self, member: MemberId, step: u64, part: P) -> Option<Vec<P>> {
        let publisher = self.publishers.get_mut(&member)?;
        let is_new = publisher.committed.is_none();
        // It has gone back, or says again what it has said.
        publisher.waiting.retain(|waiting| waiting.0 < step);
        publisher.waiting.push((step, part));
        self.drop_passed();
        let waiting = &mut self.publishers.get_mut(&member)?.waiting;
        if waiting.len() > WAITING_LIMIT {
            waiting.remove(WAITING_LIMIT - 1);
        }

        let holders = self.seats.holders().iter().copied().collect::<Option<Vec<_>>>()?;
        let part_of = |holder: &MemberId| {
            let Publisher { waiting, committed } = &self.publishers[holder];
            let mut parts = waiting.iter().chain(committed.as_ref().filter(|_| is_new));
            parts.find(|part| part.0 == step).map(|part| part.1.clone())
        };
        let parts = holders.iter().map(part_of).collect::<Option<Vec<_>>>();
        let parts = parts.filter(|_| holders.contains(&member))?;
        for (holder, part) in holders.iter().zip(&parts) {
            let publisher = self.publishers.get_mut(holder).expect("every holder has joined");
            publisher.waiting.retain(|waiting| waiting.0 > step);
            publisher.committed = Some((step, part.clone()));
        }
        Some(parts)
    }

    /// Drops the parts of steps that some rank has passed without. Each rank's newest stays, since
    /// the others may be about to go back to it.
    fn drop_passed(&mut self) {
        let holders = self.seats.holders().iter().flatten();
        let lists = Vec::from_iter(holders.map(|holder| &self.publishers[holder].waiting));
        let is_passed = |step: &u64| {
            let lacks = |list: &&Vec<(u64, P)>| list.iter().all(|it| it.0 != *step);
            lists.iter().any(|list| list.last().is_some_and(|it| it.0 > *step) && lacks(list))
        };
        let mut steps = Vec::from_iter(lists.iter().flat_map(|list| list.iter().map(|it| it.0)));
        steps.sort_unstable();
        steps.dedup();
        steps.retain(is_passed);
        for Publisher { waiting, .. } in self.publishers.values_mut() {
            let newest = waiting.last().map(|it| it.0);
            waiting.retain(|it| Some(it.0) == newest || !steps.contains(&it.0));
        }
    }
}
