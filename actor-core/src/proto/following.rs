//! The restartable actors that this process has handles to, and the head's news of them.
//!
//! The ledger takes a supervisor for the keeper of a handle. Its notes to one become a query: acquiring
//! opens it, the first reply settles that, and releasing ends it.
//!
//! Invariants:
//! 1. While an actor is followed, the head has a query for it. One that it has refused is ended only
//!    after its replacement has been asked.
//! 2. One refusal may be the news of the supervisor's death. Only a second in a row fails what waits.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::ProcessId;
use stayput_scheduler::{Life, Query, QueryId, Refusal, Reply, ToHead};
use stayput_transports::link::Peer;

use crate::Error;

pub enum Action<F> {
    Tell(ToHead),
    /// Take nothing more from an incarnation that has a successor, and may still be running.
    Fence(ProcessId),
    /// This incarnation serves, if any. The head has this process's hold.
    Life {
        supervisor: ProcessId,
        follower: F,
        serving: Option<Arc<Peer>>,
    },
    /// No incarnation will come, for this reason, until another build replaces the actor.
    Stuck(F, String),
    /// Fail what waits for an incarnation, until there is news of one.
    Refused(F, Error),
    /// After a tick, replace this query.
    AskLater(QueryId),
}

struct Followed<F> {
    follower: F,
    query: QueryId,
    was_refused: bool,
}

/// With `F` what sends this process's calls to one actor.
pub struct Following<F> {
    actors: FxHashMap<ProcessId, Followed<F>>,
    supervisors: FxHashMap<QueryId, ProcessId>,
    actions: VecDeque<Action<F>>,
}

impl<F> Default for Following<F> {
    fn default() -> Self {
        let (actors, supervisors, actions) = Default::default();
        Self { actors, supervisors, actions }
    }
}

impl<F: Clone> Following<F> {
    pub fn poll_action(&mut self) -> Option<Action<F>> {
        self.actions.pop_front()
    }

    pub fn followers(&self) -> impl Iterator<Item = &F> {
        self.actors.values().map(|followed| &followed.follower)
    }

    pub fn get(&self, supervisor: ProcessId) -> Option<&F> {
        self.actors.get(&supervisor).map(|followed| &followed.follower)
    }

    pub fn has_asked(&self, query: QueryId) -> bool {
        self.supervisors.contains_key(&query)
    }

    /// `query` is an id that has not been used.
    pub fn handle_acquire(&mut self, supervisor: ProcessId, follower: F, query: QueryId) {
        self.actors.insert(supervisor, Followed { follower, query, was_refused: false });
        self.ask(supervisor, query);
    }

    /// The last handle here has gone, or the supervisor is dead.
    pub fn handle_release(&mut self, supervisor: ProcessId) {
        self.actors.remove(&supervisor).into_iter().for_each(|followed| self.end(followed.query));
    }

    pub fn handle_retry(&mut self, refused: QueryId, query: QueryId) {
        if let Some(&supervisor) = self.supervisors.get(&refused) {
            self.ask(supervisor, query);
            self.actors.entry(supervisor).and_modify(|followed| followed.query = query);
            self.end(refused);
        }
    }

    /// The query is one that this [has asked](Self::has_asked).
    pub fn handle_reply(&mut self, query: QueryId, reply: Result<Reply, Refusal>) {
        let supervisor = self.supervisors[&query];
        let followed = self.actors.get_mut(&supervisor).expect("its query is open");
        let follower = followed.follower.clone();
        let was_refused = std::mem::replace(&mut followed.was_refused, reply.is_err());
        let stuck = match &reply {
            Ok(Reply::Life(Life::Stuck(why))) => Some(Action::Stuck(follower.clone(), why.clone())),
            _ => None,
        };
        let serving = match reply {
            Ok(Reply::Life(Life::Serving { peer, fenced, .. })) => {
                self.actions.extend(fenced.into_iter().map(Action::Fence));
                Some(peer)
            }
            Ok(_) => None,
            Err(reason) => {
                let refusal = Action::Refused(follower, Error::Refused { reason: reason.into() });
                self.actions.extend(was_refused.then_some(refusal));
                return self.actions.push_back(Action::AskLater(query));
            }
        };
        self.actions.push_back(Action::Life { supervisor, follower, serving });
        self.actions.extend(stuck);
    }

    fn ask(&mut self, supervisor: ProcessId, query: QueryId) {
        self.supervisors.insert(query, supervisor);
        self.actions.push_back(Action::Tell(ToHead::Ask(query, Query::Follow(supervisor).into())));
    }

    fn end(&mut self, query: QueryId) {
        self.supervisors.remove(&query);
        self.actions.push_back(Action::Tell(ToHead::End(query)));
    }
}
