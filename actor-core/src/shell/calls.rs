//! Sending calls.

use std::sync::Arc;

use stayput_gpu_objects::Envelope;
use stayput_transports::link::Peer;

use super::command::Command;
use super::proxy_call::{self, Callee, Runner};
use super::room::Permit;
use super::runtime::Runtime;
use super::slot::Slot;
use crate::Result;
use crate::proto::message::{ActorOptions, CallHeader};
use crate::proto::spec::{ActorSpec, MethodSpec};

/// An argument.
#[derive(Clone)]
pub enum Source {
    Value(Arc<Envelope>),
    Object(Arc<Slot>),
}

impl Source {
    pub fn slot(&self) -> Option<&Arc<Slot>> {
        if let Self::Object(slot) = self { Some(slot) } else { None }
    }
}

/// Calls the actor that a handle's slot stands for, and gives the result's.
pub fn call_actor(
    actor: &Arc<Slot>,
    spec: &'static ActorSpec,
    header: CallHeader,
    arguments: Vec<Source>,
    permit: Permit,
) -> Result<Arc<Slot>> {
    let Slot { runtime, keeper, follower, .. } = &**actor;
    let Some(follower) = follower else {
        return Ok(send_call(runtime, keeper, header, arguments, Some(permit)));
    };
    let MethodSpec { retries, rebuilds, .. } = spec.methods[header.method as usize];
    let send = |process: &_, (header, arguments, permit)| {
        send_call(runtime, process, header, arguments, Some(permit))
    };
    let sent = follower.send_directly((header, arguments, permit), retries > 0, send);
    sent.or_else(|(header, arguments, permit)| {
        let callee =
            Callee { spec, runner: Runner::Actor(actor.clone()), header, retries, rebuilds };
        proxy_call::start(runtime, callee, arguments, Some(permit))
    })
}

pub fn send_call(
    runtime: &Runtime,
    process: &Arc<Peer>,
    header: CallHeader,
    arguments: Vec<Source>,
    permit: Option<Permit>,
) -> Arc<Slot> {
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
