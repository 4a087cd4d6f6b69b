//! Nodes and the driver, each around its real uplink.

use std::net::Ipv4Addr;

use stayput_gpu_objects::ProcessId;
use stayput_scheduler::membership::{Down, Entrant, Frame, FromNode, Launch, ToNode, Up, Uplink};
use stayput_scheduler::placement::Capacity;
use stayput_scheduler::{DeathCause, JobSpec};

use crate::head::Upward;
use crate::promises::Promise;
use crate::schedule::Time;
use crate::world::{BEAT, DRIVER, Event, TICK, World};

const CPUS: usize = 3;

#[derive(Debug)]
pub enum Downward {
    /// From this run of the head.
    Welcome(u32),
    Frame(Frame<Down>),
    Closed,
}

pub struct Member {
    pub id: ProcessId,
    pub machine: u8,
    pub uplink: Uplink,
    pub is_alive: bool,
    pub is_given_up: bool,
    pub is_beside_head: bool,
    /// Until it has been welcomed.
    entrant: Option<Entrant>,
    /// The numbers of its connection, of the one that it is making, and of the one that the head uses.
    connection: Option<u32>,
    dialling: Option<u32>,
    pub at_head: Option<u32>,
    head_run: Option<u32>,
    dials: u32,
    last_up: Time,
    pub last_down: Time,
    pub frozen_until: Time,
    /// Until when nothing of its reaches the head, and nothing of the head's reaches it.
    pub cut_until: [Time; 2],
    /// For how long faults have silenced it, in all.
    pub silenced_ms: Time,
    /// By when the head must have heard it, or given it up.
    pub ticks_left: u32,
}

impl World {
    pub fn start_driver(&mut self) {
        let id = self.add_member(Entrant::Driver(JobSpec::default()), false);
        self.add_process(id, DRIVER, None);
        self.schedule.after(TICK, Event::Boot(DRIVER));
    }

    pub fn start_node(&mut self, former: Option<ProcessId>) {
        let resources = [("cpu".to_owned(), CPUS as f64)].into();
        let capacity = Capacity { name: "node".into(), resources, ..Capacity::default() };
        let is_beside_head = self.members.len() == 1 && self.rng.bool();
        let address = Ipv4Addr::LOCALHOST.into();
        self.add_member(
            Entrant::Node { capacity, address, former, is_beside_head },
            is_beside_head,
        );
    }

    fn add_member(&mut self, entrant: Entrant, is_beside_head: bool) -> ProcessId {
        let (id, at) = (ProcessId::from_bits(self.rng.u64(..)), self.members.len());
        self.members.push(Member {
            id,
            machine: u8::from(self.rng.u8(..3) == 0),
            uplink: Uplink::default(),
            is_alive: true,
            is_given_up: false,
            is_beside_head,
            entrant: Some(entrant),
            connection: None,
            dialling: None,
            at_head: None,
            head_run: None,
            dials: 0,
            last_up: 0,
            last_down: 0,
            frozen_until: 0,
            cut_until: [0; 2],
            silenced_ms: 0,
            ticks_left: 0,
        });
        self.dial(at);
        self.schedule.after(self.rng.u32(1..BEAT), Event::MemberTick(at));
        id
    }

    fn dial(&mut self, at: usize) {
        let member = &mut self.members[at];
        member.dials += 1;
        let join = member.entrant.clone().map(|entrant| Upward::Join(Box::new(entrant)));
        let (hello, number) =
            (join.unwrap_or(Upward::Return(member.uplink.position())), member.dials);
        member.dialling = Some(number);
        self.send_up(at, Some(number), hello);
    }

    fn send_up(&mut self, from: usize, connection: Option<u32>, message: Upward) {
        let (Some(connection), latency) = (connection, self.latency()) else { return };
        let event = Event::ToHead(from, connection, message);
        self.schedule.in_order(latency, &mut self.members[from].last_up, event);
    }

    /// Its connection fails in a way that neither end takes for an exit.
    pub fn break_connection(&mut self, at: usize) {
        let member = &mut self.members[at];
        if member.connection.is_some() && member.at_head == member.connection {
            (member.connection, member.at_head) = (None, None);
            let id = member.id;
            self.with_roll(self.head.run, |roll| roll.handle_break(id));
        }
    }

    /// Its processes end first. A machine that vanishes closes nothing.
    pub fn end_member(&mut self, at: usize, closes: bool) {
        self.members[at].is_alive = false;
        for process in 0..self.processes.len() {
            if self.processes[process].member == at {
                self.end_process(process);
            }
        }
        if closes {
            self.send_up(at, self.members[at].connection, Upward::Closed(true));
            self.send_up(at, self.members[at].dialling, Upward::Closed(false));
        }
    }

    pub fn tick_member(&mut self, at: usize) {
        let member = &mut self.members[at];
        if !member.is_alive {
            return;
        }
        let (beat, connection) = (member.uplink.handle_tick(), member.connection);
        if (connection.is_none() || member.uplink.is_head_quiet()) && member.dialling.is_none() {
            self.dial(at);
        }
        self.send_up(at, connection, Upward::Frame(beat));
        self.schedule.after(BEAT, Event::MemberTick(at));
        self.pump(at);
    }

    pub fn reach_member(&mut self, at: usize, connection: u32, message: Downward) {
        let (member, connection) = (&mut self.members[at], Some(connection));
        match message {
            _ if !member.is_alive => return,
            Downward::Welcome(run) => {
                (member.connection, member.dialling, member.entrant) = (connection, None, None);
                member.uplink.handle_new_connection(member.head_run.replace(run) == Some(run));
            }
            Downward::Closed => {
                member.connection.take_if(|it| Some(*it) == connection);
                member.dialling.take_if(|it| Some(*it) == connection);
            }
            Downward::Frame(_) if member.connection != connection => {}
            Downward::Frame(frame) => {
                let (id, was_given_up) = (member.id, member.is_given_up);
                if let Err(why) = member.uplink.handle_frame(frame) {
                    self.check(was_given_up, Promise::NoneDiesOfAnother, || format!("{why:?}"));
                    self.end_member(at, true);
                    if at != DRIVER {
                        self.start_node(Some(id));
                    }
                    return;
                }
            }
        }
        self.pump(at);
    }

    pub fn say(&mut self, at: usize, message: Up) {
        self.members[at].uplink.handle_message(message);
        self.pump(at);
    }

    fn pump(&mut self, at: usize) {
        while let connection @ Some(_) = self.members[at].connection
            && let Some(frame) = self.members[at].uplink.poll_transmit()
        {
            self.send_up(at, connection, Upward::Frame(frame));
        }
        while let Some(delivery) = self.members[at].uplink.poll_delivery() {
            match delivery {
                Down::Client(news) => self.schedule.after(0, Event::News(DRIVER, news)),
                Down::Node(ToNode::Tell(id, news)) => {
                    self.schedule.after(0, Event::News(self.index(id), news));
                }
                Down::Node(ToNode::Launch(launch)) => self.launch(at, &launch),
                Down::Node(ToNode::Kill(id)) => {
                    self.judge_kill(self.index(id));
                    self.end_worker(self.index(id), DeathCause::Killed);
                }
                Down::Node(order) => unreachable!("nothing here leads to {order:?}"),
            }
        }
    }

    fn launch(&mut self, node: usize, launch: &Launch) {
        let is_new = self.processes.iter().all(|process| process.id != launch.id);
        self.check(is_new, Promise::OnceInOrder, || format!("{} is started twice", launch.name));
        let worker = self.add_process(launch.id, node, launch.spawner);
        let actors = self.processes.iter().filter(|it| it.is_alive && it.supervisor.is_some());
        let fits = actors.filter(|it| it.member == node && !it.is_idle).count() <= CPUS;
        self.check(fits, Promise::NothingLeaks, || format!("node {node} is over its capacity"));
        self.schedule.after(self.rng.u32(..4), Event::Boot(worker));
    }

    pub fn end_worker(&mut self, worker: usize, cause: DeathCause) {
        let process = &self.processes[worker];
        if process.is_alive {
            let (node, exit) = (process.member, FromNode::Exit(process.id, cause.into()));
            self.end_process(worker);
            self.say(node, Up::Node(exit));
        }
    }
}
