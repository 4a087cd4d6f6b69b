//! What the library and the tests build on, and `stayput` does not re-export.

use stayput_scheduler::config::ProcessConfig;
use stayput_transports::Network;

pub use crate::group::member_of;
pub use crate::service::{Address, Service, keeper_death};
pub use crate::wait::expiry;

/// The settings that this process runs with, if it is in a cluster.
pub fn settings() -> Option<(ProcessConfig, Network)> {
    crate::runtime::Runtime::current().ok()?.settings.get().cloned()
}
