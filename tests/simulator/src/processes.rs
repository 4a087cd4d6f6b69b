//! The driver and the workers: what they tell the head, and do about its news.

use std::net::Ipv4Addr;
use std::sync::Arc;

use stayput_gpu_objects::ProcessId;
use stayput_gpu_objects::ledger::Ledger;
use stayput_scheduler::membership::{FromNode, Up};
use stayput_scheduler::{Death, DeathCause, FromHead, ToHead};
use stayput_transports::link::Peer;

use crate::collectives::Turns;
use crate::hearing::Hearing;
use crate::links::{Link, Wait};
use crate::objects::Holds;
use crate::promises::{Promise, Stage};
use crate::schedule::Time;
use crate::world::{DRIVER, World};

pub struct Process {
    pub id: ProcessId,
    pub member: usize,
    /// Which actor it is an incarnation of, and which incarnation.
    pub actor: Option<usize>,
    pub incarnation: u32,
    pub is_alive: bool,
    pub is_ready: bool,
    pub is_retired: bool,
    /// Whether it was killed, by a fault or by the head.
    pub was_hit: bool,
    pub frozen_until: Time,
    pub ledger: Ledger,
    pub holds: Holds,
    /// By the other process.
    pub links: Vec<Link>,
    pub hearing: Hearing,
    pub is_ticking: bool,
    pub waits: Vec<(usize, Wait)>,
    pub turns: Turns,
    /// The last call that it ran.
    pub latest_call: Option<usize>,
}

impl Process {
    pub fn link(&mut self, to: usize) -> &mut Link {
        if self.links.len() <= to {
            self.links.resize_with(to + 1, Link::default);
        }
        &mut self.links[to]
    }

    pub fn knows_dead(&self, other: usize) -> bool {
        self.links.get(other).is_some_and(|link| link.is_dead)
    }
}

pub fn peer(id: ProcessId) -> Arc<Peer> {
    Arc::new(Peer { id, name: String::new(), address: (Ipv4Addr::LOCALHOST, 1).into() })
}

impl World {
    pub fn add_process(&mut self, id: ProcessId, member: usize, actor: Option<usize>) -> usize {
        self.processes.push(Process {
            id,
            member,
            actor,
            incarnation: 0,
            is_alive: true,
            is_ready: false,
            is_retired: false,
            was_hit: false,
            frozen_until: 0,
            ledger: Ledger::new(id),
            holds: Holds::default(),
            links: Vec::new(),
            hearing: Hearing::default(),
            is_ticking: false,
            waits: Vec::new(),
            turns: Turns::new(id),
            latest_call: None,
        });
        self.processes.len() - 1
    }

    pub fn find(&self, id: ProcessId) -> Option<usize> {
        self.processes.iter().position(|process| process.id == id)
    }

    pub fn index(&self, id: ProcessId) -> usize {
        self.find(id).expect("it has been started")
    }

    /// Any that the head has heard of and that runs, whether or not it has been given up.
    pub fn pick_process(&mut self) -> Option<usize> {
        let (start, count) = (self.rng.usize(..self.processes.len()), self.processes.len());
        let runs = |it: &Process| it.is_alive && it.is_ready;
        (start..start + count).map(|at| at % count).find(|&at| runs(&self.processes[at]))
    }

    /// Whether others may have been told of its death before it had done all that it owed them.
    pub fn is_cut_off(&self, process: usize) -> bool {
        let process = &self.processes[process];
        process.was_hit || self.members[process.member].is_given_up
    }

    /// Takes a step inside a process, and does what follows from it there.
    pub fn within(&mut self, process: usize, step: impl FnOnce(&mut Self)) {
        if !self.processes[process].is_alive {
            return;
        }
        step(self);
        if process == DRIVER {
            self.send_listed();
        }
        if self.stage != Stage::Busy || self.processes[process].is_retired {
            self.drop_refs(process);
        }
        self.obey_ledger(process);
        self.take_turn(process);
        self.flush(process);
        let Process { is_retired, ledger, .. } = &self.processes[process];
        if *is_retired && ledger.is_unneeded(|_| false) {
            self.end_worker(process, DeathCause::Stopped);
        }
    }

    pub fn tell_head(&mut self, from: usize, message: ToHead) {
        let Process { id, member, .. } = self.processes[from];
        match from {
            DRIVER => self.say(member, Up::Client(message)),
            _ => self.say(member, Up::Node(FromNode::Message(id, message))),
        }
    }

    pub fn boot(&mut self, process: usize) {
        self.processes[process].is_ready = true;
        self.tell_head(process, ToHead::Ready(peer(self.processes[process].id)));
        if process == DRIVER {
            self.spawn_actors();
        }
    }

    pub fn take_news(&mut self, to: usize, news: FromHead) {
        match news {
            FromHead::Died(id, death) => match (self.calls.actor_of(id), self.find(id)) {
                (Some(actor), _) => self.lose_actor(actor, &death.cause),
                (None, Some(dead)) => self.take_death(to, dead, &death),
                // Its node was lost before it was started.
                (None, None) => {}
            },
            FromHead::Incarnate(incarnation) => self.incarnate(to, &incarnation),
            FromHead::Assemble(_) => self.tell_head(to, ToHead::Assembled),
            FromHead::Reply(query, reply) if to == DRIVER => self.take_reply(query, reply),
            FromHead::Reply(query, reply) => self.note_checkpoint(to, query, reply.is_ok()),
            FromHead::Retire => {
                self.processes[to].is_retired = true;
                self.tell_head(to, ToHead::Idle);
            }
            FromHead::Finished => self.end_member(DRIVER, true),
            FromHead::Output(..) | FromHead::JobEnded => {}
            FromHead::Started(_) | FromHead::Killed | FromHead::RunHooks | FromHead::CutShort => {
                unreachable!("nothing here asks for that")
            }
        }
    }

    pub fn take_death(&mut self, to: usize, dead: usize, death: &Death) {
        let runs = self.processes[dead].is_alive;
        let is_right = !runs || (!death.is_reaped && self.is_cut_off(dead));
        self.check(is_right, Promise::RightBytes, || {
            format!("process {dead} runs, and is {death:?}")
        });
        let was_known = std::mem::replace(&mut self.processes[to].link(dead).is_dead, true);
        if !was_known {
            self.keep_for_reader(to, dead);
            let id = self.processes[dead].id;
            self.processes[to].ledger.handle_death(id);
            if to == DRIVER {
                self.calls.close(dead);
            }
            self.end_waits(to, dead, true);
            self.abort_operations(to);
        }
    }
}
