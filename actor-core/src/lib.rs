//! Actors on actix: handles, refs, lanes and the worker process.
//!
//! Programs use this crate through `stayput`; what that crate does not re-export is internal and
//! may change in any release. Each of its four layers imports only those below it: `api`, `host`,
//! `shell`, `proto`.

mod api;
mod host;
#[doc(hidden)]
pub mod proto;
#[doc(hidden)]
pub mod shell;

pub use api::argument::Arg;
pub use api::checkpoint::{checkpoint, incarnation, restored};
pub use api::deadline::{time_left, with_deadline, without_deadline};
pub use api::fetch::{Fetch, FetchIntoError};
pub use api::gang::{Gang, SpawnGang};
#[doc(hidden)]
pub use api::generated;
pub use api::group::{FormGroup, Group};
pub use api::handle::{ActorHandle, has_transport, room, room_in, this, via};
pub use api::names::{named, named_in};
pub use api::needs::Needs;
pub use api::object_ref::{ObjectRef, is_cancelled, put};
pub use api::offload::Offloadable;
pub use api::outline::{Outline, TensorInfo};
pub use api::placement_group::PlacementGroup;
pub use api::pool::Pool;
pub use api::spawn::Spawn;
pub use api::stats::{local_store_stats, store_stats};
pub use api::stopping::{kill, stop, watch};
pub use api::stream::{RefStream, Yield};
pub use api::wait::{try_join_all, wait};
pub use api::{chaos, cluster, console, driver, internal};
pub use proto::error::{Error, Result};
pub use proto::inspection::StoreStats;
pub use stayput_scheduler::placement::{Packing, ResourceUsage};
pub use stayput_scheduler::{DeathCause, NodeInfo};
