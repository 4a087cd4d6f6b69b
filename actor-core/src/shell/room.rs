//! Back-pressure: how many unfinished calls this process has on each lane of one actor.
//!
//! The caller does the counting, so a full mailbox is known at once and costs the actor nothing. An actor's
//! own handle and its traits' know different lanes, so each has a room.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use tokio::sync::Notify;

use super::slot::Slot;
use crate::proto::spec::ActorSpec;

/// The rooms of one actor, as a list that only grows.
#[derive(Default)]
pub struct Rooms(OnceLock<Box<(Room, Rooms)>>);

impl Rooms {
    pub fn of(&self, spec: &'static ActorSpec, limit: usize) -> &Room {
        let (room, rest) =
            &**self.0.get_or_init(|| Box::new((Room::new(spec, limit), Self::default())));
        if std::ptr::eq(room.spec, spec) { room } else { rest.of(spec, limit) }
    }

    pub fn taken(&self) -> usize {
        self.0.get().map_or(0, |rooms| rooms.0.taken() + rooms.1.taken())
    }
}

pub struct Room {
    spec: &'static ActorSpec,
    limit: usize,
    taken: Vec<AtomicUsize>,
    freed: Notify,
    /// For each method, whether its last result had to be fetched.
    stores: Vec<AtomicBool>,
}

impl Room {
    fn new(spec: &'static ActorSpec, limit: usize) -> Self {
        Self {
            spec,
            limit,
            taken: spec.lanes.iter().map(|_| AtomicUsize::new(0)).collect(),
            stores: spec.methods.iter().map(|_| AtomicBool::new(false)).collect(),
            freed: Notify::new(),
        }
    }

    fn taken(&self) -> usize {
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
    spec: &'static ActorSpec,
    method: u32,
    /// Whether the method's last result had to be fetched, so that this one probably will.
    pub expects_stored: bool,
}

impl Permit {
    pub fn take(actor: &Arc<Slot>, room: &Room, method: usize) -> Option<Self> {
        let (spec, lane) = (room.spec, room.spec.methods[method].lane);
        let one_more = |taken| (taken < room.limit).then_some(taken + 1);
        room.taken[lane].fetch_update(Ordering::SeqCst, Ordering::SeqCst, one_more).ok()?;
        let expects_stored = room.stores[method].load(Ordering::Relaxed);
        Some(Self { actor: actor.clone(), spec, method: method as u32, expects_stored })
    }

    /// Leaves, noting whether the result had to be fetched.
    pub fn leave(self, stored: bool) {
        self.room().stores[self.method as usize].store(stored, Ordering::Relaxed);
    }

    fn room(&self) -> &Room {
        // It has been made, so it needs no limit.
        self.actor.rooms.of(self.spec, 0)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let room = self.room();
        if room.taken[self.spec.methods[self.method as usize].lane].fetch_sub(1, Ordering::SeqCst)
            == room.limit
        {
            super::turns::note_wake();
            room.freed.notify_waiters();
        }
    }
}
