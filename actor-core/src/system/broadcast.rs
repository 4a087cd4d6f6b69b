//! A large object on its way to many nodes: the keeper's directions, and serving chunks.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use stayput_gpu_objects::{Envelope, ObjectId, ProcessId};

use super::holds::Outgoing;
use super::tree::{Source, Tree};
use super::{System, Token};
use crate::fetch::Relay;
use crate::request::{Asker, Chunk, Company, GiveRelay, Join, Joined, OneRef, RequestId};
use crate::slot::Slot;

/// A direct fetch starts again in chunks, for another's sake, only this soon after it began.
const RESTART_WINDOW: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Broadcast {
    tree: Tree,
    /// When the last direct fetch began.
    direct_since: Option<Instant>,
    /// The direct fetches that wait to hear of others.
    alone: Vec<Asker<Company>>,
}

impl System {
    pub(super) fn join(
        &mut self,
        consumer: ProcessId,
        Join { fetch, node, failed }: Join,
    ) -> Joined {
        let is_far = node.is_none() || node != self.runtime.context.node;
        let object = self.fetches.get(&(consumer, fetch)).map(|served| served.object);
        let Some(object) = object.filter(|&object| is_far && self.ledger.keeps(object)) else {
            return Joined::Apart;
        };
        let Broadcast { tree, direct_since, .. } = self.broadcasts.entry(object).or_default();
        tree.retain(|member| self.ledger.holders(object).contains(&member));
        failed.into_iter().for_each(|failed| tree.handle_failure(failed));
        let is_late = direct_since.is_some_and(|since| since.elapsed() > RESTART_WINDOW);
        let joined = match tree.handle_join(consumer, node, is_late) {
            Source::Direct => {
                *direct_since = Some(Instant::now());
                Joined::Alone
            }
            Source::Keeper => Joined::Source(self.runtime.me.clone()),
            Source::Member(member) => {
                Joined::Source(self.peers.live.get(&member).unwrap_or(&self.runtime.me).clone())
            }
        };
        self.tell_of_company(object);
        joined
    }

    pub(super) fn await_company(&mut self, fetch: RequestId, asker: Asker<Company>) {
        let Some(object) = self.fetches.get(&(asker.peer.id, fetch)).map(|it| it.object) else {
            return;
        };
        if let Some(broadcast) = self.broadcasts.get_mut(&object) {
            broadcast.alone.push(asker);
            self.tell_of_company(object);
        }
    }

    fn tell_of_company(&mut self, object: ObjectId) {
        let Some(Broadcast { tree, alone, .. }) = self.broadcasts.get_mut(&object) else { return };
        let has_company = |it: &mut Asker<_>| tree.source_of(it.peer.id) != Some(Source::Direct);
        for asker in alone.extract_if(.., has_company).collect::<Vec<_>>() {
            self.reply(asker, ());
        }
    }

    pub(super) fn leave_broadcast(&mut self, object: ObjectId, consumer: ProcessId) {
        if let Some(Broadcast { tree, alone, .. }) = self.broadcasts.get_mut(&object) {
            tree.handle_end(consumer);
            alone.retain(|asker| asker.peer.id != consumer);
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
    pub(super) fn give_relay(&mut self, object: ObjectId, asker: Asker<GiveRelay>) {
        let Some(relay) = self.relay_of(object) else {
            return self.refuse(asker, self.lost(object, "it has let go of it"));
        };
        let token = self.runtime.own_object_id();
        self.tokens.insert(token, Token::Relay(relay));
        self.ledger.handle_birth(token, asker.peer.id);
        self.reply_with(asker, OneRef, vec![Outgoing::Granted(token)]);
    }

    pub(super) fn give_chunk(&mut self, Chunk { relay, index }: Chunk, asker: Asker<Chunk>) {
        let ended = self.lost(relay, "the fetch that it relays has ended");
        let Some(Token::Relay(relay)) = self.tokens.get(&relay) else {
            return self.refuse(asker, ended);
        };
        let (relay, runtime) = (relay.clone(), self.runtime.clone());
        tokio::spawn(async move {
            let chunk = relay.chunk(index).await.ok_or(ended);
            let chunk = chunk.map(|pieces| Slot::publish(&runtime, Envelope::encode(&pieces)));
            runtime.reply_with_ref(asker, chunk);
        });
    }
}
