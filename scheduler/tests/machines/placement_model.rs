//! Random events, with the placer's invariants checked against books kept from its decisions.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::{Just, Strategy as Generator, any, prop, prop_oneof, proptest};
use proptest::test_runner::{Config, RngSeed};
use stayput_scheduler::placement::*;

use crate::placement::{cpus, gpus, node};

const NODES: u64 = 5;

#[derive(Clone, Debug)]
enum Event {
    Join(u64),
    Rediscover(u64),
    Drain(u64),
    Gone(u64),
    Claim(u64, Demand, Strategy),
    Release(u64),
    Block(u64, bool),
    StandIn(u64, u64),
    Reserve(u64, Vec<Demand>, Packing),
    Unreserve(u64),
    Tick,
}

fn capacity(id: u64) -> Capacity {
    node(id, 2.0 + id as f64, id as usize % 3)
}

fn demand() -> impl Generator<Value = Demand> {
    let devices = prop::sample::select(&[0.0, 0.0, 0.0, 0.25, 0.75, 1.0, 2.0][..]);
    (0..7_u8, devices, 0..8_u8).prop_map(|(halves, devices, zone)| Demand {
        resources: cpus(f64::from(halves) / 2.0).resources,
        labels: (zone < 2).then(|| ("zone".into(), zone.to_string())).into_iter().collect(),
        ..gpus(devices)
    })
}

fn events() -> impl Generator<Value = Vec<Event>> {
    let strategy = prop_oneof![
        3 => Just(Strategy::Any),
        1 => Just(Strategy::Spread("key".into())),
        1 => (0..NODES).prop_map(|id| Strategy::OnNode(format!("n{id}"))),
        1 => (0..NODES).prop_map(|id| Strategy::AwayFrom(NodeId(id))),
        1 => (0..NODES).prop_map(|id| Strategy::Near(NodeId(id))),
        4 => (0..3_u64, prop::option::of(0..3_usize))
            .prop_map(|(id, at)| Strategy::Bundle(ReservationId(id), at)),
    ];
    let packings = &[Packing::Pack, Packing::Spread, Packing::StrictPack, Packing::StrictSpread];
    let group =
        (0..3_u64, prop::collection::vec(demand(), 1..4), prop::sample::select(&packings[..]));
    let event = prop_oneof![
        3 => (0..NODES).prop_map(Event::Join),
        1 => (0..NODES).prop_map(Event::Rediscover),
        1 => (0..NODES).prop_map(Event::Drain),
        1 => (0..NODES).prop_map(Event::Gone),
        25 => (0..30_u64, demand(), strategy).prop_map(|(id, d, s)| Event::Claim(id, d, s)),
        12 => (0..30_u64).prop_map(Event::Release),
        4 => (0..30_u64, any::<bool>()).prop_map(|(id, is)| Event::Block(id, is)),
        8 => (0..30_u64, 0..30_u64).prop_map(|(id, lender)| Event::StandIn(id, lender)),
        4 => group.prop_map(|(id, bundles, packing)| Event::Reserve(id, bundles, packing)),
        2 => (0..3_u64).prop_map(Event::Unreserve),
        5 => Just(Event::Tick),
    ];
    let joins = || (0..NODES).map(Event::Join);
    prop::collection::vec(event, 0..200).prop_map(move |rest| joins().chain(rest).collect())
}

#[derive(Default)]
struct Books {
    placer: Placer,
    open: BTreeSet<u64>,
    present: BTreeSet<u64>,
    claims: BTreeMap<u64, (Demand, Strategy)>,
    placed: BTreeMap<u64, (u64, Vec<String>)>,
    groups: BTreeMap<u64, (Vec<Demand>, Packing)>,
    waiting: BTreeSet<Subject>,
    log: Vec<Decision>,
}

impl Books {
    fn apply(&mut self, event: Event) {
        let placer = &mut self.placer;
        match event {
            Event::Join(id) => {
                self.open.extend(self.present.insert(id).then_some(id));
                placer.handle_node(NodeId(id), capacity(id));
            }
            Event::Rediscover(id) => {
                placer.handle_devices(
                    NodeId(id),
                    "cuda".into(),
                    capacity(id).devices["cuda"].clone(),
                );
            }
            Event::Drain(id) => {
                self.open.remove(&id);
                placer.handle_drain(NodeId(id));
            }
            Event::Gone(id) => {
                self.open.remove(&id);
                self.present.remove(&id);
                self.claims.retain(|claim, _| self.placed.get(claim).is_none_or(|at| at.0 != id));
                self.placed.retain(|_, at| at.0 != id);
                placer.handle_node_gone(NodeId(id));
            }
            Event::Claim(id, demand, strategy) => {
                self.claims.entry(id).or_insert((demand.clone(), strategy.clone()));
                placer.handle_claim(ClaimId(id), demand, strategy);
            }
            Event::Release(id) => {
                self.claims.remove(&id);
                self.placed.remove(&id);
                self.waiting.remove(&Subject::Claim(ClaimId(id)));
                placer.handle_release(ClaimId(id));
            }
            Event::Block(id, is_blocked) => placer.handle_blocked(ClaimId(id), is_blocked),
            Event::Reserve(id, bundles, packing) => {
                self.groups.entry(id).or_insert((bundles.clone(), packing));
                placer.handle_reserve(ReservationId(id), bundles, packing);
            }
            Event::Unreserve(id) => {
                self.groups.remove(&id);
                self.waiting.remove(&Subject::Reservation(ReservationId(id)));
                placer.handle_unreserve(ReservationId(id));
            }
            Event::StandIn(id, lender) => placer.handle_stand_in(ClaimId(id), ClaimId(lender)),
            Event::Tick => placer.handle_tick(),
        }
        while let Some(decision) = self.placer.poll_decision() {
            self.log.push(decision.clone());
            self.note(decision);
        }
        for subject in &self.waiting {
            assert!(self.placer.why_waiting(*subject).is_some());
        }
    }

    fn assert_admits(&self, node: u64, demand: &Demand) {
        assert!(self.open.contains(&node), "invariant 3");
        assert!(demand.labels.is_empty() || demand.labels == capacity(node).labels);
    }

    fn note(&mut self, decision: Decision) {
        match decision {
            Decision::Placed { claim, node, devices } => {
                let (demand, strategy) = &self.claims[&claim.0];
                self.assert_admits(node.0, demand);
                assert_eq!(devices.len() as f64, demand.accelerator.as_ref().unwrap().1.ceil());
                assert_ne!(*strategy, Strategy::AwayFrom(node));
                assert!(
                    !matches!(strategy, Strategy::OnNode(name) if *name != capacity(node.0).name)
                );
                assert!(self.placed.insert(claim.0, (node.0, devices)).is_none());
                self.waiting.remove(&Subject::Claim(claim));
            }
            Decision::Reserved { reservation, nodes } => {
                let (bundles, packing) = &self.groups[&reservation.0];
                assert_eq!(nodes.len(), bundles.len(), "invariant 2");
                nodes.iter().zip(bundles).for_each(|(node, need)| self.assert_admits(node.0, need));
                let distinct = nodes.iter().collect::<BTreeSet<_>>().len();
                assert!(*packing != Packing::StrictPack || distinct == 1);
                assert!(*packing != Packing::StrictSpread || distinct == nodes.len());
                self.waiting.remove(&Subject::Reservation(reservation));
            }
            Decision::Waiting(subject, _) => assert!(self.waiting.insert(subject), "said twice"),
            Decision::Refused(subject, _) => {
                self.waiting.remove(&subject);
                match subject {
                    Subject::Claim(id) => assert!(self.claims.remove(&id.0).is_some()),
                    Subject::Reservation(id) => assert!(self.groups.remove(&id.0).is_some()),
                }
            }
        }
    }

    fn assert_within_capacity(&self) {
        for &id in &self.present {
            let (mut cpu, mut shares) = (0.0, BTreeMap::<_, f64>::new());
            for (claim, (_, devices)) in self.placed.iter().filter(|(_, at)| at.0 == id) {
                let demand = &self.claims[claim].0;
                cpu += demand.resources["cpu"];
                for device in devices {
                    *shares.entry(device).or_default() +=
                        demand.accelerator.as_ref().unwrap().1.min(1.0);
                }
            }
            let usage = self.placer.usage(NodeId(id));
            assert!(cpu <= usage[0].used && shares.values().all(|share| *share <= 1.0));
            assert!(usage.iter().all(|row| row.used <= row.total), "invariant 1");
        }
    }

    /// Ends whatever has its room until nothing has, which must leave nothing that waits.
    fn wind_down(&mut self) {
        loop {
            let is_reserved =
                |id: &&u64| !self.waiting.contains(&Subject::Reservation(ReservationId(**id)));
            let claim = self.placed.keys().next().map(|id| Event::Release(*id));
            let group = self.groups.keys().find(is_reserved).map(|id| Event::Unreserve(*id));
            let Some(event) = claim.or(group) else { break };
            self.apply(event);
        }
        assert_eq!(self.waiting, BTreeSet::new(), "invariant 4");
        for id in &self.present {
            assert!(self.placer.usage(NodeId(*id)).iter().all(|row| row.used == 0.0));
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn nothing_is_placed_over_capacity(events in events()) {
        let mut books = Books::default();
        for event in events.into_iter().filter(|event| !matches!(event, Event::Block(..))) {
            books.apply(event);
            books.assert_within_capacity();
        }
    }

    #[test]
    fn all_is_served_and_comes_back_the_same_way_each_time(events in events()) {
        let [first, second] = [events.clone(), events].map(|events| {
            let mut books = Books::default();
            events.into_iter().for_each(|event| books.apply(event));
            books.wind_down();
            books.log
        });
        assert_eq!(first, second);
    }
}
