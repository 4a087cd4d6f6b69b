//! Handles, refs and waits for a language whose types are known only at run time, and whose calls block.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use futures::future::{BoxFuture, ready};
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{Envelope, ObjectId};
use stayput_scheduler::{Query, ToHead};
use stayput_transports::link::Peer;

use super::cluster::LocalNode;
use super::handle::RawHandle;
use crate::host::note_wait;
use crate::proto::spec::{ANY, ActorSpec, LaneSpec};
use crate::shell::command::Command;
use crate::shell::fetch;
use crate::shell::query::{ask, snapshot};
use crate::shell::runtime::Runtime;
use crate::shell::slot::{Outcome, Slot};
use crate::shell::turns::lingering;
use crate::{
    ActorHandle, Error, Needs, ObjectRef, PlacementGroup, RefStream, Result, Spawn, Yield,
};

/// A handle to an actor of any type.
#[derive(Clone, Serialize, Deserialize)]
pub struct AnyActor(pub RawHandle);

impl ActorHandle for AnyActor {
    fn __spec() -> &'static ActorSpec {
        &ActorSpec {
            key: ANY,
            name: ANY,
            constructor_id: 0,
            lanes: &[LaneSpec { name: "default", limit: 1, threads: 1, ordered: true }],
            methods: &[],
            interfaces: &[],
            has_stop_hook: false,
        }
    }

    fn __from_raw(raw: RawHandle) -> Self {
        Self(raw)
    }

    fn __raw(&self) -> &RawHandle {
        &self.0
    }
}

/// An actor's identity, which outlasts its restarts.
pub fn actor_id(actor: &RawHandle) -> ObjectId {
    actor.slot.object
}

/// Has an actor that was spawned [`at_once`] stop once its calls have run, and does not wait.
pub fn begin_to_stop(actor: &RawHandle) {
    actor.slot.runtime.submit(Command::Head(ToHead::Stop(actor.slot.keeper.id)));
}

/// Makes a spawn end as soon as the head knows of the actor. Calls wait until it is constructed, and
/// fail if it cannot be.
pub fn at_once<H>(mut spawn: Spawn<H>, needs: Needs) -> Spawn<H> {
    (spawn.policy.is_awaited, spawn.needs) = (false, needs);
    spawn
}

/// Lets a task with these needs call [`make_task_last`].
pub fn may_be_last(mut needs: Needs) -> Needs {
    needs.0.may_be_last = true;
    needs
}

/// Gives this worker no task after the running one. It then ends once nothing needs its values.
pub async fn make_task_last() -> Result<()> {
    ask(Query::LastBooking).await
}

/// Blocks this thread for some work, or gives `None` at the deadline.
pub fn block_until<F: Future>(work: Pin<&mut F>, deadline: Instant) -> Option<F::Output> {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let runtime = Runtime::current().unwrap_or_else(|_| Runtime::dormant());
    let (mut work, waker) =
        (pin!(lingering(&runtime, work)), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        if let Poll::Ready(output) = work.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        thread::park_timeout(deadline.checked_duration_since(Instant::now())?);
    }
}

/// One ref for each part of a tuple of so many.
pub fn parts<T>(tuple: &ObjectRef<T>, count: usize) -> Vec<ObjectRef<T>> {
    tuple.slot.runtime.keep_pace();
    tuple.slot.parts(count).map(ObjectRef::new).collect()
}

/// A ref whose call has failed so.
pub fn failed<T>(error: Error) -> ObjectRef<T> {
    ObjectRef::refused(&Runtime::current().unwrap_or_else(|_| Runtime::dormant()), error)
}

/// Whether this process knows that a ref's call has ended.
pub fn is_finished<T>(object: &ObjectRef<T>) -> bool {
    object.slot.is_finished()
}

/// The error of a call that was not sent, since its caller has too many that are unfinished.
pub fn overflow<T>(call: &ObjectRef<T>) -> Option<Error> {
    let Outcome::Failed(error) = call.slot.outcome()? else { return None };
    matches!(*error, Error::MailboxFull { .. }).then(|| Error::clone(&error))
}

/// For a ref that nobody is going to read: logs the error, if its method returns one.
pub fn log_failure<T>(object: &ObjectRef<T>) {
    fn log(outcome: Outcome) {
        if let Outcome::Failed(error) = outcome
            && matches!(*error, Error::Method { .. })
        {
            stayput_gpu_objects::log!(WARN, "nobody has read this error: {error}");
        }
    }
    let (slot, runtime) = (object.slot.clone(), &object.slot.runtime);
    if !runtime.is_inherited() {
        match slot.outcome() {
            Some(outcome) => log(outcome),
            None => runtime.spawn_in_turns(async move { log(slot.finished().await) }).detach(),
        }
    }
}

/// A ref's value, which its reader is yet to decode. Cancel safe.
pub fn fetch_encoded<T>(object: &ObjectRef<T>) -> BoxFuture<'static, Result<Arc<Envelope>>> {
    if let Some(known) = object.slot.known() {
        return Box::pin(ready(known));
    }
    let slot = object.slot.clone();
    Box::pin(async move {
        let _wait = note_wait(&slot);
        fetch::value(&slot, None).await
    })
}

/// Cancels a task of this process's, and kills the worker that runs it.
pub fn cancel_by_force<T>(task: &ObjectRef<T>) -> Result<()> {
    let Slot { object, keeper, runtime, proxy_call, .. } = &*task.slot;
    let is_direct_call = object.origin() == runtime.me.id && keeper.id != runtime.me.id;
    if is_direct_call || proxy_call.as_ref().is_some_and(|call| !call.is_task()) {
        return Err(Error::usage(
            "force=True is not supported for an actor's call; leave it out, or kill() the actor",
        ));
    }
    let attempt = proxy_call.as_ref().and_then(|call| call.attempt());
    task.cancel();
    if let Some(running) = attempt.filter(|attempt| attempt.outcome().is_none()) {
        runtime.submit(Command::Kill(running.keeper.id));
    }
    Ok(())
}

/// Gives back a placement group, whoever still has a clone, and kills the restartable actors in it.
pub async fn remove_group(group: &PlacementGroup) -> Result<()> {
    ask(Query::RemoveGroup(group.reservation().0)).await
}

/// Has `call` send a call that takes the other end of a new stream. It gives that call's ref too.
pub fn stream<T>(
    call: impl FnOnce(Yield<T>) -> ObjectRef<T>,
) -> Result<(RefStream<T>, ObjectRef<T>)> {
    let mut made = None;
    let items = RefStream::open(&Runtime::current()?, |end| {
        ObjectRef::new(made.insert(call(end)).slot.clone())
    });
    Ok((items, made.expect("a stream opens with its call")))
}

/// This process, and its job's namespace.
pub fn surroundings() -> Result<(Arc<Peer>, String)> {
    Runtime::current().map(|runtime| (runtime.me.clone(), runtime.context.namespace.clone()))
}

/// Has the nodes look for a kind of accelerator. A driver's own do so only once one is asked for.
pub async fn discover(kind: &str) -> Result<()> {
    ask(Query::Discover(kind.to_owned())).await
}

/// Has a node offer these devices of a kind, in place of those that it would find.
pub fn with_devices(mut node: LocalNode, kind: &str, ids: Vec<String>) -> LocalNode {
    node.0.devices.insert(kind.to_owned(), Ok(ids));
    node
}

/// Has a node end its workers and leave, and does not wait for that.
pub async fn stop_node(name: &str) -> Result<()> {
    ask(Query::StopNode(name.to_owned())).await
}

/// The namespace and the name of each actor that has one.
pub async fn names() -> Result<Vec<(String, String)>> {
    let names = snapshot(&Runtime::current()?).await?.names;
    Ok(names.into_iter().map(|(it, _)| (it.namespace, it.name)).collect())
}
