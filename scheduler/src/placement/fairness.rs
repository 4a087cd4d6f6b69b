//! Keeps a stream of small claims from starving a large one, without ever causing a deadlock.
//!
//! Whether a running claim will end cannot be known: it may be an actor, or wait for the very
//! claim that is kept out. So room is kept only where younger claims alone are in the way, and
//! only for a number of ticks. Claims that outlast one attempt count as permanent, and each
//! further attempt is twice as long, so tasks of any length are outwaited in the end.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::placer::{Placer, Supply};
use super::queue::{Ask, Serial};
use super::room::Need;

/// Room that is kept in one pool for the claim with this serial.
struct Keep {
    serial: Serial,
    ask: Arc<Ask>,
    pool: Supply,
    ticks_left: u64,
}

#[derive(Clone, Copy, Default)]
struct Attempts {
    timed_out: u32,
    last_ended: Serial,
}

#[derive(Default)]
pub(super) struct Fairness {
    keep: Option<Keep>,
    attempts: FxHashMap<Serial, Attempts>,
}

impl Fairness {
    /// The pool that a request must stay out of.
    pub fn barred(&self, serial: Serial, need: &Need) -> Option<Supply> {
        let keep = self.keep.as_ref()?;
        (serial > keep.serial && need.competes_with(&keep.ask.need)).then_some(keep.pool)
    }

    /// A request waits no more. Gives the pool that was kept for it.
    pub fn forget(&mut self, serial: Serial) -> Option<Supply> {
        self.attempts.remove(&serial);
        self.keep.take_if(|keep| keep.serial == serial).map(|keep| keep.pool)
    }
}

impl Placer {
    /// Call this about once a second. Without it no room is ever kept for a large claim.
    pub fn handle_tick(&mut self) {
        let Some(keep) = &mut self.fairness.keep else {
            self.fairness.keep = self.find_starved();
            return;
        };
        keep.ticks_left -= 1;
        if keep.ticks_left == 0 {
            self.fairness.attempts.entry(keep.serial).or_default().timed_out += 1;
            let pool = keep.pool;
            self.stop_keeping(pool);
            self.serve();
        }
    }

    pub(super) fn stop_keeping(&mut self, pool: Supply) {
        if let Some(keep) = self.fairness.keep.take_if(|keep| keep.pool == pool) {
            self.fairness.attempts.entry(keep.serial).or_default().last_ended = self.next_serial();
            self.freed.insert(pool);
        }
    }

    /// Examines the first of one line. The lines take turns.
    fn find_starved(&mut self) -> Option<Keep> {
        let now = self.next_serial();
        let (serial, ask) = self.queue.take_turn(now)?;
        let attempts = self.fairness.attempts.get(&serial).copied().unwrap_or_default();
        let pool = self.able_pools(&ask).find(|pool| {
            let Some((node, free)) = self.look_at(*pool) else { return false };
            let mut room = free.clone();
            for claim in node.tenants.claims.iter().map(|id| &self.claims[id]) {
                let Some(allotment) = &claim.allotment else { continue };
                let overtook = claim.serial > serial && allotment.since > attempts.last_ended;
                if overtook && allotment.pool == *pool && !allotment.is_blocked {
                    room.give_back(&claim.ask.need, &allotment.devices);
                }
            }
            room.fits(&ask.need)
        })?;
        let ticks_left = 2_u64.saturating_pow(attempts.timed_out);
        Some(Keep { serial, ask, pool, ticks_left })
    }
}
