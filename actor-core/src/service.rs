//! What the library asks of an object's keeper: a hold by address, or a value derived from it.
//!
//! The system lane answers both, so the keeper's actors may be busy or gone.

use std::sync::Arc;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{CodecError, Envelope, ObjectId};
use stayput_transports::link::Peer;

use crate::host::note_wait;
use crate::request::Derive;
use crate::runtime::Runtime;
use crate::slot::Slot;
use crate::{Error, ObjectRef, Result, fetch, outline};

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

/// Names an object without holding it, so it serializes anywhere.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address {
    object: ObjectId,
    keeper: Arc<Peer>,
}

impl Address {
    /// An object's.
    pub fn of<T>(object: &ObjectRef<T>) -> Self {
        Self { object: object.slot.object, keeper: object.slot.keeper.clone() }
    }

    /// A new ref to the object, or [`Error::Lost`] if it has been freed.
    pub async fn hold<T>(&self) -> Result<ObjectRef<T>> {
        ask(&Runtime::current()?, &self.keeper, self.object, None).await
    }
}

/// Ends when an object's keeper is dead.
pub async fn keeper_death<T>(object: &ObjectRef<T>) -> Error {
    object.slot.runtime.death_of(&object.slot.keeper).await
}

impl Service {
    /// Has an object's keeper run this on its value, and keep the result. `argument` is plain data.
    pub async fn call<T, R>(
        &self,
        object: &ObjectRef<T>,
        argument: &(impl Serialize + ?Sized),
    ) -> Result<ObjectRef<R>> {
        let slot @ Slot { runtime, keeper, .. } = &*object.slot;
        let argument = postcard::to_stdvec(argument).expect("plain data serializes");
        let call = (self.name.to_owned(), bytes::Bytes::from(argument));
        let _wait = note_wait(&object.slot);
        match ask(runtime, keeper, slot.object, Some(call.clone())).await {
            // A copy, or a rebuild, is brought here whole.
            Err(error) if fetch::is_loss(&error) => {
                let value = fetch::value(&object.slot, None).await?;
                apply(runtime, value, call).await.map(ObjectRef::new)
            }
            other => other,
        }
    }

    /// At the keeper, the argument that [`call`](Self::call) was given.
    pub fn argument<A: DeserializeOwned>(bytes: &[u8]) -> Result<A> {
        let unreadable = |cause| format!("the argument of a service does not decode ({cause})");
        Ok(postcard::from_bytes(bytes).map_err(|cause| CodecError::custom(unreadable(cause)))?)
    }
}

async fn ask<R>(
    runtime: &Runtime,
    keeper: &Arc<Peer>,
    object: ObjectId,
    service: Option<(String, bytes::Bytes)>,
) -> Result<ObjectRef<R>> {
    runtime.ask(keeper, Derive { object, service }).one_ref().await.map(ObjectRef::new)
}

/// The keeper's side. It runs on the system lane's thread, and the service beside it.
pub(crate) async fn run(object: Arc<Slot>, call: (String, bytes::Bytes)) -> Result<Arc<Slot>> {
    match fetch::own_value(&object).await? {
        Ok(value) => apply(&object.runtime, value, call).await,
        Err(target) => {
            Ok(ask::<()>(&object.runtime, &target.keeper, target.object, Some(call)).await?.slot)
        }
    }
}

async fn apply(
    runtime: &Runtime,
    value: Arc<Envelope>,
    (name, argument): (String, bytes::Bytes),
) -> Result<Arc<Slot>> {
    let service = STAYPUT_SERVICES
        .iter()
        .chain([&outline::DESCRIBE, &outline::PICK])
        .find(|service| service.name == name)
        .ok_or_else(|| {
            Error::usage(format!("{} runs another program, which has no {name}", runtime.me.name))
        })?;
    let derived = runtime.system.spawn_blocking(move || (service.run)(&value, &argument)).await;
    Ok(Slot::publish(runtime, Ok(derived.map_err(|_| Error::Shutdown)??)))
}
