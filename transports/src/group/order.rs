//! One order, in all processes, for the operations that they run on their devices together. It does
//! no I/O.
//!
//! A device library hangs if two processes launch two operations in different orders, even on
//! different communicators. So the processes of an operation each propose a stamp from a logical
//! clock, and all take the highest (Skeen's atomic multicast). An operation is proposed only when
//! all its ranks have arrived, so a late rank holds up nothing else.
//!
//! Collectives that are queued together leave as one launch. A library plans a launch as a whole, so
//! all ranks must merge the same ones. Each timestamp says which of its operation's two neighbours were
//! waiting when it was proposed. Two neighbours merge if they have met in that way at every rank.
//!
//! Invariants:
//! 1. An operation's settled stamp is the same in all its processes, and no other has it.
//! 2. Launches leave in the order of their highest stamps.
//! 3. An operation that has met a neighbour stays until that is settled too. So every rank sees the
//!    timestamps of both, and comes to the same launches.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;

/// No launch has collectives from both sides of a multiple of this, so that none grows for ever.
const MERGE_LIMIT: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Stamp(u64, ProcessId);

/// One process's proposal for one operation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Timestamp {
    stamp: Stamp,
    met_previous: bool,
    met_next: bool,
}

/// Names, within one process, the operations that may leave together.
pub type BatchId = u64;

/// What an operation may leave with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Company {
    Alone,
    /// Those of its batch that follow it. Other processes may split the batch otherwise.
    Batch(BatchId),
    /// The collectives with the next lower and higher numbers, which have the same processes.
    Series(BatchId, u64),
}

struct Entry<T> {
    company: Company,
    /// Once it is settled: its job, and each process's timestamp.
    settled: Option<(T, Vec<Timestamp>)>,
}

pub struct Order<T> {
    me: ProcessId,
    clock: u64,
    entries: BTreeMap<Stamp, Entry<T>>,
    /// Where the entries that are in a series are.
    numbered: FxHashMap<(BatchId, u64), Stamp>,
}

impl<T> Order<T> {
    pub fn new(me: ProcessId) -> Self {
        Self { me, clock: 0, entries: BTreeMap::new(), numbered: FxHashMap::default() }
    }

    pub fn propose(&mut self, company: Company) -> Timestamp {
        self.clock += 1;
        let stamp = Stamp(self.clock, self.me);
        let [met_previous, met_next] = match company {
            Company::Series(series, number) => neighbours(number)
                .map(|other| other.is_some_and(|it| self.numbered.contains_key(&(series, it)))),
            _ => [false; 2],
        };
        self.insert(stamp, Entry { company, settled: None });
        Timestamp { stamp, met_previous, met_next }
    }

    /// `timestamps` has every process's, this one's included, in one order for a whole series.
    pub fn settle(&mut self, proposed: Timestamp, timestamps: Vec<Timestamp>, job: T) {
        let company = self.remove(proposed.stamp).company;
        let highest =
            timestamps.iter().map(|timestamp| timestamp.stamp).fold(proposed.stamp, Ord::max);
        self.clock = self.clock.max(highest.0);
        self.insert(highest, Entry { company, settled: Some((job, timestamps)) });
    }

    pub fn withdraw(&mut self, proposed: Timestamp) {
        self.remove(proposed.stamp);
    }

    /// The next launch, if it is known and `accept` takes its jobs. It may wait for other operations
    /// to settle, which takes no more than a message from each peer.
    pub fn pop(&mut self, accept: impl Fn(&T) -> bool) -> Option<Vec<T>> {
        let stamps = self.next_launch()?;
        let job = |stamp| self.entries[stamp].settled.as_ref().map(|(job, _)| job);
        stamps.iter().all(|stamp| job(stamp).is_some_and(&accept)).then_some(())?;
        stamps.into_iter().map(|stamp| Some(self.remove(stamp).settled?.0)).collect()
    }

    fn next_launch(&self) -> Option<Vec<Stamp>> {
        let mut merged = Vec::new();
        for (stamp, entry) in &self.entries {
            entry.settled.as_ref()?;
            match entry.company {
                Company::Alone => return Some(vec![*stamp]),
                Company::Batch(_) => {
                    let is_fellow = |other: &Entry<T>| other.company == entry.company;
                    let is_whole =
                        self.entries.values().all(|it| !is_fellow(it) || it.settled.is_some());
                    let following = self.entries.range(stamp..).take_while(|(_, it)| is_fellow(it));
                    return is_whole.then(|| following.map(|(stamp, _)| *stamp).collect());
                }
                Company::Series(series, number) => {
                    if !merged.contains(stamp) {
                        merged = self.merged_with(series, number)?;
                    }
                    // Otherwise it leaves later, with the last of them (invariant 2).
                    if merged.iter().all(|other| other <= stamp) {
                        return Some(merged);
                    }
                }
            }
        }
        None
    }

    /// A collective's launch, in the order of the numbers. `None` until that is known (invariant 3).
    fn merged_with(&self, series: BatchId, number: u64) -> Option<Vec<Stamp>> {
        let stamp = |number| self.numbered.get(&(series, number));
        let do_merge = |low: u64| {
            let pair = neighbours(low)[1].and_then(stamp).zip(stamp(low));
            let Some((high, low)) = pair else { return Some(false) };
            let timestamps = |stamp| Some(&self.entries[stamp].settled.as_ref()?.1);
            let mut pairs = timestamps(low)?.iter().zip(timestamps(high)?);
            Some(pairs.all(|(low, high)| low.met_next || high.met_previous))
        };
        let (mut first, mut last) = (number, number);
        while first > 0 && do_merge(first - 1)? {
            first -= 1;
        }
        while do_merge(last)? {
            last += 1;
        }
        (first..=last).map(|number| stamp(number).copied()).collect()
    }

    fn insert(&mut self, stamp: Stamp, entry: Entry<T>) {
        if let Company::Series(series, number) = entry.company {
            self.numbered.insert((series, number), stamp);
        }
        self.entries.insert(stamp, entry);
    }

    fn remove(&mut self, stamp: Stamp) -> Entry<T> {
        let entry = self.entries.remove(&stamp).expect("it was proposed");
        if let Company::Series(series, number) = entry.company {
            self.numbered.remove(&(series, number));
        }
        entry
    }
}

/// The numbers before and after, if they may merge with this one.
fn neighbours(number: u64) -> [Option<u64>; 2] {
    let may_follow = |high: &u64| !high.is_multiple_of(MERGE_LIMIT);
    [Some(number).filter(may_follow).map(|high| high - 1), Some(number + 1).filter(may_follow)]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::*;

    const PROCESSES: usize = 4;
    /// The processes of each series, as bits.
    const SERIES: [u8; 2] = [0b0111, 0b1110];

    #[test]
    fn queued_collectives_leave_together_up_to_the_limit() {
        let mut order = Order::new(ProcessId::from_bits(1));
        for number in (0..100).rev() {
            let timestamp = order.propose(Company::Series(0, number));
            order.settle(timestamp, vec![timestamp], number);
        }
        let launches = Vec::from_iter(std::iter::from_fn(|| order.pop(|_| true)));
        assert_eq!(launches, [Vec::from_iter(64..100), Vec::from_iter(0..64)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(4),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        /// Each process runs one launch at a time. An operation ends only when all its processes are
        /// in it, and one of a series only if they have the same launch. So any disagreement leaves
        /// operations undone.
        #[test]
        fn operations_on_overlapping_sets_all_run(
            kinds in prop::collection::vec((1u8..1 << PROCESSES, 0..8u64), 1..12),
            schedule in prop::collection::vec(any::<Index>(), 100),
        ) {
            let mut numbers = [60.., 60..];
            let operations = Vec::from_iter(kinds.into_iter().map(|(set, kind)| match kind {
                0 => (set, Company::Alone),
                1 | 2 => (set, Company::Batch(kind)),
                _ => {
                    let series = usize::from(kind == 3);
                    (SERIES[series], Company::Series(series as u64, numbers[series].next().unwrap()))
                }
            }));
            let members = |op: usize| {
                let set = operations[op].0;
                (0..PROCESSES).filter(move |process| set >> process & 1 == 1)
            };
            let mut orders: Vec<_> =
                (0..PROCESSES).map(|id| Order::new(ProcessId::from_bits(id as u64))).collect();
            let mut running = vec![Vec::new(); PROCESSES];
            let mut proposals = BTreeMap::new();
            let mut steps: Vec<_> =
                (0..operations.len()).flat_map(|op| members(op).map(move |p| (op, p))).collect();
            let mut done = 0;
            for choice in schedule {
                if steps.is_empty() {
                    break;
                }
                let (op, process) = steps.swap_remove(choice.index(steps.len()));
                if let Some(&proposed) = proposals.get(&(op, process)) {
                    let timestamps = members(op).map(|p| proposals[&(op, p)]).collect();
                    orders[process].settle(proposed, timestamps, op);
                } else {
                    proposals.insert((op, process), orders[process].propose(operations[op].1));
                    if members(op).all(|p| proposals.contains_key(&(op, p))) {
                        steps.extend(members(op).map(|p| (op, p)));
                    }
                }
                loop {
                    for (run, order) in running.iter_mut().zip(&mut orders) {
                        if run.is_empty() {
                            *run = order.pop(|_| true).unwrap_or_default();
                        }
                    }
                    let can_end = |op: &usize| {
                        let launch = &running[members(*op).next().unwrap()];
                        let is_whole = matches!(operations[*op].1, Company::Series(..));
                        members(*op).all(|p| running[p].contains(op) && (!is_whole || running[p] == *launch))
                    };
                    let Some(op) = (0..operations.len()).find(can_end) else { break };
                    running.iter_mut().for_each(|run| run.retain(|other| *other != op));
                    done += 1;
                }
            }
            prop_assert_eq!(done, operations.len());
        }
    }
}
