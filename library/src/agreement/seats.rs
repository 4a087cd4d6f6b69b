//! Who has each rank of a group.
//!
//! The last to join has its rank, and says how many there are. An earlier claim counts again when a
//! later one leaves, since the joining of a process that has died can arrive after its successor's.

use serde::{Deserialize, Serialize};

use super::MemberId;

/// A place in a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rank {
    /// It is less than `ranks`.
    pub rank: usize,
    /// The size of the group.
    pub ranks: usize,
}

#[derive(Default)]
pub(super) struct Seats {
    claims: Vec<(MemberId, Rank)>,
    holders: Vec<Option<MemberId>>,
}

impl Seats {
    pub fn join(&mut self, member: MemberId, rank: Rank) {
        self.claims.push((member, rank));
        self.settle();
    }

    pub fn leave(&mut self, member: MemberId) {
        self.claims.retain(|claim| claim.0 != member);
        self.settle();
    }

    fn settle(&mut self) {
        let ranks = self.claims.last().map_or(0, |claim| claim.1.ranks);
        self.holders = vec![None; ranks];
        for (member, Rank { rank, .. }) in self.claims.iter().filter(|it| it.1.ranks == ranks) {
            if let Some(holder) = self.holders.get_mut(*rank) {
                *holder = Some(*member);
            }
        }
    }

    /// By rank.
    pub fn holders(&self) -> &[Option<MemberId>] {
        &self.holders
    }

    /// `None` if another has taken its place.
    pub fn rank_of(&self, member: MemberId) -> Option<usize> {
        self.holders.iter().position(|holder| *holder == Some(member))
    }
}
