//! This process as one incarnation of a restartable actor.
//!
//! Invariants:
//! 1. The head hears once how the constructor ended, and whether another try could go better.
//! 2. A retired incarnation stops once its calls have ceased, or after a second in any case. Its
//!    callers hear a moment later than it does.
//! 3. It does not wait for ever for its calls' arguments, since its successor may have to make them.

use std::collections::VecDeque;
use std::time::Duration;

use stayput_gpu_objects::ObjectId;
use stayput_scheduler::{DeathCause, ToHead};

use crate::Error;

/// A span with no call in it is a quiet one.
pub const SPAN: Duration = Duration::from_millis(25);
const SPANS_LIMIT: u32 = 40;
/// For how many detection times none of its calls may run.
const STALLS_LIMIT: u32 = 12;

pub enum Action {
    Tell(ToHead),
    /// End the process.
    Fail(DeathCause),
    /// Stop the actor with this token.
    Stop(ObjectId),
    /// Report when a span has passed.
    AwaitSpan,
    /// After a detection time, report whether a call runs, unless all have ended.
    AwaitProgress,
    /// Decline the calls that this actor has not started.
    Decline(ObjectId),
}

pub struct Incarnation {
    name: String,
    /// How many there were before.
    number: u32,
    /// What handles call the actor.
    handle: ObjectId,
    token: ObjectId,
    was_called: bool,
    spans: u32,
    stalls: u32,
    actions: VecDeque<Action>,
}

impl Incarnation {
    pub fn new(name: String, number: u32, handle: ObjectId, token: ObjectId) -> Self {
        let (was_called, spans, stalls, actions) = Default::default();
        Self { name, number, handle, token, was_called, spans, stalls, actions }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// A message names an actor by `handle`. It gives that actor's token.
    pub fn handle_use(&mut self, handle: ObjectId) -> ObjectId {
        self.was_called |= handle == self.handle;
        if handle == self.handle { self.token } else { handle }
    }

    /// A call has ended, which may be the constructor's.
    pub fn handle_result(&mut self, object: ObjectId, error: Option<&Error>) {
        // A short call may begin and end between two looks.
        self.stalls = 0;
        if object != self.token {
            return;
        }
        let Some(error) = error else {
            return self.actions.push_back(Action::Tell(ToHead::Constructed));
        };
        let (is_first, is_own) = (self.number == 0, |actor: &String| *actor == self.name);
        let cause = match error {
            Error::Panic { actor, .. } if is_own(actor) => DeathCause::Panicked(error.to_string()),
            _ => DeathCause::Crashed(error.to_string()),
        };
        // A first start that fails in good order has bad arguments, and a lost argument stays lost.
        let may_pass = match error {
            Error::Panic { actor, .. } | Error::Died { actor, .. } => is_own(actor),
            Error::Method { actor, .. } => is_own(actor) && !is_first,
            Error::Unreachable { .. }
            | Error::Transfer { .. }
            | Error::Tensor(_)
            | Error::Refused { .. } => !is_first,
            _ => false,
        };
        self.actions.extend((!may_pass).then(|| Action::Tell(ToHead::GiveUp(cause.clone()))));
        self.actions.push_back(Action::Fail(cause));
    }

    pub fn handle_retirement(&mut self) {
        self.was_called = false;
        self.actions.push_back(Action::AwaitSpan);
    }

    pub fn handle_span(&mut self) {
        self.spans += 1;
        let goes_on = std::mem::take(&mut self.was_called) && self.spans < SPANS_LIMIT;
        match goes_on {
            true => self.actions.push_back(Action::AwaitSpan),
            false => self.actions.extend([Action::Stop(self.token), Action::AwaitProgress]),
        }
    }

    pub fn handle_progress(&mut self, runs_a_call: bool) {
        self.stalls = if runs_a_call { 0 } else { self.stalls + 1 };
        let goes_on = self.stalls < STALLS_LIMIT;
        self.actions.push_back(if goes_on {
            Action::AwaitProgress
        } else {
            Action::Decline(self.token)
        });
    }
}
