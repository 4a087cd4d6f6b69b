//! Finds calls that can never start because the calls in their way are waiting for them.
//!
//! A method may await thousands of calls, so the full search runs only when one could have become
//! stuck: a call begins its first wait, another exclusive call is next in line, or a call that has
//! just become awaited is blocked.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};
use stayput_gpu_objects::ObjectId;

use super::{Action, Mailbox};

/// What running calls await among this actor's objects.
#[derive(Default)]
pub(super) struct Waits {
    /// For each waiter, how often it awaits each object.
    by_call: BTreeMap<ObjectId, FxHashMap<ObjectId, usize>>,
    /// Awaited objects that have not been looked at.
    suspects: Vec<ObjectId>,
    search_needed: bool,
    /// Which exclusive call was next in line at the last look.
    exclusive_since: Option<u64>,
}

impl Waits {
    pub fn note_arrival(&mut self, call: ObjectId) {
        if self.by_call.values().any(|awaited| awaited.contains_key(&call)) {
            self.suspects.push(call);
        }
    }
}

impl<C> Mailbox<C> {
    /// A running call has begun to await `object`, which may be a call that has yet to arrive.
    pub fn handle_wait(&mut self, call: ObjectId, object: ObjectId) {
        self.waits.search_needed |= !self.waits.by_call.contains_key(&call);
        *self.waits.by_call.entry(call).or_default().entry(object).or_default() += 1;
        self.waits.suspects.push(object);
    }

    pub fn handle_wait_end(&mut self, call: ObjectId, object: ObjectId) {
        let Some(awaited) = self.waits.by_call.get_mut(&call) else { return };
        if awaited.get_mut(&object).is_some_and(|count| std::mem::replace(count, *count - 1) == 1) {
            awaited.remove(&object);
        }
        if awaited.is_empty() {
            self.waits.by_call.remove(&call);
        }
    }

    /// A waiting call's argument is the result of another call to this actor.
    pub fn handle_need(&mut self, call: ObjectId, needed: ObjectId) {
        if let Some(waiting) = self.waiting.get_mut(&call) {
            waiting.needs.push(needed);
        }
    }

    /// Queues the refusal of the calls that one stuck call awaits, if there is one.
    pub(super) fn refuse_deadlocked(&mut self) {
        if self.waits.by_call.is_empty() {
            return self.waits.suspects.clear();
        }
        let (exclusive_since, suspects) =
            (self.exclusive_since(), std::mem::take(&mut self.waits.suspects));
        let waiters = self.waits.by_call.keys().copied();
        let mut stuck: Vec<_> = waiters.filter(|call| self.running.contains_key(call)).collect();
        let search = std::mem::take(&mut self.waits.search_needed)
            | (std::mem::replace(&mut self.waits.exclusive_since, exclusive_since)
                != exclusive_since);
        if stuck.is_empty()
            || !(search || suspects.into_iter().any(|object| self.is_blocked(object, &stuck)))
        {
            return;
        }
        // Strike out the waiters that would get on if all the others ended, until none is left.
        let blocked = |call: &ObjectId, stuck: &[ObjectId]| -> Vec<ObjectId> {
            self.waits.by_call[call]
                .keys()
                .copied()
                .filter(|&object| self.is_blocked(object, stuck))
                .collect()
        };
        while let Some(free) = stuck.iter().position(|call| blocked(call, &stuck).is_empty()) {
            stuck.remove(free);
        }
        let refusable =
            |calls: &Vec<ObjectId>| calls.iter().any(|call| self.waiting.contains_key(call));
        let victims = stuck.iter().rev().map(|call| blocked(call, &stuck)).find(refusable);
        for call in victims.into_iter().flatten() {
            let refusal = self.handle_failure(call).map(Action::Refuse);
            self.actions.extend(refusal);
            self.waits.search_needed = true;
        }
    }

    /// Whether `call` cannot end while the `blockers` run: it, or a call that must precede it, is
    /// one of them or cannot start.
    fn is_blocked(&self, call: ObjectId, blockers: &[ObjectId]) -> bool {
        let (mut unvisited, mut seen) = (vec![call], FxHashSet::default());
        while let Some(call) = unvisited.pop() {
            if blockers.contains(&call) {
                return true;
            }
            let Some(waiting) = self.waiting.get(&call).filter(|_| seen.insert(call)) else {
                continue;
            };
            let (method, lane) = (waiting.method, &self.lanes[waiting.method.lane]);
            let behind_exclusive = self.exclusive_since().is_some_and(|exclusive| {
                waiting.startable_since.is_none_or(|since| since > exclusive)
            });
            let blockers = || blockers.iter().map(|blocker| self.running[blocker]);
            if method.exclusive
                || behind_exclusive
                || blockers().any(|blocker| blocker.exclusive)
                || blockers().filter(|blocker| blocker.lane == method.lane).count() >= lane.limit
            {
                return true;
            }
            unvisited.extend(&waiting.needs);
            unvisited.extend(lane.lines.get(&call.origin()).and_then(|line| line.front()));
        }
        false
    }
}
