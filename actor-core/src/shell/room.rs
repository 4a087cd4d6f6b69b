//! Back-pressure: how many unfinished calls this process has on each lane of one actor.
//!
//! The caller does the counting, so a full mailbox is known at once and costs the actor nothing.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use tokio::sync::Notify;

use super::slot::Slot;
use crate::proto::spec::ActorSpec;

pub struct Room {
    limit: usize,
    taken: Vec<AtomicUsize>,
    freed: Notify,
    /// For each method, whether its last result had to be fetched.
    stores: Vec<AtomicBool>,
}

impl Room {
    pub fn new(spec: &ActorSpec, limit: usize) -> Self {
        Self {
            limit,
            taken: spec.lanes.iter().map(|_| AtomicUsize::new(0)).collect(),
            stores: spec.methods.iter().map(|_| AtomicBool::new(false)).collect(),
            freed: Notify::new(),
        }
    }

    pub fn taken(&self) -> usize {
        self.taken.iter().map(|lane| lane.load(Ordering::Relaxed)).sum()
    }

    /// Waits until `lane` has a free permit. Cancel safe.
    pub async fn until_free(&self, lane: usize) {
        loop {
            let mut freed = pin!(self.freed.notified());
            freed.as_mut().enable();
            if self.taken[lane].load(Ordering::SeqCst) < self.limit {
                return;
            }
            freed.await;
        }
    }
}

/// One unfinished call. It also holds the actor, so that its room outlives every handle.
pub struct Permit {
    actor: Arc<Slot>,
    lane: usize,
    method: usize,
    /// Whether the method's last result had to be fetched, so that this one probably will.
    pub expects_stored: bool,
}

impl Permit {
    pub fn take(actor: &Arc<Slot>, room: &Room, lane: usize, method: usize) -> Option<Self> {
        let one_more = |taken| (taken < room.limit).then_some(taken + 1);
        room.taken[lane].fetch_update(Ordering::SeqCst, Ordering::SeqCst, one_more).ok()?;
        let expects_stored = room.stores[method].load(Ordering::Relaxed);
        Some(Self { actor: actor.clone(), lane, method, expects_stored })
    }

    /// Leaves, noting whether the result had to be fetched.
    pub fn leave(self, stored: bool) {
        self.room().stores[self.method].store(stored, Ordering::Relaxed);
    }

    fn room(&self) -> &Room {
        self.actor.room.get().expect("a permit is taken from the actor's room")
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let room = self.room();
        if room.taken[self.lane].fetch_sub(1, Ordering::SeqCst) == room.limit {
            room.freed.notify_waiters();
        }
    }
}
