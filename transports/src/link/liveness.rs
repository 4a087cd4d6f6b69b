//! Tells a silent peer from a live one by counting ticks.
//!
//! The shell starts each tick's wait when it has handled the last, on the thread that reads the
//! peer. So a pause or a starvation of this end counts as one tick, however long it was, and no
//! setting of any clock counts at all.

/// The head and its members also send a heartbeat at every tick.
pub const TICKS_PER_DETECTION: u32 = 20;
/// A longer silence is too long. An outage may begin a tick after the last heartbeat, and after its
/// end the other machine must be found on the network again, and a connection be made.
pub const SILENT_TICKS: u32 = TICKS_PER_DETECTION + 4;

/// How long one peer has been silent: the head, a member of its cluster, or another process.
#[derive(Clone, Copy, Default)]
pub struct Liveness {
    silent_ticks: u32,
    /// More time, until the peer is first heard.
    grace_ticks: u32,
}

impl Liveness {
    /// One that has yet to be heard.
    pub fn with_grace(grace_ticks: u32) -> Self {
        Self { silent_ticks: 0, grace_ticks }
    }

    /// Its silence is over.
    pub fn handle_heard(&mut self) {
        *self = Self::default();
    }

    /// It gives the number of silent ticks.
    pub fn handle_tick(&mut self) -> u32 {
        self.silent_ticks = self.silent_ticks.saturating_add(1);
        self.silent_ticks
    }

    /// Whether that many whole ticks have passed in silence.
    pub fn has_lasted(self, ticks: u32) -> bool {
        self.silent_ticks > ticks.saturating_add(self.grace_ticks)
    }

    /// Whether that is too long.
    pub fn is_silent(self) -> bool {
        self.has_lasted(SILENT_TICKS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticks_until_silent(mut liveness: Liveness) -> u32 {
        let is_silent = |_: &u32| {
            liveness.handle_tick();
            liveness.is_silent()
        };
        (1..1000).find(is_silent).unwrap()
    }

    #[test]
    fn a_silence_outlasts_the_detection_time_and_the_grace_ends_with_the_first_word() {
        let mut returning = Liveness::with_grace(30);
        assert_eq!(ticks_until_silent(returning), 55);
        (0..53).for_each(|_| _ = returning.handle_tick());
        returning.handle_heard();
        assert_eq!(ticks_until_silent(returning), 25);
    }
}
