//! Answers to "what is in the store", "who holds this memory" and "what is this waiting for".

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::{
    ObjectId, StorageId, Stored, Subject, copies_on_write, device_usage, host,
};

use super::System;
use crate::proto::inspection::*;
use crate::proto::objects::Origin;
use crate::proto::request::{Explain, Request};
use crate::shell::exchange::Exchange;
use crate::shell::journal;
use crate::shell::stack::ThreadId;

/// How many holders an out-of-memory error names.
const HOLDERS_NAMED: usize = 8;
/// How many objects, and how many actors, fit in one answer for certain.
const LISTED_LIMIT: usize = 10_000;
/// How many of the objects that one waits for are followed in search of a circle.
const EXPLAINED_LIMIT: usize = 64;

pub(super) struct Report<'a>(pub &'a System);

impl std::ops::Deref for Report<'_> {
    type Target = Exchange;

    fn deref(&self) -> &Exchange {
        &self.0.exchange
    }
}

impl Report<'_> {
    fn is_token(&self, object: ObjectId) -> bool {
        let System { residents, tokens, relays, .. } = self.0;
        residents.actors.get(object).is_some()
            || tokens.contains_key(&object)
            || relays.is_token(object)
    }

    pub(super) fn made_by(&self, object: ObjectId) -> String {
        let me = &self.runtime.me.name;
        match self.objects.origin(object) {
            Some(Origin::Call { actor, method, caller, .. }) => {
                format!("{actor}.{method}, called by {}", caller.name)
            }
            Some(Origin::ProxyCall(proxy_call)) => format!("{}, called by {me}", proxy_call.name()),
            Some(Origin::Copy(object)) => format!("{me}'s copy of {object}"),
            Some(Origin::Part(_, tuple)) => format!("a part of {tuple}"),
            Some(Origin::Attachment) => format!("a group's operation in {me}"),
            None if self.is_view(object) => format!("a fetch from {me}"),
            None if self.0.residents.actors.get(object).is_some() => {
                format!("a constructor in {me}")
            }
            None => format!("a put, or an argument, in {me}"),
        }
    }

    fn len_bytes(&self, object: ObjectId) -> u64 {
        match self.objects.store().get(object) {
            Some(Stored::Value(envelope)) => envelope.len_bytes(),
            Some(Stored::Parked(parked)) => parked.len_bytes(),
            Some(Stored::View(region)) => region.len_bytes() as u64,
            Some(Stored::Failed(_)) | None => 0,
        }
    }

    fn waiting(&self, object: ObjectId) -> Waiting {
        let because = Waiting::new;
        let actor = match self.objects.origin(object) {
            Some(Origin::ProxyCall(proxy_call)) => {
                let waiting = proxy_call.waiting();
                let query = waiting.query.and_then(|it| self.0.head.bookings.query_for(it));
                return Waiting { query, ..waiting };
            }
            Some(Origin::Part(tuple, _)) => return because("it waits for its tuple", vec![*tuple]),
            Some(Origin::Call { token, .. }) => self.0.residents.actors.get(*token),
            _ => self.0.residents.actors.get(object),
        };
        match actor {
            Some(actor) => actor.host.explain(object),
            None if object.origin() == self.runtime.me.id => {
                because("it waits for queued device work", Vec::new())
            }
            None => because("its call has not arrived here yet", Vec::new()),
        }
    }

    pub(super) fn explain(&self, object: ObjectId) -> <Explain as Request>::Reply {
        let is_unfinished =
            self.objects.ledger().keeps(object) && self.objects.store().get(object).is_none();
        let mut waiting = is_unfinished.then(|| self.waiting(object))?;
        waiting.objects.truncate(EXPLAINED_LIMIT);
        waiting.keepers.retain(|(id, _)| waiting.objects.contains(id));
        Some(Box::new((self.made_by(object), waiting)))
    }

    pub(super) fn running(&self) -> impl Iterator<Item = (ObjectId, Instant, ThreadId)> {
        self.0.residents.actors.all().flat_map(|actor| actor.host.running())
    }

    fn object_info(&self, id: ObjectId, with_waiting: bool) -> ObjectInfo {
        let state = match self.objects.store().get(id) {
            Some(Stored::Value(_) | Stored::Parked(_)) => ObjectState::Ready,
            Some(Stored::Failed(error)) => ObjectState::Failed(error.to_string()),
            Some(Stored::View(_)) => ObjectState::View,
            None => ObjectState::Unfinished,
        };
        ObjectInfo {
            id,
            len_bytes: self.len_bytes(id),
            made_by: self.made_by(id),
            holders: self
                .objects
                .ledger()
                .holders(id)
                .iter()
                .map(|&holder| (holder, self.peers.name(holder)))
                .collect(),
            waiting: (with_waiting && state == ObjectState::Unfinished).then(|| self.waiting(id)),
            state,
        }
    }

    pub(super) fn inspect(&self, wanted: &Wanted) -> Inspection {
        let listed = self
            .objects
            .ledger()
            .kept()
            .filter(|&object| !self.is_token(object) && Some(object) != wanted.object);
        let mut largest: Vec<_> = listed.take_while(|_| wanted.objects > 0).collect();
        largest.sort_by_cached_key(|&object| (Reverse(self.len_bytes(object)), object));
        let asked = wanted.object.filter(|&object| self.objects.ledger().keeps(object));
        let others = largest.into_iter().take(wanted.objects.min(LISTED_LIMIT));
        let mut running = Vec::from_iter(self.running().take_while(|_| wanted.running > 0));
        running.sort_by_key(|&(_, since, _)| since);
        let running = running.into_iter().take(wanted.running.min(LISTED_LIMIT)).map(|it| it.0);
        let objects = (asked.into_iter().chain(running))
            .map(|id| self.object_info(id, true))
            .chain(others.map(|id| self.object_info(id, false)));

        let live = || self.0.residents.actors.all().filter(|actor| actor.death.is_none());
        let mut actors: Vec<_> = live().take_while(|_| wanted.actors > 0).collect();
        actors.sort_by_key(|actor| (actor.identity.is_packed, actor.identity.token));
        let actors =
            actors.into_iter().take(wanted.actors.min(LISTED_LIMIT)).map(|actor| ActorInfo {
                id: actor.identity.token,
                name: actor.identity.name.to_string(),
                unfinished_calls: actor.unfinished_calls,
            });
        let (mut totals, flows) = {
            let journal = self.runtime.journal.lock();
            (journal.totals, journal.flows())
        };
        totals.unfinished_calls =
            self.0.residents.actors.all().map(|actor| actor.unfinished_calls as u64).sum();
        Inspection {
            resident_bytes: resident_bytes().unwrap_or(0),
            stats: self.stats(),
            actor_count: live().count(),
            actors: actors.collect(),
            objects: objects.collect(),
            totals,
            flows,
            records: if wanted.records {
                journal::records(&self.runtime)
            } else {
                Records::default()
            },
        }
    }

    fn is_view(&self, object: ObjectId) -> bool {
        matches!(self.objects.store().get(object), Some(Stored::View(_)))
    }

    pub(super) fn stats(&self) -> StoreStats {
        let (mut objects, mut views, mut holders) = (0, 0, BTreeMap::new());
        for object in self.objects.ledger().kept().filter(|&object| !self.is_token(object)) {
            *if self.is_view(object) { &mut views } else { &mut objects } += 1;
            for &holder in self.objects.ledger().holders(object) {
                *holders.entry(holder).or_insert(0) += 1;
            }
        }
        let transports = &self.runtime.transports;
        let mut paths: Vec<_> = self
            .peers
            .all_live()
            .flat_map(|peer| transports.choices(peer.id, &peer.name))
            .collect();
        paths.sort_by(|a, b| a.producer.cmp(&b.producer));
        let ((quic, shared), usage) = (self.wires.traffic(), host::usage());
        let traffic = quic + shared;
        StoreStats {
            name: self.runtime.me.name.clone(),
            node: self.runtime.context.node.clone(),
            pid: std::process::id(),
            incarnation: self.runtime.incarnation.get().map_or(0, |incarnation| incarnation.number),
            objects,
            views: views
                + self.0.producer.leases.quarantined().map(|(_, kept)| kept.len()).sum::<usize>(),
            faults_pending: self.runtime.traps.count(),
            spilled_bytes: self.objects.store().spilled_bytes(),
            pinned_bytes: self.objects.store().pinned_bytes(),
            holders: holders
                .into_iter()
                .map(|(holder, count)| (self.peers.name(holder), count))
                .collect(),
            fetches: self.0.producer.leases.all().count(),
            groups: transports.groups().count(),
            moved: transports.moved(),
            paths,
            link_sent_bytes: traffic.sent_bytes,
            link_received_bytes: traffic.received_bytes,
            link_quic_bytes: quic.sent_bytes + quic.received_bytes,
            host_used_bytes: usage.used_bytes,
            host_committed_bytes: usage.committed_bytes,
            devices: device_usage(),
            copies_on_write: copies_on_write(),
        }
    }

    pub(super) fn holders(&self, subject: Subject) -> Vec<String> {
        match subject {
            Subject::Storage(storage) => self.holders_of(storage),
            Subject::Device(_) => self.largest_holders(subject),
        }
    }

    fn largest_holders(&self, subject: Subject) -> Vec<String> {
        let mut held = FxHashMap::<_, FxHashMap<_, _>>::default();
        for (object, storage, len_bytes) in self.objects.store().pinning(subject) {
            for &holder in self.objects.ledger().holders(object) {
                held.entry(holder).or_default().insert(storage, len_bytes);
            }
        }
        let total = |(holder, storages): (_, FxHashMap<_, u64>)| {
            (storages.values().sum::<u64>(), self.peers.name(holder))
        };
        let totals: BTreeSet<_> = held.into_iter().map(total).collect();
        totals
            .into_iter()
            .rev()
            .take(HOLDERS_NAMED)
            .map(|(bytes, name)| format!("{name} holds {bytes}"))
            .collect()
    }

    fn holders_of(&self, storage: StorageId) -> Vec<String> {
        let mut holders = BTreeSet::new();
        for (object, ..) in self.objects.store().pinning(Subject::Storage(storage)) {
            let what = if self.is_view(object) {
                "a view".to_owned()
            } else {
                format!("a ref to {object}")
            };
            let names =
                self.objects.ledger().holders(object).iter().map(|&holder| self.peers.name(holder));
            holders.extend(names.map(|name| format!("{name} ({what})")));
        }
        for (consumer, object, regions) in self.0.producer.leases.all() {
            if regions.iter().any(|region| region.storage_id() == storage) {
                holders.insert(format!("{} (a fetch of {object})", self.peers.name(consumer)));
            }
        }
        for (name, kept) in self.0.producer.leases.quarantined() {
            if kept.iter().any(|region| region.storage_id() == storage) {
                holders.insert(format!("{name} (a view; it has left the cluster, and still runs)"));
            }
        }
        holders.into_iter().collect()
    }
}

fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.split_once("VmRSS:")?.1.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? << 10)
}
