//! Sending calls.

use std::sync::Arc;
use std::time::Instant;

use stayput_gpu_objects::Envelope;
use stayput_transports::link::Peer;

use super::alike::{Last, share};
use super::command::Command;
use super::proxy_call::{self, Callee, Runner};
use super::room::Permit;
use super::runtime::Runtime;
use super::slot::Slot;
use crate::Result;
use crate::proto::message::{ActorOptions, CallHeader, Several};
use crate::proto::spec::MethodSpec;

/// An argument.
#[derive(Clone)]
pub enum Source {
    Value(Arc<Envelope>),
    Object(Arc<Slot>),
    Several(Several),
}

impl Source {
    pub fn slot(&self) -> Option<&Arc<Slot>> {
        if let Self::Object(slot) = self { Some(slot) } else { None }
    }
}

/// Puts arguments in another order.
pub fn reorder(arguments: Vec<Source>, order: &[usize]) -> Vec<Source> {
    let (mut whole, mut rest) = (Vec::new(), &arguments[..]);
    while let Some(first) = rest.first() {
        let parts = match *first {
            Source::Several(Several::List(len)) => len,
            Source::Several(Several::Some) => 1,
            _ => 0,
        };
        whole.extend(rest.split_off(..=parts.min(rest.len() - 1)));
    }
    order.iter().filter_map(|&at| whole.get(at).copied()).flatten().cloned().collect()
}

/// A call but for its arguments, which may be sent later or more than once.
#[derive(Clone, PartialEq)]
pub struct Invocation {
    pub header: CallHeader,
    /// That of the calls which it makes.
    pub deadline: Option<Instant>,
}

impl Invocation {
    pub fn shared(self) -> Arc<Self> {
        thread_local!(static LAST: Last<Invocation> = Last::default());
        share(&LAST, self)
    }
}

/// Calls the actor that a handle's slot stands for, and gives the result's.
pub fn call_actor(
    actor: &Arc<Slot>,
    method: &'static MethodSpec,
    call: Invocation,
    arguments: Vec<Source>,
    permit: Permit,
) -> Result<Arc<Slot>> {
    let Slot { runtime, keeper, follower, .. } = &**actor;
    let Some(follower) = follower else {
        return Ok(send_call(runtime, keeper, call, arguments, Some(permit)));
    };
    let send = |process: &_, (call, arguments, permit)| {
        send_call(runtime, process, call, arguments, Some(permit))
    };
    let sent = follower.send_directly((call, arguments, permit), method.retries > 0, send);
    sent.or_else(|(call, arguments, permit)| {
        let callee = Callee { runner: Runner::Actor(actor.clone()), method, call: call.shared() };
        proxy_call::start(runtime, callee, arguments, Some(permit))
    })
}

pub fn send_call(
    runtime: &Runtime,
    process: &Arc<Peer>,
    Invocation { mut header, deadline }: Invocation,
    arguments: Vec<Source>,
    permit: Option<Permit>,
) -> Arc<Slot> {
    if let Some(deadline) = deadline {
        header.extras().time_left = Some(deadline.saturating_duration_since(Instant::now()));
    }
    runtime.submit_births(1, |object| {
        let slot = Arc::new(Slot::new(runtime, object, process.clone()));
        (Command::Call { object, header, arguments, promise: slot.promise(permit) }, slot)
    })
}

/// Has a process make an actor, and gives its token.
pub fn construct(
    runtime: &Runtime,
    process: &Arc<Peer>,
    options: ActorOptions,
    arguments: Vec<Source>,
) -> Arc<Slot> {
    let options = Box::new(options);
    runtime.submit_births(1, |object| {
        let slot = Arc::new(Slot::new(runtime, object, process.clone()));
        (Command::Construct { object, options, arguments, promise: slot.promise(None) }, slot)
    })
}
