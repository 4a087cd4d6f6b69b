//! Actors on actix: handles, refs, lanes and the worker process.
//!
//! Programs use this crate through `stayput`; what that crate does not re-export is internal and
//! may change in any release.

mod actor;
mod argument;
mod ask;
pub mod chaos;
pub mod cluster;
pub mod console;
mod ending;
mod entry;
mod errand;
mod error;
mod fetch;
mod gang;
#[doc(hidden)]
pub mod generated;
mod group;
mod handle;
mod host;
mod inspection;
pub mod internal;
mod journal;
mod names;
mod needs;
mod object_ref;
mod offload;
mod outline;
mod placement_group;
mod pool;
mod protocol;
mod query;
mod replica;
mod request;
mod room;
mod runtime;
mod service;
mod slot;
mod spawn;
mod stats;
mod stopping;
mod stream;
mod supervision;
mod system;
mod task;
mod wait;
mod worker;

pub use argument::Arg;
pub use ending::is_cancelled;
pub use error::{Error, Result};
pub use fetch::{Fetch, FetchIntoError};
pub use gang::{Gang, SpawnGang};
pub use group::{FormGroup, Group};
pub use handle::{ActorHandle, has_transport, room, room_in, this, via};
pub use names::{named, named_in};
pub use needs::Needs;
pub use object_ref::{ObjectRef, put};
pub use offload::Offloadable;
pub use outline::{Outline, TensorInfo};
pub use placement_group::PlacementGroup;
pub use pool::Pool;
pub use protocol::skip_message;
pub use spawn::Spawn;
pub use stats::{StoreStats, local_store_stats, store_stats};
pub use stayput_scheduler::placement::{Packing, ResourceUsage};
pub use stayput_scheduler::{DeathCause, NodeInfo};
pub use stopping::{kill, stop, watch};
pub use stream::{RefStream, Yield};
pub use supervision::{checkpoint, incarnation, restored};
pub use wait::wait;
