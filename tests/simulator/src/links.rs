//! Frames between processes, over pipes that break.

use bytes::Bytes;
use stayput_transports::link::session::{HEADER_BYTES, Header};

use crate::promises::Promise;
use crate::schedule::Time;
use crate::world::{Event, World};

/// The way from one process to another.
#[derive(Default)]
pub struct Way {
    /// The pipe that is written to, and the first of those whose frames still arrive.
    pipe: u32,
    first_open_pipe: u32,
    last_arrival: Time,
    pub cut_until: Time,
}

impl World {
    pub fn knows_dead(&self, process: usize, other: usize) -> bool {
        self.processes[process].worker.env.link(self.processes[other].id).is_dead
    }

    pub fn flush(&mut self, from: usize) {
        let mut frames = Vec::new();
        for (&to, link) in &mut self.processes[from].worker.env.port().links {
            let sendable =
                std::iter::from_fn(|| link.session.poll_transmit().filter(|_| !link.is_dead));
            frames.extend(sendable.map(|bytes| (to, bytes)));
        }
        for (to, bytes) in frames {
            let (to, latency) = (self.index(to), self.latency());
            let way = self.processes[from].way(to);
            let event = Event::Frame { from, to, pipe: way.pipe, bytes };
            self.schedule.in_order(latency, &mut way.last_arrival, event);
        }
    }

    /// What is on the old pipe is lost, or else races what is sent again on the new one.
    pub fn replace_pipe(&mut self, one: usize, other: usize) {
        for (from, to) in [(one, other), (other, one)] {
            let way = self.processes[from].way(to);
            (way.pipe, way.last_arrival) = (way.pipe + 1, 0);
            if self.rng.bool() {
                way.first_open_pipe = way.pipe;
            }
            self.processes[from].worker.env.link(self.processes[to].id).session.handle_new_pipe();
            if self.processes[from].is_alive {
                self.flush(from);
            }
        }
    }

    pub fn take_frame(&mut self, from: usize, to: usize, pipe: u32, bytes: &Bytes) {
        let is_lost = self.frame_limit == Some(0);
        self.frame_limit = self.frame_limit.and_then(|frames| frames.checked_sub(1));
        if is_lost
            || pipe < self.processes[from].way(to).first_open_pipe
            || self.knows_dead(to, from)
        {
            return;
        }
        let (header, mut rest) = bytes.split_first_chunk::<HEADER_BYTES>().expect("it is a frame");
        let (env, sender) =
            (&self.processes[to].worker.env, &self.processes[from].worker.runtime.me);
        let is_new = {
            let mut link = env.link(sender.id);
            link.heard += 1;
            Header::parse(*header).and_then(|header| link.session.handle_frame(header))
        };
        while !rest.is_empty() && matches!(is_new, Ok(true)) {
            let message;
            (message, rest) = postcard::take_from_bytes(rest).expect("it is a message");
            env.port().inbox.push_back((sender.clone(), message));
        }
        self.check(is_new.is_ok(), Promise::OnceInOrder, || format!("on a link: {is_new:?}"));
    }
}
