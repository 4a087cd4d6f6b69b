//! Directs the fetches of a [broadcast](crate::proto::broadcast), and serves its chunks.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::{Envelope, ObjectId};

use super::exchange::{Exchange, Outgoing};
use super::fetch::Relay;
use super::slot::Slot;
use crate::proto::broadcast::{Action, Broadcasts, Source};
use crate::proto::request::{Asker, Chunk, Company, GiveRelay, Join, Joined, OneRef};

#[derive(Default)]
pub struct Relays {
    pub broadcasts: Broadcasts,
    /// By token. Each lasts as long as its asker's hold, whatever this process does with the object.
    given: FxHashMap<ObjectId, Arc<Relay>>,
}

impl Relays {
    pub fn is_token(&self, object: ObjectId) -> bool {
        self.given.contains_key(&object)
    }

    pub fn forget(&mut self, freed: ObjectId) {
        self.broadcasts.handle_freed(freed);
        if !self.given.is_empty() {
            self.given.remove(&freed);
        }
    }

    /// `object` is the one that the asker's fetch has leased.
    pub fn join(
        &mut self,
        exchange: &mut Exchange,
        object: Option<ObjectId>,
        join: Join,
        asker: Asker<Join>,
    ) {
        let (runtime, ledger) = (&exchange.runtime, exchange.objects.ledger());
        let is_far = join.node.is_none() || join.node != runtime.context.node;
        let Some(object) = object.filter(|&object| is_far && ledger.keeps(object)) else {
            return exchange.reply(asker, Joined::Apart);
        };
        let (held, now) = ((object, ledger.holders(object)), exchange.wires.now());
        let joined = match self.broadcasts.handle_join(held, asker.peer.id, join, now) {
            Source::Direct => Joined::Alone,
            Source::Keeper => Joined::Source(runtime.me.clone()),
            Source::Member(it) => {
                Joined::Source(exchange.peers.live(it).unwrap_or(&runtime.me).clone())
            }
        };
        self.act(exchange);
        exchange.reply(asker, joined);
    }

    pub fn await_company(&mut self, exchange: &mut Exchange, object: ObjectId, to: Asker<Company>) {
        self.broadcasts.handle_alone(object, to);
        self.act(exchange);
    }

    fn act(&mut self, exchange: &mut Exchange) {
        while let Some(Action::Company(asker)) = self.broadcasts.poll_action() {
            exchange.reply(asker, ());
        }
    }

    pub fn give_relay(&mut self, exchange: &mut Exchange, object: ObjectId, to: Asker<GiveRelay>) {
        let Some(relay) = relay_of(exchange, object) else {
            return exchange.refuse(to, exchange.objects.lost(object, "it has let go of it"));
        };
        let token = exchange.runtime.own_object_id();
        self.given.insert(token, relay);
        exchange.objects.handle_birth(token, to.peer.id);
        exchange.reply_with(to, OneRef, vec![Outgoing::Granted(token)]);
    }

    pub fn give_chunk(&self, exchange: &mut Exchange, chunk: Chunk, asker: Asker<Chunk>) {
        let ended = exchange.objects.lost(chunk.relay, "the fetch that it relays has ended");
        let Some(relay) = self.given.get(&chunk.relay).cloned() else {
            return exchange.refuse(asker, ended);
        };
        let runtime = exchange.runtime.clone();
        exchange.runtime.spawn(async move {
            let pieces = relay.chunk(chunk.index).await.ok_or(ended);
            let chunk = pieces.map(|pieces| Slot::publish(&runtime, Envelope::encode(&pieces)));
            runtime.reply_with_ref(asker, chunk);
        });
    }
}

fn relay_of(exchange: &Exchange, object: ObjectId) -> Option<Arc<Relay>> {
    let chunk_bytes = exchange.runtime.chunk_bytes;
    if exchange.objects.ledger().keeps(object) {
        return Some(Relay::of(&*exchange.objects.value(object)?.ok()?, chunk_bytes));
    }
    let slot = exchange.slot(object)?;
    // A copy that has changed devices may be laid out otherwise than the keeper's.
    let copy = || slot.known()?.ok().filter(|copy| copy.published_on.is_none());
    slot.relay().or_else(|| Some(Relay::of(&*copy()?, chunk_bytes)))
}
