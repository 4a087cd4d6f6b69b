//! The processes that this one has met, and what happens when one dies.
//!
//! Invariants:
//! 1. A process is watched from the moment anything here depends on it. So every wait ends.
//! 2. Nothing is taken from a process that is known to be dead, though it may still be running.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_scheduler::{Death, DeathCause, FromHead, ToHead, is_guardian};
use stayput_transports::link::Peer;
use tokio::sync::oneshot;

use super::System;
use crate::Error;
use crate::slot::Outcome;

/// How many deaths of reaped processes are remembered. The head is asked again about an older one.
const DEATHS_KEPT: usize = 1024;

pub(super) struct Peers {
    pub live: FxHashMap<ProcessId, Arc<Peer>>,
    pub starting: FxHashMap<ProcessId, oneshot::Sender<Result<Arc<Peer>, DeathCause>>>,
    dead: FxHashMap<ProcessId, Death>,
    oldest_first: VecDeque<ProcessId>,
}

impl Peers {
    pub fn new(me: Arc<Peer>) -> Self {
        let live = [(me.id, me)].into_iter().collect();
        let (starting, dead, oldest_first) = Default::default();
        Self { live, starting, dead, oldest_first }
    }

    pub fn name(&self, process: ProcessId) -> String {
        self.live.get(&process).map_or_else(|| process.to_string(), |peer| peer.name.clone())
    }

    pub fn death(&self, process: ProcessId) -> Option<&Death> {
        self.dead.get(&process)
    }
}

pub(super) fn died(peer: &Peer, Death { cause, stderr, .. }: Death, may_have_run: bool) -> Error {
    Error::Died { actor: peer.name.clone(), cause, may_have_run, object: None, stderr }
}

impl System {
    /// Starts watching a process, unless it is known to be dead.
    pub(super) fn meet(&mut self, peer: &Arc<Peer>) -> Result<(), Death> {
        if !self.peers.live.contains_key(&peer.id) {
            if let Some(death) = self.peers.dead.get(&peer.id) {
                if is_guardian(peer) {
                    self.runtime.follower(peer).despair(died(peer, death.clone(), false), true);
                }
                return Err(death.clone());
            }
            self.peers.live.insert(peer.id, peer.clone());
            self.runtime.courier.meet(peer.id);
            self.head.send(ToHead::Watch(peer.id));
        }
        Ok(())
    }

    /// The holders of an object of this process's that can be sent messages.
    pub(super) fn holders_here(&self, object: ObjectId) -> Vec<Arc<Peer>> {
        let holders = self.ledger.holders(object).iter().filter_map(|id| self.peers.live.get(id));
        holders.filter(|holder| !is_guardian(holder)).cloned().collect()
    }

    pub(super) fn handle_news(&mut self, news: FromHead) {
        match news {
            FromHead::Started(peer) => {
                if let Some(reply) = self.peers.starting.remove(&peer.id) {
                    let _ = reply.send(Ok(peer));
                }
            }
            FromHead::Died(process, death) => self.handle_death(process, death),
            FromHead::Reply(id, reply) => match self.following.guardians.get(&id) {
                Some(&guardian) => self.take_life(guardian, reply),
                None => drop(self.queries.remove(&id).map(|asker| asker.send(reply))),
            },
            FromHead::Incarnate(incarnation) => self.incarnate(*incarnation),
            FromHead::Assemble(members) => self.assemble(members),
            FromHead::Retire if self.incarnate.is_some() => self.stop_if_quiet(None, 0),
            FromHead::Retire => self.let_go(),
            FromHead::JobEnded => self.note_job_ended(),
            FromHead::RunHooks => self.run_hooks(),
            // The session takes these.
            FromHead::Output(..) | FromHead::Killed | FromHead::Finished | FromHead::CutShort => {}
        }
    }

    pub(super) fn handle_death(&mut self, process: ProcessId, death: Death) {
        // A process that has been given up is killed by its agent, and needs its ledger until then.
        if process == self.runtime.me.id {
            return;
        }
        let earlier = self.peers.dead.get(&process).map(|earlier| earlier.is_reaped);
        if death.is_reaped && earlier != Some(true) {
            self.note_reaped(process);
        }
        if earlier.is_some() {
            self.peers.dead.entry(process).and_modify(|known| known.is_reaped |= death.is_reaped);
            return;
        }
        self.peers.dead.insert(process, death.clone());
        let viewed = self.viewed_by(process);
        self.keep_for_reader(process, &viewed);

        let peer = self.peers.live.remove(&process);
        self.mesh.forget(process);
        self.following.close(process);
        self.waiters.retain(|&(_, waiter, _)| waiter != process);
        self.fetches.retain(|&(consumer, _), _| consumer != process);
        self.mapped_by.remove(&process);
        let in_good_order = death.cause == DeathCause::Stopped;
        self.runtime.courier.groups().handle_death(
            process,
            &death.cause.to_string(),
            in_good_order,
        );
        self.runtime.courier.forget(process);
        self.ledger.handle_death(process);
        match peer.filter(|peer| is_guardian(peer)) {
            Some(guardian) => {
                self.unfollow(process);
                self.runtime
                    .follower(&guardian)
                    .despair(died(&guardian, death.clone(), false), true);
            }
            None if in_good_order => {}
            None => self.salvage_all(process),
        }

        if let Some(reply) = self.peers.starting.remove(&process) {
            let _ = reply.send(Err(death.cause.clone()));
        }
        for (_, promise) in self.promises.extract_if(|_, promise| promise.keeper.id == process) {
            let error = died(&promise.keeper, death.clone(), true);
            promise.keep(Outcome::Unheard(Box::new(error)));
        }
        for waits in [&mut self.asked, &mut self.mourning] {
            for (_, (peer, reply)) in waits.extract_if(|_, (peer, _)| peer.id == process) {
                let _ = reply.send(Err(died(&peer, death.clone(), true)));
            }
        }
        self.runtime.journal.lock().forget(process);
        self.actors.mourners.forget(process);
        self.forget_spawner(process);
    }

    fn note_reaped(&mut self, process: ProcessId) {
        self.peers.oldest_first.push_back(process);
        if self.peers.oldest_first.len() > DEATHS_KEPT
            && let Some(oldest) = self.peers.oldest_first.pop_front()
        {
            self.peers.dead.remove(&oldest);
            self.ledger.forget_death(oldest);
        }
    }
}
