//! The processes that this one has met, and what happens when one dies.
//!
//! Invariant: a process is watched from the moment anything here depends on it. So every wait ends.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::ProcessId;
use stayput_scheduler::{DeathCause, FromHead, ToHead};
use stayput_transports::link::Peer;
use tokio::sync::oneshot;

use super::System;
use crate::Error;
use crate::slot::Outcome;

/// How many deaths are remembered. The head is asked again about an older one.
const DEATHS_KEPT: usize = 1024;

pub(super) struct Peers {
    pub live: FxHashMap<ProcessId, Arc<Peer>>,
    pub starting: FxHashMap<ProcessId, oneshot::Sender<Result<Arc<Peer>, DeathCause>>>,
    dead: FxHashMap<ProcessId, DeathCause>,
    oldest_first: VecDeque<ProcessId>,
}

impl Peers {
    pub fn new(me: Arc<Peer>) -> Self {
        let live = [(me.id, me)].into_iter().collect();
        Self {
            live,
            starting: FxHashMap::default(),
            dead: FxHashMap::default(),
            oldest_first: VecDeque::new(),
        }
    }

    pub fn name(&self, process: ProcessId) -> String {
        self.live.get(&process).map_or_else(|| process.to_string(), |peer| peer.name.clone())
    }
}

pub(super) fn died(peer: &Peer, cause: DeathCause, may_have_run: bool) -> Error {
    Error::Died { actor: peer.name.clone(), cause, may_have_run }
}

impl System {
    /// Starts watching a process, unless it is known to be dead.
    pub(super) fn meet(&mut self, peer: &Arc<Peer>) -> Result<(), DeathCause> {
        if !self.peers.live.contains_key(&peer.id) {
            if let Some(cause) = self.peers.dead.get(&peer.id) {
                return Err(cause.clone());
            }
            self.peers.live.insert(peer.id, peer.clone());
            self.runtime.courier.meet(peer.id);
            self.head.send(ToHead::Watch(peer.id));
        }
        Ok(())
    }

    pub(super) fn handle_news(&mut self, news: FromHead) {
        match news {
            FromHead::Started(peer) => {
                if let Some(reply) = self.peers.starting.remove(&peer.id) {
                    let _ = reply.send(Ok(peer));
                }
            }
            FromHead::Died(process, death) => self.handle_death(process, death.cause),
            FromHead::Incarnate(_) | FromHead::Assemble(_) => {}
            FromHead::Reply(id, reply) => {
                drop(self.queries.remove(&id).map(|asker| asker.send(reply)))
            }
            FromHead::Retire => self.let_go(),
            // The session takes these.
            FromHead::Output(..) | FromHead::Killed | FromHead::Finished => {}
        }
    }

    pub(super) fn handle_death(&mut self, process: ProcessId, cause: DeathCause) {
        if self.peers.dead.contains_key(&process) {
            return;
        }
        self.peers.dead.insert(process, cause.clone());
        self.peers.oldest_first.push_back(process);
        if self.peers.oldest_first.len() > DEATHS_KEPT
            && let Some(oldest) = self.peers.oldest_first.pop_front()
        {
            self.peers.dead.remove(&oldest);
            self.ledger.forget_death(oldest);
        }

        self.peers.live.remove(&process);
        self.mesh.forget(process);
        self.waiters.retain(|&(_, waiter, _)| waiter != process);
        self.fetches.retain(|&(consumer, _), _| consumer != process);
        self.mapped_by.remove(&process);
        let in_good_order = cause == DeathCause::Stopped;
        self.runtime.courier.groups().handle_death(process, &cause.to_string(), in_good_order);
        self.runtime.courier.forget(process);
        self.ledger.handle_death(process);

        if let Some(reply) = self.peers.starting.remove(&process) {
            let _ = reply.send(Err(cause.clone()));
        }
        for (_, promise) in self.promises.extract_if(|_, promise| promise.keeper.id == process) {
            let error = died(&promise.keeper, cause.clone(), true);
            promise.keep(Outcome::failed(error));
        }
        for (_, (peer, reply)) in self.asked.extract_if(|_, (peer, _)| peer.id == process) {
            let _ = reply.send(Err(died(&peer, cause.clone(), true)));
        }
        self.runtime.journal.lock().forget(process);
        self.forget_spawner(process);
    }
}
