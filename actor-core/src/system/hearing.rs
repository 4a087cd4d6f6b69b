//! Tells a silent peer from a slow one, with no I/O and no clock.
//!
//! A system lane acknowledges whatever it gets, however busy its actors are. So a peer that is waited
//! for is probed, and one that does not acknowledge cannot be reached.
//!
//! Time is counted in ticks, ten to the detection time. A process that is itself frozen gets no ticks,
//! and so blames nobody when it wakes.

use rustc_hash::FxHashMap;
use stayput_gpu_objects::ProcessId;

pub(super) const TICKS_PER_DETECTION: u32 = 10;
/// An outage may begin a tick after the last frame, and the link needs a moment after its end. By
/// then the head has also said if the peer's node is lost.
pub(super) const SILENT_TICKS: u32 = TICKS_PER_DETECTION + 4;
/// By this tick, an outage that is shorter than the detection time is over.
const REDIAL_TICKS: u32 = TICKS_PER_DETECTION + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Probe,
    Redial,
    /// Fail what waits for the peer.
    GiveUp,
}

struct Silence {
    heard: u64,
    ticks: u32,
}

impl Silence {
    /// A first handshake may wait behind hundreds of others.
    fn is_too_long(&self) -> bool {
        self.ticks >= SILENT_TICKS * if self.heard == 0 { 2 } else { 1 }
    }
}

#[derive(Default)]
pub(super) struct Hearing(FxHashMap<ProcessId, Silence>);

impl Hearing {
    /// The peers that have been given up, until they are heard again.
    pub fn given_up(&self) -> impl Iterator<Item = ProcessId> {
        self.0.iter().filter(|(_, silence)| silence.is_too_long()).map(|(&peer, _)| peer)
    }

    pub fn has_given_up(&self, peer: ProcessId) -> bool {
        self.0.get(&peer).is_some_and(Silence::is_too_long)
    }

    pub fn is_idle(&self) -> bool {
        self.0.is_empty()
    }

    /// Forgets the peers that are not waited for.
    pub fn retain(&mut self, is_wanted: impl Fn(ProcessId) -> bool) {
        self.0.retain(|&peer, _| is_wanted(peer));
    }

    /// `heard` rises with every acknowledgement from the peer. True if that ends a silence that was too long.
    pub fn handle_heard(&mut self, peer: ProcessId, heard: u64) -> bool {
        let Some(silence) = self.0.get_mut(&peer).filter(|silence| silence.heard != heard) else {
            return false;
        };
        let was_too_long = silence.is_too_long();
        self.0.remove(&peer);
        was_too_long
    }

    /// A tick has passed, and the peer is waited for or given up.
    pub fn handle_tick(&mut self, peer: ProcessId, heard: u64) -> Option<Action> {
        let Some(silence) = self.0.get_mut(&peer) else {
            self.0.insert(peer, Silence { heard, ticks: 0 });
            return None;
        };
        let was_too_long = silence.is_too_long();
        silence.ticks = silence.ticks.saturating_add(1);
        match silence.ticks {
            _ if silence.is_too_long() && !was_too_long => Some(Action::GiveUp),
            ticks if ticks % REDIAL_TICKS == 0 && (heard > 0 || was_too_long) => {
                Some(Action::Redial)
            }
            // A fresh packet draws an answer sooner than QUIC's retransmissions do.
            _ => (!was_too_long).then_some(Action::Probe),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tick at which a peer that answers each probe, outside the outage, is given up.
    fn verdict(outage: std::ops::Range<u32>) -> Option<u32> {
        let (peer, mut hearing, mut heard) = (ProcessId::from_bits(1), Hearing::default(), 1);
        (0..100).find(|tick| {
            hearing.handle_heard(peer, heard);
            let action = hearing.handle_tick(peer, heard);
            heard += u64::from(action.is_some() && !outage.contains(tick));
            action == Some(Action::GiveUp)
        })
    }

    #[test]
    fn only_an_outage_longer_than_the_detection_time_is_given_up_on_and_soon_after() {
        for start in 1..20 {
            assert_eq!(verdict(start..start + TICKS_PER_DETECTION), None);
            let at = verdict(start..100).unwrap() - start;
            assert!((TICKS_PER_DETECTION..=SILENT_TICKS).contains(&at), "{at}");
        }
    }
}
