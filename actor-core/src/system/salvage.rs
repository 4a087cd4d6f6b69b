//! Finds copies of a dead keeper's objects, and offers this process's own.
//!
//! Nothing is recorded while the keeper lives. After its death each process tells the head what it
//! has and what it wants. A copy then becomes an object of its own, which those who want it hold as a
//! spare, so it lasts as long as they need it whatever its first holder does.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::{Envelope, Hold, ObjectId, ProcessId};
use stayput_scheduler::{Query, Reply, Salvage};
use stayput_transports::link::Peer;
use tokio::sync::oneshot;

use super::holds::Outgoing;
use super::{Command, System};
use crate::request::{Asker, Copied, GiveCopy};
use crate::runtime::Runtime;
use crate::slot::{Outcome, Slot};

/// The objects that are being searched for, each with those who wait for the search to end.
pub(super) type Searches = FxHashMap<ObjectId, Vec<oneshot::Sender<()>>>;

impl System {
    pub(super) fn salvage_all(&mut self, keeper: ProcessId) {
        let slots = self.slots.values().filter_map(Weak::upgrade);
        let its =
            slots.filter(|slot| slot.keeper.id == keeper && !slot.is_token.load(Ordering::Relaxed));
        let (mut has, mut wanted) = (Vec::new(), Vec::new());
        for slot in its {
            match slot.known() {
                Some(Ok(_)) => has.push(slot.object),
                Some(Err(_)) => {}
                None => wanted.push(slot),
            }
        }
        self.search(keeper, has, &wanted);
    }

    /// Drops `reply` once the slot has whatever copy there is.
    pub(super) fn salvage(&mut self, slot: Arc<Slot>, reply: oneshot::Sender<()>) {
        // No other process can have a copy of an object whose ref has never left this one.
        if self.peers.death(slot.keeper.id).is_none() || !self.slots.contains_key(&slot.object) {
            return;
        }
        if !self.searches.contains_key(&slot.object) {
            self.search(slot.keeper.id, Vec::new(), std::slice::from_ref(&slot));
        }
        self.searches.entry(slot.object).or_default().push(reply);
    }

    fn search(&mut self, keeper: ProcessId, has: Vec<ObjectId>, wanted: &[Arc<Slot>]) {
        let wants: Vec<_> = wanted.iter().map(|slot| slot.object).collect();
        wants.iter().for_each(|&object| _ = self.searches.entry(object).or_default());
        let mut query = self.runtime.query(Query::Salvage(Salvage { keeper, has, wants }));
        if wanted.is_empty() {
            return;
        }
        let runtime = self.runtime.clone();
        let wanted: Vec<_> =
            wanted.iter().map(|slot| (slot.object, Arc::downgrade(slot))).collect();
        tokio::spawn(async move {
            let mut holders = FxHashMap::<_, Vec<_>>::default();
            let reply = tokio::time::timeout(runtime.detection(), query.reply()).await;
            if let Ok(Ok(Reply::Copies(copies))) = reply {
                copies
                    .into_iter()
                    .for_each(|(object, peer)| holders.entry(object).or_default().push(peer));
            }
            let claims = wanted.into_iter().map(|(object, slot)| {
                claim(&runtime, object, slot, holders.remove(&object).unwrap_or_default())
            });
            claims.collect::<FuturesUnordered<_>>().count().await;
        });
    }

    pub(super) fn give_copy(&mut self, object: ObjectId, asker: Asker<GiveCopy>) {
        let slot = self.slots.get(&object).and_then(Weak::upgrade);
        let Some((slot, Ok(envelope))) = slot.and_then(|slot| Some((slot.clone(), slot.known()?)))
        else {
            return self.reply(asker, None);
        };
        match envelope.as_inline() {
            Some(body) => {
                let copied = Copied::Inline(body.to_vec(), envelope.structure.clone());
                self.reply_with(asker, Some(copied), self.refs_in(&envelope));
            }
            None => {
                let copy = self.keep_copy(&slot, envelope);
                self.reply_with(asker, Some(Copied::Kept), vec![Outgoing::Lent(copy)]);
            }
        }
    }

    /// The object that this process keeps in place of `slot`'s.
    pub(super) fn keep_copy(&mut self, slot: &Slot, envelope: Arc<Envelope>) -> Arc<Slot> {
        let me = self.runtime.me.clone();
        slot.spares().into_iter().find(|spare| spare.keeper.id == me.id).unwrap_or_else(|| {
            let copy = Arc::new(Slot::new(&self.runtime, self.runtime.own_object_id(), me));
            drop(copy.keep(envelope.clone()));
            self.publish(copy.object, Ok(envelope));
            self.origins.insert(copy.object, super::report::Origin::Copy(slot.object));
            slot.add_spare(copy.clone());
            copy
        })
    }
}

/// Takes a hold on the first copy that is still there.
async fn claim(runtime: &Runtime, object: ObjectId, slot: Weak<Slot>, holders: Vec<Arc<Peer>>) {
    for holder in holders {
        let answer = runtime.ask(&holder, GiveCopy { object }).reply_and_refs().await;
        let Ok((Some(copied), mut refs)) = answer else { continue };
        let Some(slot) = slot.upgrade() else { break };
        match copied {
            Copied::Inline(body, structure) => {
                let holds = refs.into_iter().map(|slot| Hold::new(slot)).collect();
                slot.finish(Outcome::Here(Arc::new(Envelope::from_inline(body, structure, holds))));
            }
            Copied::Kept => slot.add_spare(refs.remove(0)),
        }
        break;
    }
    runtime.submit(Command::Searched(object));
}
