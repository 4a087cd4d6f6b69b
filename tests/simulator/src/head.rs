//! The head's process: the real roll, its connections and its disk.

use std::time::Duration;

use stayput_scheduler::DeathCause;
use stayput_scheduler::membership::{
    Action, Changes, Dismissal, Entrant, Frame, Position, Records, Roll, Up,
};
use stayput_transports::link::{SILENT_TICKS, TICKS_PER_DETECTION};

use crate::members::Downward;
use crate::promises::Promise;
use crate::schedule::Time;
use crate::world::{BEAT, DETECTION, Event, World};

/// No member is lost to outages of this long in all.
const HARMLESS: Time = DETECTION * 9 / 10;

#[derive(Debug)]
pub enum Upward {
    Join(Box<Entrant>),
    Return(Position),
    Frame(Frame<Up>),
    /// Whether the member had taken the connection into use.
    Closed(bool),
}

#[derive(Default)]
pub struct Head {
    /// `None` while it is dead.
    pub roll: Option<Roll>,
    pub run: u32,
    pub paused_until: Time,
    /// Only a head that has one is killed.
    pub disk: Option<Records>,
    unsaved: Option<Changes>,
}

impl Head {
    pub fn new(has_store: bool) -> Self {
        Self { disk: has_store.then(Records::new), ..Self::default() }
    }

    fn write(&mut self) {
        let Some((disk, changes)) = self.disk.as_mut().zip(self.unsaved.take()) else { return };
        for (key, value) in changes.0 {
            match value {
                Some(value) => disk.insert(key, value),
                None => disk.remove(&key),
            };
        }
    }
}

impl World {
    pub fn start_head(&mut self) {
        let detection = Duration::from_millis(DETECTION.into());
        let load = |disk| Roll::load(disk, detection).expect("its records are whole");
        self.head.roll = Some(self.head.disk.as_ref().map_or_else(|| Roll::new(detection), load));
        self.members
            .iter_mut()
            .for_each(|it| it.ticks_left = 5 * TICKS_PER_DETECTION + SILENT_TICKS + 1);
        self.tick_head(self.head.run);
    }

    /// A save that is under way is whole or absent afterwards.
    pub fn kill_head(&mut self) {
        if self.rng.bool() {
            self.head.write();
        }
        (self.head.roll, self.head.unsaved) = (None, None);
        self.head.run += 1;
        self.tally.head_restarts += 1;
        for member in 0..self.members.len() {
            self.send_down(member, Downward::Closed);
            self.members[member].at_head = None;
        }
    }

    pub fn tick_head(&mut self, run: u32) {
        if run != self.head.run {
            return;
        }
        self.schedule.after(BEAT, Event::HeadTick(run));
        self.with_roll(run, Roll::handle_tick);
        for at in 0..self.members.len() {
            let member = &mut self.members[at];
            member.ticks_left = member.ticks_left.saturating_sub(1);
            let is_late = member.ticks_left == 0
                && self.head.roll.as_ref().is_some_and(|roll| roll.node_name(member.id).is_some());
            self.check(!is_late, Promise::WaitsEnd, || format!("silent node {at} is not given up"));
        }
    }

    pub fn finish_save(&mut self, run: u32) {
        if run == self.head.run {
            self.head.write();
            self.with_roll(run, Roll::handle_saved);
        }
    }

    pub fn reach_head(&mut self, from: usize, connection: u32, message: Upward) {
        let (member, run) = (&mut self.members[from], self.head.run);
        let (id, is_hello) = (member.id, matches!(message, Upward::Join(_) | Upward::Return(_)));
        if is_hello {
            member.at_head = Some(connection);
            let is_up = self.head.roll.is_some();
            self.send_down(from, if is_up { Downward::Welcome(run) } else { Downward::Closed });
            self.members[from].at_head.take_if(|_| !is_up);
        }
        let member = &mut self.members[from];
        if member.at_head != Some(connection) {
            return;
        }
        if !matches!(message, Upward::Closed(_)) {
            member.ticks_left = SILENT_TICKS + 1;
        }
        self.with_roll(run, |roll| match message {
            Upward::Join(entrant) => roll.handle_join(id, *entrant).expect("its id is new"),
            Upward::Return(position) => roll.handle_return(id, position),
            Upward::Frame(frame) => roll.handle_frame(id, frame),
            Upward::Closed(true) => roll.handle_exit(id, DeathCause::Stopped),
            Upward::Closed(false) => roll.handle_break(id),
        });
    }

    pub fn with_roll(&mut self, run: u32, handle: impl FnOnce(&mut Roll)) {
        let Some(roll) = self.head.roll.as_mut().filter(|_| run == self.head.run) else { return };
        handle(roll);
        while let Some(changes) = roll.poll_save() {
            if changes.0.is_empty() {
                roll.handle_saved();
            } else {
                self.head.unsaved = Some(changes);
                self.schedule.after(self.rng.u32(1..6), Event::Saved(run));
            }
        }
        while let Some(action) = self.head.roll.as_mut().and_then(Roll::poll_action) {
            match action {
                Action::Send(id, frame) => {
                    let to = self.members.iter().position(|member| member.id == id);
                    let to = to.expect("it has joined");
                    if let Frame::Dismissed(why) = frame {
                        self.judge_dismissal(to, why);
                    }
                    self.send_down(to, Downward::Frame(frame));
                }
                Action::Timer(delay, timer) => {
                    self.schedule.after(delay.as_millis() as Time, Event::HeadTimer(run, timer));
                }
                Action::Lost(..) | Action::Stop { .. } => {}
            }
        }
    }

    fn judge_dismissal(&mut self, at: usize, why: Dismissal) {
        let member = &mut self.members[at];
        self.tally.members_given_up += u64::from(!std::mem::replace(&mut member.is_given_up, true));
        let is_deserved = match why {
            Dismissal::Silent => !member.is_alive || member.silenced_ms > HARMLESS,
            // The head may have died before it had saved that this one joined.
            Dismissal::Unknown => {
                !member.is_alive || member.uplink.position() == Position::default()
            }
            Dismissal::OutOfStep | Dismissal::Stopped => false,
        };
        self.check(is_deserved, Promise::NoneDiesOfAnother, || format!("member {at}: {why:?}"));
    }

    fn send_down(&mut self, to: usize, message: Downward) {
        let (latency, member) = (self.latency(), &mut self.members[to]);
        if let Some(connection) = member.at_head.filter(|_| member.is_alive) {
            let event = Event::ToMember(to, connection, message);
            self.schedule.in_order(latency, &mut member.last_down, event);
        }
    }
}
