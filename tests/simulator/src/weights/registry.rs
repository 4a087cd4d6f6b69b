//! The registry of the weights' name, around the product's state machines.

use std::collections::BTreeSet;

use stayput_library::agreement::{
    Commits, Latest, MemberId, Numbering, Rank, Round, Rounds, Sources, Standing, VersionId,
};

use super::{GENERATORS, RANKS, TRAINERS, generator_of};

/// A version, a rank of a generator, and a block.
pub type Want = (VersionId, usize, usize);

/// A trainer's block: its publisher, its rank and its step.
pub type Part = (MemberId, usize, u64);

pub enum Message {
    Join,
    Leave,
    Publish(u64),
    Report { standing: Standing, begins: bool },
    Fail(Round),
    EndBatch(Want, bool),
}

pub struct Registry {
    numbering: Numbering,
    commits: Commits<Part>,
    members: BTreeSet<MemberId>,
    pub versions: Vec<(VersionId, Vec<Part>)>,
    pub rounds: [Rounds; GENERATORS],
    pub sources: Sources<Want>,
}

impl Default for Registry {
    fn default() -> Self {
        let (commits, members, versions, rounds, sources) = Default::default();
        Self {
            numbering: Numbering { origin: 0, last: 0 },
            commits,
            members,
            versions,
            rounds,
            sources,
        }
    }
}

impl Registry {
    pub fn latest(&self) -> Option<Latest> {
        let (version, parts) = self.versions.last()?;
        Some(Latest {
            version: *version,
            is_whole: parts.iter().all(|it| self.members.contains(&it.0)),
        })
    }

    /// `at` is the sender's position among the processes.
    pub fn handle(&mut self, at: usize, member: MemberId, message: Message) -> Result<(), String> {
        let (latest, rounds) = (self.latest(), generator_of(at).map(|it| &mut self.rounds[it]));
        match (message, rounds) {
            (Message::Join, rounds) => {
                self.members.insert(member);
                match rounds {
                    Some(rounds) => rounds
                        .handle_join(member, Rank { rank: (at - TRAINERS) % RANKS, ranks: RANKS }),
                    None => self.commits.handle_join(member, Rank { rank: at, ranks: TRAINERS }),
                }
            }
            (Message::Leave, rounds) => {
                self.members.remove(&member);
                self.commits.handle_leave(member);
                self.sources.forget(member);
                rounds.into_iter().for_each(|rounds| rounds.handle_leave(member));
            }
            (Message::Publish(step), _) if self.commits.is_seated(member) => {
                let Some(parts) = self.commits.handle_publish(member, step, (member, at, step))
                else {
                    return Ok(());
                };
                if !parts.iter().map(|it| (it.1, it.2)).eq((0..TRAINERS).map(|rank| (rank, step))) {
                    return Err(format!("promise 1: step {step} is made of {parts:?}"));
                }
                self.versions.push((self.numbering.next(Some(step)), parts));
            }
            (Message::Report { standing, begins }, Some(rounds)) => {
                rounds.handle_report(member, standing);
                if begins {
                    rounds.handle_begin(member, latest);
                }
            }
            (Message::Fail(round), Some(rounds)) => {
                rounds.handle_failure(member, round, String::new())
            }
            (Message::EndBatch(want, has_it), _) => self.sources.handle_end(want, member, has_it),
            _ => {}
        }
        Ok(())
    }
}
