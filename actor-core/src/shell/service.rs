//! Functions that a keeper runs on its objects for others, beside its system lane.

use std::sync::Arc;

use stayput_gpu_objects::{Envelope, ObjectId};

use super::exchange::{Exchange, Outgoing};
use super::fetch;
use super::runtime::Runtime;
use super::slot::Slot;
use crate::proto::request::{Asker, Derive, OneRef, ServiceCall};
use crate::{Error, Result};

/// A function that a keeper runs on one of its objects and an argument. It may block.
pub struct Service {
    /// Unique in the program.
    pub name: &'static str,
    /// The function. It gets the object's value, that of the one beside it if any, and the argument.
    pub run: fn(&Envelope, Option<&Envelope>, &[u8]) -> Result<Envelope>,
}

/// The program's services.
#[linkme::distributed_slice]
pub static STAYPUT_SERVICES: [Service];

pub(super) fn derive(
    exchange: &mut Exchange,
    Derive { object, service }: Derive,
    to: Asker<Derive>,
) {
    if !exchange.objects.ledger().keeps(object) {
        return exchange.refuse(to, exchange.objects.lost(object, "its last holder has gone"));
    }
    let object = exchange.hold_own(object);
    let Some(call) = service else {
        return exchange.reply_with(to, OneRef, vec![Outgoing::Lent(object)]);
    };
    exchange
        .runtime
        .spawn(async move { object.runtime.reply_with_ref(to, run(&object, call).await) });
}

async fn run(object: &Arc<Slot>, call: ServiceCall) -> Result<Arc<Slot>> {
    match fetch::own_value(object).await? {
        Ok(value) => apply(&object.runtime, value, call).await,
        Err(target) => {
            let derive = Derive { object: target.object, service: Some(call) };
            object.runtime.ask(&target.keeper, derive).one_ref().await
        }
    }
}

pub async fn apply(
    runtime: &Runtime,
    value: Arc<Envelope>,
    ServiceCall { name, argument, beside }: ServiceCall,
) -> Result<Arc<Slot>> {
    let service =
        STAYPUT_SERVICES.iter().find(|service| service.name == name).ok_or_else(|| {
            Error::usage(format!("{} runs another program, which has no {name}", runtime.me.name))
        })?;
    let beside = kept_value(runtime, beside).await;
    let derived =
        runtime.blocking(move || (service.run)(&value, beside.as_deref(), &argument)).await;
    Ok(Slot::publish(runtime, Ok(derived.map_err(|_| Error::Shutdown)??)))
}

async fn kept_value(runtime: &Runtime, object: Option<ObjectId>) -> Option<Arc<Envelope>> {
    let hold = Derive { object: object?, service: None };
    fetch::own_value(&runtime.ask(&runtime.me, hold).one_ref().await.ok()?).await.ok()?.ok()
}
