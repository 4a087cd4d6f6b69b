//! How the ranks of a trainer agree that a version exists, how those of a generator agree that they
//! all have it, and who gets it from whom.
//!
//! These are state machines with no I/O and no clock. The registry of a name drives them, and so does
//! the simulator.

mod commits;
mod rounds;
mod seats;
mod sources;

use std::fmt;

pub use commits::Commits;
pub use rounds::{Cause, Late, Latest, Round, Rounds, Setback, Standing, Turn};
pub use seats::Rank;
use serde::{Deserialize, Serialize};
pub use sources::{Asking, Pick, Sources};

/// One publisher or reader, from when it joins a registry until it leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MemberId(pub u64);

/// Names one version. It is plain data, so a request can say which version is to answer it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VersionId {
    /// It counts a name's versions from 1.
    pub number: u64,
    /// The step that the trainers gave, or else the number.
    pub step: u64,
    /// The registry that made it. Another may have given the same number to other weights.
    pub(crate) origin: u64,
}

/// Makes the ids of one registry's versions.
pub struct Numbering {
    /// Differs from every other registry's.
    pub origin: u64,
    /// The highest number so far.
    pub last: u64,
}

impl Numbering {
    /// The id of a new version.
    pub fn next(&mut self, step: Option<u64>) -> VersionId {
        self.last += 1;
        VersionId { number: self.last, step: step.unwrap_or(self.last), origin: self.origin }
    }
}

impl fmt::Display for VersionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "version {} (step {})", self.number, self.step)
    }
}
