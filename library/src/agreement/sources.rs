//! Which reader gets each batch from whom, so that the publishers send it once.
//!
//! The first to want a batch gets it from its publisher, and the rest from a reader that has it. Each
//! passes it on once, so they form a chain and every link carries it once. A crowd forms a tree.
//!
//! Invariants:
//! 1. A reader waits only while another is fetching the same batch.
//! 2. The publisher is asked again only if no reader that has the batch will do, or a wait has
//!    lasted too long.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::MemberId;

/// For every so many readers, each passes a batch on once more.
const CHAIN_LIMIT: usize = 16;

#[derive(Default)]
struct Swarm {
    have: Vec<MemberId>,
    fetching: Vec<MemberId>,
    /// A reader is here once for each time that it was given as the source.
    picked: Vec<MemberId>,
}

/// The fetches of one name. `W` is a batch as some readers want it.
pub struct Sources<W>(FxHashMap<W, Swarm>);

impl<W> Default for Sources<W> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

/// A reader that wants a batch, and what is known of the others.
#[derive(Default)]
pub struct Asking {
    /// Those that have failed it.
    pub avoided: Vec<MemberId>,
    /// False once it has waited too long.
    pub is_patient: bool,
    /// Those that have the batch in their buffers.
    pub lenders: Vec<MemberId>,
    /// Those that it can get it from with no network.
    pub on_its_node: Vec<MemberId>,
    /// How many readers want the version.
    pub readers: usize,
    /// Spreads the batches over the readers that have them.
    pub turn: usize,
}

/// Where a reader gets a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pick {
    /// From its publisher.
    Publisher,
    /// From this reader.
    Relay(MemberId),
    /// It asks again once another's fetch of the batch has ended.
    Wait,
}

impl<W: Eq + Hash> Sources<W> {
    /// Unless the reader is to wait, it is counted on until [`handle_end`](Self::handle_end).
    pub fn pick(&mut self, want: W, member: MemberId, asking: &Asking) -> Pick {
        let Swarm { have, fetching, picked } = self.0.entry(want).or_default();
        let will_do = |other: &&MemberId| **other != member && !asking.avoided.contains(other);
        let mut relays =
            Vec::from_iter(have.iter().chain(&asking.lenders).filter(will_do).copied());
        let turn = asking.turn % relays.len().max(1);
        relays.rotate_left(turn);
        let load = |relay: &MemberId| match asking.on_its_node.contains(relay) {
            true => 0,
            false => picked.iter().filter(|picked| *picked == relay).count(),
        };
        let best = relays.into_iter().min_by_key(|it| (load(it), !asking.on_its_node.contains(it)));
        let is_free = best.is_some_and(|best| load(&best) <= asking.readers / CHAIN_LIMIT);
        if !is_free && asking.is_patient && fetching.iter().any(|other| will_do(&other)) {
            return Pick::Wait;
        }
        fetching.push(member);
        picked.extend(best.filter(|best| !asking.on_its_node.contains(best)));
        best.map_or(Pick::Publisher, Pick::Relay)
    }

    /// A reader's fetch from the source that it was given has ended.
    pub fn handle_end(&mut self, want: W, member: MemberId, has_it: bool) {
        let Some(swarm) = self.0.get_mut(&want) else { return };
        swarm.fetching.retain(|&other| other != member);
        swarm.have.extend(has_it.then_some(member));
    }

    /// A reader has left, or has let go of its batches for those of another version.
    pub fn forget(&mut self, member: MemberId) {
        self.0.retain(|_, Swarm { have, fetching, .. }| {
            have.retain(|&other| other != member);
            fetching.retain(|&other| other != member);
            !(have.is_empty() && fetching.is_empty())
        });
    }
}
