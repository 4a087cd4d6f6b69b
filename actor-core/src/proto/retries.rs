//! Which of one process's calls to a restartable actor go to which incarnation, with no I/O.
//!
//! A call that may be retried, or is made while the actor is away, is listed here until it has an
//! answer. Any other goes straight to the incarnation that [`CallOrder::direct`] names.
//!
//! Invariants:
//! 1. Each incarnation gets calls in the order in which they were made, and each at most once.
//! 2. Listed calls are under way at one incarnation at a time. The next gets none until each of
//!    those has been answered or lost, since a lost one must go first.
//! 3. A call is sent again only after it was lost, and if it may have run, at most `retries` times.

use std::collections::{BTreeMap, BTreeSet};

struct Listed<C> {
    payload: C,
    retries_left: u32,
}

/// Calls with payloads `C`, to incarnations `P`.
pub struct CallOrder<P, C> {
    serving: Option<P>,
    /// The latest that is known to take no more calls, whatever older news says.
    closed: Option<P>,
    /// The one that has the calls under way.
    target: Option<P>,
    calls: BTreeMap<u64, Listed<C>>,
    unsent: BTreeSet<u64>,
    made: u64,
}

impl<P: Clone + PartialEq, C> Default for CallOrder<P, C> {
    fn default() -> Self {
        let (calls, unsent) = Default::default();
        Self { serving: None, closed: None, target: None, calls, unsent, made: 0 }
    }
}

impl<P: Clone + PartialEq, C> CallOrder<P, C> {
    /// Invariant 2.
    fn open(&self) -> Option<&P> {
        let is_clear = self.calls.len() == self.unsent.len() || self.target == self.serving;
        self.serving.as_ref().filter(|_| is_clear && self.serving != self.closed)
    }

    /// Where a call can go now without overtaking a listed one.
    pub fn direct(&self) -> Option<&P> {
        self.open().filter(|_| self.unsent.is_empty())
    }

    /// Lists a call, and returns its number.
    pub fn handle_call(&mut self, payload: C, retries: u32) -> u64 {
        self.made += 1;
        self.calls.insert(self.made, Listed { payload, retries_left: retries });
        self.unsent.insert(self.made);
        self.made
    }

    /// The next call to send, and where to.
    pub fn poll_send(&mut self) -> Option<(&P, &C)> {
        let to = self.open().filter(|_| !self.unsent.is_empty())?.clone();
        let call = self.unsent.pop_first()?;
        Some((self.target.insert(to), &self.calls[&call].payload))
    }

    /// The head says which incarnation serves, if any.
    pub fn handle_life(&mut self, serving: Option<P>) {
        self.serving = serving;
    }

    /// The incarnations that `is_it` picks are dead, or take no more calls.
    pub fn handle_closing(&mut self, is_it: impl Fn(&P) -> bool) {
        if self.serving.as_ref().is_some_and(is_it) {
            self.closed.clone_from(&self.serving);
        }
    }

    /// This incarnation takes no more calls, though news that it serves may be yet to come.
    pub fn handle_closed(&mut self, incarnation: P) {
        self.closed = Some(incarnation);
    }

    /// A call needs no more sending.
    pub fn handle_end(&mut self, call: u64) -> Option<C> {
        self.unsent.remove(&call);
        self.calls.remove(&call).map(|listed| listed.payload)
    }

    /// A call's incarnation is gone without having answered it. True if it will be sent again.
    pub fn handle_loss(&mut self, call: u64, may_have_run: bool) -> bool {
        let target = self.target.clone();
        self.handle_closing(|serving| Some(serving) == target.as_ref());
        let Some(listed) = self.calls.get_mut(&call) else { return false };
        let Some(left) = listed.retries_left.checked_sub(may_have_run.into()) else { return false };
        listed.retries_left = left;
        self.unsent.insert(call)
    }

    /// Takes the calls that wait for an incarnation.
    pub fn take_unsent(&mut self) -> Vec<C> {
        std::mem::take(&mut self.unsent).into_iter().filter_map(|c| self.handle_end(c)).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Default::default()
        })]

        /// News of lives, answers and losses comes in any order that the head and the link allow.
        #[test]
        fn calls_reach_each_incarnation_in_order_and_no_more_often_than_they_asked(
            steps in prop::collection::vec((0..6u8, any::<usize>()), 0..120)
        ) {
            let mut order = CallOrder::<u32, u64>::default();
            let (mut alive, mut retries) = (0, Vec::new());
            let mut under_way: Vec<(u64, u32)> = Vec::new();
            let mut sent: Vec<(u32, u64)> = Vec::new();
            let drain = (0..200).flat_map(|_| [(2, 0), (3, 0)]);
            for (step, pick) in steps.into_iter().chain(drain) {
                match step {
                    0 | 5 => {
                        retries.push(pick as u32 % 3);
                        let call = retries.len() as u64;
                        prop_assert_eq!(order.handle_call(call, pick as u32 % 3), call);
                    }
                    1 => alive += 1,
                    2 => order.handle_life(Some(alive)),
                    3 if !under_way.is_empty() => {
                        let (call, at) = under_way.remove(pick % under_way.len());
                        if at == alive || pick % 5 == 1 || !order.handle_loss(call, true) {
                            order.handle_end(call);
                        }
                    }
                    4 => order.handle_life(None),
                    _ => {}
                }
                while let Some((&to, &call)) = order.poll_send() {
                    prop_assert!(sent.last().is_none_or(|&last| last < (to, call)), "invariant 1");
                    prop_assert!(under_way.iter().all(|&(_, at)| at == to), "invariant 2");
                    sent.push((to, call));
                    under_way.push((call, to));
                }
            }
            for (call, retries) in (1..).zip(retries) {
                let times = sent.iter().filter(|&&(_, other)| other == call).count() as u32;
                prop_assert!((1..=retries + 1).contains(&times), "invariant 3");
            }
            prop_assert_eq!(order.direct(), Some(&alive));
        }
    }
}
