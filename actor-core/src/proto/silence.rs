//! Tells a silent peer from a slow one.
//!
//! A system lane acknowledges whatever it gets, however busy its actors are. So a peer that is waited
//! for is probed, and one that does not acknowledge cannot be reached.
//!
//! Invariant: an outage shorter than the detection time gives no peer up. A longer one does, but only
//! after the head would have said that the peer's node is lost.

use rustc_hash::FxHashMap;
use stayput_gpu_objects::ProcessId;
use stayput_transports::link::{Liveness, SILENT_TICKS, TICKS_PER_DETECTION};

/// A silence of more ticks is too long.
pub const PEER_SILENT_TICKS: u32 = SILENT_TICKS + 3;
/// By this tick, an outage that is shorter than the detection time is over.
const REDIAL_TICKS: u32 = TICKS_PER_DETECTION + 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Probe,
    Redial,
    GiveUp,
}

/// For each peer that is waited for, what the link had heard of it when its silence began.
#[derive(Default)]
pub struct Silences(FxHashMap<ProcessId, (u64, Liveness)>);

impl Silences {
    /// The peers that have been given up, until they are heard again.
    pub fn given_up(&self) -> impl Iterator<Item = ProcessId> {
        self.0.keys().copied().filter(|&peer| self.has_given_up(peer))
    }

    pub fn has_given_up(&self, peer: ProcessId) -> bool {
        self.0.get(&peer).is_some_and(|(_, liveness)| liveness.has_lasted(PEER_SILENT_TICKS))
    }

    pub fn is_idle(&self) -> bool {
        self.0.is_empty()
    }

    /// Forgets the peers that are not waited for.
    pub fn retain(&mut self, is_wanted: impl Fn(ProcessId) -> bool) {
        self.0.retain(|&peer, _| is_wanted(peer));
    }

    /// `heard` rises with every acknowledgement. True if that ends a silence that was too long.
    pub fn handle_heard(&mut self, peer: ProcessId, heard: u64) -> bool {
        let was_given_up = self.has_given_up(peer);
        let is_news = self.0.get(&peer).is_some_and(|(before, _)| *before != heard);
        is_news && self.0.remove(&peer).is_some() && was_given_up
    }

    /// A tick has passed, and the peer is waited for or given up.
    pub fn handle_tick(&mut self, peer: ProcessId, heard: u64) -> Option<Verdict> {
        let Some((_, liveness)) = self.0.get_mut(&peer) else {
            // A first handshake may wait behind hundreds of others.
            let grace_ticks = if heard == 0 { PEER_SILENT_TICKS + 1 } else { 0 };
            self.0.insert(peer, (heard, Liveness::with_grace(grace_ticks)));
            return None;
        };
        let was_given_up = liveness.has_lasted(PEER_SILENT_TICKS);
        match liveness.handle_tick() {
            _ if liveness.has_lasted(PEER_SILENT_TICKS) && !was_given_up => Some(Verdict::GiveUp),
            ticks if ticks % REDIAL_TICKS == 0 && (heard > 0 || was_given_up) => {
                Some(Verdict::Redial)
            }
            // A fresh packet draws an answer sooner than QUIC's retransmissions do.
            ticks => (!was_given_up && ticks % 2 == 0).then_some(Verdict::Probe),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tick at which a peer that answers each probe, outside the outage, is given up.
    fn verdict(outage: std::ops::Range<u32>) -> Option<u32> {
        let (peer, mut silences, mut heard) = (ProcessId::from_bits(1), Silences::default(), 1);
        (0..200).find(|tick| {
            silences.handle_heard(peer, heard);
            let verdict = silences.handle_tick(peer, heard);
            heard += u64::from(verdict.is_some() && !outage.contains(tick));
            verdict == Some(Verdict::GiveUp)
        })
    }

    #[test]
    fn only_an_outage_longer_than_the_detection_time_is_given_up_on_and_soon_after() {
        for start in 1..40 {
            assert_eq!(verdict(start..start + TICKS_PER_DETECTION), None);
            let at = verdict(start..200).unwrap() - start;
            assert!((TICKS_PER_DETECTION..=TICKS_PER_DETECTION * 14 / 10).contains(&at), "{at}");
        }
    }
}
