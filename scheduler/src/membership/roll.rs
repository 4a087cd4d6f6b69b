//! The head's end of every membership, around the [`Head`] itself.
//!
//! Invariants:
//! 1. A letter is sent or acknowledged only once all that led to it, or followed from it, is saved.
//!    So a head that starts from its records is one that no member can tell from the last.
//! 2. Nothing is taken from a member that has been dismissed. Its processes count as reaped only
//!    when it has closed its connection, or joined anew.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;

use super::line::Line;
use super::liveness::Liveness;
use super::{Dismissal, Down, Frame, Position, Timer, Up};
use crate::head::{self, Head};
use crate::placement::{Capacity, NodeId};
use crate::records::Sorted;
use crate::{Death, DeathCause, FromHead, JobSpec, Snapshot};

/// How many dismissed members are waited for.
const DISMISSED_KEPT: usize = 10_000;

/// What the shell must do.
#[derive(Debug)]
pub enum Action {
    /// Write to a member's connection, if it has one.
    Send(ProcessId, Frame<Down>),
    Timer(Duration, Timer),
    /// The node with this name has been given up.
    Lost(String, Dismissal),
    /// Every node is being told to stop.
    Stop,
}

/// One who joins.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Entrant {
    Node {
        capacity: Capacity,
        address: IpAddr,
        /// Its last membership, whose workers it has reaped.
        former: Option<ProcessId>,
        /// Whether it runs in the head's process, and so dies with it.
        is_beside_head: bool,
    },
    Driver(JobSpec),
    Observer,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Role {
    Node { id: NodeId, is_beside_head: bool },
    Driver,
    Observer,
}

/// How far a line had come at some moment.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    pub at: Position,
    pub len: u64,
}

pub(super) struct Member {
    pub role: Role,
    pub line: Line<Down>,
    pub liveness: Liveness,
    pub is_connected: bool,
    /// What has been handed to the store, and what of that it has.
    pub handed: Mark,
    pub saved: Mark,
}

#[derive(Default)]
pub struct Roll {
    pub(super) head: Head,
    pub(super) members: BTreeMap<ProcessId, Member>,
    /// Each with its node, if it was one.
    pub(super) dismissed: Sorted<ProcessId, Option<NodeId>>,
    /// The members whose lines have changed since the last save began, and those that have left.
    pub(super) touched: BTreeSet<ProcessId>,
    pub(super) left: Vec<(ProcessId, Mark)>,
    /// The members in the save that is under way.
    pub(super) saving: Option<BTreeSet<ProcessId>>,
    pub(super) nodes: BTreeMap<NodeId, ProcessId>,
    pub(super) actions: VecDeque<Action>,
}

impl Roll {
    /// A roll that makes no records.
    pub fn new(detection: Duration) -> Self {
        let mut roll = Self::default();
        roll.head.detection = detection;
        roll
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn snapshot(&self) -> Snapshot {
        self.head.snapshot()
    }

    /// The jobs that may still start workers.
    pub fn job_specs(&self) -> impl Iterator<Item = &JobSpec> {
        self.head.job_specs()
    }

    /// The name of a member that is a node.
    pub fn node_name(&self, id: ProcessId) -> Option<String> {
        let Role::Node { id: node, .. } = self.members.get(&id)?.role else { return None };
        self.head.node_name(node)
    }

    pub fn handle_join(&mut self, id: ProcessId, entrant: Entrant) -> Result<(), String> {
        if self.members.contains_key(&id) || self.head.is_known(id) {
            return Err(format!("{id} has joined before"));
        }
        let role = match entrant {
            Entrant::Node { capacity, address, former, is_beside_head } => {
                former.into_iter().for_each(|former| self.handle_exit(former, DeathCause::Stopped));
                let node = self.head.next_node();
                self.nodes.insert(node, id);
                self.head.handle_node(node, capacity, address, false);
                Role::Node { id: node, is_beside_head }
            }
            Entrant::Driver(job) => {
                self.head.handle_driver(id, job, None);
                Role::Driver
            }
            Entrant::Observer => {
                self.head.handle_observer(id);
                Role::Observer
            }
        };
        let line = Line::new(Position::default(), VecDeque::new());
        let (liveness, handed, saved) = Default::default();
        self.members.insert(id, Member { role, line, liveness, is_connected: true, handed, saved });
        self.touched.insert(id);
        self.settle();
        Ok(())
    }

    /// A member has made a new connection.
    pub fn handle_return(&mut self, id: ProcessId, theirs: Position) {
        let Some(member) = self.members.get_mut(&id) else {
            let is_known = self.dismissed.contains_key(&id);
            let why = if is_known { Dismissal::Silent } else { Dismissal::Unknown };
            return self.actions.push_back(Action::Send(id, Frame::Dismissed(why)));
        };
        if !member.line.agrees_with(theirs) {
            return self.dismiss(id, Dismissal::OutOfStep);
        }
        member.line.handle_new_connection();
        member.liveness.handle_heard();
        member.is_connected = true;
        self.transmit(id);
    }

    /// Any bytes have come, if only a part of a frame.
    pub fn handle_heard(&mut self, id: ProcessId) {
        self.members.get_mut(&id).into_iter().for_each(|member| member.liveness.handle_heard());
    }

    pub fn handle_frame(&mut self, id: ProcessId, frame: Frame<Up>) {
        // Invariant 2.
        let Some(member) = self.members.get_mut(&id) else { return };
        member.liveness.handle_heard();
        let before = member.line.at;
        let taken = member.line.handle_frame(frame);
        if member.line.at != before {
            self.touched.insert(id);
        }
        match (taken, member.role) {
            (Ok(None), _) => return,
            (Ok(Some(Up::Node(message))), Role::Node { id: node, .. }) => {
                self.head.handle_node_message(node, message);
            }
            (Ok(Some(Up::Client(message))), Role::Driver | Role::Observer) => {
                self.head.handle_message(id, message);
            }
            _ => self.dismiss(id, Dismissal::OutOfStep),
        }
        self.settle();
    }

    /// A connection has ended, and its member may be alive.
    pub fn handle_break(&mut self, id: ProcessId) {
        match self.members.get_mut(&id) {
            Some(Member { role: Role::Observer, .. }) => self.handle_exit(id, DeathCause::Stopped),
            Some(member) => member.is_connected = false,
            None => {}
        }
    }

    /// A member has closed its connection, which it does only when its processes are gone.
    pub fn handle_exit(&mut self, id: ProcessId, cause: DeathCause) {
        match (self.remove(id), self.dismissed.remove(&id)) {
            (Some(Role::Node { id: node, .. }), _) => self.head.handle_node_gone(node, true),
            (Some(_), _) => self.head.handle_exit(id, cause.into()),
            (None, Some(Some(node))) => self.head.handle_node_reaped(node),
            (None, Some(None)) => self.head.handle_reaped(id),
            (None, None) => {}
        }
        self.settle();
    }

    pub fn handle_tick(&mut self) {
        let mut silent = Vec::new();
        for (&id, member) in &mut self.members {
            member.liveness.handle_tick();
            if member.liveness.is_silent() {
                silent.push(id);
            } else if member.is_connected {
                let beat = Frame::Beat { ack: member.saved.at.received };
                self.actions.push_back(Action::Send(id, beat));
            }
        }
        silent.into_iter().for_each(|id| self.dismiss(id, Dismissal::Silent));
    }

    pub fn handle_timer(&mut self, timer: Timer) {
        self.head.handle_timer(timer);
        self.settle();
    }

    /// Ends the cluster.
    pub fn handle_stop(&mut self) {
        self.head.handle_stop();
        self.settle();
    }

    /// Gives up a member whose processes may still run.
    pub fn dismiss(&mut self, id: ProcessId, why: Dismissal) {
        let Some(role) = self.remove(id) else { return };
        self.actions.push_back(Action::Send(id, Frame::Dismissed(why)));
        if let Some(&any) = self.dismissed.keys().next()
            && self.dismissed.len() >= DISMISSED_KEPT
        {
            self.dismissed.remove(&any);
        }
        if let Role::Node { id: node, .. } = role {
            self.actions.extend(self.head.node_name(node).map(|name| Action::Lost(name, why)));
            self.dismissed.insert(id, Some(node));
            self.head.handle_node_gone(node, false);
        } else {
            let cause = DeathCause::Crashed("the head has lost touch with it".into());
            self.dismissed.insert(id, None);
            self.head.handle_exit(id, Death { is_reaped: false, ..cause.into() });
        }
        self.settle();
    }

    fn remove(&mut self, id: ProcessId) -> Option<Role> {
        let member = self.members.remove(&id)?;
        if let Role::Node { id: node, .. } = member.role {
            self.nodes.remove(&node);
        }
        self.left.extend((member.role != Role::Observer).then_some((id, member.handed)));
        Some(member.role)
    }

    /// Turns the head's actions into letters.
    pub(super) fn settle(&mut self) {
        while let Some(action) = self.head.poll_action() {
            match action {
                head::Action::Node(node, order) => {
                    if let Some(&id) = self.nodes.get(&node) {
                        self.post(id, Down::Node(order));
                    }
                }
                head::Action::Tell(id, line @ FromHead::Output(..)) => {
                    self.actions.push_back(Action::Send(id, Frame::Aside(Down::Client(line))));
                }
                head::Action::Tell(id, message) => self.post(id, Down::Client(message)),
                head::Action::Timer(delay, timer) => {
                    self.actions.push_back(Action::Timer(delay, timer));
                }
                head::Action::Stop => self.actions.push_back(Action::Stop),
            }
        }
    }

    fn post(&mut self, id: ProcessId, message: Down) {
        if let Some(member) = self.members.get_mut(&id) {
            member.line.unacked.push_back(message);
            self.touched.insert(id);
        }
    }

    /// Invariant 1.
    pub(super) fn transmit(&mut self, id: ProcessId) {
        let Some(member) = self.members.get_mut(&id).filter(|it| it.is_connected) else { return };
        while let Some(frame) =
            member.line.poll_transmit(member.saved.len, member.saved.at.received)
        {
            self.actions.push_back(Action::Send(id, frame));
        }
    }
}
