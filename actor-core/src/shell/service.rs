//! Functions that a keeper runs on its objects for others, beside its system lane.

use std::sync::Arc;

use bytes::Bytes;
use stayput_gpu_objects::Envelope;

use super::exchange::{Exchange, Outgoing};
use super::fetch;
use super::runtime::Runtime;
use super::slot::Slot;
use crate::proto::request::{Asker, Derive, OneRef};
use crate::{Error, Result};

/// A function that a keeper runs on one of its objects and an argument. It may block.
pub struct Service {
    /// Unique in the program.
    pub name: &'static str,
    /// The function.
    pub run: fn(&Envelope, &[u8]) -> Result<Envelope>,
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

async fn run(object: &Arc<Slot>, call: (String, Bytes)) -> Result<Arc<Slot>> {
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
    (name, argument): (String, Bytes),
) -> Result<Arc<Slot>> {
    let service =
        STAYPUT_SERVICES.iter().find(|service| service.name == name).ok_or_else(|| {
            Error::usage(format!("{} runs another program, which has no {name}", runtime.me.name))
        })?;
    let derived = runtime.blocking(move || (service.run)(&value, &argument)).await;
    Ok(Slot::publish(runtime, Ok(derived.map_err(|_| Error::Shutdown)??)))
}
