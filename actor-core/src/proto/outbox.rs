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
//! Invariant: a message that is held back is overtaken only by replies, probes and revocations, which
//! have no order. So a wait is only for earlier messages of this process's, and none is circular.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::ledger::Note;
use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_transports::link::Peer;

use super::message::{Message, RefTable, WireArgument};

/// A result's list of keepers is pruned when it is longer than this.
const KEEPERS_UNCHECKED: usize = 8;

/// Each must be done before the next message is handled.
pub enum Action {
    /// Report to this wait when the keeper has answered a ping, or is lost.
    Ping(Arc<Peer>, Wait),
    Send(Arc<Peer>, Box<Message>),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Wait(u64);

struct Held {
    to: Arc<Peer>,
    message: Box<Message>,
    wait: Wait,
}

pub struct Outbox {
    me: ProcessId,
    /// For a result, the keepers that its call's arguments have not waited for, however indirectly.
    inputs: FxHashMap<ObjectId, Vec<Arc<Peer>>>,
    /// For each wait that is not over, its message's receiver and how many pings are unanswered.
    waits: FxHashMap<Wait, (ProcessId, usize)>,
    waits_made: u64,
    replies: FxHashMap<Wait, Held>,
    queues: FxHashMap<ProcessId, VecDeque<Held>>,
    actions: VecDeque<Action>,
}

fn has_no_order(message: &Message) -> bool {
    matches!(
        message,
        Message::Finished { .. }
            | Message::Reply(..)
            | Message::Probe
            | Message::Revoked(_)
            | Message::Introduce(_)
            | Message::Ledger(Note::Acquired(_) | Note::Repay(_))
    )
}

impl Outbox {
    pub fn new(me: ProcessId) -> Self {
        let (inputs, waits, waits_made, replies, queues, actions) = Default::default();
        Self { me, inputs, waits, waits_made, replies, queues, actions }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn holds_nothing_back(&self) -> bool {
        self.waits.is_empty()
    }

    /// This process has let go of an object.
    pub fn handle_drop(&mut self, object: ObjectId) {
        if !self.inputs.is_empty() {
            self.inputs.remove(&object);
        }
    }

    /// It gives the message back if that may leave now. `has_delivered` says whether a process gets
    /// all that the link has for it, even if this one dies now.
    #[inline]
    pub fn handle_message(
        &mut self,
        to: &Arc<Peer>,
        message: Message,
        has_delivered: impl Fn(ProcessId) -> bool,
    ) -> Option<Message> {
        let (mut keepers, is_free) =
            (self.awaited_by(&message, &has_delivered), has_no_order(&message));
        let is_behind = !self.queues.is_empty() && self.queues.contains_key(&to.id);
        // The receiver itself gets its messages in order, unless this one may overtake.
        let is_in_order = !(is_free && is_behind);
        keepers.retain(|it| !((it.id == to.id && is_in_order) || self.has_all(it, &has_delivered)));
        if keepers.is_empty() && (is_free || !is_behind) {
            return Some(message);
        }
        self.waits_made += 1;
        let wait = Wait(self.waits_made);
        let held = Held { to: to.clone(), message: message.into(), wait };
        match is_free {
            true => drop(self.replies.insert(wait, held)),
            false => self.queues.entry(to.id).or_default().push_back(held),
        }
        if !keepers.is_empty() {
            self.waits.insert(wait, (to.id, keepers.len()));
        }
        self.actions.extend(keepers.into_iter().map(|keeper| Action::Ping(keeper, wait)));
        None
    }

    pub fn handle_pong(&mut self, wait: Wait) {
        let (to, unanswered) = self.waits.get_mut(&wait).expect("each ping ends once");
        *unanswered -= 1;
        let (to, 0) = (*to, *unanswered) else { return };
        self.waits.remove(&wait);
        let mut free = Vec::from_iter(self.replies.remove(&wait));
        if let Some(queue) = self.queues.get_mut(&to) {
            let is_over = |held: &mut Held| !self.waits.contains_key(&held.wait);
            free.extend(std::iter::from_fn(|| queue.pop_front_if(is_over)));
            if queue.is_empty() {
                self.queues.remove(&to);
            }
        }
        self.actions.extend(free.into_iter().map(|held| Action::Send(held.to, held.message)));
    }

    /// The keepers that must have this process's messages before the message leaves.
    fn awaited_by(
        &mut self,
        message: &Message,
        has_delivered: impl Fn(ProcessId) -> bool,
    ) -> Vec<Arc<Peer>> {
        let own = |sequence| ObjectId::new(self.me, sequence);
        let mut awaited = Vec::new();
        match message {
            Message::Call { sequence, arguments, refs: Some(table), .. }
            | Message::Construct { sequence, arguments, refs: Some(table), .. } => {
                let (mut inputs, mut next) = (Vec::new(), 0);
                for argument in arguments {
                    let (count, keepers) = match argument {
                        WireArgument::Inline { refs, .. } => (*refs, &mut awaited),
                        WireArgument::Object => (1, &mut inputs),
                        WireArgument::Several(_) => continue,
                    };
                    self.add_keepers(table, next..next + count, keepers);
                    next += count;
                }
                if inputs.len() > KEEPERS_UNCHECKED {
                    inputs.retain(|keeper| !self.has_all(keeper, &has_delivered));
                }
                if !inputs.is_empty() {
                    self.inputs.insert(own(*sequence), inputs);
                }
            }
            Message::Finished { refs: Some(table), .. } | Message::Reply(_, _, Some(table)) => {
                self.add_keepers(table, 0..table.refs.len(), &mut awaited);
            }
            Message::Split { tuple, sequence, parts } => {
                let Some(inputs) = self.inputs.get(tuple).cloned() else { return awaited };
                let parts = (0..*parts).map(|part| (own(*sequence).after(part), inputs.clone()));
                self.inputs.extend(parts);
            }
            _ => {}
        }
        awaited
    }

    /// Adds those that the refs at some positions depend on.
    fn add_keepers(&self, table: &RefTable, positions: Range<usize>, keepers: &mut Vec<Arc<Peer>>) {
        let first_spare = table.refs.len() - table.spare_of.len();
        let owner = |at: usize| at.checked_sub(first_spare).map_or(at, |at| table.spare_of[at]);
        for &at in table.unsure.iter().filter(|&&at| positions.contains(&owner(at))) {
            let (object, keeper) = table.refs[at];
            let inputs = self.inputs.get(&object).into_iter().flatten();
            for keeper in inputs.chain(keeper.map(|keeper| &table.keepers[keeper])) {
                if keepers.iter().all(|known| known.id != keeper.id) {
                    keepers.push(keeper.clone());
                }
            }
        }
    }

    /// Whether `keeper` gets all that has been sent to it, even if this process dies now.
    fn has_all(&self, keeper: &Peer, has_delivered: impl Fn(ProcessId) -> bool) -> bool {
        !self.queues.contains_key(&keeper.id) && has_delivered(keeper.id)
    }
}
