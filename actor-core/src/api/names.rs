//! Finding an actor by its name, from any job.

use std::sync::Arc;
use std::time::Duration;

use stayput_scheduler::{Name, Named, Query, Refusal, Reply, ToHead, is_supervisor};

use super::handle::RawHandle;
use super::wait::expiry;
use crate::host::note_call_blocked;
use crate::proto::request::{Attach, Attached};
use crate::proto::spec::ActorSpec;
use crate::shell::command::Command;
use crate::shell::query::Queried;
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;
use crate::shell::supervision::follow;
use crate::{ActorHandle, Error, Result};

/// When a lookup says that it waits, since two constructors that look each other up never end.
const PATIENCE: Duration = Duration::from_secs(30);
/// Between lookups of a restartable actor that is ending.
const RESTART_PAUSE: Duration = Duration::from_millis(5);
const NAME_BYTES: std::ops::RangeInclusive<usize> = 1..=256;

/// A handle to the actor with this name in this job's namespace, or `None`. If one is being
/// started under the name, it waits for that.
///
/// The actor may be another program's, or another build's. Its type, or a trait that it implements,
/// must have the name that `H` is made from. Methods then match by name. Cancel safe.
pub async fn named<H: ActorHandle>(name: &str) -> Result<Option<H>> {
    named_in(&Runtime::current()?.context.namespace, name).await
}

/// Like [`named`], in any namespace. Cancel safe.
pub async fn named_in<H: ActorHandle>(namespace: &str, name: &str) -> Result<Option<H>> {
    let (runtime, name) = (Runtime::current()?, checked(namespace, name).map_err(Error::usage)?);
    let _blocked = note_call_blocked(&runtime);
    match look_up(&runtime, H::__spec(), &name, Purpose::Use).await? {
        Found::Actor(raw) => Ok(Some(H::__from_raw(raw))),
        _ => Ok(None),
    }
}

pub(crate) fn checked(namespace: &str, name: &str) -> Result<Name, Refusal> {
    if [namespace, name].iter().all(|text| NAME_BYTES.contains(&text.len())) {
        return Ok(Name { namespace: namespace.to_owned(), name: name.to_owned() });
    }
    Err(format!("a name, and a namespace, have 1 to {} bytes", NAME_BYTES.end()).into())
}

/// Why a name is looked up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Use,
    Create,
    Replace,
}

pub(crate) enum Found {
    Actor(RawHandle),
    /// Unless the purpose is only to use one, the query keeps the name for this process.
    Nothing(Queried),
    /// A restartable actor that is stuck, or that is to be replaced in any case.
    Replaceable(Arc<Slot>),
}

pub(crate) async fn look_up(
    runtime: &Runtime,
    spec: &ActorSpec,
    name: &Name,
    purpose: Purpose,
) -> Result<Found> {
    let claim = purpose != Purpose::Use;
    let mut unreached = None;
    loop {
        let mut query = Queried::new(runtime, Query::Name { name: name.clone(), claim });
        let reply = tokio::select! {
            reply = query.reply() => reply,
            () = expiry(Some(PATIENCE)) => {
                stayput_gpu_objects::log!(WARN, "still waiting for the actor {:?} to be placed and constructed", name.name);
                query.reply().await
            }
        };
        let Reply::Named(Named { peer, actor }) = reply? else { return Ok(Found::Nothing(query)) };
        let followed = is_supervisor(&peer).then(|| follow(runtime, &peer));
        let is_same_type = peer.name.rsplit_once('#').is_some_and(|it| it.0 == spec.name);
        let attach = async {
            let process = if let Some(slot) = &followed { slot.process().await? } else { peer };
            let attach = Attach { actor, types: spec.parts().map(|it| it.name.into()).collect() };
            runtime.ask(&process, attach).reply_and_refs().await
        };
        let replaceable = async {
            let slot = followed.clone().filter(|_| claim)?;
            // One that crashes over and over may never answer.
            if purpose != Purpose::Replace || !is_same_type {
                slot.follower.as_ref()?.stuck().await;
            }
            Some(slot)
        };
        let attached = tokio::select! {
            biased;
            Some(slot) = replaceable => return Ok(Found::Replaceable(slot)),
            attached = attach => attached,
        };
        match attached {
            Ok((Some(Attached { mailbox_limit, is_packed }), mut token)) => {
                return Ok(match followed {
                    Some(slot) if purpose == Purpose::Replace => Found::Replaceable(slot),
                    Some(slot) => Found::Actor(RawHandle::new(slot, mailbox_limit, is_packed)),
                    None => Found::Actor(RawHandle::new(token.remove(0), mailbox_limit, is_packed)),
                });
            }
            // The next incarnation will answer, or else the name is free.
            Ok((None, _)) | Err(Error::Died { .. }) if followed.is_some() => {
                expiry(Some(RESTART_PAUSE)).await
            }
            // The head has yet to hear of that.
            Ok((None, _)) => runtime.submit(Command::Head(ToHead::Unregister(name.clone(), actor))),
            // The head forgets a dead process's names.
            Err(Error::Died { .. }) if unreached.replace(actor) != Some(actor) => {}
            Err(error) => return Err(error),
        }
    }
}
