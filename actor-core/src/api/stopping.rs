//! Killing an actor, stopping it, and waiting for its end.

use futures::FutureExt;
use stayput_scheduler::ToHead;

use super::handle::RawHandle;
use crate::proto::request::{Kill, Outlive, Ping, Stop};
use crate::shell::command::Command;
use crate::shell::slot::Slot;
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
        return drop(runtime.ask_patiently(keeper, Kill { actor: *object }).reply().await);
    }
    runtime.submit(Command::Kill(keeper.id));
    runtime.death_of(keeper).await;
}

/// Ends an actor in good order, whoever has a handle, and returns when it has been dropped.
///
/// The calls that it has got by then run, this process's earlier ones among them, and then its
/// `on_stop` hook. Later calls fail, but for those that a running method makes on its own actor. Its objects stay readable until they are released.
///
/// It waits for as long as that takes, also for an actor that is frozen or cut off, which stops as
/// soon as it can hear. To give up, put a timeout around it and then [`kill`] the actor. [`watch`]
/// tells whether the hook and the drop succeeded.
///
/// If the wait is dropped, the actor may still end.
pub async fn stop(actor: &impl ActorHandle) {
    let slot @ Slot { runtime, keeper, object, follower, .. } = &*actor.__raw().slot;
    if follower.is_none() {
        return drop(runtime.ask_patiently(keeper, Stop { actor: *object }).failure().await);
    }
    if let Ok(process) = slot.process().await {
        let _ = runtime.ask_patiently(&process, Ping {}).reply().await;
    }
    runtime.submit(Command::Head(ToHead::Stop(keeper.id)));
    runtime.death_of(keeper).await;
}

/// Ends with the [`Error::Died`] that says how an actor ended, once it will not be restarted.
///
/// The future does not keep the actor alive. Cancel safe.
pub fn watch<H: ActorHandle>(actor: &H) -> impl Future<Output = Error> + Send + use<H> {
    let Slot { runtime, keeper, object, follower, .. } = &*actor.__raw().slot;
    match follower {
        Some(_) => runtime.death_of(keeper).left_future(),
        None => runtime.ask_patiently(keeper, Outlive { actor: *object }).failure().right_future(),
    }
}

/// For an actor that is packed beside another to serve it. Neither future keeps its actor alive.
impl RawHandle {
    /// Like [`watch`], for an actor of this process: it ends with this incarnation.
    pub fn watch_here(&self) -> impl Future<Output = Error> + Send + use<> {
        let Slot { runtime, object, .. } = &*self.slot;
        runtime.ask_patiently(&runtime.me, Outlive { actor: *object }).failure()
    }

    /// Once it is awaited, it stops an actor of this process.
    pub fn stop_here(&self) -> impl Future<Output = ()> + Send + use<> {
        let (runtime, token) = (self.slot.runtime.clone(), self.slot.object);
        async move { drop(runtime.ask(&runtime.me, Stop { actor: token }).failure().await) }
    }
}
