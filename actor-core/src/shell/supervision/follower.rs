//! One process's way to a restartable actor: the shell around its [`CallOrder`].
//!
//! Calls are submitted under the order's lock, so they reach the link in the order's order.

use std::pin::pin;
use std::sync::Arc;

use parking_lot::Mutex;
use stayput_gpu_objects::ProcessId;
use stayput_transports::link::Peer;
use tokio::sync::Notify;

use crate::proto::retries::CallOrder;
use crate::shell::calls::{Invocation, Source, send_call};
use crate::shell::proxy_call::ProxyCall;
use crate::shell::runtime::{Runtime, WeakRuntime};
use crate::{Error, Result};

struct Call {
    invocation: Arc<Invocation>,
    arguments: Box<[Source]>,
    proxy_call: Arc<ProxyCall>,
}

#[derive(Default)]
struct State {
    order: CallOrder<Arc<Peer>, Call>,
    /// Why no incarnation can be expected.
    failure: Option<Error>,
    /// Whether that is for good.
    has_ended: bool,
    /// Why none comes until another build replaces the actor.
    stuck: Option<String>,
    /// Whether this process is the actor. It then never turns to another incarnation.
    is_self: bool,
}

pub struct Follower {
    supervisor: ProcessId,
    runtime: WeakRuntime,
    state: Mutex<State>,
    changed: Notify,
}

impl Follower {
    /// The one follower of a supervisor's actor.
    pub fn of(runtime: &Runtime, supervisor: &Peer) -> Arc<Self> {
        let mut followers = runtime.followers.lock();
        let known = followers.entry(supervisor.id).or_default();
        known.upgrade().unwrap_or_else(|| {
            let (supervisor, runtime) = (supervisor.id, runtime.downgrade());
            let (state, changed) = Default::default();
            let follower = Arc::new(Follower { supervisor, runtime, state, changed });
            *known = Arc::downgrade(&follower);
            follower
        })
    }

    /// Has `send` make a call that needs no listing, or else gives `call` back.
    pub fn send_directly<C, R>(
        &self,
        call: C,
        has_retries: bool,
        send: impl FnOnce(&Arc<Peer>, C) -> R,
    ) -> Result<R, C> {
        let state = self.state.lock();
        match state.order.direct().filter(|_| !has_retries || state.is_self) {
            Some(process) => Ok(send(process, call)),
            None => Err(call),
        }
    }

    /// Lists a call, behind all that were made before. Each attempt is offered to `proxy_call`.
    pub fn list(
        self: &Arc<Self>,
        proxy_call: Arc<ProxyCall>,
        invocation: Arc<Invocation>,
        arguments: Vec<Source>,
        retries: u32,
    ) -> ListedCall {
        let call = Call { invocation, arguments: arguments.into(), proxy_call };
        let number = self.update(|state| state.order.handle_call(call, retries));
        ListedCall { follower: self.clone(), number }
    }

    /// The incarnation that serves, once every listed call has gone to it. Cancel safe.
    pub async fn serving(&self) -> Result<Arc<Peer>> {
        let failure = |state: &State| state.failure.clone().map(Err);
        self.until(|state| state.order.direct().cloned().map(Ok).or_else(|| failure(state))).await
    }

    /// Ends once no incarnation can come until another build replaces the actor. Cancel safe.
    pub async fn stuck(&self) {
        self.until(|state| state.stuck.as_ref().map(drop)).await
    }

    async fn until<T>(&self, find: impl Fn(&State) -> Option<T>) -> T {
        loop {
            let mut changed = pin!(self.changed.notified());
            changed.as_mut().enable();
            let Some(found) = find(&self.state.lock()) else {
                changed.await;
                continue;
            };
            return found;
        }
    }

    pub fn become_self(&self, me: Arc<Peer>) {
        self.handle_life(Some(me));
        self.state.lock().is_self = true;
    }

    pub fn handle_life(&self, serving: Option<Arc<Peer>>) {
        self.update(|state| {
            if !state.is_self && !state.has_ended {
                (state.failure, state.stuck) = (None, None);
                state.order.handle_life(serving);
            }
        });
    }

    pub fn handle_stuck(&self, why: String) {
        stayput_gpu_objects::log!(WARN, "{why}");
        self.update(|state| state.stuck = Some(why));
    }

    pub fn handle_closing(&self, process: ProcessId) {
        let State { order, is_self, .. } = &mut *self.state.lock();
        order.handle_closing(|serving| serving.id == process && !*is_self);
    }

    /// Once this returns, every call that `incarnation` will get from here has been submitted.
    pub fn stop_calling(&self, incarnation: Arc<Peer>) {
        let State { order, is_self, .. } = &mut *self.state.lock();
        if !*is_self {
            order.handle_closed(incarnation);
        }
    }

    /// Fails what waits for an incarnation: for good, or until there is news of one.
    pub fn fail_waiting(&self, error: Error, for_good: bool) {
        self.update(|state| {
            if !state.has_ended {
                (state.failure, state.has_ended) = (Some(error), for_good);
            }
            if for_good {
                state.order.handle_life(None);
            }
        });
    }

    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let runtime = self.runtime.upgrade();
        while let Some((runtime, (process, call))) = runtime.as_ref().zip(state.order.poll_send()) {
            let Call { invocation, arguments, proxy_call } = call;
            let attempt = send_call(
                runtime,
                process,
                Invocation::clone(invocation),
                arguments.to_vec(),
                None,
            );
            proxy_call.offer(Ok(attempt));
        }
        let refused = state.failure.clone().map(|error| (error, state.order.take_unsent()));
        drop(state);
        if let Some((error, calls)) = refused {
            calls.into_iter().for_each(|call| call.proxy_call.offer(Err(error.clone().into())));
        }
        self.changed.notify_waiters();
        result
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let Some(runtime) = self.runtime.upgrade() else { return };
        let mut followers = runtime.followers.lock();
        if followers.get(&self.supervisor).is_some_and(|known| known.strong_count() == 0) {
            followers.remove(&self.supervisor);
        }
    }
}

/// A listed call. Dropping this takes it off the list.
pub struct ListedCall {
    follower: Arc<Follower>,
    number: u64,
}

impl ListedCall {
    /// The last attempt was lost. True if another will be made.
    pub fn retry(&self, may_have_run: bool) -> bool {
        self.follower.update(|state| state.order.handle_loss(self.number, may_have_run))
    }
}

impl Drop for ListedCall {
    fn drop(&mut self) {
        self.follower.update(|state| state.order.handle_end(self.number));
    }
}
