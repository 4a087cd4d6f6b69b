//! What the library asks of an object's keeper: a hold by address, or a value derived from it.
//!
//! The system lane answers both, so the keeper's actors may be busy or gone.

use std::sync::Arc;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{CodecError, ObjectId};
use stayput_transports::link::Peer;

use crate::host::note_wait;
use crate::proto::request::{Derive, ServiceCall};
use crate::shell::fetch;
use crate::shell::runtime::Runtime;
use crate::shell::service::{Service, apply};
use crate::shell::slot::Slot;
use crate::{Error, ObjectRef, Result};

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
        let hold = Derive { object: self.object, service: None };
        Runtime::current()?.ask(&self.keeper, hold).one_ref().await.map(ObjectRef::new)
    }
}

/// Ends when an object's keeper is dead.
pub async fn keeper_death<T>(object: &ObjectRef<T>) -> Error {
    object.slot.runtime.death_of(&object.slot.keeper).await
}

/// Ends when an object's keeper is dead or cannot be reached.
pub async fn keeper_loss<T>(object: &ObjectRef<T>) -> Error {
    object.slot.runtime.loss_of(&object.slot.keeper).await
}

/// Whether an object's keeper is this process, or one whose tensors have so far all been mapped.
pub fn can_map_from<T>(object: &ObjectRef<T>) -> bool {
    let Slot { runtime, keeper, .. } = &*object.slot;
    let (kinds, forced) = (runtime.transports.kinds_seen(keeper.id), &runtime.config.transport);
    let can_map = |kind: &String| {
        let forced = forced.as_deref().filter(|name| runtime.transports.carries(name, kind));
        let path = runtime.transports.choose(keeper.id, kind, forced, false, &[]);
        matches!(path, Ok(Ok(path)) if path.can_map())
    };
    keeper.id == runtime.me.id || (!kinds.is_empty() && kinds.iter().all(can_map))
}

impl Service {
    /// Has an object's keeper run this on its value, and keep the result. `argument` is plain data.
    pub async fn call<T, R>(
        &self,
        object: &ObjectRef<T>,
        argument: &(impl Serialize + ?Sized),
    ) -> Result<ObjectRef<R>> {
        self.call_beside(object, None, argument).await
    }

    /// The same, and the function gets another of that keeper's objects too, unless it has been freed.
    pub async fn call_beside<T, R>(
        &self,
        object: &ObjectRef<T>,
        beside: Option<ObjectId>,
        argument: &(impl Serialize + ?Sized),
    ) -> Result<ObjectRef<R>> {
        let slot @ Slot { runtime, keeper, .. } = &*object.slot;
        let argument = postcard::to_stdvec(argument).expect("plain data serializes");
        let call = ServiceCall { name: self.name.to_owned(), argument: argument.into(), beside };
        let _wait = note_wait(&object.slot);
        let derive = Derive { object: slot.object, service: Some(call.clone()) };
        match runtime.ask(keeper, derive).one_ref().await {
            // A copy, or a rebuild, is brought here whole.
            Err(error) if fetch::is_loss(&error) => {
                let value = fetch::value(&object.slot, None).await?;
                apply(runtime, value, call).await.map(ObjectRef::new)
            }
            other => other.map(ObjectRef::new),
        }
    }

    /// At the keeper, the argument that [`call`](Self::call) was given.
    pub fn argument<A: DeserializeOwned>(bytes: &[u8]) -> Result<A> {
        let unreadable = |cause| format!("the argument of a service does not decode ({cause})");
        Ok(postcard::from_bytes(bytes).map_err(|cause| CodecError::custom(unreadable(cause)))?)
    }
}
