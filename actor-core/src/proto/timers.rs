//! A process's one queue of timers.
//!
//! Invariants:
//! 1. Timers come due in the order of their times, and those of one time in the order set.
//! 2. A timer that has come due, or whose owner is cancelled, leaves nothing behind.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// How long the process has run.
pub type Time = Duration;

type Key = (Time, u64);

/// Timers `T`, some of which have an owner `O`.
pub struct Timers<O, T> {
    queue: BTreeMap<Key, (Option<O>, T)>,
    owned: BTreeSet<(O, Key)>,
    made: u64,
}

impl<O, T> Default for Timers<O, T> {
    fn default() -> Self {
        Self { queue: BTreeMap::new(), owned: BTreeSet::new(), made: 0 }
    }
}

impl<O: Copy + Ord, T> Timers<O, T> {
    pub fn earliest(&self) -> Option<Time> {
        self.queue.first_key_value().map(|(key, _)| key.0)
    }

    pub fn has_owned(&self) -> bool {
        !self.owned.is_empty()
    }

    pub fn handle_timer(&mut self, at: Time, owner: Option<O>, timer: T) {
        self.made += 1;
        self.owned.extend(owner.map(|owner| (owner, (at, self.made))));
        self.queue.insert((at, self.made), (owner, timer));
    }

    pub fn handle_cancel(&mut self, owner: O) {
        let its = (owner, (Time::ZERO, 0))..=(owner, (Time::MAX, u64::MAX));
        for (_, key) in self.owned.extract_if(its, |_| true) {
            self.queue.remove(&key);
        }
    }

    pub fn poll_due(&mut self, now: Time) -> Option<T> {
        let first = self.queue.first_entry().filter(|first| first.key().0 <= now)?;
        let (key, (owner, timer)) = first.remove_entry();
        owner.map(|owner| self.owned.remove(&(owner, key)));
        Some(timer)
    }
}
