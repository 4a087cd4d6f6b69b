//! This process as one incarnation of a restartable actor.
//!
//! It calls its own constructor, and keeps the token until the head retires it.

use std::sync::Arc;
use std::time::Duration;

use stayput_gpu_objects::{Envelope, ObjectId};
use stayput_scheduler::{DeathCause, Incarnation, ToHead};
use stayput_transports::group::Roster;
use stayput_transports::link::Peer;

use super::{Command, System};
use crate::group::DEFAULT_TIMEOUT;
use crate::handle::construct;
use crate::slot::Slot;
use crate::supervision::{Follower, Recipe, from_bytes, handle_object};
use crate::{Error, Result};

/// A retired actor stops once no call has come for this long, since its callers hear a moment later
/// than it does; or else after so many such spans.
const QUIET: Duration = Duration::from_millis(25);
const QUIET_SPANS: u32 = 40;

pub(super) struct Incarnate {
    /// What handles call the actor.
    handle: ObjectId,
    token: Arc<Slot>,
    group_timeout: Duration,
    /// How many calls have come.
    calls: u64,
    _follower: Arc<Follower>,
}

impl System {
    pub(super) fn incarnate(&mut self, incarnation: Incarnation) {
        let runtime = self.runtime.clone();
        let Incarnation { guardian, recipe, .. } = runtime.incarnation.get_or_init(|| incarnation);
        if self.incarnate.is_some() {
            return;
        }
        let follower = runtime.follower(guardian);
        follower.become_self(runtime.me.clone());
        let read = |recipe: Recipe| Ok((recipe.group_timeout, recipe.read(&runtime)?));
        match from_bytes(recipe).and_then(read) {
            Ok((group_timeout, (options, arguments))) => {
                self.incarnate = Some(Incarnate {
                    handle: handle_object(guardian.id),
                    token: construct(&runtime, &runtime.me, options, arguments),
                    group_timeout: group_timeout.unwrap_or(DEFAULT_TIMEOUT),
                    calls: 0,
                    _follower: follower,
                });
            }
            Err(error) => self.retire(DeathCause::Crashed(error.to_string())),
        }
    }

    /// The token of the actor that a handle's object stands for.
    pub(super) fn token_of(&mut self, handle: ObjectId) -> ObjectId {
        let Some(incarnate) = self.incarnate.as_mut().filter(|me| me.handle == handle) else {
            return handle;
        };
        incarnate.calls += 1;
        incarnate.token.object
    }

    /// Tells the head how the constructor ended, if `object` is its result.
    pub(super) fn note_constructed(&mut self, object: ObjectId, value: &Result<Arc<Envelope>>) {
        if self.incarnate.as_ref().is_none_or(|me| me.token.object != object) {
            return;
        }
        let Err(error) = value else { return self.head.send(ToHead::Constructed) };
        let is_first = self.runtime.incarnation.get().is_some_and(|me| me.number == 0);
        let is_own = |actor: &String| *actor == self.runtime.me.name;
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
        if !may_pass {
            self.head.send(ToHead::GiveUp(cause.clone()));
        }
        self.retire(cause);
    }

    /// Forms the gang's group, as its rank 0.
    pub(super) fn assemble(&mut self, members: Vec<Arc<Peer>>) {
        let Some(Incarnate { group_timeout: timeout, .. }) = self.incarnate else { return };
        let (runtime, id) = (self.runtime.clone(), self.runtime.own_object_id());
        let roster = Roster { id, members, timeout, forced_backend: None, is_default: true };
        tokio::spawn(async move {
            runtime.submit(match runtime.form_group(Arc::new(roster)).await {
                Ok(_) => Command::Head(ToHead::Assembled),
                Err(error) => Command::Retire(DeathCause::Crashed(error.to_string())),
            });
        });
    }

    /// `calls` had come when this was last asked.
    pub(super) fn stop_if_quiet(&mut self, calls: Option<u64>, spans: u32) {
        let Some(me) = &self.incarnate else { return };
        if calls == Some(me.calls) || spans == QUIET_SPANS {
            return self.stop_actor(me.token.object);
        }
        self.later(QUIET, Command::StopIfQuiet { calls: me.calls, spans: spans + 1 });
    }
}
