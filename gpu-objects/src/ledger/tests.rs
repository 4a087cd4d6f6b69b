//! Drives real ledgers through random calls, hand-offs, drops, delays and deaths.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const PROCESSES: usize = 4;

fn id(process: usize) -> ProcessId {
    ProcessId::from_bits(process as u64)
}

fn index(process: ProcessId) -> usize {
    (0..PROCESSES).find(|&i| id(i) == process).unwrap()
}

#[derive(Clone, Debug)]
enum Step {
    Call { from: usize, to: usize },
    Pass { from: usize, to: usize, picks: Vec<usize> },
    Drop { at: usize, pick: usize },
    Deliver { pick: usize },
    Kill { process: usize },
    Learn { pick: usize },
}

fn step(deaths: u32) -> impl Strategy<Value = Step> {
    let process = || 0..PROCESSES;
    let pick = || 0..1000usize;
    prop_oneof![
        10 => (process(), process()).prop_map(|(from, to)| Step::Call { from, to }),
        40 => (process(), process(), prop::collection::vec(pick(), 1..4))
            .prop_map(|(from, to, picks)| Step::Pass { from, to, picks }),
        50 => (process(), pick()).prop_map(|(at, pick)| Step::Drop { at, pick }),
        90 => pick().prop_map(|pick| Step::Deliver { pick }),
        deaths => process().prop_map(|process| Step::Kill { process }),
        deaths * 4 => pick().prop_map(|pick| Step::Learn { pick }),
    ]
}

/// A local hold.
#[derive(Clone, Copy, Debug)]
struct Ref {
    object: ObjectId,
    keeper: ProcessId,
}

enum Message {
    Call(ObjectId),
    Refs(Loan, Vec<Ref>),
    Note(Note),
}

struct World {
    ledgers: Vec<Ledger>,
    refs: Vec<Vec<Ref>>,
    wires: BTreeMap<(usize, usize), VecDeque<Message>>,
    dead: BTreeSet<usize>,
    /// Who has yet to learn of whose death.
    unaware: BTreeSet<(usize, usize)>,
    born: BTreeMap<ObjectId, usize>,
    freed: BTreeSet<ObjectId>,
    calls: u64,
}

impl World {
    fn new() -> Self {
        Self {
            ledgers: (0..PROCESSES).map(|i| Ledger::new(id(i))).collect(),
            refs: vec![Vec::new(); PROCESSES],
            wires: BTreeMap::new(),
            dead: BTreeSet::new(),
            unaware: BTreeSet::new(),
            born: BTreeMap::new(),
            freed: BTreeSet::new(),
            calls: 0,
        }
    }

    fn apply(&mut self, step: Step) {
        match step {
            Step::Call { from, to } if !self.dead.contains(&from) => {
                self.calls += 1;
                let object = ObjectId::new(id(from), self.calls);
                self.ledgers[from].handle_first_hold(object, id(to));
                self.refs[from].push(Ref { object, keeper: id(to) });
                self.send(from, to, Message::Call(object));
            }
            Step::Pass { from, to, picks } if !self.refs[from].is_empty() => {
                let held = &self.refs[from];
                let refs: Vec<_> = picks.iter().map(|pick| held[pick % held.len()]).collect();
                if refs.iter().all(|r| self.introduce(from, r.keeper, to)) {
                    let objects = refs.iter().map(|r| r.object).collect();
                    let loan = self.ledgers[from].handle_send(id(to), objects);
                    self.send(from, to, Message::Refs(loan, refs));
                }
            }
            Step::Drop { at, pick } if !self.refs[at].is_empty() => {
                let pick = pick % self.refs[at].len();
                let dropped = self.refs[at].swap_remove(pick);
                self.ledgers[at].handle_drop(dropped.object);
            }
            Step::Deliver { pick } if !self.wires.is_empty() => {
                let (from, to) = *self.wires.keys().nth(pick % self.wires.len()).unwrap();
                let wire = self.wires.get_mut(&(from, to)).unwrap();
                let message = wire.pop_front().unwrap();
                if wire.is_empty() {
                    self.wires.remove(&(from, to));
                }
                self.deliver(from, to, message);
            }
            Step::Kill { process } if !self.dead.contains(&process) => self.kill(process),
            Step::Learn { pick } if !self.unaware.is_empty() => {
                let (learner, dead) = *self.unaware.iter().nth(pick % self.unaware.len()).unwrap();
                self.unaware.remove(&(learner, dead));
                self.ledgers[learner].handle_death(id(dead));
            }
            _ => {}
        }
        self.run_actions();
    }

    /// False while the ref must wait.
    fn introduce(&mut self, from: usize, keeper: ProcessId, to: usize) -> bool {
        let is_introduced = self.ledgers[from].is_introduced(keeper, id(to));
        if !is_introduced && let Some(note) = self.ledgers[from].introduce(keeper, id(to)) {
            self.send(from, index(keeper), Message::Note(note));
        }
        is_introduced
    }

    fn kill(&mut self, process: usize) {
        self.dead.insert(process);
        self.refs[process].clear();
        self.unaware.retain(|&(learner, _)| learner != process);
        self.unaware
            .extend((0..PROCESSES).filter(|i| !self.dead.contains(i)).map(|i| (i, process)));
    }

    fn send(&mut self, from: usize, to: usize, message: Message) {
        if from == to {
            self.deliver(from, to, message);
        } else {
            self.wires.entry((from, to)).or_default().push_back(message);
        }
    }

    fn deliver(&mut self, from: usize, to: usize, message: Message) {
        let ledger = &mut self.ledgers[to];
        if self.dead.contains(&to) || ledger.dead.contains(&id(from)) {
            return;
        }
        match message {
            Message::Call(object) => {
                ledger.handle_birth(object, id(from));
                self.born.insert(object, to);
            }
            Message::Refs(loan, refs) => {
                ledger.handle_receive(id(from), loan, refs.iter().map(|r| (r.object, r.keeper)));
                self.refs[to].extend(refs);
            }
            Message::Note(note) => ledger.handle_note(id(from), note),
        }
    }

    fn run_actions(&mut self) {
        for process in (0..PROCESSES).filter(|i| !self.dead.contains(i)).collect::<Vec<_>>() {
            while let Some(action) = self.ledgers[process].poll_action() {
                match action {
                    Action::Send(to, note) => self.send(process, index(to), Message::Note(note)),
                    Action::Free(object) => self.free(object),
                    Action::Orphan(object) => assert!(!self.born.contains_key(&object)),
                    Action::Watch(_) => {}
                }
            }
            let revived = self.ledgers[process].kept().find(|object| self.freed.contains(object));
            assert_eq!(revived, None, "invariant 3");
        }
    }

    fn free(&mut self, object: ObjectId) {
        assert!(self.freed.insert(object), "{object} was freed twice");
        let is_taken = |&(from, to): &(usize, usize)| {
            !self.dead.contains(&to) && !self.ledgers[to].dead.contains(&id(from))
        };
        let in_flight = self.wires.iter().filter(|(ends, _)| is_taken(ends));
        let in_flight = in_flight.flat_map(|(_, wire)| wire).flat_map(|message| match message {
            Message::Refs(_, refs) => refs.as_slice(),
            _ => &[],
        });
        let wanted = self.refs.iter().flatten().chain(in_flight).any(|r| r.object == object);
        assert!(!wanted, "{object} was freed while held");
    }

    fn settle(&mut self) {
        while !self.wires.is_empty() || !self.unaware.is_empty() {
            self.apply(Step::Deliver { pick: 0 });
            self.apply(Step::Learn { pick: 0 });
        }
    }

    /// Drops everything, then checks that no live ledger has anything left.
    fn check_nothing_leaks(mut self) {
        self.settle();
        for at in 0..PROCESSES {
            while !self.refs[at].is_empty() {
                self.apply(Step::Drop { at, pick: 0 });
            }
        }
        self.settle();
        for (_, ledger) in self.ledgers.iter().enumerate().filter(|(i, _)| !self.dead.contains(i)) {
            assert!(ledger.kept.is_empty() && ledger.lent.is_empty());
            assert!(ledger.holdings.is_empty() && ledger.owed.is_empty());
            assert!(ledger.acquiring.is_empty());
            assert!(ledger.inquiries.is_empty());
        }
        for (object, keeper) in &self.born {
            assert!(self.dead.contains(keeper) || self.freed.contains(object), "{object} leaked");
        }
    }
}

fn run(steps: Vec<Step>) {
    let mut world = World::new();
    steps.into_iter().for_each(|step| world.apply(step));
    world.check_nothing_leaks();
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(2), ..Default::default() })]

    #[test]
    fn reordered_messages_never_free_a_held_object_or_leak_one(
        steps in prop::collection::vec(step(0), 0..250),
    ) {
        run(steps);
    }

    #[test]
    fn deaths_free_no_object_that_a_live_process_holds_or_is_about_to_get(
        steps in prop::collection::vec(step(1), 0..600),
    ) {
        run(steps);
    }
}
