//! What a proxy call runs, and what it takes to run it again.
//!
//! A derivation keeps the inputs that could not be made again. Of the others it keeps only their own
//! derivations, so a chain of results does not pin every link.

use std::sync::{Arc, Weak};

use crate::proto::spec::{ActorSpec, MethodSpec};
use crate::shell::calls::{Invocation, Source};
use crate::shell::needs::Requirements;
use crate::shell::slot::Slot;
use crate::{Error, Result};

/// How many calls back a result can be rebuilt from.
const DEPTH_LIMIT: usize = 64;

#[derive(Clone)]
pub enum Runner {
    Task(&'static ActorSpec, Arc<Requirements>),
    /// A restartable actor, by its handle's slot.
    Actor(Arc<Slot>),
}

#[derive(Clone)]
pub struct Callee {
    pub runner: Runner,
    pub method: &'static MethodSpec,
    /// A task's `actor` is filled in for each attempt.
    pub call: Arc<Invocation>,
}

enum Input {
    Kept(Source),
    Derived(Weak<Slot>, Option<Arc<Derivation>>),
}

pub struct Derivation {
    callee: Callee,
    inputs: Box<[Input]>,
    depth: usize,
}

impl Derivation {
    pub fn new(callee: &Callee, arguments: &[Source]) -> Arc<Self> {
        let mut depth = 0;
        let input = |source: &Source| {
            let derived =
                source.slot().and_then(|s| Some((s, s.proxy_call.as_ref()?.derivation()?)));
            let Some((slot, derivation)) = derived else { return Input::Kept(source.clone()) };
            let derivation = Some(derivation).filter(|earlier| earlier.depth < DEPTH_LIMIT);
            depth = depth.max(derivation.as_ref().map_or(0, |earlier| earlier.depth + 1));
            Input::Derived(Arc::downgrade(slot), derivation)
        };
        let (inputs, mut callee) = (arguments.iter().map(input).collect(), callee.clone());
        if let Runner::Task(_, needs) = &mut callee.runner {
            needs.loosen();
        }
        Arc::new(Self { callee, inputs, depth })
    }

    /// The call that makes the result again.
    pub fn callee(&self) -> Callee {
        let mut callee = self.callee.clone();
        let call = Arc::make_mut(&mut callee.call);
        let extras = call.header.extras();
        // Its caller's later calls may be waiting for this result.
        (extras.is_rebuild, extras.is_unordered, call.deadline) = (true, true, None);
        callee
    }

    /// The arguments. Those that have been freed are made again by proxy calls of their own, once each.
    pub fn arguments(
        &self,
        remake: &mut impl FnMut(&Arc<Self>) -> Result<Arc<Slot>>,
    ) -> Result<Vec<Source>> {
        let argument = |input: &Input| match input {
            Input::Kept(source) => Ok(source.clone()),
            Input::Derived(slot, derivation) => {
                Ok(Source::Object(match (slot.upgrade(), derivation) {
                    (Some(slot), _) => slot,
                    (None, Some(derivation)) => remake(derivation)?,
                    (None, None) => {
                        return Err(Error::usage(format!(
                            "its inputs were freed, and made more than {DEPTH_LIMIT} calls back"
                        )));
                    }
                }))
            }
        };
        self.inputs.iter().map(argument).collect()
    }
}
