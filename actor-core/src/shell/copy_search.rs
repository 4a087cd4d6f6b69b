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
use stayput_scheduler::{CopySearch, Query, Reply};
use stayput_transports::link::Peer;
use tokio::sync::oneshot;

use super::command::{Command, Timer};
use super::exchange::{Exchange, Outgoing};
use super::query::Queried;
use super::runtime::Runtime;
use super::slot::{Outcome, Slot};
use crate::proto::request::{Asker, Copied, GiveCopy};

/// The objects that are being searched for, each with those who wait for the search to end.
#[derive(Default)]
pub struct Searches(FxHashMap<ObjectId, Vec<oneshot::Sender<()>>>);

impl Searches {
    pub fn start_all(&mut self, exchange: &mut Exchange, keeper: ProcessId) {
        let its =
            |slot: &Arc<Slot>| slot.keeper.id == keeper && !slot.is_token.load(Ordering::Relaxed);
        let (mut has, mut wanted) = (Vec::new(), Vec::new());
        for slot in exchange.slots().filter(its) {
            match slot.known() {
                Some(Ok(_)) => has.push(slot.object),
                Some(Err(_)) => {}
                None => wanted.push(slot),
            }
        }
        self.start(exchange, keeper, has, &wanted);
    }

    /// Drops `reply` once the slot has whatever copy there is.
    pub fn await_copy(
        &mut self,
        exchange: &mut Exchange,
        slot: Arc<Slot>,
        reply: oneshot::Sender<()>,
    ) {
        // No other process can have a copy of an object whose ref has never left this one.
        if exchange.peers.death(slot.keeper.id).is_none() || exchange.slot(slot.object).is_none() {
            return;
        }
        if !self.0.contains_key(&slot.object) {
            self.start(exchange, slot.keeper.id, Vec::new(), std::slice::from_ref(&slot));
        }
        self.0.entry(slot.object).or_default().push(reply);
    }

    pub fn end(&mut self, object: ObjectId) {
        self.0.remove(&object);
    }

    fn start(
        &mut self,
        exchange: &mut Exchange,
        keeper: ProcessId,
        has: Vec<ObjectId>,
        wanted: &[Arc<Slot>],
    ) {
        let (runtime, wants) =
            (exchange.runtime.clone(), Vec::from_iter(wanted.iter().map(|it| it.object)));
        wants.iter().for_each(|&object| _ = self.0.entry(object).or_default());
        let mut query =
            Queried::new(&runtime, Query::CopySearch(CopySearch { keeper, has, wants }));
        if wanted.is_empty() {
            return;
        }
        let wanted = Vec::from_iter(wanted.iter().map(|slot| (slot.object, Arc::downgrade(slot))));
        let (waker, too_late) = oneshot::channel();
        exchange.after(runtime.detection(), Timer::Wake(waker));
        exchange.runtime.spawn(async move {
            let copies = tokio::select! {
                biased;
                reply = query.reply() => if let Ok(Reply::Copies(it)) = reply { it } else { Vec::new() },
                _ = too_late => Vec::new(),
            };
            let mut holders = FxHashMap::<_, Vec<_>>::default();
            copies.into_iter().for_each(|(object, peer)| holders.entry(object).or_default().push(peer));
            let claims = wanted.into_iter().map(|(object, slot)| {
                claim(&runtime, object, slot, holders.remove(&object).unwrap_or_default())
            });
            claims.collect::<FuturesUnordered<_>>().count().await;
        });
    }
}

pub fn give_copy(exchange: &mut Exchange, object: ObjectId, asker: Asker<GiveCopy>) {
    let Some((slot, Ok(envelope))) =
        exchange.slot(object).and_then(|it| Some((it.clone(), it.known()?)))
    else {
        return exchange.reply(asker, None);
    };
    let (copied, refs) = match envelope.as_inline() {
        Some(body) => {
            (Copied::Inline(body.to_vec(), envelope.structure.clone()), exchange.refs_in(&envelope))
        }
        None => (Copied::Kept, vec![Outgoing::Lent(exchange.keep_copy(&slot, envelope))]),
    };
    exchange.reply_with(asker, Some(copied), refs);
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
