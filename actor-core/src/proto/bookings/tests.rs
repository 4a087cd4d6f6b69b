use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// A caller with three kinds of task, of which the last is spread, and the head's view of it.
#[derive(Default)]
struct World {
    /// A worker is named by its query.
    bookings: Bookings<Ticket, QueryId>,
    now: Time,
    ids: u64,
    /// Each with its kind.
    waiting: BTreeMap<Ticket, String>,
    running: BTreeMap<Ticket, QueryId>,
    unanswered: BTreeMap<QueryId, String>,
    granted: BTreeMap<QueryId, (String, Time)>,
    refused: BTreeSet<QueryId>,
    asks: usize,
    backlog: u32,
    timers: BTreeSet<Timer>,
    /// The query for leave that is open, and until when the last one was refused.
    leave: Option<QueryId>,
    refused_until: Time,
    began: BTreeMap<QueryId, Time>,
}

fn nth<V>(map: &BTreeMap<QueryId, V>, pick: usize) -> Option<QueryId> {
    map.keys().nth(pick % map.len().max(1)).copied()
}

impl World {
    fn id(&mut self) -> QueryId {
        self.ids += 1;
        QueryId(self.ids)
    }

    fn want(&mut self, kind: usize) {
        let place = if kind == 2 { Place::Spread } else { Place::Any };
        let (ticket, label) = (self.id(), kind.to_string());
        self.waiting.insert(ticket, label.clone());
        let want = Want { claim: Claim { label, place, ..Claim::default() }, may_share: false };
        self.bookings.handle_want(ticket, want, ticket, self.now);
        self.settle();
    }

    fn reply(&mut self, pick: usize, is_granted: bool) {
        let Some(query) = nth(&self.unanswered, pick) else { return };
        let kind = self.unanswered.remove(&query).unwrap();
        let reply = if is_granted {
            self.granted.insert(query, (kind, self.now));
            Ok(query)
        } else {
            self.refused.insert(query);
            Err("no".into())
        };
        self.bookings.handle_reply(query, reply, self.now);
        self.settle();
    }

    fn end(&mut self, ticket: Option<Ticket>, is_fit: bool) {
        let Some(ticket) = ticket else { return };
        self.waiting.remove(&ticket);
        let booking = self.running.remove(&ticket);
        let was_long = booking.is_some_and(|query| self.now >= self.began[&query] + SLICE);
        self.bookings.handle_end(ticket, booking.filter(|_| is_fit), self.now);
        self.settle();
        let is_kept = booking.is_some_and(|query| self.granted.contains_key(&query));
        assert!(!is_kept || (is_fit && !was_long), "invariant 3");
    }

    fn answer_leave(&mut self, is_given: bool) {
        let Some(query) = self.leave else { return };
        self.refused_until = if is_given { Time::default() } else { self.now + SLICE };
        self.bookings.handle_leave(query, is_given, self.now);
        self.settle();
    }

    fn report(&mut self) {
        for timer in self.timers.clone() {
            self.timers.remove(&timer);
            self.bookings.handle_timer(timer, self.now);
            self.settle();
        }
        assert!(self.bookings.idle.iter().all(|idle| self.now < idle.1.changed + SLICE));
        assert_eq!(self.unanswered.len() + self.backlog as usize, self.waiting.len());
    }

    fn take_answer(&mut self, ticket: Ticket, reply: Result<QueryId, Refusal>) {
        let kind = self.waiting.remove(&ticket).expect("a task is answered once");
        let is_earliest = self.waiting.range(..ticket).all(|(_, other)| *other != kind);
        assert!(is_earliest || kind == "2", "invariant 1");
        if let Ok(query) = reply {
            let (claimed, since) = &self.granted[&query];
            let has_leave =
                self.now >= self.refused_until && self.unanswered.values().all(|it| *it == kind);
            assert!(*claimed == kind && (self.now < *since + SLICE || has_leave), "invariant 3");
            self.began.insert(query, self.now);
            assert!(self.running.values().all(|other| *other != query), "invariant 3");
            self.running.insert(ticket, query);
        }
    }

    fn settle(&mut self) {
        while let Some(action) = self.bookings.poll_action() {
            match action {
                Action::Ask(key) => {
                    let query = self.id();
                    self.bookings.handle_asked(key, query);
                }
                Action::Tell(ToHead::Ask(query, asked)) => {
                    let Query::Booking(claim) = *asked else {
                        assert_eq!(self.leave.replace(query), None);
                        continue;
                    };
                    self.unanswered.insert(query, claim.label);
                    self.asks += 1;
                }
                Action::Tell(ToHead::End(query)) => {
                    let was_open = self.unanswered.remove(&query).is_some()
                        || self.granted.remove(&query).is_some()
                        || self.refused.remove(&query)
                        || self.leave.take() == Some(query);
                    assert!(was_open, "invariant 4");
                }
                Action::Tell(ToHead::Backlog(lines)) => {
                    assert!(lines.iter().all(|(query, _)| self.unanswered.contains_key(query)));
                    self.backlog = lines.iter().map(|(_, count)| count).sum();
                }
                Action::Tell(other) => panic!("{other:?}"),
                Action::Answer(ticket, reply) => self.take_answer(ticket, reply),
                Action::Later(_, timer) => assert!(self.timers.insert(timer)),
            }
        }
        for kind in ["0", "1", "2"] {
            let [waiting, asked] = [&self.waiting, &self.unanswered]
                .map(|all| all.values().filter(|it| *it == kind).count());
            assert!((waiting.min(1)..=waiting).contains(&asked), "invariant 2");
        }
        let idle = self.bookings.idle.len();
        assert_eq!((self.granted.len(), self.refused.len()), (self.running.len() + idle, 0));
        assert!(idle == 0 || self.timers.contains(&Timer::Idle));
        assert!(idle == 0 || (self.now >= self.refused_until && self.waiting.is_empty()));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300, rng_seed: RngSeed::Fixed(19), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn every_task_is_answered_in_order_and_every_query_is_ended(
        steps in prop::collection::vec((0..10u8, any::<usize>()), 0..100)
    ) {
        let mut world = World::default();
        for (step, pick) in steps {
            match step {
                0 => world.want(pick % 3),
                1 => (0..pick % 13).for_each(|_| world.want(pick % 2)),
                2 | 3 => world.reply(pick, pick % 7 != 0),
                4 | 5 => world.end(nth(&world.running, pick), pick % 7 != 0),
                6 => world.end(nth(&world.waiting, pick), false),
                7 => world.now += SLICE / 2,
                8 => world.answer_leave(pick % 2 == 0),
                _ => world.report(),
            }
        }
        while !world.waiting.is_empty() || !world.running.is_empty() {
            world.reply(0, true);
            world.end(nth(&world.running, 0), true);
        }
        world.answer_leave(true);
        world.now += SLICE;
        world.report();
        let Bookings { lines, tickets, asked, .. } = &world.bookings;
        prop_assert_eq!((lines.len(), tickets.len(), asked.len()), (0, 0, 0));
        prop_assert!(world.timers.is_empty() && world.granted.is_empty() && world.leave.is_none());
    }
}

#[test]
fn a_run_of_short_tasks_beside_other_work_asks_the_head_once_for_each_slice() {
    let mut world = World::default();
    (0..1000).for_each(|_| world.want(0));
    while !world.waiting.is_empty() {
        if world.running.is_empty() {
            world.reply(0, true);
        }
        world.now += SLICE / 100;
        world.end(nth(&world.running, 0), true);
        world.answer_leave(false);
    }
    assert_eq!(world.asks, ASKED_AHEAD + 1 + 10);
}

#[test]
fn short_tasks_do_not_wait_for_a_head_that_is_slow_to_answer() {
    for at_once in [1, 100] {
        let mut world = World::default();
        for round in 0..1000 / at_once {
            (0..at_once).for_each(|_| world.want(0));
            if round == 0 {
                world.reply(0, true);
            }
            for _ in 0..at_once {
                world.now += SLICE / 10;
                world.end(nth(&world.running, 0), true);
            }
            assert!(world.waiting.is_empty() && world.running.is_empty());
        }
    }
}
