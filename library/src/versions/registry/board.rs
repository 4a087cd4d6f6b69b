//! All that the registry of a name knows, and its answer to each message. It does not wait.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::history::{History, Part};
use crate::agreement::{
    Asking, Cause, Commits, Latest, MemberId, Pick, Round, Rounds, Setback, Sources, Turn,
    VersionId,
};
use crate::reshard::Description;
use crate::versions::error::VersionError;
use crate::versions::protocol::{
    Joining, News, Offer, Packed, Published, Report, Role, Source, Token, Want,
};

struct Member {
    joining: Joining,
    /// A publisher's last.
    descriptions: Option<Arc<[Description]>>,
    /// A reader's last.
    report: Report,
    /// The last version that a reader was sent.
    sent: Option<VersionId>,
}

pub(super) struct Board {
    members: BTreeMap<MemberId, Member>,
    commits: Commits<Arc<Part>>,
    history: History,
    generators: BTreeMap<String, Rounds>,
    sources: Sources<Want>,
    /// How many publishers have gone.
    departures: u64,
}

/// A reader's answer, or else what it waits for.
pub(super) type Answer = Result<News, Wait>;

#[derive(Default)]
pub(super) struct Wait {
    /// Other ranks of its generator, each with the error for its silence.
    pub ranks: Vec<(Token, VersionError)>,
    /// Whether one of them is not fetching.
    pub is_for_idle: bool,
}

const DISPLACED: &str = "another has since opened the name with the same rank, or with another \
                         number of ranks; give each rank one place";

impl Board {
    pub fn new(origin: u64) -> Self {
        let (members, commits, generators, sources) = Default::default();
        Self { members, commits, history: History::new(origin), generators, sources, departures: 0 }
    }

    pub fn join(&mut self, id: MemberId, joining: Joining) {
        match &joining.role {
            Role::Publisher(Some(rank)) => self.commits.handle_join(id, *rank),
            Role::Replica { generator, rank } => {
                self.generators.entry(generator.clone()).or_default().handle_join(id, *rank);
            }
            Role::Publisher(None) | Role::Reader => {}
        }
        let last = &mut self.history.numbering.last;
        *last = joining.last_number.max(*last);
        let report = Report::default();
        self.members.insert(id, Member { joining, descriptions: None, report, sent: None });
    }

    pub fn leave(&mut self, id: MemberId) {
        if let Some(rounds) = self.rounds_of(id) {
            rounds.handle_leave(id);
        }
        self.generators.retain(|_, rounds| !rounds.is_empty());
        self.commits.handle_leave(id);
        self.sources.forget(id);
        let role = self.members.remove(&id).map(|member| member.joining.role);
        self.departures += u64::from(matches!(role, Some(Role::Publisher(_))));
        self.free_versions();
    }

    fn rounds_of(&mut self, id: MemberId) -> Option<&mut Rounds> {
        let Role::Replica { generator, .. } = &self.members.get(&id)?.joining.role else {
            return None;
        };
        self.generators.get_mut(generator)
    }

    fn free_versions(&mut self) {
        let under_way = Vec::from_iter(self.generators.values().filter_map(Rounds::under_way));
        let far = self.members.values().filter(|member| !member.report.is_near);
        let bases = Vec::from_iter(far.flat_map(|it| [it.report.holds, it.sent]).flatten());
        self.history.keep_only(&under_way, &bases);
    }

    /// `None` if the publisher, or what it takes to be known, is not.
    pub fn publish(&mut self, id: MemberId, offer: Offer) -> Option<Published> {
        let Offer { step, pieces, descriptions, serial, since, value } = offer;
        let member = self.members.get_mut(&id)?;
        if let Some(Packed(descriptions)) = descriptions {
            member.descriptions = Some(descriptions.into());
        }
        let (node, descriptions) = (member.joining.node.clone(), member.descriptions.clone()?);
        let part = Arc::new(Part { publisher: id, node, pieces, descriptions, serial, since });
        let parts = match step {
            None => vec![part],
            Some(_) if !self.commits.is_seated(id) => {
                return Some(Published::Refused(DISPLACED.into()));
            }
            Some(step) => match self.commits.handle_publish(id, step, part) {
                Some(parts) => parts,
                None => return Some(Published::Waiting),
            },
        };
        let added = self.history.add(step, parts, value);
        self.free_versions();
        Some(match added.map_err(VersionError::from) {
            Ok(version) => Published::Version(version),
            Err(VersionError::Mismatch { reason }) => Published::Refused(reason),
            Err(other) => Published::Refused(other.to_string()),
        })
    }

    fn latest(&self) -> Option<Latest> {
        let kept = self.history.latest()?;
        let is_whole = kept.parts.iter().all(|part| self.members.contains_key(&part.publisher));
        Some(Latest { version: kept.id, is_whole })
    }

    /// `begins` if a replica's fetch starts with this.
    pub fn report(&mut self, id: MemberId, report: Report, begins: bool) {
        let latest = self.latest();
        if let Some(rounds) = self.rounds_of(id) {
            rounds.handle_report(id, report.standing);
            if begins {
                rounds.handle_begin(id, latest);
            }
        }
        if let Some(member) = self.members.get_mut(&id) {
            member.report = report;
        }
        self.free_versions();
    }

    pub fn fail(&mut self, id: MemberId, round: Round, cause: String) {
        if let Some(rounds) = self.rounds_of(id) {
            rounds.handle_failure(id, round, cause);
        }
        self.free_versions();
    }

    fn send(&mut self, id: MemberId, version: VersionId, round: Option<Round>) -> Option<Answer> {
        let member = self.members.get_mut(&id)?;
        member.sent = Some(version);
        self.sources.forget(id);
        Some(Ok(News::Edition(self.history.edition(version, &member.report).into(), round)))
    }

    fn wait_for_version(&self, id: MemberId) -> Option<Answer> {
        let is_publisher = |member: &Member| matches!(member.joining.role, Role::Publisher(_));
        let is_news = self.departures > self.members.get(&id)?.report.departures
            && !self.members.values().any(is_publisher);
        Some(if is_news { Ok(News::Departures(self.departures)) } else { Err(Wait::default()) })
    }

    /// The latest version for a reader. With `after`, it waits for one other than that.
    pub fn news(&mut self, id: MemberId, after: Option<Option<VersionId>>) -> Option<Answer> {
        match (self.history.latest().map(|kept| kept.id), after) {
            (Some(latest), _) if after != Some(Some(latest)) => self.send(id, latest, None),
            (_, Some(_)) => self.wait_for_version(id),
            (_, None) => Some(Ok(News::Nothing)),
        }
    }

    /// What a replica does next.
    pub fn turn(&mut self, id: MemberId, is_patient: bool) -> Option<Answer> {
        let Role::Replica { generator, .. } = &self.members.get(&id)?.joining.role else {
            return None;
        };
        let other =
            |rank, cause| VersionError::OtherRank { generator: generator.clone(), rank, cause };
        let latest = self.latest();
        let turn = if is_patient { Rounds::turn } else { Rounds::impatient_turn };
        let failure = match turn(self.generators.get_mut(generator)?, id, latest) {
            Turn::Fetch(round) => return self.send(id, round.version, Some(round)),
            Turn::Agreed(version) => return Some(Ok(News::Agreed(version))),
            Turn::WaitForVersion => return self.wait_for_version(id),
            Turn::WaitForRanks(late) => {
                let token = |member| self.members[member].joining.token.clone();
                let ranks =
                    late.iter().map(|it| (token(&it.member), other(it.rank, "is silent".into())));
                let is_for_idle = late.iter().any(|late| late.is_idle);
                return Some(Err(Wait { ranks: ranks.collect(), is_for_idle }));
            }
            Turn::Setback(Setback { rank, cause }) => other(
                rank,
                match cause {
                    Cause::Gone => "has gone".into(),
                    Cause::Failed(cause) => format!("could not get the version ({cause})"),
                    Cause::Idle => "has not called fetch".into(),
                },
            ),
            Turn::Displaced => VersionError::Mismatch { reason: DISPLACED.into() },
        };
        Some(Ok(News::Failed(failure)))
    }

    /// `None` if the reader is to wait.
    pub fn source(
        &mut self,
        id: MemberId,
        want: Want,
        avoided: &[MemberId],
        is_patient: bool,
    ) -> Option<Source> {
        let Some(asker) = self.members.get(&id) else { return Some(Source::Publisher) };
        let those = |is_one: &dyn Fn(&Member) -> bool| {
            Vec::from_iter(self.members.iter().filter(|(_, it)| is_one(it)).map(|(id, _)| *id))
        };
        let wanted = (Some(want.version), Some(want.schedule));
        let asking = Asking {
            avoided: avoided.to_vec(),
            turn: want.batch,
            is_patient,
            // Buffers have no deltas.
            lenders: those(&|it| {
                want.base.is_none() && (it.report.holds, it.report.lends) == wanted
            }),
            on_its_node: those(&|it| it.joining.node == asker.joining.node),
            readers: self.members.values().filter(|it| it.sent == Some(want.version)).count(),
        };
        match self.sources.pick(want, id, &asking) {
            Pick::Publisher => Some(Source::Publisher),
            Pick::Relay(relay) => {
                Some(Source::Relay(relay, self.members[&relay].joining.token.clone()))
            }
            Pick::Wait => None,
        }
    }

    pub fn end_batch(&mut self, id: MemberId, want: Want, has_it: bool) {
        self.sources.handle_end(want, id, has_it && self.members.contains_key(&id));
    }
}
