//! A large object on its way to many nodes: the keeper's directions, and serving chunks.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use stayput_gpu_objects::{Envelope, ObjectId, ProcessId};
use stayput_transports::link::Peer;

use super::holds::Outgoing;
use super::tree::{Source, Tree};
use super::{Command, System, Token};
use crate::fetch::Relay;
use crate::protocol::{RequestId, Response};
use crate::slot::Slot;

/// A direct fetch starts again in chunks, for another's sake, only this soon after it began.
const RESTART_WINDOW: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Broadcast {
    tree: Tree,
    /// When the last direct fetch began.
    direct_since: Option<Instant>,
    /// The direct fetches that wait to hear of others.
    alone: Vec<(Arc<Peer>, RequestId)>,
}

impl System {
    pub(super) fn join(
        &mut self,
        from: &Arc<Peer>,
        id: RequestId,
        fetch: RequestId,
        node: Option<String>,
        failed: Option<ProcessId>,
    ) {
        let is_far = node.is_none() || node != self.runtime.context.node;
        let object = self.fetches.get(&(from.id, fetch)).map(|served| served.object);
        let Some(object) = object.filter(|&object| is_far && self.ledger.keeps(object)) else {
            return self.respond(from, id, Ok(Response::Ended), Vec::new());
        };
        let Broadcast { tree, direct_since, .. } = self.broadcasts.entry(object).or_default();
        tree.retain(|member| self.ledger.holders(object).contains(&member));
        failed.into_iter().for_each(|failed| tree.handle_failure(failed));
        let is_late = direct_since.is_some_and(|since| since.elapsed() > RESTART_WINDOW);
        let source = match tree.handle_join(from.id, node, is_late) {
            Source::Direct => {
                *direct_since = Some(Instant::now());
                None
            }
            Source::Keeper => Some(self.runtime.me.clone()),
            Source::Member(member) => {
                Some(self.peers.live.get(&member).unwrap_or(&self.runtime.me).clone())
            }
        };
        self.tell_of_company(object);
        self.respond(from, id, Ok(Response::Source(source)), Vec::new());
    }

    pub(super) fn await_company(&mut self, from: &Arc<Peer>, id: RequestId, fetch: RequestId) {
        let Some(object) = self.fetches.get(&(from.id, fetch)).map(|it| it.object) else { return };
        if let Some(broadcast) = self.broadcasts.get_mut(&object) {
            broadcast.alone.push((from.clone(), id));
            self.tell_of_company(object);
        }
    }

    fn tell_of_company(&mut self, object: ObjectId) {
        let Some(Broadcast { tree, alone, .. }) = self.broadcasts.get_mut(&object) else { return };
        let has_company =
            |(peer, _): &mut (Arc<Peer>, _)| tree.source_of(peer.id) != Some(Source::Direct);
        for (peer, id) in alone.extract_if(.., has_company).collect::<Vec<_>>() {
            let keeper = Some(self.runtime.me.clone());
            self.respond(&peer, id, Ok(Response::Source(keeper)), Vec::new());
        }
    }

    pub(super) fn leave_broadcast(&mut self, object: ObjectId, consumer: ProcessId) {
        if let Some(Broadcast { tree, alone, .. }) = self.broadcasts.get_mut(&object) {
            tree.handle_end(consumer);
            alone.retain(|(peer, _)| peer.id != consumer);
        }
    }

    fn relay_of(&self, object: ObjectId) -> Option<Arc<Relay>> {
        if self.ledger.keeps(object) {
            return Some(Relay::of(&*self.value_of(object)?.ok()?));
        }
        let slot = self.slots.get(&object).and_then(Weak::upgrade)?;
        let under_way = slot.relay.lock().upgrade();
        under_way.or_else(|| Relay::of_copy(&*slot.known()?.ok()?))
    }

    /// The relay lasts as long as the asker's hold, whatever this process does with the object.
    pub(super) fn give_relay(&mut self, to: &Arc<Peer>, id: RequestId, object: ObjectId) {
        let Some(relay) = self.relay_of(object) else {
            return self.respond(to, id, Ok(Response::Ended), Vec::new());
        };
        let token = self.runtime.own_object_id();
        self.tokens.insert(token, Token::Relay(relay));
        self.ledger.handle_birth(token, to.id);
        self.respond(to, id, Ok(Response::Pong), vec![Outgoing::Granted(token)]);
    }

    pub(super) fn give_chunk(
        &mut self,
        to: &Arc<Peer>,
        id: RequestId,
        token: ObjectId,
        index: usize,
    ) {
        let ended = self.lost(token, "the fetch that it relays has ended");
        let Some(Token::Relay(relay)) = self.tokens.get(&token) else {
            return self.respond_with_ref(to, id, Err(ended));
        };
        let (relay, runtime, to) = (relay.clone(), self.runtime.clone(), to.clone());
        tokio::spawn(async move {
            let chunk = relay.chunk(index).await.ok_or(ended);
            let result = chunk.map(|pieces| Slot::publish(&runtime, Envelope::encode(&pieces)));
            runtime.submit(Command::Derived { to, id, result });
        });
    }
}
