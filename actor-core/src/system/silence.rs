//! Ends the waits on a peer that lives, as far as the head knows, and cannot be reached.
//!
//! Only the waits end. The link keeps what was sent and delivers it if the peer comes back, so the
//! ledger stays whole and no call runs twice. The clock runs only while something is waited for.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_transports::link::{Peer, Urgency};
use tokio::task::JoinHandle;

use super::hearing::{Action, Hearing, SILENT_TICKS, TICKS_PER_DETECTION};
use super::{Command, System};
use crate::Error;
use crate::protocol::Message;
use crate::slot::Outcome;

#[derive(Default)]
pub(super) struct Silences {
    hearing: Hearing,
    /// For how many ticks each object has been waited for ahead of its call.
    unborn: FxHashMap<ObjectId, u32>,
    is_ticking: bool,
}

impl System {
    pub(super) fn tick(&self) -> Duration {
        self.runtime.detection() / TICKS_PER_DETECTION
    }

    pub(super) fn later(&self, delay: Duration, command: Command) -> JoinHandle<()> {
        let runtime = self.runtime.clone();
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            runtime.submit(command);
        })
    }

    pub(super) fn keep_ticking(&mut self) {
        if self.silences.is_ticking {
            return;
        }
        let is_idle = self.promises.is_empty()
            && self.asked.is_empty()
            && self.waiters.is_empty()
            && self.splits.is_empty()
            && self.silences.hearing.is_idle();
        if !is_idle {
            self.silences.is_ticking = true;
            self.later(self.tick(), Command::Tick);
        }
    }

    pub(super) fn handle_tick(&mut self) {
        self.silences.is_ticking = false;
        let promised = self.promises.values().map(|promise| promise.keeper.id);
        let asked = self.asked.values().map(|(peer, _)| peer.id);
        let mut awaited: FxHashSet<_> =
            promised.chain(asked).chain(self.silences.hearing.given_up()).collect();
        awaited.retain(|peer| *peer != self.runtime.me.id && self.peers.live.contains_key(peer));
        self.silences.hearing.retain(|peer| awaited.contains(&peer));
        for process in awaited {
            let (peer, heard) = (self.peers.live[&process].clone(), self.listen(process));
            match self.silences.hearing.handle_tick(process, heard) {
                Some(Action::Probe) => self.send(&peer, Message::Probe, Urgency::Now),
                Some(Action::Redial) => self.mesh.redial(process),
                Some(Action::GiveUp) => self.give_up_on(&peer),
                None => {}
            }
        }
        self.tick_unborn();
    }

    fn listen(&mut self, process: ProcessId) -> u64 {
        let heard = self.mesh.heard(process);
        if self.silences.hearing.handle_heard(process, heard) {
            self.runtime.courier.forgive(process);
        }
        heard
    }

    /// Fails if `peer` has been given up, and not heard since.
    pub(super) fn check_heard(&mut self, peer: &Peer, may_have_run: bool) -> Result<(), Error> {
        if self.silences.hearing.has_given_up(peer.id) {
            self.listen(peer.id);
            if self.silences.hearing.has_given_up(peer.id) {
                return Err(self.unreachable(peer, may_have_run));
            }
        }
        Ok(())
    }

    fn unreachable(&self, peer: &Peer, may_have_run: bool) -> Error {
        let cause = match self.mesh.heard(peer.id) {
            0 if !peer.address.ip().is_loopback() => format!(
                "it does not answer at UDP {}; open its node's `ports` to UDP, or correct that \
                 node's `advertise`",
                peer.address
            ),
            _ => format!("it has been silent for over {:?}", self.runtime.detection()),
        };
        let (actor, from) = (peer.name.clone(), self.runtime.me.name.clone());
        Error::Unreachable { actor, from, cause, may_have_run }
    }

    fn give_up_on(&mut self, peer: &Arc<Peer>) {
        let error = self.unreachable(peer, true);
        for (_, promise) in self.promises.extract_if(|_, promise| promise.keeper.id == peer.id) {
            promise.keep(Outcome::Unheard(Box::new(error.clone())));
        }
        for (_, (_, reply)) in self.asked.extract_if(|_, (asked, _)| asked.id == peer.id) {
            let _ = reply.send(Err(error.clone()));
        }
    }

    /// A ref can get here by way of a third process while its call cannot.
    fn tick_unborn(&mut self) {
        let awaited = self.waiters.iter().map(|waiter| waiter.0).chain(self.splits.keys().copied());
        let older =
            |object| (object, self.silences.unborn.get(&object).map_or(0, |ticks| ticks + 1));
        let mut unborn: FxHashMap<_, _> =
            awaited.filter(|&object| self.ledger.awaits_birth(object)).map(older).collect();
        for (object, _) in unborn.extract_if(|_, ticks| *ticks >= 2 * SILENT_TICKS) {
            let error = self.lost(object, "its call has not arrived; its caller cannot reach it");
            self.wake_all(object, &Err(error));
        }
        self.silences.unborn = unborn;
    }
}
