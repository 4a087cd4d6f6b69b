use std::net::Ipv4Addr;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use stayput_gpu_objects::ObjectId;
use stayput_transports::link::Peer;

use super::*;
use crate::placement::{Capacity, Demand, Packing};
use crate::records::{Changes, Records};
use crate::{Claim, DeathCause, JobSpec, Named, Place, SpawnSpec};

const DRIVER: ProcessId = ProcessId::from_bits(0);
const WORKER: ProcessId = ProcessId::from_bits(1);

fn cpus(amount: f64) -> Demand {
    Demand { resources: [("cpu".to_owned(), amount)].into(), ..Demand::default() }
}

fn spawn(id: ProcessId, claim: Claim, is_detached: bool) -> ToHead {
    ToHead::Spawn(id, Box::new(SpawnSpec { claim, env: Vec::new(), is_detached }))
}

fn join(head: &mut Head, node: u64) {
    let capacity =
        Capacity { name: "node".into(), resources: cpus(2.0).resources, ..Capacity::default() };
    head.handle_node(NodeId(node), capacity, Ipv4Addr::LOCALHOST.into(), false);
}

fn with_worker() -> Head {
    let mut head = Head::default();
    join(&mut head, 0);
    head.handle_driver(DRIVER, JobSpec::default(), None);
    head.handle_message(
        DRIVER,
        spawn(WORKER, Claim { label: "Echo".into(), ..Claim::default() }, false),
    );
    assert!(
        matches!(head.poll_action(), Some(Action::Node(_, ToNode::Launch(it))) if it.name == "Echo#0")
    );
    head
}

fn told(head: &mut Head) -> Vec<DeathCause> {
    let death = |action| match action {
        Action::Tell(DRIVER, FromHead::Died(_, death)) => Some(death.cause),
        _ => None,
    };
    std::iter::from_fn(|| head.poll_action()).filter_map(death).collect()
}

#[test]
fn a_spawner_hears_of_a_death_once_and_a_late_watcher_at_once() {
    let mut head = with_worker();
    head.handle_message(DRIVER, ToHead::Watch(WORKER));
    assert_eq!(told(&mut head), []);
    head.handle_exit(WORKER, DeathCause::Signal(11).into());
    assert_eq!(told(&mut head), [DeathCause::Signal(11)]);
    head.handle_message(DRIVER, ToHead::Watch(WORKER));
    head.handle_message(DRIVER, ToHead::Watch(ProcessId::from_bits(9)));
    assert_eq!(told(&mut head), [DeathCause::Signal(11), DeathCause::Unknown]);
}

#[test]
fn the_first_cause_outranks_the_exit_status() {
    let mut head = with_worker();
    head.handle_message(WORKER, ToHead::Exiting(DeathCause::Crashed("it panicked".into())));
    head.handle_message(DRIVER, ToHead::Kill(WORKER));
    head.handle_exit(WORKER, DeathCause::Signal(9).into());
    assert_eq!(told(&mut head), [DeathCause::Crashed("it panicked".into())]);
}

#[test]
fn an_id_in_use_and_a_word_for_anothers_worker_change_nothing() {
    let mut head = with_worker();
    join(&mut head, 1);
    let booking = || Query::Booking(Claim { demand: cpus(1.0), ..Claim::default() });
    let reserve = || Query::Reserve(ReservationId(1), vec![cpus(1.0)], Packing::Pack);
    for (number, query) in [(1, booking()), (1, booking()), (2, reserve()), (3, reserve())] {
        head.handle_message(DRIVER, ToHead::Ask(QueryId(number), Box::new(query)));
    }
    head.handle_message(DRIVER, spawn(DRIVER, Claim::default(), false));
    head.handle_message(WORKER, ToHead::Finish);
    head.handle_node_message(NodeId(1), FromNode::Exit(WORKER, DeathCause::Killed.into()));
    let is_refusal = |it: &Action| matches!(it, Action::Tell(_, FromHead::Reply(_, Err(_))));
    assert_eq!(std::iter::from_fn(|| head.poll_action()).filter(is_refusal).count(), 2);
    let now = head.snapshot();
    let used: f64 = now.nodes.iter().map(|node| node.resources[0].used).sum();
    assert_eq!((now.processes.len(), head.live.len(), used), (3, 3, 2.0));
    assert!(head.jobs.is_running(JobId(1)));
}

#[test]
fn a_new_head_takes_up_the_bookings_that_were_parked() {
    fn launched(head: &mut Head) -> Vec<ProcessId> {
        let worker = |action| match action {
            Action::Node(_, ToNode::Launch(launch)) => Some(launch.id),
            _ => None,
        };
        std::iter::from_fn(|| head.poll_action()).filter_map(worker).collect()
    }
    let mut head = Head::load(&Records::new()).unwrap();
    join(&mut head, 0);
    head.handle_driver(DRIVER, JobSpec::default(), None);
    let mut workers = Vec::new();
    for query in 0..30 {
        let booking = Query::Booking(Claim { demand: cpus(1.0), ..Claim::default() });
        head.handle_message(DRIVER, ToHead::Ask(QueryId(query), booking.into()));
        workers.extend(launched(&mut head));
        head.handle_message(*workers.last().unwrap(), ToHead::Blocked(1));
    }
    assert_eq!(workers.len(), 24);
    let waiting = head.snapshot().waiting_tasks;
    assert!(waiting.len() == 6 && waiting[0].reason.contains("like tasks are blocked"));

    let mut changes = Changes::default();
    head.save(&mut changes);
    let records = changes.0.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    let mut head = Head::load(&records).unwrap();
    assert_eq!(launched(&mut head), []);
    head.handle_timer(Timer::Parked((JobId(1), String::new())));
    assert_eq!(launched(&mut head).len(), 1);
}

/// Plays nodes, drivers and workers that do whatever they may, in any order.
#[derive(Default)]
struct Play {
    head: Head,
    running: Vec<ProcessId>,
    timers: Vec<Timer>,
    made: u64,
}

impl Play {
    fn step(&mut self, what: u8, who: Index, which: Index) {
        self.made += 1;
        let (new, query) = (ProcessId::from_bits(self.made), QueryId(self.made));
        self.running.retain(|id| self.head.live.contains_key(id));
        if what == 0 || self.running.is_empty() {
            self.head.handle_driver(new, JobSpec::default(), None);
            return self.running.push(new);
        }
        let (from, other) = (*who.get(&self.running), *which.get(&self.running));
        let peer = |id| {
            Arc::new(Peer { id, name: String::new(), address: (Ipv4Addr::LOCALHOST, 1).into() })
        };
        let reservation = self.head.claims.reservations.keys().min().copied();
        let places = [
            Place::Any,
            Place::Near(other),
            reservation.map_or(Place::Spread, |id| Place::Bundle(id, None)),
        ];
        let claim =
            Claim { demand: cpus(1.0), place: which.get(&places).clone(), ..Claim::default() };
        let name = Name { namespace: String::new(), name: which.index(2).to_string() };
        let ask = |question| ToHead::Ask(query, Box::new(question));
        let message = match what {
            1 => return join(&mut self.head, self.made),
            2 => {
                return self
                    .head
                    .nodes
                    .keys()
                    .next()
                    .copied()
                    .into_iter()
                    .for_each(|id| self.head.handle_node_gone(id, true));
            }
            3 => return self.head.handle_exit(from, DeathCause::Signal(9).into()),
            4 => {
                return self
                    .timers
                    .pop()
                    .into_iter()
                    .for_each(|timer| self.head.handle_timer(timer));
            }
            5 | 6 => spawn(new, claim, what == 6),
            7 | 8 => ask(Query::Booking(claim)),
            21..25 => ask(Query::SharedBooking(claim)),
            25..28 => ToHead::Ready(peer(from)),
            28..32 => ToHead::Blocked(3),
            32 => ask(Query::KeepBookings(0)),
            33 => ask(Query::LastBooking),
            34 => ask(Query::RemoveGroup(reservation.unwrap_or(ReservationId(0)))),
            9 => ask(Query::Reserve(ReservationId(self.made), vec![cpus(1.0); 2], Packing::Pack)),
            10 => ask(Query::Name { name, claim: true }),
            11 => {
                ToHead::Register(name, Named { peer: peer(other), actor: ObjectId::new(other, 0) })
            }
            12 | 13 => ToHead::End(
                self.head
                    .grants
                    .keys()
                    .find(|asker| asker.0 == from)
                    .map_or(query, |asker| asker.1),
            ),
            14 => ToHead::Ready(peer(from)),
            15 => ToHead::Kill(other),
            16 => ToHead::Finish,
            17 => ToHead::Blocked(which.index(2) as u32),
            18 => ask(Query::Drain("node".into())),
            19 => ask(Query::KillJob(JobId(1))),
            _ => ask(Query::Snapshot),
        };
        self.head.handle_message(from, message);
    }

    fn settle(&mut self) {
        while let Some(action) = self.head.poll_action() {
            match action {
                Action::Node(_, ToNode::Launch(launch)) => self.running.push(launch.id),
                Action::Timer(_, timer) => self.timers.push(timer),
                _ => {}
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn when_every_process_is_gone_so_is_all_that_they_had(
        steps in prop::collection::vec((0u8..35, any::<Index>(), any::<Index>()), 0..200),
    ) {
        let mut play = Play::default();
        (1000..1002).for_each(|node| join(&mut play.head, node));
        for (what, who, which) in steps {
            play.step(what, who, which);
            play.settle();
        }
        while let Some(id) = play.running.pop() {
            play.head.handle_exit(id, DeathCause::Killed.into());
            play.settle();
        }
        let Play { head, .. } = play;
        prop_assert!(head.live.is_empty() && head.grants.is_empty() && head.jobs.live.is_empty());
        let snapshot = head.snapshot();
        prop_assert!(snapshot.names.is_empty() && snapshot.reservations.is_empty());
        for node in snapshot.nodes {
            prop_assert!(node.workers == 0 && node.resources.iter().all(|each| each.used == 0.0));
        }
    }
}
