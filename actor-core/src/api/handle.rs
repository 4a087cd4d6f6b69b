//! Handles: making calls, and the runtime's own operations on an actor.
//!
//! Those operations are free functions, so that a handle's methods are the user's alone.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::argument::Arguments;
use crate::proto::message::CallHeader;
use crate::proto::request::Check;
use crate::proto::spec::{ANY, ActorSpec, MethodSpec};
use crate::shell::calls::{Invocation, call_actor};
use crate::shell::room::{Permit, Room};
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;
use crate::{Error, ObjectRef, Result, host};

/// The handle type that `#[stayput::actor]` makes for an actor: `TrainerHandle` for `Trainer`.
/// `#[stayput::interface]` makes one for a trait.
///
/// A handle can be cloned, stored and sent to other actors. The actor stops once the last is gone
/// and its queued calls have run.
///
/// Only the macro may implement this trait.
pub trait ActorHandle: Clone + Send + Sync + Serialize + DeserializeOwned + 'static {
    #[doc(hidden)]
    fn __spec() -> &'static ActorSpec;

    #[doc(hidden)]
    fn __from_raw(raw: RawHandle) -> Self;

    #[doc(hidden)]
    fn __raw(&self) -> &RawHandle;
}

/// A handle without its type: a hold on the result of the actor's constructor.
#[derive(Clone)]
pub struct RawHandle {
    pub(crate) slot: Arc<Slot>,
    mailbox_limit: usize,
    pub(crate) is_packed: bool,
    /// See [`via`].
    transport: Option<Arc<str>>,
}

impl RawHandle {
    pub(crate) fn new(slot: Arc<Slot>, mailbox_limit: usize, is_packed: bool) -> Self {
        slot.is_token.store(true, Ordering::Relaxed);
        Self { slot, mailbox_limit, is_packed, transport: None }
    }

    /// How many calls of this process's to the actor are unfinished.
    pub(crate) fn unfinished(&self) -> usize {
        self.slot.rooms.taken()
    }

    /// Sends a call. If it cannot be sent, the ref holds the reason.
    pub fn call<T>(
        &self,
        spec: &'static ActorSpec,
        method: u32,
        arguments: Arguments,
    ) -> ObjectRef<T> {
        self.send(spec, method, arguments, false)
    }

    /// Like [`call`](Self::call). If it `is_unordered`, this process's other calls may start before or
    /// after it.
    pub fn send<T>(
        &self,
        spec: &'static ActorSpec,
        method: u32,
        arguments: Arguments,
        is_unordered: bool,
    ) -> ObjectRef<T> {
        let (runtime, actor) = (&self.slot.runtime, &self.slot.keeper);
        let (number, deadline) = (method as usize, host::deadline());
        let method @ &MethodSpec { name, signature, lane, transport, .. } = &spec.methods[number];
        let transport = self.transport.clone().or_else(|| transport.map(Arc::from));
        let full = || Error::MailboxFull {
            actor: actor.name.clone(),
            lane: spec.lanes[lane].name.to_owned(),
            limit: self.mailbox_limit,
        };
        let send = || {
            if let Some(name) = &transport {
                runtime.transports.check_name(name).map_err(Error::usage)?;
            }
            let permit = Permit::take(&self.slot, self.room(spec), number).ok_or_else(full)?;
            let mut header = CallHeader::new(self.slot.object, signature, host::lineage());
            if transport.is_some() {
                header.extras().transport = transport;
            }
            if is_unordered {
                header.extras().is_unordered = true;
            }
            let call = Invocation { header, deadline };
            let slot = runtime.helping_with_call(|| {
                call_actor(&self.slot, method, call, arguments.prepare(runtime)?, permit)
            })?;
            stayput_gpu_objects::log!(DEBUG, actor = actor.name, method = name, call = %slot.object, "call sent");
            Ok(slot)
        };
        send().map_or_else(
            |error| ObjectRef::refused(runtime, error),
            |it| ObjectRef::due(it, deadline),
        )
    }

    fn room(&self, spec: &'static ActorSpec) -> &Room {
        self.slot.rooms.of(spec, self.mailbox_limit)
    }
}

/// Handles are equal when they lead to the same actor.
impl PartialEq for RawHandle {
    fn eq(&self, other: &Self) -> bool {
        self.slot.object == other.slot.object
    }
}

impl Eq for RawHandle {}

impl std::hash::Hash for RawHandle {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.slot.object.hash(state);
    }
}

impl fmt::Debug for RawHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.slot.keeper.name)
    }
}

/// A struct, so that a handle can be what a variant with a `tag` contains.
#[derive(Serialize, Deserialize)]
struct Handle {
    handle: (ObjectRef<()>, usize, bool, Option<Arc<str>>),
}

impl Serialize for RawHandle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { slot, mailbox_limit, is_packed, transport } = self.clone();
        Handle { handle: (ObjectRef::new(slot), mailbox_limit, is_packed, transport) }
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RawHandle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (actor, mailbox_limit, is_packed, transport) = match deserializer.is_human_readable() {
            true => Handle::deserialize(deserializer)?.handle,
            // It was stored in version 1.
            false => Deserialize::deserialize(deserializer)?,
        };
        Ok(Self { transport, ..Self::new(actor.slot, mailbox_limit, is_packed) })
    }
}

/// A handle whose calls move their arguments' tensors, and their results', by one transport alone.
///
/// It outranks a method's own `#[stayput(transport = "...")]`. If the transport cannot work, the
/// fetch fails and says why.
#[must_use = "only calls on the new handle use the transport"]
pub fn via<H: ActorHandle>(actor: &H, transport: &str) -> H {
    H::__from_raw(RawHandle { transport: Some(transport.into()), ..actor.__raw().clone() })
}

/// Whether an actor can use a transport: it has the library and the device. That loads the
/// library there, and the actor may be busy. An unknown name is an error. Cancel safe.
pub async fn has_transport(actor: &impl ActorHandle, transport: &str) -> Result<bool> {
    let slot @ Slot { runtime, .. } = &*actor.__raw().slot;
    runtime.transports.check_name(transport).map_err(Error::usage)?;
    let check = Check { transport: transport.to_owned() };
    Ok(runtime.ask(&slot.process().await?, check).reply().await?.is_ok())
}

/// Waits until this process may make another call on the actor's default lane. Cancel safe.
///
/// The room is not reserved: another task of this process may take it first.
pub async fn room<H: ActorHandle>(actor: &H) {
    actor.__raw().room(H::__spec()).until_free(0).await;
}

/// Like [`room`], for the lane with the given name. Cancel safe.
pub async fn room_in<H: ActorHandle>(actor: &H, lane: &str) -> Result<()> {
    let spec = H::__spec();
    let Some(position) = spec.lanes.iter().position(|known| known.name == lane) else {
        let known: Vec<_> = spec.lanes.iter().map(|lane| lane.name).collect();
        return Err(Error::usage(format!(
            "{} has no lane {lane:?}, only {}",
            spec.name,
            known.join(", ")
        )));
    };
    actor.__raw().room(spec).until_free(position).await;
    Ok(())
}

/// Inside a method or a constructor, a handle to the actor that runs it.
///
/// An actor that stores its own handle is never without one, so it runs until it is killed or the
/// program ends.
pub fn this<H: ActorHandle>() -> Result<H> {
    Runtime::current()?;
    let key = H::__spec().key;
    let host =
        host::current().filter(|host| key == ANY || host.spec.parts().any(|it| it.key == key));
    let raw =
        host.and_then(|it| Some(RawHandle::new(it.handle()?, it.mailbox_limit, it.is_packed)));
    let name = H::__spec().name;
    raw.map(H::__from_raw)
        .ok_or_else(|| Error::usage(format!("this() only works in a method of {name}")))
}
