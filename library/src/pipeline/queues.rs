//! One stage's record of what it has been sent, and of what it has sent. It does no I/O.
//!
//! Invariants:
//! 1. At most `capacity` of a stage's messages to one queue of one stage are unreceived. A full
//!    queue holds up no other.
//! 2. A receive takes the oldest message that matches it, and leaves the rest in their order.
//! 3. No two messages of one stage's, or their tensors, share a number.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

/// Which messages of a queue a receive takes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Filter {
    pub source: Option<usize>,
    pub tag: Option<u64>,
}

pub(super) struct Queued<M> {
    pub source: usize,
    pub tag: u64,
    pub message: M,
}

pub(super) struct Queues<M> {
    pub capacity: usize,
    arrived: FxHashMap<String, VecDeque<Queued<M>>>,
    /// The destination and the queue of each unreceived message, by number.
    unreceived: FxHashMap<u64, (usize, String)>,
    counts: FxHashMap<(usize, String), usize>,
    next_number: u64,
}

impl<M> Queues<M> {
    pub fn new(capacity: usize) -> Self {
        let (arrived, unreceived, counts) = Default::default();
        Self { capacity, arrived, unreceived, counts, next_number: 0 }
    }

    /// Takes room for a message, and gives its number. Its tensors have that one and the next.
    pub fn handle_send(&mut self, to: usize, queue: &str, tensors: usize) -> Option<u64> {
        let count = self.counts.entry((to, queue.to_owned())).or_default();
        if *count == self.capacity {
            return None;
        }
        *count += 1;
        let number = self.next_number;
        self.next_number += tensors.max(1) as u64;
        self.unreceived.insert(number, (to, queue.to_owned()));
        Some(number)
    }

    /// One of this stage's messages has been received, or was never sent.
    pub fn handle_receipt(&mut self, number: u64) {
        let Some(key) = self.unreceived.remove(&number) else { return };
        let count = self.counts.get_mut(&key).expect("it was counted");
        *count -= 1;
        if *count == 0 {
            self.counts.remove(&key);
        }
    }

    pub fn is_received(&self, number: u64) -> bool {
        !self.unreceived.contains_key(&number)
    }

    pub fn handle_arrival(&mut self, queue: String, queued: Queued<M>) {
        self.arrived.entry(queue).or_default().push_back(queued);
    }

    /// A message that was taken comes first again, but for its sender's earlier ones.
    pub fn handle_return(
        &mut self,
        queue: String,
        queued: Queued<M>,
        is_earlier: impl Fn(&M) -> bool,
    ) {
        let waiting = self.arrived.entry(queue).or_default();
        let last =
            waiting.iter().rposition(|it| it.source == queued.source && is_earlier(&it.message));
        waiting.insert(last.map_or(0, |last| last + 1), queued);
    }

    /// Invariant 2. A message that `check` refuses stays where it is.
    pub fn take<E>(
        &mut self,
        queue: &str,
        Filter { source, tag }: Filter,
        check: impl FnOnce(&Queued<M>) -> Result<(), E>,
    ) -> Option<Result<Queued<M>, E>> {
        let waiting = self.arrived.get_mut(queue)?;
        let position = waiting.iter().position(|queued| {
            source.is_none_or(|source| source == queued.source)
                && tag.is_none_or(|tag| tag == queued.tag)
        })?;
        let taken = check(&waiting[position]).map(|()| waiting.remove(position).expect("found"));
        if waiting.is_empty() {
            self.arrived.remove(queue);
        }
        Some(taken)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const QUEUES: [&str; 2] = ["forward", "backward"];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..Default::default() })]

        /// Three senders and one receiver, beside a plain list of what is on its way.
        #[test]
        fn the_bound_and_the_order_hold_for_any_mix_of_sends_and_receives(
            capacity in 1..4usize,
            steps in prop::collection::vec((0..5u8, 0..3usize, 0..2usize, 0..3u64), 0..200),
        ) {
            let mut senders: Vec<_> = (0..3).map(|_| Queues::<()>::new(capacity)).collect();
            let (mut receiver, mut model) = (Queues::new(capacity), Vec::new());
            let mut numbers = std::collections::HashSet::new();
            for (kind, source, queue, tag) in steps {
                let queue = QUEUES[queue];
                if kind < 2 {
                    let waiting = model.iter().filter(|&&(s, q, _, _)| (s, q) == (source, queue));
                    let number = senders[source].handle_send(9, queue, tag as usize);
                    prop_assert_eq!(number.is_some(), waiting.count() < capacity);
                    if let Some(message) = number {
                        prop_assert!((0..tag.max(1)).all(|i| numbers.insert((source, message + i))));
                        receiver.handle_arrival(queue.into(), Queued { source, tag, message });
                        model.push((source, queue, tag, message));
                    }
                    continue;
                }
                let filter = Filter { source: (kind > 2).then_some(source), tag: (kind > 3).then_some(tag) };
                let expected = model.iter().position(|&(s, q, t, _)| {
                    q == queue && (kind < 3 || s == source) && (kind < 4 || t == tag)
                });
                let refused = receiver.take(queue, filter, |_| Err(()));
                prop_assert_eq!(refused.is_some(), expected.is_some());
                let taken = receiver.take(queue, filter, |_| Ok::<_, ()>(())).and_then(Result::ok);
                let taken = taken.map(|queued| (queued.source, queue, queued.tag, queued.message));
                prop_assert_eq!(taken, expected.map(|position| model.remove(position)));
                if let Some((source, _, _, number)) = taken {
                    prop_assert!(!senders[source].is_received(number));
                    senders[source].handle_receipt(number);
                    prop_assert!(senders[source].is_received(number));
                }
            }
        }
    }
}
