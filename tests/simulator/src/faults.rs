//! What can go wrong, and which events must wait for it to pass.

use stayput_scheduler::{DeathCause, Query};

use crate::schedule::Time;
use crate::world::{DETECTION, DRIVER, Event, World};

#[derive(Clone, Copy, Debug)]
enum Fault {
    Crash,
    Freeze,
    CrashMember,
    VanishMember,
    FreezeMember,
    /// One way or both, between a member and the head.
    CutMember([bool; 2]),
    BreakConnection,
    /// One way or both, between two processes.
    Partition(bool),
    BreakPipes,
    Drain,
    PauseHead,
    KillHead,
}

use Fault::*;

const FAULTS: [Fault; 18] = [
    Crash,
    Crash,
    Crash,
    Freeze,
    CrashMember,
    VanishMember,
    FreezeMember,
    CutMember([true, true]),
    CutMember([true, false]),
    CutMember([false, true]),
    BreakConnection,
    Partition(true),
    Partition(false),
    BreakPipes,
    BreakPipes,
    Drain,
    PauseHead,
    PauseHead,
];

impl World {
    pub fn inject(&mut self) {
        let is_mortal = self.head.disk.is_some() && self.head.roll.is_some();
        let fault = FAULTS[self.rng.usize(..FAULTS.len())];
        let fault = if is_mortal && self.rng.bool() { KillHead } else { fault };
        let (Some(process), Some(other)) = (self.pick_process(), self.pick_process()) else {
            return;
        };
        // The driver's end is the end of most of a run, so it is mostly spared.
        let first = usize::from(self.rng.u8(..4) != 0);
        let member = self.rng.usize(first..self.members.len());
        let lasts = self.rng.u32(1..DETECTION * 2);
        let until = self.schedule.now + lasts;
        self.note(|| {
            format!("{fault:?}: process {process}, {other}, member {member}, until {until}")
        });
        {
            let facts = &mut self.kernel.lock().facts;
            facts.has_fault = true;
            facts.has_silence |= !matches!(fault, Crash | CrashMember | BreakPipes | Drain);
        }
        let mut hold = |time: &mut Time| {
            (*time, self.calm_at) = (until.max(*time), until.max(self.calm_at));
        };
        match fault {
            Crash if process != DRIVER => {
                self.processes[process].was_hit = true;
                self.end_worker(process, DeathCause::Signal(9));
            }
            Freeze if process != DRIVER => hold(&mut self.processes[process].frozen_until),
            CrashMember | VanishMember if self.members[member].is_alive => {
                hold(&mut 0);
                self.crash_member(member, matches!(fault, CrashMember), lasts);
            }
            FreezeMember => {
                hold(&mut self.members[member].frozen_until);
                self.members[member].silenced_ms += lasts;
            }
            CutMember(ways) => {
                let cuts = self.members[member].cut_until.iter_mut().zip(ways);
                cuts.filter(|(_, is_cut)| *is_cut).for_each(|(time, _)| hold(time));
                self.members[member].silenced_ms += lasts;
            }
            BreakConnection if self.head.paused_until <= self.schedule.now => {
                self.members[member].silenced_ms += DETECTION / 5;
                self.break_connection(member);
            }
            Partition(is_both_ways) if process != other => {
                hold(&mut self.processes[process].way(other).cut_until);
                is_both_ways.then(|| hold(&mut self.processes[other].way(process).cut_until));
            }
            BreakPipes => (0..self.processes.len()).for_each(|it| self.replace_pipe(process, it)),
            Drain if !std::mem::replace(&mut self.has_drained, true) => {
                self.act(DRIVER, |it| it.processes[DRIVER].worker.ask(Query::Drain("node".into())));
            }
            PauseHead => hold(&mut self.head.paused_until),
            KillHead => {
                hold(&mut 0);
                self.kill_head();
                self.schedule.after(lasts, Event::HeadStart);
                if self.members[1].is_beside_head && self.members[1].is_alive {
                    self.crash_member(1, false, lasts);
                }
            }
            _ => return,
        }
        self.tally.faults += 1;
    }

    fn crash_member(&mut self, member: usize, closes: bool, replaced_after: Time) {
        self.members[member].is_given_up = true;
        self.end_member(member, closes);
        if member != DRIVER {
            self.schedule.after(replaced_after, Event::NodeStart);
        }
    }

    pub fn frozen_until(&self, process: usize) -> Time {
        let process = &self.processes[process];
        process.frozen_until.max(self.members[process.member].frozen_until)
    }

    pub fn held_until(&self, event: &Event) -> Time {
        match *event {
            Event::Work | Event::Fault | Event::Check | Event::NodeStart | Event::HeadStart => 0,
            Event::HeadTick(_) | Event::HeadTimer(..) | Event::Saved(_) => self.head.paused_until,
            Event::ToHead(from, ..) => self.head.paused_until.max(self.members[from].cut_until[0]),
            Event::ToMember(to, ..) => {
                self.members[to].frozen_until.max(self.members[to].cut_until[1])
            }
            Event::MemberTick(member) => self.members[member].frozen_until,
            Event::Frame { from, to, .. } | Event::Proposal { from, to, .. } => {
                let way = self.processes[from].ways.get(to);
                self.frozen_until(to).max(way.map_or(0, |way| way.cut_until))
            }
            Event::Boot(process)
            | Event::News(process, _)
            | Event::Alarm(process, _)
            | Event::Wake(process, _)
            | Event::Stir(process)
            | Event::Arrive { process, .. } => self.frozen_until(process),
        }
    }
}
