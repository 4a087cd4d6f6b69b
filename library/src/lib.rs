//! What is built on actors and refs: pipeline channels, the unified tensor, the page pool,
//! resharding and versioned weights.
//!
//! Programs use this crate through `stayput`.

// The actor macro's output names these below `::stayput`, which depends on this crate.
extern crate self as stayput;

use stayput_actor_core::{ActorHandle, Arg, ObjectRef, Spawn, generated as __generated};

pub mod agreement;
pub mod pages;
pub mod pipeline;
pub mod python;
pub mod reshard;
mod timeout;
pub mod unified;
pub mod versions;
