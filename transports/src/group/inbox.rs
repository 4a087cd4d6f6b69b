//! One member's record of what it has issued, heard and waits for. It does no I/O.
//!
//! Invariants:
//! 1. Operations are numbered as they are issued: collectives for the group, sends and receives
//!    for each peer. Equal numbers meet, whatever the order in which their words arrive.
//! 2. A circle is reported only if each of its ranks awaits an operation whose counterpart the next
//!    has not issued.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use rustc_hash::{FxHashMap, FxHashSet};

use super::note::{Attachment, Key, Word};

pub(crate) struct Heard {
    pub word: Word,
    pub attachment: Option<Box<dyn Attachment>>,
}

enum Entry {
    Arrived(Heard),
    Expected(Waker),
}

/// An operation that its rank has awaited for long, and will not issue another before.
pub(super) struct Blocked {
    pub label: String,
    /// The key that it has said, and the one that it has yet to hear from some of `ranks`.
    pub said: Key,
    pub ranks: Vec<usize>,
    pub is_awaited: Arc<AtomicBool>,
    /// The ranks whose chains it has passed on.
    pub origins: FxHashSet<usize>,
}

/// What follows from word that another rank is stuck.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Chase {
    Circle(Vec<(usize, String)>),
    Tell(usize, Key, Vec<(usize, String)>),
}

pub(super) struct Inbox {
    rank: usize,
    entries: FxHashMap<(usize, Key), Entry>,
    collectives: u64,
    sends: Vec<u64>,
    receives: Vec<u64>,
    /// By the key that each waits to hear, and its first rank.
    blocked: FxHashMap<(usize, Key), Blocked>,
}

fn next(counter: &mut u64) -> u64 {
    std::mem::replace(counter, *counter + 1)
}

impl Inbox {
    pub fn new(rank: usize, size: usize) -> Self {
        Self {
            rank,
            entries: FxHashMap::default(),
            collectives: 0,
            sends: vec![0; size],
            receives: vec![0; size],
            blocked: FxHashMap::default(),
        }
    }

    pub fn next_collective(&mut self) -> u64 {
        next(&mut self.collectives)
    }

    pub fn next_send(&mut self, to: usize) -> u64 {
        next(&mut self.sends[to])
    }

    pub fn next_receive(&mut self, from: usize) -> u64 {
        next(&mut self.receives[from])
    }

    pub fn handle_word(&mut self, from: usize, key: Key, heard: Heard) {
        // An offer is withdrawn whether or not its consumer ever came for it.
        if matches!(heard.word, Word::Withdrawn) && !self.entries.contains_key(&(from, key)) {
            return;
        }
        if let Some(Entry::Expected(waker)) =
            self.entries.insert((from, key), Entry::Arrived(heard))
        {
            waker.wake();
        }
    }

    pub fn has(&self, from: usize, key: Key) -> bool {
        matches!(self.entries.get(&(from, key)), Some(Entry::Arrived(_)))
    }

    /// Has `waker` woken when a word comes that is not here.
    pub fn expect(&mut self, from: usize, key: Key, waker: &Waker) {
        if !self.has(from, key) {
            self.entries.insert((from, key), Entry::Expected(waker.clone()));
        }
    }

    pub fn take(&mut self, ranks: &[usize], key: Key) -> Vec<Heard> {
        if let Some(&first) = ranks.first() {
            self.blocked.remove(&(first, key));
        }
        let take = |&rank| match self.entries.remove(&(rank, key)) {
            Some(Entry::Arrived(heard)) => heard,
            _ => unreachable!("only words that have arrived are taken"),
        };
        ranks.iter().map(take).collect()
    }

    pub fn missing(&self, ranks: &[usize], key: Key) -> Vec<usize> {
        ranks.iter().copied().filter(|&rank| !self.has(rank, key)).collect()
    }

    /// Drops the words, and the attachments, under some keys.
    pub fn discard(&mut self, is_over: impl Fn(Key) -> bool) {
        self.entries.retain(|(_, key), _| !is_over(*key));
        self.blocked.retain(|(_, key), _| !is_over(*key));
    }

    /// Starts a chain, unless this operation has.
    pub fn handle_blocked(&mut self, key: Key, blocked: Blocked) -> Vec<Chase> {
        let (said, chain) = (blocked.said, vec![(self.rank, blocked.label.clone())]);
        let missing = self.missing(&blocked.ranks, key);
        self.blocked.insert((blocked.ranks[0], key), blocked);
        missing.into_iter().map(|rank| Chase::Tell(rank, said, chain.clone())).collect()
    }

    /// Invariant 2. Whichever rank of a circle blocks last starts the chain that goes round.
    pub fn handle_stuck(
        &mut self,
        from: usize,
        said: Key,
        chain: &[(usize, String)],
    ) -> Vec<Chase> {
        let is_issued = match said {
            Key::Collective(number, _) => number < self.collectives,
            Key::Send(number, _) => number < self.receives[from],
            Key::Receive(number, _) => number < self.sends[from],
            Key::Forming(_) | Key::Offer(_) | Key::Transfer(..) | Key::Letter => true,
        };
        let Some(&(origin, _)) = chain.first().filter(|_| !is_issued) else { return Vec::new() };
        let mut blocked = std::mem::take(&mut self.blocked);
        blocked.retain(|_, blocked| blocked.is_awaited.load(Ordering::Relaxed));
        let mut chases = Vec::new();
        if let Some(start) = chain.iter().position(|(rank, _)| *rank == self.rank) {
            if blocked.values().any(|blocked| blocked.label == chain[start].1) {
                let mut circle = chain[start..].to_vec();
                let lowest = (0..circle.len()).min_by_key(|&i| circle[i].0).unwrap_or(0);
                circle.rotate_left(lowest);
                chases.push(Chase::Circle(circle));
            }
        } else {
            for (&(_, key), blocked) in &mut blocked {
                if blocked.origins.insert(origin) {
                    let longer = [chain, &[(self.rank, blocked.label.clone())]].concat();
                    let tell = |rank| Chase::Tell(rank, blocked.said, longer.clone());
                    chases.extend(self.missing(&blocked.ranks, key).into_iter().map(tell));
                }
            }
        }
        self.blocked = blocked;
        chases
    }
}
