//! The target for the head's frames.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_scheduler::membership::{
    Action, Down, Entrant, Frame, FromNode, Records, Roll, Up, Uplink,
};
use stayput_scheduler::placement::{Capacity, Demand, Packing, ReservationId};
use stayput_scheduler::*;
use stayput_transports::link::Peer;

const DETECTION: Duration = Duration::from_secs(5);
const STEPS_LIMIT: usize = 64;
const NODE: u8 = 0;
const DRIVER: u8 = 2;

/// Members 0 and 1 are nodes, 2 is a driver and 3 an observer.
#[derive(Serialize, Deserialize)]
enum Step {
    /// In a letter with the right number.
    Say(u8, Up),
    Raw(u8, Frame<Up>),
    Hear(Frame<Down>),
    Exit(u8),
    Timers,
}

fn id(number: u8) -> ProcessId {
    ProcessId::from_bits(number.into())
}

fn cpus(amount: f64) -> Demand {
    Demand { resources: [("cpu".into(), amount)].into(), ..Demand::default() }
}

fn cluster() -> Roll {
    let mut roll = Roll::load(&Records::new(), DETECTION).expect("it has no records");
    let node = || Entrant::Node {
        capacity: Capacity {
            name: "a".into(),
            resources: cpus(2.0).resources,
            ..Capacity::default()
        },
        address: Ipv4Addr::LOCALHOST.into(),
        former: None,
        is_beside_head: false,
    };
    let entrants = [node(), node(), Entrant::Driver(JobSpec::default()), Entrant::Observer];
    (0..).zip(entrants).for_each(|(at, it)| roll.handle_join(id(at), it).expect("it is new"));
    roll
}

pub fn run(mut bytes: &[u8]) -> bool {
    let (mut roll, mut uplink, mut said, mut timers) =
        (cluster(), Uplink::default(), [0; 4], Vec::new());
    for _ in 0..STEPS_LIMIT {
        let Ok((step, rest)) = postcard::take_from_bytes(bytes) else { break };
        bytes = rest;
        match step {
            Step::Say(from, message) => {
                let said = &mut said[usize::from(from % 4)];
                roll.handle_frame(id(from % 4), Frame::Letter { number: *said, ack: 0, message });
                *said += 1;
            }
            Step::Raw(from, frame) => roll.handle_frame(id(from % 4), frame),
            Step::Hear(frame) => drop(uplink.handle_frame(frame)),
            Step::Exit(member) => roll.handle_exit(id(member % 4), DeathCause::Stopped),
            Step::Timers => timers.drain(..).for_each(|timer| roll.handle_timer(timer)),
        }
        while let Some(action) = roll.poll_action() {
            if let Action::Timer(_, timer) = action {
                timers.push(timer);
            }
        }
    }
    // Whatever it has come to, the next head must be able to pick up.
    let changes = roll.poll_save().expect("members have joined").0;
    let records = changes.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    let next = Roll::load(&records, DETECTION).expect("its records are whole");
    assert_eq!(next.snapshot().nodes.len(), roll.snapshot().nodes.len());
    bytes.is_empty()
}

pub fn samples() -> Vec<Vec<u8>> {
    let peer =
        |id| Arc::new(Peer { id, name: "it".into(), address: (Ipv4Addr::LOCALHOST, 1).into() });
    let claim = |place| Claim { demand: cpus(1.0), place, ..Claim::default() };
    let spec = |place| SpawnSpec { claim: claim(place), env: Vec::new(), is_detached: false };
    let say = |message| Step::Say(DRIVER, Up::Client(message));
    let ask = |number, query| say(ToHead::Ask(QueryId(number), Box::new(query)));
    let tell = |message| Step::Say(NODE, Up::Node(message));
    let worker = |id, message| tell(FromNode::Message(id, message));
    let on_node = || Place::OnNode("a".into());
    let supervise = |supervisor, gang: &[u8]| {
        Query::Supervise(Box::new(Supervision {
            supervisor: id(supervisor),
            spec: spec(on_node()),
            recipe: Arc::default(),
            max_restarts: 2,
            backoff: DETECTION,
            gang: gang.iter().copied().map(id).collect(),
            follows: vec![id(5)],
        }))
    };
    let (name, first) = (Name { namespace: "n".into(), name: "m".into() }, id(5).derive(0));
    let plain = vec![
        say(ToHead::Spawn(id(4), Box::new(spec(on_node())))),
        worker(id(4), ToHead::Ready(peer(id(4)))),
        ask(1, Query::Name { name: name.clone(), claim: true }),
        say(ToHead::Register(name, Named { peer: peer(id(4)), actor: ObjectId::new(id(4), 0) })),
        tell(FromNode::Output(id(4), Channel::Stdout, "line".into())),
        ask(2, Query::Fault(Fault::Crash(id(4)))),
        tell(FromNode::Exit(id(4), DeathCause::Signal(9).into())),
        ask(
            3,
            Query::CopySearch(CopySearch {
                keeper: id(4),
                has: Vec::new(),
                wants: vec![ObjectId::new(id(2), 1)],
            }),
        ),
        say(ToHead::Finish),
        Step::Timers,
    ];
    let restarts = vec![
        ask(1, supervise(5, &[5, 6])),
        ask(2, supervise(6, &[5, 6])),
        worker(first, ToHead::Ready(peer(first))),
        worker(first, ToHead::Constructed),
        worker(id(6).derive(0), ToHead::Ready(peer(id(6).derive(0)))),
        worker(id(6).derive(0), ToHead::Constructed),
        worker(first, ToHead::Assembled),
        ask(3, Query::Drain("a".into())),
        ask(4, Query::Undrain("a".into())),
        tell(FromNode::Leaving),
        Step::Exit(NODE),
        ask(5, Query::Stop(Checkpoints::Keep)),
        Step::Timers,
        say(ToHead::End(QueryId(1))),
    ];
    let tasks = vec![
        ask(1, Query::Reserve(ReservationId(1), vec![cpus(1.0); 2], Packing::Pack)),
        ask(2, Query::Booking(claim(Place::Bundle(ReservationId(1), Some(0))))),
        ask(3, Query::Booking(claim(Place::Spread))),
        say(ToHead::End(QueryId(2))),
        say(ToHead::End(QueryId(1))),
        ask(4, Query::Snapshot),
        Step::Raw(DRIVER, Frame::Beat { ack: 0, output_lines: 0 }),
        Step::Hear(Frame::OutputLine(0, Down::Client(FromHead::Retire))),
        Step::Hear(Frame::Store(Some("full".into()))),
        Step::Hear(Frame::Letter { number: 0, ack: 0, message: Down::Client(FromHead::Retire) }),
        Step::Exit(DRIVER),
    ];
    let encode = |step| postcard::to_stdvec(&step).expect("it encodes");
    [plain, restarts, tasks].map(|steps| steps.into_iter().flat_map(encode).collect()).into()
}
