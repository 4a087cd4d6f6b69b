//! The head's end of every membership, around the [`Head`] itself.
//!
//! Invariants:
//! 1. A letter is sent or acknowledged only once all that led to it, or followed from it, is saved.
//!    So a head that starts from its records is one that no member can tell from the last. Only an
//!    observer, which does not return, is answered while the store cannot be written.
//! 2. Nothing is taken from a member that has been dismissed. Its processes count as reaped only
//!    when it is known to be gone, or has joined anew.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;
use stayput_transports::link::{Liveness, Window};

use super::line::Line;
use super::{Dismissal, Down, Frame, FromNode, Position, Timer, Up};
use crate::head::{self, Head};
use crate::placement::{Capacity, NodeId};
use crate::records::Sorted;
use crate::{Checkpoints, Death, DeathCause, FromHead, JobId, JobSpec, Refusal, Snapshot};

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
    Stop {
        keeps_store: bool,
    },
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
    /// A driver that the submitted program of this job has started.
    Submitted(JobSpec, JobId),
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
    /// How often it has been heard.
    pub heard: u64,
    /// What has been handed to the store, and what of that it has.
    pub handed: Mark,
    pub saved: Mark,
}

impl Member {
    fn handle_heard(&mut self) {
        self.liveness.handle_heard();
        self.heard += 1;
    }
}

#[derive(Default)]
pub struct Roll {
    pub(super) head: Head,
    pub(super) members: BTreeMap<ProcessId, Member>,
    /// Each with its node, if it was one.
    pub(super) dismissed: Sorted<ProcessId, Option<NodeId>>,
    /// Where the beacons of members, and of those, have answered.
    pub(super) beacons: Sorted<ProcessId, SocketAddr>,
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

    /// It is only shown to people.
    pub fn set_time(&mut self, seconds_since_1970: u64) {
        self.head.now_seconds = seconds_since_1970;
    }

    pub fn set_detection(&mut self, detection: Duration) {
        self.head.detection = detection;
    }

    /// A number for a node in the head's own process, which keeps it when it joins again.
    pub fn next_node(&mut self) -> NodeId {
        self.head.next_node()
    }

    pub fn handle_join(&mut self, id: ProcessId, entrant: Entrant) -> Result<(), Refusal> {
        if self.members.contains_key(&id) || self.head.is_known(id) {
            return Err(format!("{id} has joined before").into());
        }
        self.handle_entry(id, entrant, None);
        Ok(())
    }

    /// A member with a new id joins. One in the head's own process is the node `home`, or is on it. Such
    /// a node looks for accelerators only when they are asked for.
    pub fn handle_entry(&mut self, id: ProcessId, entrant: Entrant, home: Option<NodeId>) {
        let role = match entrant {
            Entrant::Node { capacity, address, former, is_beside_head } => {
                former.into_iter().for_each(|former| self.handle_exit(former, DeathCause::Stopped));
                let node = home.unwrap_or_else(|| self.head.next_node());
                self.nodes.insert(node, id);
                self.head.handle_node(node, capacity, address, home.is_some());
                Role::Node { id: node, is_beside_head }
            }
            Entrant::Driver(job) => {
                self.head.handle_driver(id, job, home);
                Role::Driver
            }
            Entrant::Submitted(spec, job) => {
                self.head.handle_submitted_driver(id, spec, job);
                Role::Driver
            }
            Entrant::Observer => {
                self.head.handle_observer(id);
                Role::Observer
            }
        };
        let line = Line::new(Window::default());
        let (liveness, heard, handed, saved) = Default::default();
        let member = Member { role, line, liveness, is_connected: true, heard, handed, saved };
        self.members.insert(id, member);
        self.touched.insert(id);
        self.settle();
    }

    /// A member has made a new connection.
    pub fn handle_return(&mut self, id: ProcessId, theirs: Position) {
        let Some(member) = self.members.get_mut(&id) else {
            let is_known = self.dismissed.contains_key(&id);
            let why = if is_known { Dismissal::Silent } else { Dismissal::Unknown };
            return self.actions.push_back(Action::Send(id, Frame::Dismissed(why)));
        };
        if !member.line.letters.agrees_with(theirs) {
            return self.dismiss(id, Dismissal::OutOfStep);
        }
        member.line.handle_new_connection();
        member.handle_heard();
        member.is_connected = true;
        self.transmit(id);
        if self.head.store_error.is_some() {
            self.tell_of_store(id);
        }
    }

    /// Any bytes have come, if only a part of a frame.
    pub fn handle_heard(&mut self, id: ProcessId) {
        self.members.get_mut(&id).into_iter().for_each(Member::handle_heard);
    }

    pub fn handle_frame(&mut self, id: ProcessId, frame: Frame<Up>) {
        // Invariant 2.
        let Some(member) = self.members.get_mut(&id) else { return };
        member.handle_heard();
        let before = member.line.letters.position();
        let taken = member.line.handle_frame(frame);
        if member.line.letters.position() != before {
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

    /// A member has taken its leave, or its beacon has closed. Its processes are gone by then.
    pub fn handle_exit(&mut self, id: ProcessId, cause: DeathCause) {
        self.beacons.remove(&id);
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
                let beat = member.line.beat(member.saved.at.received);
                self.actions.push_back(Action::Send(id, beat));
            }
        }
        silent.into_iter().for_each(|id| self.dismiss(id, Dismissal::Silent));
    }

    /// Sends a member a heartbeat out of turn.
    pub fn acknowledge(&mut self, id: ProcessId) {
        let beat = self.members.get(&id).map(|it| it.line.beat(it.saved.at.received));
        self.actions.extend(beat.map(|beat| Action::Send(id, beat)));
    }

    pub fn handle_timer(&mut self, timer: Timer) {
        self.head.handle_timer(timer);
        self.settle();
    }

    /// Ends the cluster, and keeps the store if a detached actor has a checkpoint there.
    pub fn handle_stop(&mut self) {
        let keeps = self.head.is_stored && !self.head.detached_with_checkpoints().is_empty();
        self.head.stop_cluster(if keeps { Checkpoints::Keep } else { Checkpoints::Forget });
        self.settle();
    }

    /// The head is about to end alone, and the node beside it with it.
    pub fn handle_pause(&mut self) {
        for member in self.members.values() {
            if let Role::Node { id, is_beside_head: true } = member.role {
                self.head.handle_node_message(id, FromNode::Leaving);
            }
        }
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
            self.beacons.remove(&any);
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
                head::Action::Tell(id, FromHead::Output(name, channel, text)) => {
                    let Some(member) = self.members.get_mut(&id) else { continue };
                    let text_bytes = name.len() + text.len();
                    let line = Down::Client(FromHead::Output(name, channel, text));
                    member.line.output_lines.push(line, text_bytes);
                    self.transmit(id);
                }
                head::Action::Tell(id, message) => self.post(id, Down::Client(message)),
                head::Action::Timer(delay, timer) => {
                    self.actions.push_back(Action::Timer(delay, timer));
                }
                head::Action::Stop { keeps_store } => {
                    self.actions.push_back(Action::Stop { keeps_store })
                }
            }
        }
    }

    fn post(&mut self, id: ProcessId, message: Down) {
        if let Some(member) = self.members.get_mut(&id) {
            member.line.letters.push(message);
            self.touched.insert(id);
            if self.head.store_error.is_some() {
                self.transmit(id);
            }
        }
    }

    /// Invariant 1.
    pub(super) fn transmit(&mut self, id: ProcessId) {
        let Some(member) = self.members.get_mut(&id).filter(|it| it.is_connected) else { return };
        let is_exempt = member.role == Role::Observer && self.head.store_error.is_some();
        let limit = if is_exempt { u64::MAX } else { member.saved.len };
        while let Some(frame) = member.line.poll_transmit(limit, member.saved.at.received) {
            self.actions.push_back(Action::Send(id, frame));
        }
    }
}
