//! The processes that this one has met: which live, which are dead, and which are silent.
//!
//! Invariants:
//! 1. A process is watched from the moment that anything here depends on it. So every wait ends.
//! 2. A death is final. Nothing is sent to a dead process or taken from it, though it may still run.
//! 3. A silence ends only the waits. The link keeps what was sent and delivers it if the peer comes
//!    back, so the ledger stays whole and no call runs twice.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use stayput_gpu_objects::ProcessId;
use stayput_scheduler::{Death, is_supervisor};
use stayput_transports::link::Peer;

use super::silence::{Silences, Verdict};
use crate::Error;

/// How many deaths of reaped processes are remembered. The head is asked again about an older one.
const DEATHS_KEPT: usize = 1024;

pub enum Action {
    /// Send something that draws an acknowledgement.
    Probe(Arc<Peer>),
    Redial(ProcessId),
    /// Fail what waits for the peer.
    GiveUp(Arc<Peer>),
    /// A peer that was given up has been heard again.
    Forgive(ProcessId),
    /// The record of an old death has been dropped.
    Forget(ProcessId),
}

pub enum Met {
    /// Have the head report its death.
    New,
    Known,
    Dead,
}

pub struct Peers {
    me: Arc<Peer>,
    live: FxHashMap<ProcessId, Arc<Peer>>,
    dead: FxHashMap<ProcessId, Death>,
    oldest_first: VecDeque<ProcessId>,
    silences: Silences,
    actions: VecDeque<Action>,
}

impl Peers {
    pub fn new(me: Arc<Peer>) -> Self {
        let live = [(me.id, me.clone())].into_iter().collect();
        let (dead, oldest_first, silences, actions) = Default::default();
        Self { me, live, dead, oldest_first, silences, actions }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn live(&self, process: ProcessId) -> Option<&Arc<Peer>> {
        self.live.get(&process)
    }

    /// One that lives, and can be sent messages.
    pub fn listening(&self, process: ProcessId) -> Option<Arc<Peer>> {
        self.live(process).filter(|peer| !is_supervisor(peer)).cloned()
    }

    pub fn all_live(&self) -> impl Iterator<Item = &Arc<Peer>> {
        self.live.values()
    }

    pub fn name(&self, process: ProcessId) -> String {
        self.live(process).map_or_else(|| process.to_string(), |peer| peer.name.clone())
    }

    pub fn death(&self, process: ProcessId) -> Option<&Death> {
        self.dead.get(&process)
    }

    /// The error of what waits for a dead peer.
    pub fn died(&self, peer: &Peer, may_have_run: bool) -> Error {
        let Death { cause, stderr, .. } = self.dead[&peer.id].clone();
        Error::Died { actor: peer.name.clone(), cause, may_have_run, object: None, stderr }
    }

    /// The error of what waits for a peer that has been given up.
    pub fn unreachable(
        &self,
        peer: &Peer,
        was_ever_heard: bool,
        detection: Duration,
        may_have_run: bool,
    ) -> Error {
        let cause = match was_ever_heard || peer.address.ip().is_loopback() {
            true => format!("it has been silent for over {detection:?}"),
            false => format!(
                "it does not answer at UDP {}; open its node's `ports` to UDP, or correct that \
                 node's `advertise`",
                peer.address
            ),
        };
        let (actor, from) = (peer.name.clone(), self.me.name.clone());
        Error::Unreachable { actor, from, cause, may_have_run }
    }

    pub fn has_given_up(&self, process: ProcessId) -> bool {
        self.silences.has_given_up(process)
    }

    /// Whether no silence is being timed.
    pub fn is_idle(&self) -> bool {
        self.silences.is_idle()
    }

    /// Something here is about to depend on `peer`.
    #[inline]
    pub fn handle_meeting(&mut self, peer: &Arc<Peer>) -> Met {
        if self.live.contains_key(&peer.id) {
            Met::Known
        } else if self.dead.contains_key(&peer.id) {
            Met::Dead
        } else {
            self.live.insert(peer.id, peer.clone());
            Met::New
        }
    }

    /// False if the death was known, or is this process's own: one that has been given up is killed
    /// by its agent, and needs its ledger until then.
    pub fn handle_death(&mut self, process: ProcessId, death: Death) -> bool {
        if process == self.me.id {
            return false;
        }
        let was_reaped = self.dead.get(&process).map(|earlier| earlier.is_reaped);
        if death.is_reaped && was_reaped != Some(true) {
            self.oldest_first.push_back(process);
        }
        let is_reaped = death.is_reaped;
        self.dead.entry(process).or_insert(death).is_reaped |= is_reaped;
        self.live.remove(&process);
        if self.oldest_first.len() > DEATHS_KEPT
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.dead.remove(&oldest);
            self.actions.push_back(Action::Forget(oldest));
        }
        was_reaped.is_none()
    }

    /// `heard` is how many acknowledgements have come from `process`.
    pub fn handle_heard(&mut self, process: ProcessId, heard: u64) {
        if self.silences.handle_heard(process, heard) {
            self.actions.push_back(Action::Forgive(process));
        }
    }

    pub fn handle_tick(
        &mut self,
        awaited: impl Iterator<Item = ProcessId>,
        heard: impl Fn(ProcessId) -> u64,
    ) {
        let mut awaited: FxHashSet<_> = awaited.chain(self.silences.given_up()).collect();
        awaited.retain(|process| *process != self.me.id && self.live.contains_key(process));
        self.silences.retain(|process| awaited.contains(&process));
        for process in awaited {
            let (peer, heard) = (self.live[&process].clone(), heard(process));
            self.handle_heard(process, heard);
            self.actions.extend(self.silences.handle_tick(process, heard).map(|it| match it {
                Verdict::Probe => Action::Probe(peer),
                Verdict::Redial => Action::Redial(process),
                Verdict::GiveUp => Action::GiveUp(peer),
            }));
        }
    }
}
