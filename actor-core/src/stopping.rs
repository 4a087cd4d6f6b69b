//! Killing an actor, stopping it, and waiting for its end.

use std::sync::Arc;

use stayput_scheduler::ToHead;

use crate::handle::RawHandle;
use crate::protocol::Request;
use crate::slot::Slot;
use crate::system::Command;
use crate::{ActorHandle, Error};

/// Ends an actor's process at once, with no restart, and returns when it is gone.
///
/// Its unfinished calls and its objects fail with [`Error::Died`]. Tensors that were already
/// fetched from it stay valid. So do the refs to others' objects that it has given out.
///
/// An actor that was packed [beside](crate::Spawn::beside) another leaves the process running. Its
/// waiting and later calls fail; those that run go on to their end, and its objects stay. If that
/// process is frozen or cut off, this returns only once it answers or has died.
///
/// If the wait is dropped, the actor may still end.
pub async fn kill(actor: &impl ActorHandle) {
    let Slot { runtime, keeper, object, .. } = &*actor.__raw().slot;
    if actor.__raw().is_packed {
        return drop(runtime.mourn(keeper, Some(Request::Kill(*object))).answer().await);
    }
    runtime.submit(Command::Kill { process: keeper.id, tries: 0 });
    runtime.death_of(keeper).await;
}

/// Ends an actor in good order, whoever has a handle, and returns when it has been dropped.
///
/// The calls that it has got by then run, this process's earlier ones among them, and then its
/// `on_stop` hook. Later calls fail. Its objects stay readable until they are released.
///
/// It waits for as long as that takes, also for an actor that is frozen or cut off, which stops as
/// soon as it can hear. To give up, put a timeout around it and then [`kill`] the actor. [`watch`]
/// tells whether the hook and the drop succeeded.
///
/// If the wait is dropped, the actor may still end.
pub async fn stop(actor: &impl ActorHandle) {
    let slot @ Slot { runtime, keeper, object, follower, .. } = &*actor.__raw().slot;
    if follower.is_none() {
        return drop(runtime.mourn(keeper, Some(Request::Stop(*object))).answer().await);
    }
    if let Ok(process) = slot.process().await {
        let _ = runtime.mourn(&process, Some(Request::Ping)).answer().await;
    }
    runtime.submit(Command::Head(ToHead::Stop(keeper.id)));
    runtime.death_of(keeper).await;
}

/// Ends with the [`Error::Died`] that says how an actor ended, once it will not be restarted.
///
/// The future does not keep the actor alive. Cancel safe.
pub fn watch<H: ActorHandle>(actor: &H) -> impl Future<Output = Error> + Send + use<H> {
    let slot: &Arc<Slot> = &actor.__raw().slot;
    let request = slot.follower.is_none().then_some(Request::Outlive(slot.object));
    let mut asked = slot.runtime.mourn(&slot.keeper, request);
    async move { asked.answer().await.err().expect("the only answer is an end") }
}

/// For an actor that is packed beside another to serve it. Neither future keeps its actor alive.
impl RawHandle {
    /// Like [`watch`], for an actor of this process: it ends with this incarnation.
    pub fn watch_here(&self) -> impl Future<Output = Error> + Send + use<> {
        let Slot { runtime, object, .. } = &*self.slot;
        let mut asked = runtime.mourn(&runtime.me, Some(Request::Outlive(*object)));
        async move { asked.answer().await.err().expect("the only answer is an end") }
    }

    /// Once it is awaited, it stops an actor of this process.
    pub fn stop_here(&self) -> impl Future<Output = ()> + Send + use<> {
        let (runtime, token) = (self.slot.runtime.clone(), self.slot.object);
        async move { drop(runtime.ask(&runtime.me, Request::Stop(token)).answer().await) }
    }
}
