//! How the ranks of one generator come to have the same version.
//!
//! In a *round* every rank stages one version. Once all have, it is *agreed*, and they are told.
//!
//! Invariants:
//! 1. A version is agreed only while every rank's present holder has it staged, or has applied it.
//! 2. A rank is sent to fetch, and so to drop what it has staged, only if that is not agreed and never
//!    will be. So whoever hears of an agreement can have every rank apply it, with no further word.
//! 3. An agreement lasts until the next, or until a rank changes hands.
//! 4. When a round fails or a rank goes, each of the others hears so once.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::seats::Seats;
use super::{MemberId, Rank, VersionId};

/// One attempt of a generator to get a version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Round {
    number: u64,
    /// What it is for.
    pub version: VersionId,
}

/// What a rank has.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Standing {
    /// What it has applied.
    pub serving: Option<VersionId>,
    /// What it could apply with no network.
    pub staged: Option<Round>,
}

/// The name's latest version.
#[derive(Clone, Copy)]
pub struct Latest {
    /// Which it is.
    pub version: VersionId,
    /// False once one of its publishers has gone.
    pub is_whole: bool,
}

/// What has become of another rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setback {
    /// Which it is.
    pub rank: usize,
    /// What has happened.
    pub cause: Cause,
}

/// Why a rank does not have a version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It has died, or been dropped.
    Gone,
    /// Its fetch has failed.
    Failed(String),
    /// It has not asked for it.
    Idle,
}

/// A rank that has yet to stage a round's version.
#[derive(Debug, PartialEq, Eq)]
pub struct Late {
    /// Which it is.
    pub rank: usize,
    /// Who has it.
    pub member: MemberId,
    /// Whether it has been in other rounds, and has not come to this one.
    pub is_idle: bool,
}

/// What a rank that wants a version does next.
#[derive(Debug, PartialEq, Eq)]
pub enum Turn {
    /// It stages this, and reports.
    Fetch(Round),
    /// Its fetch ends with this.
    Agreed(VersionId),
    /// Its fetch fails.
    Setback(Setback),
    /// Its fetch fails, since another has its rank.
    Displaced,
    /// It waits for these to stage the round's version, and for any rank that nobody has.
    WaitForRanks(Vec<Late>),
    /// It has the latest.
    WaitForVersion,
}

#[derive(Default)]
struct Member {
    standing: Standing,
    unheard: Option<Setback>,
    /// The last round that it was sent to.
    entered: Option<Round>,
}

/// One generator.
#[derive(Default)]
pub struct Rounds {
    seats: Seats,
    members: BTreeMap<MemberId, Member>,
    rounds: u64,
    open: Option<Round>,
    agreed: Option<Round>,
    /// The version of the last round that failed.
    failed: Option<VersionId>,
}

impl Rounds {
    /// Whether all that joined have left.
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// The version that a round is under way for.
    pub fn under_way(&self) -> Option<VersionId> {
        self.open.map(|round| round.version)
    }

    /// It takes the rank from whoever has it.
    pub fn handle_join(&mut self, member: MemberId, rank: Rank) {
        self.seats.join(member, rank);
        self.members.insert(member, Member::default());
        self.agreed = None;
    }

    /// It has died, or been dropped.
    pub fn handle_leave(&mut self, member: MemberId) {
        if let Some(rank) = self.seats.rank_of(member) {
            self.agreed = None;
            self.end_round(Setback { rank, cause: Cause::Gone });
        }
        let holders = self.seats.holders().to_vec();
        self.seats.leave(member);
        self.members.remove(&member);
        if holders != self.seats.holders() {
            self.agreed = None;
        }
    }

    fn end_round(&mut self, setback: Setback) {
        self.open = None;
        self.members.values_mut().for_each(|member| member.unheard = Some(setback.clone()));
    }

    /// A rank has staged a version, applied one, or dropped one.
    pub fn handle_report(&mut self, member: MemberId, standing: Standing) {
        let Some(reporter) = self.members.get_mut(&member) else { return };
        reporter.standing = standing;
        let is_ready = |holder: &Option<MemberId>| {
            holder.is_some_and(|holder| self.members[&holder].standing.staged == self.open)
        };
        if self.open.is_some() && self.seats.holders().iter().all(is_ready) {
            self.agreed = self.open.take();
        }
    }

    /// A rank begins to want a version. A round for one that is no longer the latest makes way, which
    /// cannot happen again once all ranks have begun.
    pub fn handle_begin(&mut self, member: MemberId, latest: Option<Latest>) {
        self.open.take_if(|round| latest.is_some_and(|latest| latest.version != round.version));
        // That a rank has gone is no news once it is back.
        let is_full = self.seats.holders().iter().all(Option::is_some);
        if let Some(member) = self.members.get_mut(&member) {
            member.unheard.take_if(|setback| setback.cause == Cause::Gone && is_full);
        }
    }

    /// A rank could not stage a round's version.
    pub fn handle_failure(&mut self, member: MemberId, round: Round, cause: String) {
        if let Some(rank) = self.seats.rank_of(member).filter(|_| self.open == Some(round)) {
            self.failed = Some(round.version);
            self.end_round(Setback { rank, cause: Cause::Failed(cause) });
        }
        self.members.get_mut(&member).map(|member| member.unheard.take());
    }

    /// What a rank does next. If it is to wait, ask again after any event.
    pub fn turn(&mut self, member: MemberId, latest: Option<Latest>) -> Turn {
        if self.seats.rank_of(member).is_none() {
            return Turn::Displaced;
        }
        let Member { standing, unheard, entered } =
            self.members.get_mut(&member).expect("it has a seat");
        if let Some(agreed) = self.agreed.filter(|agreed| standing.staged == Some(*agreed)) {
            return Turn::Agreed(agreed.version);
        }
        if let Some(setback) = unheard.take() {
            return Turn::Setback(setback);
        }
        let is_worth_it = |latest: &Latest| {
            standing.serving != Some(latest.version)
                && (latest.is_whole || self.failed != Some(latest.version))
        };
        if let (None, Some(Latest { version, .. })) = (self.open, latest.filter(is_worth_it)) {
            self.rounds += 1;
            self.open = Some(Round { number: self.rounds, version });
        }
        let Some(round) = self.open else { return Turn::WaitForVersion };
        if standing.staged != Some(round) {
            *entered = Some(round);
            return Turn::Fetch(round);
        }
        let late = |(rank, holder): (usize, &Option<MemberId>)| {
            let Member { standing, entered, .. } = &self.members[&(*holder)?];
            let is_idle = entered.is_some() && *entered != self.open;
            (standing.staged != self.open).then_some(Late { rank, member: (*holder)?, is_idle })
        };
        Turn::WaitForRanks(self.seats.holders().iter().enumerate().filter_map(late).collect())
    }

    /// The same for a rank that has waited too long for an idle one, whose fetch may have ended just
    /// before the round began. If that one has the last agreement still to apply, both now give it.
    pub fn impatient_turn(&mut self, member: MemberId, latest: Option<Latest>) -> Turn {
        let turn = self.turn(member, latest);
        let Turn::WaitForRanks(late) = &turn else { return turn };
        let Some(&Late { rank, member, .. }) = late.iter().find(|late| late.is_idle) else {
            return turn;
        };
        match self.agreed.filter(|agreed| self.members[&member].standing.staged == Some(*agreed)) {
            Some(agreed) => Turn::Agreed(agreed.version),
            None => Turn::Setback(Setback { rank, cause: Cause::Idle }),
        }
    }
}
