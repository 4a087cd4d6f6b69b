//! One rank of a generator: its fetches, block by block, and its requests.

use std::collections::VecDeque;

use stayput_library::agreement::{Asking, MemberId, Pick, Round, Standing, Turn, VersionId};

use super::registry::Message;
use super::{Blocks, RANKS, TRAINERS, World, generator_of};

pub enum Call {
    /// With the driver's attempt.
    Fetch(u64),
    Request {
        version: VersionId,
        must_work: bool,
    },
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    /// It has reported, and the registry has not answered.
    Asking,
    /// The answer is on its way.
    Told(Turn),
    Fetching {
        round: Round,
        source: Option<Pick>,
        avoided: Vec<MemberId>,
    },
}

#[derive(Default)]
pub struct Replica {
    pub calls: VecDeque<Call>,
    pub blocks: Blocks,
    /// The attempts of the fetches that have been called, which take turns.
    fetches: VecDeque<u64>,
    phase: Phase,
    serving: Option<VersionId>,
    staged: Option<(Round, Blocks)>,
    /// What its last fetch has brought so far.
    shelf: (Option<VersionId>, Vec<u64>),
}

impl World {
    fn report(&mut self, at: usize, begins: bool) {
        let process = &mut self.processes[at];
        let Replica { serving, staged, .. } = process.replica;
        let standing = Standing { serving, staged: staged.map(|staged| staged.0) };
        process.to_registry.push_back(Message::Report { standing, begins });
    }

    pub(super) fn run_rank(&mut self, at: usize) -> Result<(), String> {
        let replica = &mut self.processes[at].replica;
        match replica.calls.pop_front_if(|_| self.rng.bool()) {
            Some(Call::Fetch(attempt)) => replica.fetches.push_back(attempt),
            Some(Call::Request { version, must_work }) => {
                return self.answer(at, version, must_work);
            }
            None => self.processes[at].replica.phase = self.advance(at),
        }
        Ok(())
    }

    fn answer(&mut self, at: usize, version: VersionId, must_work: bool) -> Result<(), String> {
        let replica = &mut self.processes[at].replica;
        if let Some((_, blocks)) = replica.staged.take_if(|staged| staged.0.version == version) {
            (replica.blocks, replica.serving) = (blocks, Some(version));
            self.report(at, false);
        }
        let Replica { serving, blocks, .. } = self.processes[at].replica;
        let is_disturbed = generator_of(at).is_some_and(|it| self.drivers[it].is_disturbed);
        if serving == Some(version) {
            self.tally.answered += 1;
            if blocks != [version.step; TRAINERS] {
                return Err(format!("promise 2: {version} is answered from {blocks:?}"));
            }
        } else if must_work && !is_disturbed {
            return Err(format!("promise 3: a rank cannot apply {version}"));
        } else {
            self.tally.refused += 1;
        }
        Ok(())
    }

    fn end_fetch(&mut self, at: usize, version: Option<VersionId>) -> Phase {
        let attempt = self.processes[at].replica.fetches.pop_front().expect("one is under way");
        self.handle_fetched(generator_of(at).expect("it is a rank"), attempt, version);
        Phase::Idle
    }

    fn ask(&mut self, at: usize, begins: bool) -> Phase {
        self.report(at, begins);
        Phase::Asking
    }

    fn advance(&mut self, at: usize) -> Phase {
        let process = &mut self.processes[at];
        let (member, is_heard) = (MemberId(process.member), process.to_registry.is_empty());
        let replica = &mut process.replica;
        match std::mem::take(&mut replica.phase) {
            Phase::Idle if replica.fetches.is_empty() => Phase::Idle,
            Phase::Idle => self.ask(at, true),
            Phase::Asking if is_heard => {
                let latest = self.registry.latest();
                let rounds = &mut self.registry.rounds[generator_of(at).expect("it is a rank")];
                let is_patient = self.rng.u8(..200) > 0;
                match if is_patient {
                    rounds.turn(member, latest)
                } else {
                    rounds.impatient_turn(member, latest)
                } {
                    Turn::WaitForRanks(_) | Turn::WaitForVersion => Phase::Asking,
                    turn => {
                        if matches!(turn, Turn::Fetch(_)) {
                            self.registry.sources.forget(member);
                        }
                        Phase::Told(turn)
                    }
                }
            }
            Phase::Told(Turn::Agreed(version)) => self.end_fetch(at, Some(version)),
            Phase::Told(Turn::Fetch(round)) => match replica.staged.take() {
                Some((old, blocks)) if old.version == round.version => {
                    replica.staged = Some((round, blocks));
                    self.ask(at, false)
                }
                _ => {
                    replica.shelf = (Some(round.version), Vec::new());
                    Phase::Fetching { round, source: None, avoided: Vec::new() }
                }
            },
            Phase::Told(_) => self.end_fetch(at, None),
            Phase::Fetching { round, source, avoided } if is_heard => {
                self.fetch_block(at, round, source, avoided)
            }
            waiting => waiting,
        }
    }

    /// A frozen process does not answer, and is given up after a while.
    fn reach(&mut self, member: MemberId) -> Option<Option<usize>> {
        let at = self.processes.iter().position(|process| process.member == member.0);
        let is_frozen = at.is_some_and(|at| self.processes[at].is_frozen);
        (!is_frozen || self.rng.u8(..20) == 0).then_some(at.filter(|_| !is_frozen))
    }

    fn fetch_block(
        &mut self,
        at: usize,
        round: Round,
        source: Option<Pick>,
        mut avoided: Vec<MemberId>,
    ) -> Phase {
        let block = self.processes[at].replica.shelf.1.len();
        let (member, want) =
            (MemberId(self.processes[at].member), (round.version, (at - TRAINERS) % RANKS, block));
        let part = self.registry.versions[round.version.number as usize - 1].1[block];
        let from = match source {
            Some(Pick::Publisher) => part.0,
            Some(Pick::Relay(relay)) => relay,
            Some(Pick::Wait) | None => {
                let is_patient = self.rng.u8(..30) > 0;
                let asking = Asking { avoided: avoided.clone(), is_patient, ..Asking::default() };
                let source = Some(self.registry.sources.pick(want, member, &asking));
                return Phase::Fetching { round, source, avoided };
            }
        };
        let Some(reached) = self.reach(from) else {
            return Phase::Fetching { round, source, avoided };
        };
        let step = reached.and_then(|other| match &self.processes[other].replica.shelf {
            _ if other < TRAINERS => Some(part.2),
            (version, blocks) => {
                blocks.get(block).copied().filter(|_| *version == Some(round.version))
            }
        });
        let process = &mut self.processes[at];
        process.to_registry.push_back(Message::EndBatch(want, step.is_some()));
        self.tally.relayed += u64::from(step.is_some() && from != part.0);
        match step {
            Some(step) => process.replica.shelf.1.push(step),
            None if from == part.0 => {
                process.to_registry.push_back(Message::Fail(round));
                return self.end_fetch(at, None);
            }
            None => avoided.push(from),
        }
        match Blocks::try_from(&process.replica.shelf.1[..]) {
            Ok(blocks) => {
                process.replica.staged = Some((round, blocks));
                self.ask(at, false)
            }
            Err(_) => Phase::Fetching { round, source: None, avoided },
        }
    }
}
