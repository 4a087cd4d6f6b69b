//! Decides which node runs what. It has no I/O and no clock, and equal events give equal decisions.
//!
//! The head feeds a [`Placer`] through its `handle_*` methods and then drains
//! [`Placer::poll_decision`].
//!
//! 1. Nothing is placed beyond what is free. Only a task that takes back the CPUs it lent, or a
//!    node that shrinks, puts a node over its capacity.
//! 2. A reservation has all of its bundles or none.
//! 3. Nothing new lands on a drained node.
//! 4. Whatever waits could be met if the open nodes were empty. All else is refused.
//! 5. Room goes to the oldest request that fits it. Nothing that fits waits, except behind room
//!    that [`Placer::handle_tick`] keeps, for a bounded time, for an older and larger claim. A claim
//!    that [stands in](Placer::handle_stand_in) for another has that one's age.

mod choose;
mod explain;
mod fairness;
mod index;
mod nodes;
mod placer;
mod plan;
mod queue;
mod room;
mod saving;
mod serve;
mod types;

pub use placer::Placer;
pub(crate) use room::CPU;
pub use types::{
    Capacity, ClaimId, Decision, Demand, NodeId, Packing, ReservationId, ResourceUsage, Strategy,
    Subject,
};
