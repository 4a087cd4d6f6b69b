//! Drives the mailbox through random arrivals, fetches, failures and ends.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const LANES: [LaneSpec; 3] = [
    LaneSpec { name: "default", limit: 1, threads: 1, ordered: true },
    LaneSpec { name: "pair", limit: 2, threads: 2, ordered: true },
    LaneSpec { name: "server", limit: 3, threads: 1, ordered: false },
];
const BUDGET_BYTES: u64 = 10;

fn method(kind: usize) -> Method {
    Method { number: kind as u32, lane: kind % 3, exclusive: kind == 3, batch_limit: 1 }
}

fn call(caller: u64, sequence: u64) -> ObjectId {
    ObjectId::new(ProcessId::from_bits(caller), sequence)
}

#[derive(Default)]
struct Model {
    /// The calls that have not started, with their sizes.
    waiting: BTreeMap<ObjectId, (Method, u64)>,
    sizing: Vec<ObjectId>,
    fetching: Vec<ObjectId>,
    /// Those whose arguments take memory.
    loaded: Vec<ObjectId>,
    running: Vec<(ObjectId, Method)>,
}

impl Model {
    fn act(&mut self, mailbox: &mut Mailbox<ObjectId>) {
        while let Some(action) = mailbox.poll_action() {
            match action {
                Action::Size(call) => self.sizing.push(call),
                Action::Fetch(call) => {
                    self.fetching.push(call);
                    self.loaded.push(call);
                }
                Action::Start(lane, call) => self.start(lane, call),
                Action::Join { job, .. } => panic!("{job} joined a batch, and there is none"),
                Action::Refuse(call) => panic!("{call} was refused, and nothing awaits it"),
            }
        }
        let mut sizes: Vec<u64> =
            self.loaded.iter().filter_map(|call| Some(self.waiting.get(call)?.1)).collect();
        sizes.sort_unstable();
        assert!(
            sizes.iter().rev().skip(2 * LANES.len()).sum::<u64>() <= BUDGET_BYTES,
            "invariant 4"
        );
    }

    fn start(&mut self, lane: usize, call: ObjectId) {
        let (method, _) = self.waiting.remove(&call).expect("a call starts once");
        assert!(!self.sizing.contains(&call) && !self.fetching.contains(&call));
        let overtakes = self
            .waiting
            .range(..call)
            .any(|(id, (m, _))| id.origin() == call.origin() && m.lane == lane);
        assert!(!(LANES[lane].ordered && overtakes), "invariant 1");
        self.running.push((call, method));
        assert!(
            self.running.iter().filter(|(_, m)| m.lane == lane).count() <= LANES[lane].limit,
            "invariant 2"
        );
        assert!(
            self.running.len() == 1 || self.running.iter().all(|(_, m)| !m.exclusive),
            "invariant 3"
        );
    }

    /// Lets one pending thing of the given sort happen. False if there is none.
    fn progress(
        &mut self,
        mailbox: &mut Mailbox<ObjectId>,
        sort: usize,
        pick: usize,
        fail: bool,
    ) -> bool {
        let take = |calls: &mut Vec<ObjectId>| {
            (!calls.is_empty()).then(|| calls.swap_remove(pick % calls.len()))
        };
        match sort {
            0 | 1 => {
                let Some(call) =
                    take(if sort == 0 { &mut self.sizing } else { &mut self.fetching })
                else {
                    return false;
                };
                if fail {
                    self.waiting.remove(&call);
                    assert_eq!(mailbox.handle_failure(call), Some(call));
                } else if sort == 0 {
                    mailbox.handle_sized(call, self.waiting[&call].1);
                } else {
                    mailbox.handle_fetched(call);
                }
            }
            _ if self.running.is_empty() => return false,
            _ => mailbox.handle_end(self.running.swap_remove(pick % self.running.len()).0),
        }
        self.act(mailbox);
        true
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..Default::default() })]

    #[test]
    fn every_call_runs_within_the_limits_and_in_order(
        steps in prop::collection::vec((0..5usize, 0..3u64, 0..4usize, 0..16u64), 0..200),
    ) {
        let (mut mailbox, mut model) = (Mailbox::new(&LANES, BUDGET_BYTES), Model::default());
        for (sequence, (sort, caller, kind, size)) in steps.into_iter().enumerate() {
            if sort < 3 {
                model.progress(&mut mailbox, sort, kind, size == 0);
            } else {
                let id = call(caller, sequence as u64);
                model.waiting.insert(id, (method(kind), size));
                mailbox.handle_call(id, method(kind), size > 3, false, id);
                model.act(&mut mailbox);
            }
        }
        while (0..3).any(|sort| model.progress(&mut mailbox, sort, 0, false)) {}
        prop_assert!(model.waiting.is_empty() && mailbox.waiting.is_empty());
        prop_assert_eq!(mailbox.budget_left_bytes, BUDGET_BYTES);
    }

    #[test]
    fn every_call_is_in_one_batch_of_its_method_within_the_limits_and_in_order(
        steps in prop::collection::vec((0..5usize, 0..3u64, 0..4usize), 0..200),
    ) {
        let method = |kind| Method { batch_limit: 1 + kind, ..method(kind) };
        let (mut mailbox, mut made, mut ran) = (Mailbox::new(&LANES, 0), 0, 0);
        // Each batch's kind, its calls, and whether it has been gathered.
        let mut batches: Vec<(usize, Vec<ObjectId>, bool)> = Vec::new();
        let mut latest = BTreeMap::new();
        for (sort, caller, kind) in steps.into_iter().chain([(0, 0, 0); 400]) {
            let at = kind % batches.len().max(1);
            match (sort, batches.get_mut(at)) {
                (2.., _) => {
                    made += 1;
                    mailbox.handle_call(call(caller, made), method(kind), false, false, (call(caller, made), kind));
                }
                (_, Some((_, calls, is_gathered @ false))) => {
                    mailbox.handle_gathered(calls[0]);
                    *is_gathered = true;
                }
                (_, Some(_)) => batches.remove(at).1.into_iter().for_each(|it| mailbox.handle_end(it)),
                (_, None) => {}
            }
            while let Some(action) = mailbox.poll_action() {
                let (id, kind) = match action {
                    Action::Start(_, (id, kind)) => {
                        batches.push((kind, vec![id], false));
                        (id, kind)
                    }
                    Action::Join { first, job: (id, kind), is_last } => {
                        let batch = batches.iter_mut().find(|it| it.1[0] == first).unwrap();
                        batch.1.push(id);
                        prop_assert!(batch.0 == kind && !batch.2 && batch.1.len() <= 1 + kind);
                        prop_assert_eq!(is_last, batch.1.len() == 1 + kind);
                        (id, kind)
                    }
                    other => panic!("{other:?}"),
                };
                let Method { lane, exclusive, .. } = method(kind);
                let before = latest.insert((lane, id.origin()), id);
                prop_assert!(!LANES[lane].ordered || before < Some(id));
                prop_assert!(batches.iter().filter(|it| it.0 % 3 == lane).count() <= LANES[lane].limit);
                prop_assert!(batches.len() == 1 || (!exclusive && batches.iter().all(|it| it.0 != 3)));
                ran += 1;
            }
        }
        prop_assert!(ran == made && mailbox.running().is_empty() && mailbox.batches.is_empty());
    }
}

/// Admits calls of the given kinds, has each of `waits` await another, and lists what is refused.
fn refused(kinds: &[usize], waits: &[(u64, u64)]) -> Vec<u64> {
    let mut mailbox = Mailbox::new(&LANES, 0);
    for (sequence, &kind) in (0..).zip(kinds) {
        mailbox.handle_call(call(sequence, sequence), method(kind), false, false, sequence);
        while mailbox.poll_action().is_some() {}
    }
    waits.iter().for_each(|&(a, b)| mailbox.handle_wait(call(a, a), call(b, b)));
    let refusal = |action| if let Action::Refuse(call) = action { Some(call) } else { None };
    std::iter::from_fn(|| mailbox.poll_action()).filter_map(refusal).collect()
}

#[test]
fn only_a_wait_that_can_never_end_is_refused() {
    assert_eq!(refused(&[0, 0], &[(0, 1)]), [1], "the serial lane is the waiter's");
    assert_eq!(refused(&[3, 1], &[(0, 1)]), [1], "the waiter excludes every lane");
    assert_eq!(refused(&[1, 3], &[(0, 1)]), [1], "the awaited call excludes the waiter");
    assert_eq!(refused(&[1, 3, 2], &[(0, 2)]), [2], "an exclusive call waits between them");
    assert_eq!(refused(&[1, 1, 1], &[(0, 2)]), [0u64; 0], "the lane's other call will end");
    assert_eq!(refused(&[1, 1, 1], &[(0, 1), (1, 2)]), [2], "both of the lane's calls wait");
}

#[test]
fn a_wait_that_is_stuck_through_an_argument_is_refused() {
    let mut mailbox = Mailbox::new(&LANES, 0);
    for (sequence, kind, has_objects) in [(0, 0, false), (1, 0, false), (2, 1, true)] {
        mailbox.handle_call(call(0, sequence), method(kind), has_objects, false, sequence);
        while mailbox.poll_action().is_some() {}
    }
    mailbox.handle_need(call(0, 2), call(0, 1));
    mailbox.handle_wait(call(0, 0), call(0, 2));
    assert_eq!((mailbox.poll_action(), mailbox.poll_action()), (Some(Action::Refuse(2)), None));
}

#[test]
fn a_method_may_await_a_full_mailbox_of_calls_on_another_lane() {
    let (mut mailbox, waiter) = (Mailbox::new(&LANES, 0), call(0, 0));
    let mut started = VecDeque::new();
    let act = |mailbox: &mut Mailbox<u64>, started: &mut VecDeque<u64>| {
        while let Some(action) = mailbox.poll_action() {
            let Action::Start(_, sequence) = action else { panic!("{action:?}") };
            started.push_back(sequence);
        }
    };
    mailbox.handle_call(waiter, method(0), false, false, 0);
    act(&mut mailbox, &mut VecDeque::new());
    for sequence in 1..=16_384 {
        mailbox.handle_wait(waiter, call(0, sequence));
        mailbox.handle_call(call(0, sequence), method(1), false, false, sequence);
        act(&mut mailbox, &mut started);
    }
    for sequence in 1..=16_384 {
        assert_eq!(started.pop_front(), Some(sequence));
        mailbox.handle_end(call(0, sequence));
        mailbox.handle_wait_end(waiter, call(0, sequence));
        act(&mut mailbox, &mut started);
    }
}
