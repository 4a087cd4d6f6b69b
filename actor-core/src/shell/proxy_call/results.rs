//! The results of this process's proxy calls, as their keeper sees them.

use std::sync::Arc;

use stayput_gpu_objects::{ObjectId, Stored};
use stayput_transports::link::{Peer, Urgency};

use crate::proto::message::Message;
use crate::proto::objects::Value;
use crate::proto::request::{Rebuild, Rebuilding};
use crate::shell::exchange::{Exchange, Outgoing};
use crate::shell::slot::Slot;

/// A proxy call, or the device work before a publication, has ended.
pub fn take_value(exchange: &mut Exchange, object: ObjectId, value: Value) {
    let is_small = !value.as_ref().is_ok_and(|envelope| envelope.as_moved().is_some());
    exchange.objects.handle_value(object, value);
    if is_small && let Some(proxy_call) = exchange.objects.proxy_call(object) {
        proxy_call.forget();
        share_with_all(exchange, object);
    }
}

pub fn take_attempt(exchange: &mut Exchange, object: ObjectId, attempt: Arc<Slot>) {
    if let Some(proxy_call) = exchange.objects.proxy_call(object)
        && exchange.objects.store().get(object).is_none()
    {
        proxy_call.set_attempt(attempt);
        share_with_all(exchange, object);
    }
}

fn share_with_all(exchange: &mut Exchange, object: ObjectId) {
    let holders = exchange.objects.ledger().holders(object).iter();
    let others = holders.filter(|&&holder| holder != exchange.runtime.me.id);
    for holder in Vec::from_iter(others.filter_map(|&holder| exchange.peers.listening(holder))) {
        share(exchange, &holder, object);
    }
}

/// Gives another holder of a proxy call's result what it needs to do without this process.
pub fn share(exchange: &mut Exchange, holder: &Arc<Peer>, object: ObjectId) {
    let Some(proxy_call) = exchange.objects.proxy_call(object) else { return };
    match (proxy_call.attempt(), exchange.objects.value(object)) {
        (Some(attempt), _) => {
            let refs = exchange.lend(holder, vec![Outgoing::Lent(attempt)]);
            exchange.send(holder, Message::Spare(object, refs), Urgency::Now);
        }
        (None, Some(value)) => exchange.send_outcome(holder, object, &value, false),
        (None, None) => {}
    }
}

pub fn rebuild(exchange: &mut Exchange, Rebuild { object, lost }: Rebuild) -> Rebuilding {
    let target = match exchange.objects.store().get(object) {
        Some(Stored::Value(envelope)) => {
            envelope.as_moved().map(|it| exchange.slot_of(it.0).object)
        }
        _ => None,
    };
    if target == Some(lost) {
        let proxy_call = exchange.objects.proxy_call(object);
        if proxy_call.and_then(|proxy_call| proxy_call.rebuild(&exchange.runtime, object)).is_none()
        {
            return Rebuilding::Impossible;
        }
        exchange.objects.handle_rebuild(object);
    }
    Rebuilding::FetchAgain
}
