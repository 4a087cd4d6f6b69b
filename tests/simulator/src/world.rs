//! One run: all its state, and which part takes each event.

use std::hash::{Hash, Hasher};
use std::mem::discriminant;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use fastrand::Rng;
use futures::channel::oneshot;
use parking_lot::Mutex;
use rustc_hash::FxHasher;
use stayput_actor_core::shell::system::Cue;
use stayput_gpu_objects::ProcessId;
use stayput_gpu_objects::budget::{self, Budget};
use stayput_scheduler::FromHead;
use stayput_scheduler::membership::Timer;
use stayput_transports::group::order::Timestamp;
use stayput_transports::link::TICKS_PER_DETECTION;

use crate::collectives::Operation;
use crate::head::{Head, Upward};
use crate::kernel::Kernel;
use crate::members::{Downward, Member};
use crate::processes::Process;
use crate::promises::{Broken, Promise, Stage};
use crate::schedule::{Schedule, Time};
use crate::tally::Tally;

pub const TICK: Time = 10;
pub const DETECTION: Time = 10 * TICK;
/// The tick of the head and of its members.
pub const BEAT: Time = DETECTION / TICKS_PER_DETECTION;
/// Work and faults begin before this time.
pub const BUSY: Time = 150;
/// The driver's index, among members and among processes.
pub const DRIVER: usize = 0;

#[derive(Debug)]
pub enum Event {
    Work,
    Fault,
    Check,
    /// Each with the number of the head's run.
    HeadTick(u32),
    HeadTimer(u32, Timer),
    Saved(u32),
    HeadStart,
    /// On a member's connection, with that one's number.
    ToHead(usize, u32, Upward),
    ToMember(usize, u32, Downward),
    MemberTick(usize),
    NodeStart,
    Boot(usize),
    News(usize, FromHead),
    Frame {
        from: usize,
        to: usize,
        pipe: u32,
        bytes: Bytes,
    },
    /// A lane's timer, and the time that it was set for.
    Alarm(usize, Time),
    /// The end of a task's sleep.
    Wake(usize, oneshot::Sender<()>),
    /// One of its tasks may have been woken.
    Stir(usize),
    Arrive {
        process: usize,
        operation: usize,
    },
    Proposal {
        from: usize,
        to: usize,
        operation: usize,
        timestamp: Timestamp,
    },
}

/// How a run ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// The first promise that was broken.
    pub broken: Option<Broken>,
    /// What happened until then.
    pub tally: Tally,
    /// A hash of each event's kind and time.
    pub digest: u64,
    /// A line for each event, if the run was [traced](Simulation::traced).
    pub trace: Vec<String>,
}

/// A run that has not begun.
pub struct Simulation(World);

impl Simulation {
    /// Everything in it follows from the seed.
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self(World {
            head: Head::new(rng.u8(..4) == 0),
            kernel: Arc::new(Mutex::new(Kernel::new(rng.fork()))),
            supervisors: [(); 2].map(|()| ProcessId::from_bits(rng.u64(..))),
            is_gang: rng.u8(..4) == 0,
            has_drained: false,
            rng,
            schedule: Schedule::new(),
            members: Vec::new(),
            processes: Vec::new(),
            operations: Vec::new(),
            stage: Stage::Busy,
            calm_at: BUSY,
            frame_limit: None,
            broken: None,
            tally: Tally::default(),
            digest: FxHasher::default(),
        })
    }

    /// Keeps a line for each event.
    pub fn traced(self) -> Self {
        self.0.kernel.lock().trace = Some(Vec::new());
        self
    }

    /// Has the link lose the frame with this number and keep its pipe, as no real link does. It
    /// makes runs that fail, to test the simulator itself.
    pub fn with_unsound_link(mut self, frame: u32) -> Self {
        self.0.frame_limit = Some(frame);
        self
    }

    /// Runs until the program and all its processes are gone, or a promise is broken.
    pub fn run(self) -> Outcome {
        /// The lanes want to be in one. Nothing drives it, so its timers never fire.
        static TOKIO: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
            budget::configure(Budget {
                spill_dir: Some(std::env::temp_dir()),
                ..Budget::default()
            });
            tokio::runtime::Builder::new_current_thread()
                .enable_time()
                .build()
                .expect("it opens nothing")
        });
        let (_inside, mut world) = (TOKIO.enter(), self.0);
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| world.run())) {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
            world.check(false, Promise::NoneDiesOfAnother, || format!("a panic: {text}"));
        }
        let trace = world.kernel.lock().trace.take();
        let World { broken, mut tally, digest, kernel, processes, .. } = world;
        drop(processes);
        tally += kernel.lock().tally;
        Outcome { broken, tally, digest: digest.finish(), trace: trace.unwrap_or_default() }
    }
}

pub struct World {
    pub rng: Rng,
    pub schedule: Schedule<Event>,
    pub head: Head,
    /// A node that joins anew is another member, and a restarted actor another process.
    pub members: Vec<Member>,
    pub processes: Vec<Process>,
    pub kernel: Arc<Mutex<Kernel>>,
    /// Those of the two actors.
    pub supervisors: [ProcessId; 2],
    pub is_gang: bool,
    pub has_drained: bool,
    pub operations: Vec<Operation>,
    pub stage: Stage,
    /// When the last fault is over.
    pub calm_at: Time,
    /// How many frames pass before the one that an unsound link loses.
    pub frame_limit: Option<u32>,
    pub broken: Option<Broken>,
    pub tally: Tally,
    digest: FxHasher,
}

impl World {
    fn run(&mut self) {
        self.start_head();
        self.start_driver();
        (0..self.rng.u8(2..=3)).for_each(|_| self.start_node(None));
        for (is_work, count) in [(true, self.rng.u8(12..48)), (false, self.rng.u8(1..=4))] {
            for _ in 0..count {
                let event = if is_work { Event::Work } else { Event::Fault };
                self.schedule.after(self.rng.u32(TICK..BUSY), event);
            }
        }
        self.schedule.after(BUSY, Event::Check);
        while self.broken.is_none() && self.stage != Stage::Over {
            let due = self.schedule.next();
            let until = self.held_until(self.schedule.peek(due));
            if until > self.schedule.now {
                self.schedule.put_off(due, until);
                continue;
            }
            let (event, now) = (self.schedule.take(due), self.schedule.now);
            (now, discriminant(&event)).hash(&mut self.digest);
            if let Some(trace) = &mut self.kernel.lock().trace {
                trace.push(format!("{now:5} {event:?}"));
            }
            self.tally.events += 1;
            self.handle(event);
        }
        if self.broken.is_some() {
            self.note_objects();
        }
    }

    pub fn note(&mut self, line: impl FnOnce() -> String) {
        self.kernel.lock().note(line);
    }

    /// Mostly short, so that different streams overtake each other now and then.
    pub fn latency(&mut self) -> Time {
        if self.rng.u8(..8) == 0 { self.rng.u32(..TICK) } else { self.rng.u32(..2) }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Work => self.work(),
            Event::Fault => self.inject(),
            Event::Check => self.check_progress(),
            Event::HeadTick(run) => self.tick_head(run),
            Event::HeadTimer(run, timer) => self.with_roll(run, |roll| roll.handle_timer(timer)),
            Event::Saved(run) => self.finish_save(run),
            Event::HeadStart => self.start_head(),
            Event::ToHead(member, connection, it) => self.reach_head(member, connection, it),
            Event::ToMember(member, connection, it) => self.reach_member(member, connection, it),
            Event::MemberTick(member) => self.tick_member(member),
            Event::NodeStart => self.start_node(None),
            Event::Boot(p) => self.act(p, |world| world.boot(p)),
            Event::News(p, news) => self.take_news(p, news),
            Event::Frame { from, to, pipe, bytes } => {
                self.act(to, |world| world.take_frame(from, to, pipe, &bytes));
            }
            Event::Alarm(p, at) => {
                if self.processes[p].alarm.take_if(|alarm| *alarm == at).is_some() {
                    self.within(p, |_| Some(Cue::Alarm));
                }
            }
            Event::Wake(p, waker) => self.act(p, |_| drop(waker)),
            Event::Stir(p) => self.act(p, |_| {}),
            Event::Arrive { process, operation } => {
                self.act(process, |world| world.arrive(process, operation));
            }
            Event::Proposal { from, to, .. } if self.knows_dead(to, from) => {}
            Event::Proposal { to, operation, timestamp, .. } => {
                self.act(to, |world| world.take_proposal(to, operation, timestamp));
            }
        }
    }

    /// A step [within](Self::within) a process that gives its lane no cue.
    pub fn act(&mut self, process: usize, step: impl FnOnce(&mut Self)) {
        self.within(process, |world| {
            step(world);
            None
        });
    }

    /// One step of the user's program.
    fn work(&mut self) {
        let Some(process) = self.pick_process() else { return };
        let process = if self.rng.u8(..3) == 0 { DRIVER } else { process };
        if self.rng.u8(..24) == 0 {
            self.begin_operations();
        } else if self.frozen_until(process) <= self.schedule.now {
            self.act(process, |world| world.processes[process].worker.step());
        }
    }
}
