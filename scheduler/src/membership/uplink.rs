//! A member's end of its membership.
//!
//! What it says while the head is *away*, which is silent for too long, waits for the head's return.
//! While the head cannot write its store, requests are refused here, since its own answers must be
//! stored. In both cases nobody can say where a restartable actor is, so those who follow one are told
//! that, and their calls do not wait for a successor.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use stayput_gpu_objects::ProcessId;
use stayput_transports::link::{Liveness, Window};

use super::line::Line;
use super::refusals::{addressed, of_unstored, speech};
use super::{Dismissal, Down, Frame, FromNode, Position, Up};
use crate::{FromHead, Query, QueryId, ToHead};

const AWAY: &str = "the head, which restarts actors, is away; start it again";
/// After this many silent ticks another connection is tried. TCP doubles its wait after each lost
/// packet, so on its own it may take as long again as an outage has lasted to notice the end of it.
const QUIET_TICKS: u32 = 6;

/// A query of one of a node's workers, or else of the member itself.
type Asker = (Option<ProcessId>, QueryId);

pub struct Uplink {
    line: Line<Up>,
    liveness: Liveness,
    follows: BTreeSet<Asker>,
    /// Why the head cannot write its store.
    store_error: Option<String>,
    /// Each worker's last checkpoint that was refused. It is sent once it can be stored.
    unstored: BTreeMap<ProcessId, Up>,
    deliveries: VecDeque<Down>,
}

impl Default for Uplink {
    fn default() -> Self {
        let (liveness, follows, store_error, unstored, deliveries) = Default::default();
        let line = Line::new(Window::default());
        Self { line, liveness, follows, store_error, unstored, deliveries }
    }
}

impl Uplink {
    pub fn position(&self) -> Position {
        self.line.letters.position()
    }

    pub fn is_head_quiet(&self) -> bool {
        self.liveness.has_lasted(QUIET_TICKS)
    }

    pub fn is_head_away(&self) -> bool {
        self.liveness.is_silent()
    }

    /// Why the head answers nothing now, if that has lasted.
    pub fn hindrance(&self) -> Option<&str> {
        self.is_head_away().then_some(AWAY).or(self.store_error.as_deref())
    }

    pub fn has_waited(&self, ticks: u32) -> bool {
        self.is_head_away() && self.liveness.has_lasted(ticks)
    }

    pub fn handle_message(&mut self, message: Up) {
        if let Some(refusal) = self.store_error.as_ref().and_then(|why| of_unstored(&message, why))
        {
            self.deliveries.push_back(refusal);
            if let Some((Some(worker), ToHead::Ask(_, query))) = speech(&message)
                && matches!(**query, Query::Checkpoint(_))
            {
                self.unstored.insert(worker, message);
            }
            return;
        }
        match &message {
            Up::Node(FromNode::Output(_, _, text)) => {
                let text_bytes = text.len();
                return self.line.output_lines.push(message, text_bytes);
            }
            Up::Node(FromNode::Exit(worker, _)) => {
                self.follows.retain(|it| it.0 != Some(*worker));
                self.unstored.remove(worker).into_iter().for_each(|it| self.line.letters.push(it));
            }
            _ => speech(&message).into_iter().for_each(|(worker, said)| self.note(worker, said)),
        }
        self.line.letters.push(message);
    }

    /// The head says again on each connection if it cannot write its store.
    pub fn handle_new_connection(&mut self, is_same_head: bool) {
        if !is_same_head {
            self.line.output_lines.handle_new_peer();
        }
        self.line.handle_new_connection();
        self.liveness.handle_heard();
        self.take_store_error(None);
    }

    /// Any bytes have come, if only a part of a frame.
    pub fn handle_heard(&mut self) {
        self.liveness.handle_heard();
    }

    /// An error ends the membership.
    pub fn handle_frame(&mut self, frame: Frame<Down>) -> Result<(), Dismissal> {
        self.liveness.handle_heard();
        match frame {
            Frame::Store(error) => self.take_store_error(error),
            frame => self.deliveries.extend(self.line.handle_frame(frame)?),
        }
        Ok(())
    }

    /// It returns the heartbeat.
    pub fn handle_tick(&mut self) -> Frame<Up> {
        let was_hindered = self.hindrance().is_some();
        self.liveness.handle_tick();
        if !was_hindered {
            self.refuse_follows();
        }
        self.beat()
    }

    pub fn beat(&self) -> Frame<Up> {
        self.line.beat(self.position().received)
    }

    /// How many of its letters the head has not acknowledged.
    pub fn unacked(&self) -> usize {
        self.line.letters.unacked().len()
    }

    pub fn poll_transmit(&mut self) -> Option<Frame<Up>> {
        self.line.poll_transmit(u64::MAX, self.line.letters.position().received)
    }

    pub fn poll_delivery(&mut self) -> Option<Down> {
        self.deliveries.pop_front()
    }

    fn take_store_error(&mut self, error: Option<String>) {
        match &error {
            // The head has just acknowledged all that it has stored.
            Some(why) => {
                self.deliveries.extend(
                    self.line.letters.unacked().iter().filter_map(|it| of_unstored(it, why)),
                );
            }
            None => std::mem::take(&mut self.unstored)
                .into_values()
                .for_each(|it| self.line.letters.push(it)),
        }
        self.store_error = error;
        self.refuse_follows();
    }

    fn refuse_follows(&mut self) {
        let refusals = Vec::from_iter(self.follows.iter().map_while(|&asker| self.refusal(asker)));
        self.deliveries.extend(refusals);
    }

    fn refusal(&self, (worker, id): Asker) -> Option<Down> {
        Some(addressed(worker, FromHead::Reply(id, Err(self.hindrance()?.into()))))
    }

    fn note(&mut self, worker: Option<ProcessId>, said: &ToHead) {
        match said {
            ToHead::Ask(id, query) if matches!(**query, Query::Follow(_)) => {
                self.follows.insert((worker, *id));
                self.deliveries.extend(self.refusal((worker, *id)));
            }
            ToHead::End(id) => drop(self.follows.remove(&(worker, *id))),
            _ => {}
        }
    }
}
