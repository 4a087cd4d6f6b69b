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
pub use follower::Follower;
use futures::future::join_all;
pub use recipe::{Recipe, read_checkpoint, to_bytes, too_large};
use stayput_gpu_objects::{ObjectId, ProcessId};
use stayput_scheduler::{Query, Reply, SpawnSpec, Supervision, is_supervisor};
use stayput_transports::link::Peer;

use crate::Result;
use crate::proto::message::ActorOptions;
use crate::proto::request::Pin;
use crate::shell::calls::Source;
use crate::shell::query::Queried;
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
    /// Whether its spawn waits for its constructor.
    pub is_awaited: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            max_restarts: 0,
            backoff: Duration::from_millis(100),
            supervisor: ProcessId::random(),
            gang: Vec::new(),
            group_timeout: None,
            is_awaited: true,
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

/// A restartable actor that is about to be asked for.
pub struct Terms {
    supervision: Supervision,
    /// The objects that its constructor needs.
    objects: Vec<Arc<Slot>>,
    /// The restartable actors that it needs, until the head keeps them for it.
    _handles: Vec<Arc<Slot>>,
    is_awaited: bool,
}

impl Terms {
    pub fn new(
        runtime: &Runtime,
        policy: Policy,
        spec: SpawnSpec,
        options: ActorOptions,
        arguments: &[Source],
    ) -> Result<Self> {
        let Policy { max_restarts, backoff, supervisor, gang, group_timeout, is_awaited } = policy;
        let (recipe, needed) = Recipe::write(runtime, options, group_timeout, arguments)?;
        let (_handles, objects): (Vec<_>, Vec<_>) =
            needed.into_iter().partition(|slot| is_supervisor(&slot.keeper));
        let follows = _handles.iter().map(|handle| handle.keeper.id).collect();
        let supervision =
            Supervision { supervisor, spec, recipe, max_restarts, backoff, gang, follows };
        Ok(Self { supervision, objects, _handles, is_awaited })
    }

    /// Has the head start the actor, and gives its handle's slot. One that is awaited has been
    /// constructed by then.
    pub async fn supervise(self, runtime: &Runtime) -> Result<Arc<Slot>> {
        let mut query = super::query::supervision(runtime, self.supervision);
        let peer = query.reply().await?;
        let slot = follow(runtime, &peer);
        drop(query);
        pin(&slot, self.objects.iter().map(|it| (it.object, it.keeper.clone())), true).await;
        if self.is_awaited {
            slot.process().await?;
        }
        Ok(slot)
    }

    /// Has the head put it in the place of the actor that `slot` stands for. False if that was to be
    /// done only to one that is stuck, and it is stuck no more.
    pub async fn replace(&self, slot: &Arc<Slot>, only_if_stuck: bool) -> Result<bool> {
        let terms =
            Box::new(Supervision { supervisor: slot.keeper.id, ..self.supervision.clone() });
        let mut query = Queried::new(&slot.runtime, Query::Replace { terms, only_if_stuck });
        let Reply::Replaced(old_recipe) = query.reply().await? else { return Ok(false) };
        pin(slot, self.objects.iter().map(|it| (it.object, it.keeper.clone())), true).await;
        let is_needless = |(object, keeper): &recipe::Pinned| {
            !is_supervisor(keeper) && self.objects.iter().all(|it| it.object != *object)
        };
        let old = Recipe::open(&old_recipe).into_iter().flat_map(Recipe::pinned);
        pin(slot, Vec::from_iter(old.filter(is_needless)), false).await;
        Ok(true)
    }
}

/// Tells keepers whether an actor's supervisor holds their objects. One that is gone is the
/// constructor's to report, since a spare may do.
async fn pin(actor: &Slot, objects: impl IntoIterator<Item = recipe::Pinned>, is_pinned: bool) {
    let pin = |(object, keeper)| {
        actor.runtime.ask(&keeper, Pin { object, supervisor: actor.keeper.clone(), is_pinned })
    };
    let mut pins = Vec::from_iter(objects.into_iter().map(pin));
    join_all(pins.iter_mut().map(|pin| pin.reply())).await;
}
