//! The settings of a process and of its cluster.
//!
//! Each setting comes from the first of these that has it: a flag, a `STAYPUT_*` variable, one
//! TOML file. A map, such as `labels`, comes whole from one of them. An empty value counts as unset.
//!
//! Only this module reads those variables. A driver or a command loads a [`Config`], and an agent
//! works out each worker's from its own with [`Config::for_worker`].

mod file;
mod launcher;
mod load;
mod network;
mod pass;
mod process;
mod table;
mod values;

pub use launcher::Launcher;
pub use load::Config;
pub(crate) use network::loopback;
pub use process::{Override, ProcessConfig};
pub use table::Setting;
