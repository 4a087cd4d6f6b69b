//! What the library and the tests build on, and `stayput` does not re-export.

use stayput_scheduler::config::ProcessConfig;
use stayput_transports::Network;

pub use super::entry::{PYTHON_WORKER, linked_type};
pub use super::group::member_of;
pub use super::service::{Address, can_map_from, keeper_death, keeper_loss};
pub use super::wait::expiry;
pub use crate::shell::service::Service;

/// The settings that this process runs with, if it is in a cluster.
pub fn settings() -> Option<(ProcessConfig, Network)> {
    let runtime = crate::shell::runtime::Runtime::current().ok()?;
    Some((runtime.config.clone(), runtime.network.clone()))
}
