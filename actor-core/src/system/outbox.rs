//! A ref does not leave this process before its keeper can do without this process.
//!
//! The keeper needs the call that makes the object, and the ledger's introduction of the receiver. If
//! this process's death lost either, others would have a ref to nothing. So a message with such a ref
//! is held back until those are where they will be read: in the keeper's ring, which they mostly are
//! already, or acknowledged. A keeper that is given up is not waited for.
//!
//! An argument that is to be resolved does not wait, since no user code gets its ref. The ref to the
//! result of the call that takes it waits instead.
//!
//! Invariant: a message that is held back is overtaken only by replies and probes, which have no
//! order. So a wait is only for earlier messages of this process's, and none is circular.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use futures::future::join_all;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::ledger::Note;
use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_transports::link::{Peer, Urgency};
use tokio::sync::oneshot;

use super::{Ask, Command, System};
use crate::protocol::{Message, RefTable, WireArgument};
use crate::request::{Ping, RequestId};

/// A result's list of keepers is pruned when it is longer than this.
const KEEPERS_UNCHECKED: usize = 8;

struct Held {
    to: Arc<Peer>,
    message: Message,
    /// The number of its wait, unless that is over.
    wait: Option<u64>,
}

#[derive(Default)]
pub(super) struct Outbox {
    /// For a result, the keepers that its call's arguments have not waited for, however indirectly.
    inputs: FxHashMap<ObjectId, Vec<Arc<Peer>>>,
    replies: FxHashMap<u64, Held>,
    queues: FxHashMap<ProcessId, VecDeque<Held>>,
}

impl Outbox {
    pub fn holds_nothing_back(&self) -> bool {
        self.replies.is_empty() && self.queues.is_empty()
    }

    /// This process has let go of an object.
    pub fn forget(&mut self, object: ObjectId) {
        if !self.inputs.is_empty() {
            self.inputs.remove(&object);
        }
    }
}

fn has_no_order(message: &Message) -> bool {
    matches!(
        message,
        Message::Finished { .. }
            | Message::Reply(..)
            | Message::Probe
            | Message::Introduce(_)
            | Message::Ledger(Note::Acquired(_) | Note::Repay(_))
    )
}

impl System {
    /// Sends a message to another process, now or when it may leave.
    pub(super) fn post(&mut self, to: &Arc<Peer>, message: Message, urgency: Urgency) {
        let wait = self.awaited_by(&message).and_then(|keepers| self.await_delivery(to, keepers));
        let queues = &mut self.outbox.queues;
        let is_behind = !queues.is_empty() && queues.contains_key(&to.id);
        match (wait, has_no_order(&message)) {
            (None, is_free) if is_free || !is_behind => self.mesh.send(to, &message, urgency),
            (Some(number), true) => {
                self.outbox.replies.insert(number, Held { to: to.clone(), message, wait });
            }
            _ => queues.entry(to.id).or_default().push_back(Held { to: to.clone(), message, wait }),
        }
    }

    /// The keepers that must have this process's messages before the message leaves.
    fn awaited_by(&mut self, message: &Message) -> Option<Vec<Arc<Peer>>> {
        let own = |sequence| ObjectId::new(self.runtime.me.id, sequence);
        let mut awaited = Vec::new();
        match message {
            Message::Call { sequence, arguments, refs: Some(table), .. }
            | Message::Construct { sequence, arguments, refs: Some(table), .. } => {
                let (mut inputs, mut next) = (Vec::new(), 0);
                for argument in arguments {
                    let (count, keepers) = match argument {
                        WireArgument::Inline { refs, .. } => (*refs, &mut awaited),
                        WireArgument::Object => (1, &mut inputs),
                    };
                    self.add_keepers(table, next..next + count, keepers);
                    next += count;
                }
                if inputs.len() > KEEPERS_UNCHECKED {
                    inputs.retain(|keeper| !self.has_all_sent(keeper));
                }
                if !inputs.is_empty() {
                    self.outbox.inputs.insert(own(*sequence), inputs);
                }
            }
            Message::Finished { refs: Some(table), .. } | Message::Reply(_, _, Some(table)) => {
                self.add_keepers(table, 0..table.refs.len(), &mut awaited);
            }
            Message::Split { tuple, sequence, parts } => {
                let inputs = self.outbox.inputs.get(tuple)?.clone();
                let parts = (0..*parts).map(|part| (own(*sequence).after(part), inputs.clone()));
                self.outbox.inputs.extend(parts);
            }
            _ => {}
        }
        (!awaited.is_empty()).then_some(awaited)
    }

    /// Adds those that the refs at some positions depend on.
    fn add_keepers(&self, table: &RefTable, positions: Range<usize>, keepers: &mut Vec<Arc<Peer>>) {
        let first_spare = table.refs.len() - table.spare_of.len();
        let owner = |at: usize| at.checked_sub(first_spare).map_or(at, |at| table.spare_of[at]);
        for &at in table.unsure.iter().filter(|&&at| positions.contains(&owner(at))) {
            let (object, keeper) = table.refs[at];
            let inputs = self.outbox.inputs.get(&object).into_iter().flatten();
            for keeper in inputs.chain(keeper.map(|keeper| &table.keepers[keeper])) {
                if keepers.iter().all(|known| known.id != keeper.id) {
                    keepers.push(keeper.clone());
                }
            }
        }
    }

    /// Whether `keeper` gets all that has been sent to it, even if this process dies now.
    fn has_all_sent(&self, keeper: &Peer) -> bool {
        !self.outbox.queues.contains_key(&keeper.id) && self.mesh.has_delivered(keeper.id)
    }

    /// Starts a wait, if one is needed, and gives its number.
    fn await_delivery(&mut self, to: &Peer, mut keepers: Vec<Arc<Peer>>) -> Option<u64> {
        let is_in_order = !self.outbox.queues.contains_key(&to.id);
        keepers.retain(|it| !((it.id == to.id && is_in_order) || self.has_all_sent(it)));
        if keepers.is_empty() {
            return None;
        }
        let ping = |keeper| {
            let (id, (reply, answer)) =
                (RequestId(self.runtime.next_request()), oneshot::channel());
            let (request, refs) = (Some(Ping {}.into()), Vec::new());
            self.ask(Ask { to: keeper, id, request, refs, is_patient: false, reply });
            answer
        };
        let answers = join_all(Vec::from_iter(keepers.into_iter().map(ping)));
        let (runtime, to, wait) = (self.runtime.clone(), to.id, self.runtime.next_request());
        let report = async move {
            answers.await;
            runtime.submit(Command::Delivered { to, wait });
        };
        self.runtime.spawn_in_turns(report).detach();
        Some(wait)
    }

    pub(super) fn send_held(&mut self, to: ProcessId, wait: u64) {
        let mut free = Vec::from_iter(self.outbox.replies.remove(&wait));
        if let Some(queue) = self.outbox.queues.get_mut(&to) {
            queue.iter_mut().find(|held| held.wait == Some(wait)).map(|held| held.wait.take());
            free.extend(std::iter::from_fn(|| queue.pop_front_if(|held| held.wait.is_none())));
            if queue.is_empty() {
                self.outbox.queues.remove(&to);
            }
        }
        for Held { to, message, .. } in free {
            if self.peers.live.contains_key(&to.id) {
                self.mesh.send(&to, &message, Urgency::Now);
            }
        }
    }
}
