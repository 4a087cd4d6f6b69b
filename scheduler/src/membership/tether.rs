//! A member's end of its membership.
//!
//! What it says while the head is *away*, which is silent for the detection time, waits for the
//! head's return. But nobody can then say where a restartable actor is, so those who follow one are
//! told that, and their calls do not wait for a successor.

use std::collections::{BTreeSet, VecDeque};

use stayput_gpu_objects::ProcessId;

use super::line::Line;
use super::liveness::Liveness;
use super::{Dismissal, Down, Frame, FromNode, Position, ToNode, Up};
use crate::{FromHead, Query, QueryId, ToHead};

/// A query of one of a node's workers, or else of the member itself.
type Asker = (Option<ProcessId>, QueryId);

pub struct Tether {
    line: Line<Up>,
    liveness: Liveness,
    follows: BTreeSet<Asker>,
    deliveries: VecDeque<Down>,
}

impl Default for Tether {
    fn default() -> Self {
        let (liveness, follows, deliveries) = Default::default();
        Self {
            line: Line::new(Position::default(), VecDeque::new()),
            liveness,
            follows,
            deliveries,
        }
    }
}

impl Tether {
    pub fn position(&self) -> Position {
        self.line.at
    }

    pub fn is_head_away(&self) -> bool {
        self.liveness.is_silent()
    }

    pub fn has_waited(&self, ticks: u32) -> bool {
        self.is_head_away() && self.liveness.has_lasted(ticks)
    }

    pub fn handle_message(&mut self, message: Up) {
        match &message {
            Up::Client(said) => self.note(None, said),
            Up::Node(FromNode::Message(worker, said)) => self.note(Some(*worker), said),
            Up::Node(FromNode::Exit(worker, _)) => self.follows.retain(|it| it.0 != Some(*worker)),
            Up::Node(_) => {}
        }
        self.line.unacked.push_back(message);
    }

    pub fn handle_new_connection(&mut self) {
        self.line.handle_new_connection();
        self.liveness.handle_heard();
    }

    /// Any bytes have come, if only a part of a frame.
    pub fn handle_heard(&mut self) {
        self.liveness.handle_heard();
    }

    /// An error ends the membership.
    pub fn handle_frame(&mut self, frame: Frame<Down>) -> Result<(), Dismissal> {
        self.liveness.handle_heard();
        self.deliveries.extend(self.line.handle_frame(frame)?);
        Ok(())
    }

    /// It returns the heartbeat.
    pub fn handle_tick(&mut self) -> Frame<Up> {
        let was_away = self.is_head_away();
        self.liveness.handle_tick();
        if self.is_head_away() && !was_away {
            self.deliveries.extend(self.follows.iter().map(refusal));
        }
        Frame::Beat { ack: self.line.at.received }
    }

    pub fn poll_transmit(&mut self) -> Option<Frame<Up>> {
        self.line.poll_transmit(u64::MAX, self.line.at.received)
    }

    pub fn poll_delivery(&mut self) -> Option<Down> {
        self.deliveries.pop_front()
    }

    fn note(&mut self, worker: Option<ProcessId>, said: &ToHead) {
        match said {
            ToHead::Ask(id, query) if matches!(**query, Query::Follow(_)) => {
                self.follows.insert((worker, *id));
                self.deliveries.extend(self.liveness.is_silent().then(|| refusal(&(worker, *id))));
            }
            ToHead::End(id) => drop(self.follows.remove(&(worker, *id))),
            _ => {}
        }
    }
}

fn refusal(&(worker, id): &Asker) -> Down {
    let reason = "the head, which restarts actors, is away; start it again";
    let reply = FromHead::Reply(id, Err(reason.into()));
    match worker {
        Some(worker) => Down::Node(ToNode::Tell(worker, reply)),
        None => Down::Client(reply),
    }
}
