//! Where a fetch turns when an object's keeper fails it: spares, copies, and then a rebuild.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use stayput_gpu_objects::Envelope;
use tokio::sync::oneshot;

use super::incoming::{Incoming, Opened};
use crate::proto::request::{Rebuild, Rebuilding};
use crate::shell::command::Command;
use crate::shell::slot::Slot;
use crate::{Error, Result};

/// Whether another source could give the value that this error stands in for.
pub fn is_loss(error: &Error) -> bool {
    matches!(error, Error::Died { .. } | Error::Unreachable { .. } | Error::Lost { .. })
}

/// Fetches the value from wherever it can be had, and keeps it in the slot.
pub(super) async fn obtain(slot: &Arc<Slot>, transport: Option<&str>) -> Result<Arc<Envelope>> {
    match from_keeper(slot, transport).await {
        Ok(envelope) => slot.keep(envelope),
        Err(error) if is_loss(&error) => from_elsewhere(slot, transport, error).await,
        Err(error) => Err(error),
    }
}

/// The value of an object that this process keeps, or else the object that it only stands for.
pub async fn own_value(slot: &Arc<Slot>) -> Result<Result<Arc<Envelope>, Arc<Slot>>> {
    match Incoming::open(slot, None, true).await? {
        Opened::Here(envelope) => Ok(Ok(envelope)),
        Opened::Moved(target) => Ok(Err(target)),
        Opened::Remote(..) => Err(Error::usage("only an object's keeper can derive from it")),
    }
}

/// The recursion is boxed here, off the usual path.
fn obtain_other<'a>(
    slot: &'a Arc<Slot>,
    transport: Option<&'a str>,
) -> BoxFuture<'a, Result<Arc<Envelope>>> {
    async move {
        match slot.known() {
            Some(known) => known,
            None => obtain(slot, transport).await,
        }
    }
    .boxed()
}

async fn from_keeper(slot: &Arc<Slot>, transport: Option<&str>) -> Result<Arc<Envelope>> {
    loop {
        let target = match Incoming::open(slot, transport.map(str::to_owned), true).await? {
            Opened::Here(envelope) => return Ok(envelope),
            Opened::Moved(target) => target,
            Opened::Remote(mut incoming, mut landing) => {
                incoming.map_at_once(&mut landing)?;
                if incoming.has_landed() {
                    return incoming.finish(&mut landing).map(Arc::new);
                }
                let threads = incoming.threads()?;
                let rest = async move {
                    incoming.land(&mut landing).await?;
                    incoming.finish(&mut landing).map(Arc::new)
                };
                let landed = slot.runtime.start(&threads, rest).await;
                return landed.map_err(|_| Error::Shutdown)?;
            }
        };
        // As a spare, this process's copy can be found when the target's keeper dies.
        slot.add_spare(target.clone());
        match obtain_other(&target, transport).await {
            Err(Error::Died { .. }) if ask_for_rebuild(slot, &target).await => {}
            other => return other,
        }
    }
}

async fn ask_for_rebuild(slot: &Slot, lost: &Slot) -> bool {
    let request = Rebuild { object: slot.object, lost: lost.object };
    slot.runtime.ask(&slot.keeper, request).reply().await == Ok(Rebuilding::FetchAgain)
}

async fn from_elsewhere(
    slot: &Arc<Slot>,
    transport: Option<&str>,
    error: Error,
) -> Result<Arc<Envelope>> {
    let (mut tried, mut has_searched) = (Vec::new(), false);
    loop {
        if let Some(known) = slot.known() {
            return known;
        }
        if let Some(spare) = slot.spares().into_iter().find(|s| !tried.contains(&s.object)) {
            tried.push(spare.object);
            match obtain_other(&spare, transport).await {
                Ok(envelope) => return slot.keep(envelope),
                Err(other) if is_loss(&other) => {}
                Err(other) => return Err(other),
            }
        } else if !std::mem::replace(&mut has_searched, true) {
            let (reply, searched) = oneshot::channel();
            slot.runtime.submit(Command::CopySearch(slot.clone(), reply));
            let _ = searched.await;
        } else {
            // What was said at the time also says whether the call may have run.
            let at_the_time = slot.unheard().filter(|told| matches!(told, Error::Died { .. }));
            return Err(at_the_time.cloned().unwrap_or(error).about(slot.object));
        }
    }
}
