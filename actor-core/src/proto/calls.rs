//! What other processes owe to this one: the outcomes of calls, and the replies to requests.
//!
//! Invariants:
//! 1. Each wait ends once: by its answer, by its withdrawal, or by the loss of its peer.
//! 2. A *patient* request outlasts its peer's silence, and only that peer's death fails it.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use stayput_gpu_objects::{ObjectId, ProcessId};

use super::request::RequestId;
use crate::Error;

pub enum Action<C, R> {
    /// The call's keeper will not say how it ended.
    Lose(C, Error),
    Fail(R, Error),
}

/// With `C` what waits for a call, and `R` what waits for a request.
pub struct Calls<C, R> {
    calls: FxHashMap<ObjectId, (ProcessId, C)>,
    requests: FxHashMap<RequestId, (ProcessId, R)>,
    patient: FxHashMap<RequestId, (ProcessId, R)>,
    actions: VecDeque<Action<C, R>>,
}

impl<C, R> Default for Calls<C, R> {
    fn default() -> Self {
        let (calls, requests, patient, actions) = Default::default();
        Self { calls, requests, patient, actions }
    }
}

impl<C, R> Calls<C, R> {
    pub fn poll_action(&mut self) -> Option<Action<C, R>> {
        self.actions.pop_front()
    }

    pub fn call(&self, object: ObjectId) -> Option<&C> {
        self.calls.get(&object).map(|(_, waiter)| waiter)
    }

    /// The processes whose silence would end a wait.
    pub fn awaited(&self) -> impl Iterator<Item = ProcessId> {
        self.calls.values().map(|it| it.0).chain(self.requests.values().map(|it| it.0))
    }

    /// Whether there is none of those.
    pub fn is_idle(&self) -> bool {
        self.calls.is_empty() && self.requests.is_empty()
    }

    /// `keeper` has been sent the call that makes `object`, or has been asked how that ended.
    pub fn handle_call(&mut self, object: ObjectId, keeper: ProcessId, waiter: C) {
        self.calls.insert(object, (keeper, waiter));
    }

    /// Its outcome has come, or is not waited for any more.
    pub fn handle_call_end(&mut self, object: ObjectId) -> Option<C> {
        self.calls.remove(&object).map(|(_, waiter)| waiter)
    }

    /// A request is about to be sent, to a peer that can be reached or else cannot for this reason.
    /// True if it is to be sent.
    pub fn handle_request(
        &mut self,
        id: RequestId,
        (to, reached): (ProcessId, Result<(), Error>),
        is_patient: bool,
        waiter: R,
    ) -> bool {
        match reached {
            Ok(()) if !is_patient => self.requests.insert(id, (to, waiter)),
            Ok(()) | Err(Error::Unreachable { .. }) if is_patient => {
                self.patient.insert(id, (to, waiter))
            }
            reached => {
                self.actions.extend(reached.err().map(|error| Action::Fail(waiter, error)));
                return false;
            }
        };
        true
    }

    pub fn handle_reply(&mut self, id: RequestId) -> Option<R> {
        self.requests.remove(&id).or_else(|| self.patient.remove(&id)).map(|(_, waiter)| waiter)
    }

    /// For a patient request it gives the peer, which may keep a record of it.
    pub fn handle_withdrawal(&mut self, id: RequestId) -> Option<ProcessId> {
        self.requests.remove(&id);
        self.patient.remove(&id).map(|(peer, _)| peer)
    }

    pub fn handle_silence(&mut self, process: ProcessId, error: &Error) {
        let calls = self.calls.extract_if(|_, (keeper, _)| *keeper == process);
        self.actions.extend(calls.map(|(_, (_, waiter))| Action::Lose(waiter, error.clone())));
        self.actions.extend(fail(&mut self.requests, process, error));
    }

    pub fn handle_death(&mut self, process: ProcessId, error: &Error) {
        self.handle_silence(process, error);
        self.actions.extend(fail(&mut self.patient, process, error));
    }
}

fn fail<C, R>(
    requests: &mut FxHashMap<RequestId, (ProcessId, R)>,
    process: ProcessId,
    error: &Error,
) -> impl Iterator<Item = Action<C, R>> {
    let its = requests.extract_if(move |_, (peer, _)| *peer == process);
    its.map(|(_, (_, waiter))| Action::Fail(waiter, error.clone()))
}
