//! What the library builds on, and `stayput` does not re-export.

pub use crate::group::member_of;
pub use crate::service::{Address, Service, keeper_death};
pub use crate::wait::expiry;
