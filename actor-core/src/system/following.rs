//! The restartable actors that this process has handles to, and the head's news of them.
//!
//! The ledger takes a guardian for the keeper of a handle. Its notes to one become a query: acquiring
//! opens it, the first reply settles that, and releasing ends it.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::ProcessId;
use stayput_gpu_objects::ledger::Note;
use stayput_scheduler::{Death, DeathCause, Life, Query, QueryId, Reply, ToHead};
use stayput_transports::link::Peer;

use super::{Command, System};
use crate::Error;
use crate::supervision::{Follower, handle_object};

struct Followed {
    follower: Arc<Follower>,
    query: QueryId,
    /// Whether the last reply was a refusal.
    was_refused: bool,
}

#[derive(Default)]
pub(super) struct Following {
    actors: FxHashMap<ProcessId, Followed>,
    pub guardians: FxHashMap<QueryId, ProcessId>,
}

impl Following {
    /// No more calls go to `process`, if it is an incarnation.
    pub fn close(&self, process: ProcessId) {
        self.actors.values().for_each(|followed| followed.follower.handle_closing(process));
    }
}

/// Fails what still waits for a restart when the lane ends.
impl Drop for Following {
    fn drop(&mut self) {
        self.actors.values().for_each(|followed| followed.follower.despair(Error::Shutdown, true));
    }
}

impl System {
    pub(super) fn tell_guardian(&mut self, guardian: &Peer, note: Note) {
        match note {
            Note::Acquire(_) => {
                let (follower, query) = (self.runtime.follower(guardian), self.ask_of(guardian.id));
                let followed = Followed { follower, query, was_refused: false };
                self.following.actors.insert(guardian.id, followed);
            }
            Note::Release(_) => drop(self.unfollow(guardian.id)),
            _ => {}
        }
    }

    fn ask_of(&mut self, guardian: ProcessId) -> QueryId {
        let query = QueryId(self.runtime.next_request());
        self.following.guardians.insert(query, guardian);
        self.head.send(ToHead::Ask(query, Box::new(Query::Follow(guardian))));
        query
    }

    fn end_follow(&mut self, query: QueryId) {
        self.following.guardians.remove(&query);
        self.head.send(ToHead::End(query));
    }

    pub(super) fn unfollow(&mut self, guardian: ProcessId) -> Option<Arc<Follower>> {
        let Followed { follower, query, .. } = self.following.actors.remove(&guardian)?;
        self.end_follow(query);
        Some(follower)
    }

    pub(super) fn follow_again(&mut self, guardian: ProcessId, refused: QueryId) {
        if self.following.guardians.contains_key(&refused) {
            let query = self.ask_of(guardian);
            self.following.actors.entry(guardian).and_modify(|followed| followed.query = query);
            self.end_follow(refused);
        }
    }

    pub(super) fn take_life(&mut self, guardian: ProcessId, reply: Result<Reply, String>) {
        let followed = self.following.actors.get_mut(&guardian).expect("its query is open");
        let (follower, query) = (followed.follower.clone(), followed.query);
        let was_refused = std::mem::replace(&mut followed.was_refused, reply.is_err());
        match reply {
            Ok(Reply::Life(Life::Serving { peer, fenced, .. })) => {
                fenced.into_iter().for_each(|predecessor| self.fence(predecessor));
                // Watched from now on, so that no call goes to it once its death is known.
                follower.handle_life(self.meet(&peer).is_ok().then_some(peer));
            }
            Ok(_) => follower.handle_life(None),
            // Unless the guardian's death follows, the head is away.
            Err(reason) => {
                if was_refused {
                    follower.despair(Error::Refused { reason }, false);
                }
                self.later(self.tick(), Command::FollowAgain(guardian, query));
                return;
            }
        }
        self.ledger.handle_note(guardian, Note::Acquired(handle_object(guardian)));
    }

    /// Takes nothing more from an incarnation that has a successor, and may still be running.
    fn fence(&mut self, predecessor: ProcessId) {
        if self.peers.death(predecessor).is_none() {
            let cause = DeathCause::NodeLost("(unnamed)".into());
            self.head.send(ToHead::Watch(predecessor));
            self.handle_death(predecessor, Death { is_reaped: false, ..cause.into() });
        }
    }
}
