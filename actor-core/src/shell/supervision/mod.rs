//! Restartable actors.
//!
//! The head restarts them, from a recipe. A handle to one is a hold on an object of its *supervisor*,
//! an identity at the head that outlasts the incarnations, so handles are counted through every
//! restart by the ordinary ledger. Calls still go straight to the incarnation.

mod flat;
mod follower;
mod recipe;

use std::sync::Arc;
use std::time::Duration;

pub use flat::Flat;
pub use follower::{Follower, ListedCall};
use futures::future::join_all;
pub use recipe::{Recipe, from_bytes, to_bytes, too_large};
use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_scheduler::{SpawnSpec, Supervision, is_supervisor};
use stayput_transports::link::Peer;

use crate::Result;
use crate::proto::message::ActorOptions;
use crate::proto::request::Pin;
use crate::shell::calls::Source;
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;

/// How an actor is to be restarted.
#[derive(Clone)]
pub struct Policy {
    pub max_restarts: u32,
    pub backoff: Duration,
    pub supervisor: ProcessId,
    /// The supervisors of its gang, if that restarts as one.
    pub gang: Vec<ProcessId>,
    pub group_timeout: Option<Duration>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            max_restarts: 0,
            backoff: Duration::from_millis(100),
            supervisor: ProcessId::random(),
            gang: Vec::new(),
            group_timeout: None,
        }
    }
}

/// The object that a supervisor's handles hold.
pub fn handle_object(supervisor: ProcessId) -> ObjectId {
    ObjectId::new(supervisor, 0)
}

/// A handle's slot. Something must keep the actor alive until the head has recorded it.
pub fn follow(runtime: &Runtime, supervisor: &Arc<Peer>) -> Arc<Slot> {
    runtime.hold_covered(handle_object(supervisor.id), supervisor.clone())
}

/// Has the head start an actor, and gives its handle's slot once it has been constructed.
pub async fn supervise(
    runtime: &Runtime,
    policy: Policy,
    spec: SpawnSpec,
    options: ActorOptions,
    arguments: Vec<Source>,
) -> Result<Arc<Slot>> {
    let Policy { max_restarts, backoff, supervisor, gang, group_timeout } = policy;
    let (recipe, needed) = Recipe::write(runtime, options, group_timeout, &arguments)?;
    let (handles, objects): (Vec<_>, Vec<_>) =
        needed.iter().partition(|s| is_supervisor(&s.keeper));
    let follows = handles.iter().map(|handle| handle.keeper.id).collect();
    let supervision =
        Supervision { supervisor, spec, recipe, max_restarts, backoff, gang, follows };
    let mut query = super::query::supervision(runtime, supervision);
    let peer = query.reply().await?;
    let slot = follow(runtime, &peer);
    drop(query);

    // A keeper that is gone is the constructor's to report, since a spare may do.
    let pin = |slot: &&Arc<Slot>| {
        runtime.ask(&slot.keeper, Pin { object: slot.object, supervisor: peer.clone() })
    };
    let mut pins: Vec<_> = objects.iter().map(pin).collect();
    join_all(pins.iter_mut().map(|pin| pin.reply())).await;
    slot.process().await?;
    Ok(slot)
}
