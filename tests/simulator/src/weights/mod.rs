//! Weight sync under faults: the product's own commits, rounds and choice of relays, in a model of the
//! rest. A block of the weights is only the step that it is of.
//!
//! A seed picks each next event, so a message is late for any time. What a process had sent when it was
//! killed may still arrive, and its death is known only after that.
//!
//! Promises:
//! 1. A version has every trainer rank's block of one step.
//! 2. Every block that answers a request is of the request's version.
//! 3. Unless a rank of a generator has changed hands, all of them can apply what their fetches gave.
//! 4. After the faults, every generator gets the last step.

mod rank;
mod registry;

use std::collections::VecDeque;

use fastrand::Rng;
use rank::{Call, Replica};
use registry::{Message, Registry};
use stayput_library::agreement::{MemberId, VersionId};

const TRAINERS: usize = 3;
const GENERATORS: usize = 3;
const RANKS: usize = 2;
/// After the faults, so many events are enough for anything to finish.
const SETTLING_EVENTS: usize = 200_000;

type Blocks = [u64; TRAINERS];

/// What a run has exercised.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Tally {
    pub syncs: u64,
    pub kills: u64,
    pub freezes: u64,
    pub relayed: u64,
    pub answered: u64,
    pub refused: u64,
}

/// The trainers come first, then each generator's ranks.
#[derive(Default)]
struct Process {
    member: u64,
    is_frozen: bool,
    to_registry: VecDeque<Message>,
    /// A trainer's last.
    step: u64,
    replica: Replica,
}

/// Whoever has a generator's ranks fetch, and sends them requests.
#[derive(Default)]
struct Driver {
    attempt: u64,
    fetched: Vec<VersionId>,
    served: Option<VersionId>,
    /// Whether a rank has changed hands since the attempt began.
    is_disturbed: bool,
}

struct World {
    rng: Rng,
    registry: Registry,
    processes: Vec<Process>,
    /// What killed processes had sent, each with its position.
    late: Vec<(usize, MemberId, VecDeque<Message>)>,
    drivers: [Driver; GENERATORS],
    members: u64,
    /// How far the trainers may go.
    step: u64,
    tally: Tally,
}

fn generator_of(at: usize) -> Option<usize> {
    Some(at.checked_sub(TRAINERS)? / RANKS)
}

fn ranks_of(generator: usize) -> std::ops::Range<usize> {
    TRAINERS + generator * RANKS..TRAINERS + (generator + 1) * RANKS
}

/// Goes on until generators have moved to a new version so many times. The error is a broken promise.
pub fn run(seed: u64, syncs: u64) -> Result<Tally, String> {
    let (registry, late, drivers, tally) = Default::default();
    let processes = Vec::from_iter((0..TRAINERS + GENERATORS * RANKS).map(|_| Process::default()));
    let rng = Rng::with_seed(seed);
    let mut world = World { rng, registry, processes, late, drivers, members: 0, step: 1, tally };
    (0..world.processes.len()).for_each(|at| world.start(at));
    (0..GENERATORS).for_each(|generator| world.fetch_again(generator));
    let mut events = 0;
    while world.tally.syncs < syncs {
        let before = world.tally.syncs;
        world.fault_or_step();
        world.event()?;
        events = if world.tally.syncs == before { events + 1 } else { 0 };
        if events > SETTLING_EVENTS {
            return Err(format!("no generator gets a version, at step {}", world.step));
        }
    }
    world.processes.iter_mut().for_each(|process| process.is_frozen = false);
    while !world.late.is_empty() {
        world.event()?;
    }
    world.step += 1;
    for _ in 0..SETTLING_EVENTS {
        world.event()?;
        let has_it = |at: usize| world.processes[at].replica.blocks == [world.step; TRAINERS];
        if (TRAINERS..world.processes.len()).all(has_it) {
            return Ok(world.tally);
        }
    }
    Err("promise 4: a generator never gets the last step".into())
}

impl World {
    fn start(&mut self, at: usize) {
        self.members += 1;
        let to_registry = VecDeque::from([Message::Join]);
        // A trainer goes on from a checkpoint.
        let step = self.processes[at].step.saturating_sub(1);
        self.processes[at] =
            Process { member: self.members, to_registry, step, ..Process::default() };
    }

    fn fault_or_step(&mut self) {
        let at = self.rng.usize(..self.processes.len());
        match self.rng.u32(..4000) {
            0 | 1 => self.kill(at),
            2 | 3 => {
                self.processes[at].is_frozen = true;
                self.tally.freezes += 1;
            }
            4..60 => self.processes[at].is_frozen = false,
            60..80 => self.step += 1,
            _ => {}
        }
    }

    fn kill(&mut self, at: usize) {
        let Process { member, to_registry, .. } = &mut self.processes[at];
        let (member, mut sent) = (MemberId(*member), std::mem::take(to_registry));
        sent.truncate(self.rng.usize(..=sent.len()));
        sent.push_back(Message::Leave);
        self.late.push((at, member, sent));
        self.start(at);
        self.tally.kills += 1;
        // Its calls fail, and nobody drives the others until the next attempt.
        generator_of(at).into_iter().for_each(|generator| self.fetch_again(generator));
    }

    fn event(&mut self) -> Result<(), String> {
        let at = self.rng.usize(..self.processes.len());
        match self.rng.u8(..20) {
            0 if !self.late.is_empty() => {
                let which = self.rng.usize(..self.late.len());
                let (at, member, sent) = &mut self.late[which];
                let (at, member, message) =
                    (*at, *member, sent.pop_front().expect("it ends with its leaving"));
                self.late.retain(|late| !late.2.is_empty());
                generator_of(at).into_iter().for_each(|it| self.drivers[it].is_disturbed = true);
                self.registry.handle(at, member, message)?;
            }
            1 => self.request(generator_of(at).unwrap_or(0), false),
            2..8 => {
                let Process { member, to_registry, .. } = &mut self.processes[at];
                if let Some(message) = to_registry.pop_front() {
                    self.registry.handle(at, MemberId(*member), message)?;
                }
            }
            _ if self.processes[at].is_frozen => {}
            _ if at >= TRAINERS => self.run_rank(at)?,
            _ => {
                let Process { step, to_registry, .. } = &mut self.processes[at];
                if *step < self.step {
                    *step += 1;
                    to_registry.push_back(Message::Publish(*step));
                }
            }
        }
        Ok(())
    }

    fn fetch_again(&mut self, generator: usize) {
        let is_disturbed = self.late.iter().any(|late| generator_of(late.0) == Some(generator));
        let driver = &mut self.drivers[generator];
        *driver = Driver {
            attempt: driver.attempt + 1,
            served: driver.served,
            is_disturbed,
            fetched: vec![],
        };
        for at in ranks_of(generator) {
            self.processes[at].replica.calls.push_back(Call::Fetch(driver.attempt));
        }
    }

    fn request(&mut self, generator: usize, must_work: bool) {
        let Some(version) = self.drivers[generator].served else { return };
        for at in ranks_of(generator) {
            let calls = &mut self.processes[at].replica.calls;
            if must_work || calls.len() < 4 {
                calls.push_back(Call::Request { version, must_work });
            }
        }
    }

    /// A rank's fetch has ended.
    fn handle_fetched(&mut self, generator: usize, attempt: u64, version: Option<VersionId>) {
        let driver = &mut self.drivers[generator];
        if attempt != driver.attempt {
            return;
        }
        driver.fetched.extend(version);
        if driver.fetched.len() == RANKS {
            let (version, must_work) = (driver.fetched[0], !driver.is_disturbed);
            self.tally.syncs += u64::from(driver.served.replace(version) != Some(version));
            self.request(generator, must_work);
        } else if version.is_some() {
            return;
        }
        self.fetch_again(generator);
    }
}
