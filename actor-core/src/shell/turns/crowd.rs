//! Whether the cores are too crowded to poll.
//!
//! A thread that polls yields its core on every round. If that goes to a thread which computes, it
//! is lost for a whole time slice, where a sleeping thread would have been woken at once. So after
//! such a yield the thread *abstains* from polling, for longer each time that the crowd has stayed.

use std::time::{Duration, Instant};

/// A yield that takes this long has gone to a thread that computes.
const CROWDED_YIELD: Duration = Duration::from_millis(1);
/// A thread abstains for up to this many times as long as it has lost.
const FACTOR_LIMIT: u32 = 64;
const ABSTAIN_LIMIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Crowd {
    abstains_until: Option<Instant>,
    factor: u32,
}

impl Crowd {
    /// Lets other threads run, and gives the time then. `None` if this one is to sleep instead.
    pub fn yield_core(&mut self, now: Instant) -> Option<Instant> {
        self.may_poll(now).then(std::thread::yield_now)?;
        let later = Instant::now();
        if later - now >= CROWDED_YIELD {
            self.handle_loss(later, later - now);
            return None;
        }
        Some(later)
    }

    fn may_poll(&self, now: Instant) -> bool {
        self.abstains_until.is_none_or(|until| now >= until)
    }

    /// A crowded yield has just ended.
    fn handle_loss(&mut self, now: Instant, lost: Duration) {
        let has_stayed = self.abstains_until.is_some_and(|until| now < until + lost * 4);
        self.factor = if has_stayed { (self.factor * 4).min(FACTOR_LIMIT) } else { 1 };
        self.abstains_until = Some(now + (lost * self.factor).min(ABSTAIN_LIMIT));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICE: Duration = Duration::from_millis(5);

    #[test]
    fn a_crowd_that_stays_costs_little_and_one_that_has_gone_is_forgotten() {
        let (mut crowd, start, mut lost) = (Crowd::default(), Instant::now(), Duration::ZERO);
        let mut now = start;
        while now - start < Duration::from_secs(10) {
            now += SLICE;
            if crowd.may_poll(now - SLICE) {
                crowd.handle_loss(now, SLICE);
                lost += SLICE;
            }
        }
        assert!(lost < (now - start) / 50, "{lost:?}");

        now += Duration::from_secs(3);
        assert!(crowd.may_poll(now));
        crowd.handle_loss(now, SLICE);
        assert!(!crowd.may_poll(now) && crowd.may_poll(now + SLICE));
    }
}
