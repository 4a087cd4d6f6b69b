//! Messages between processes, over real sessions and pipes that break; and waits on silent peers.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ObjectId;
use stayput_gpu_objects::ledger::{Loan, Note};
use stayput_scheduler::ToHead;

use crate::hearing::{Action, SILENT_TICKS};
use crate::objects::Found;
use crate::order::Ticket;
use crate::promises::Promise;
use crate::schedule::Time;
use crate::session::{HEADER_BYTES, Header, Session};
use crate::world::{Event, TICK, World};

#[derive(Serialize, Deserialize)]
pub enum Message {
    Call { call: usize, result: ObjectId },
    Answer { call: usize, has_run: bool },
    Ref(Loan, ObjectId),
    Note(Note),
    Fetch(ObjectId),
    Fetched(ObjectId, Found),
    Proposal { operation: usize, ticket: Ticket },
    Probe,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Call(usize),
    Fetch(ObjectId),
}

/// One process's end of its link to another.
#[derive(Default)]
pub struct Link {
    session: Session,
    is_watched: bool,
    pub is_dead: bool,
    /// The pipe that it writes to, and the first of those whose frames still arrive.
    pipe: u32,
    first_open_pipe: u32,
    last_arrival: Time,
    pub cut_until: Time,
    heard: u64,
    /// For how many ticks something has waited on the other, with nothing heard.
    silent_ticks: u32,
}

impl World {
    /// Watches `other` from now on. False if it is known to be dead.
    pub fn meet(&mut self, process: usize, other: usize) -> bool {
        let link = self.processes[process].link(other);
        let is_dead = link.is_dead;
        if !std::mem::replace(&mut link.is_watched, true) {
            self.tell_head(process, ToHead::Watch(self.processes[other].id));
        }
        !is_dead
    }

    pub fn send(&mut self, from: usize, to: usize, message: &Message) {
        if self.meet(from, to) {
            let write = |frame| postcard::to_extend(message, frame).expect("messages encode");
            self.processes[from].links[to].session.handle_message(write);
        }
    }

    /// The wait must end, by an answer, a death or a silence.
    pub fn request(&mut self, from: usize, to: usize, message: &Message, wait: Wait) {
        self.send(from, to, message);
        self.processes[from].waits.push((to, wait));
        let id = self.processes[to].id;
        let process = &mut self.processes[from];
        process.hearing.handle_heard(id, process.links[to].heard);
        if process.knows_dead(to) || process.hearing.has_given_up(id) {
            self.end_waits(from, to, self.processes[from].knows_dead(to));
        } else if !std::mem::replace(&mut process.is_ticking, true) {
            self.schedule.after(TICK, Event::ProcessTick(from));
        }
    }

    /// False if it had ended before.
    pub fn end_wait(&mut self, process: usize, on: usize, wait: Wait) -> bool {
        let waits = &mut self.processes[process].waits;
        waits.iter().position(|it| *it == (on, wait)).map(|at| waits.remove(at)).is_some()
    }

    pub fn end_waits(&mut self, process: usize, on: usize, is_dead: bool) {
        let ended = self.processes[process].waits.extract_if(.., |(other, _)| *other == on);
        for (_, wait) in ended.collect::<Vec<_>>() {
            if let Wait::Call(call) = wait {
                self.calls.end_attempt(call, is_dead.then_some(true));
            }
        }
    }

    pub fn flush(&mut self, from: usize) {
        for to in 0..self.processes[from].links.len() {
            while !self.processes[from].links[to].is_dead
                && let Some(bytes) = self.processes[from].links[to].session.poll_transmit()
            {
                let (latency, link) = (self.latency(), &mut self.processes[from].links[to]);
                let event = Event::Frame { from, to, pipe: link.pipe, bytes };
                self.schedule.in_order(latency, &mut link.last_arrival, event);
            }
        }
    }

    /// What is on the old pipe is lost, or else races what is sent again on the new one.
    pub fn replace_pipe(&mut self, one: usize, other: usize) {
        for (from, to) in [(one, other), (other, one)] {
            let Some(link) = self.processes[from].links.get_mut(to) else { continue };
            (link.pipe, link.last_arrival) = (link.pipe + 1, 0);
            if self.rng.bool() {
                link.first_open_pipe = link.pipe;
            }
            link.session.handle_new_pipe();
            if self.processes[from].is_alive {
                self.flush(from);
            }
        }
    }

    pub fn take_frame(&mut self, from: usize, to: usize, pipe: u32, bytes: &Bytes) {
        let is_lost = self.frame_limit == Some(0);
        self.frame_limit = self.frame_limit.and_then(|frames| frames.checked_sub(1));
        if is_lost || pipe < self.processes[from].links[to].first_open_pipe || !self.meet(to, from)
        {
            return;
        }
        let (header, mut rest) = bytes.split_first_chunk::<HEADER_BYTES>().expect("it is a frame");
        let link = &mut self.processes[to].links[from];
        (link.heard, link.silent_ticks) = (link.heard + 1, 0);
        let is_new = Header::parse(*header).and_then(|header| link.session.handle_frame(header));
        self.check(is_new.is_ok(), Promise::OnceInOrder, || format!("on a link: {is_new:?}"));
        while !rest.is_empty() && matches!(is_new, Ok(true)) {
            let message;
            (message, rest) = postcard::take_from_bytes(rest).expect("it is a message");
            match message {
                Message::Call { call, result } => self.run_call(to, call, result),
                Message::Answer { call, has_run } => self.take_answer(from, call, has_run),
                Message::Ref(loan, object) => self.take_ref(to, from, loan, object),
                Message::Note(note) => {
                    let from = self.processes[from].id;
                    self.processes[to].ledger.handle_note(from, note);
                }
                Message::Fetch(object) => self.serve_fetch(to, from, object),
                Message::Fetched(object, found) => self.take_fetched(to, from, object, found),
                Message::Proposal { operation, ticket } => {
                    self.take_proposal(to, operation, ticket)
                }
                Message::Probe => {}
            }
            self.obey_ledger(to);
        }
    }

    pub fn tick_process(&mut self, at: usize) {
        for other in 0..self.processes[at].links.len() {
            let (id, process) = (self.processes[other].id, &mut self.processes[at]);
            let is_awaited = process.waits.iter().any(|(on, _)| *on == other);
            let link = &mut process.links[other];
            link.silent_ticks = if is_awaited { link.silent_ticks + 1 } else { 0 };
            if link.is_dead || !(is_awaited || process.hearing.has_given_up(id)) {
                process.hearing.retain(|peer| peer != id);
                continue;
            }
            let is_in_time = link.silent_ticks <= 2 * SILENT_TICKS + 2;
            process.hearing.handle_heard(id, link.heard);
            match process.hearing.handle_tick(id, link.heard) {
                Some(Action::Probe) => self.send(at, other, &Message::Probe),
                Some(Action::Redial) => self.replace_pipe(at, other),
                Some(Action::GiveUp) => self.end_waits(at, other, false),
                None => {}
            }
            self.check(is_in_time, Promise::WaitsEnd, || format!("{at} waits on silent {other}"));
        }
        let process = &mut self.processes[at];
        process.is_ticking = !process.waits.is_empty() || !process.hearing.is_idle();
        if process.is_ticking {
            self.schedule.after(TICK, Event::ProcessTick(at));
        }
    }
}
