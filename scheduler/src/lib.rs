//! The head, which places and knows every process, and the node agent, which starts and reaps workers.
//!
//! This crate knows nothing of actor types or tensor contents. Programs use it through `stayput`;
//! what that crate does not re-export is internal and may change in any release.

mod agent;
pub mod config;
mod control;
mod embedded;
mod error;
mod failure;
mod head;
mod hub;
mod local;
#[doc(hidden)]
pub mod membership;
mod net_devices;
mod output;
pub mod placement;
mod programs;
mod protocol;
mod records;
mod remote;
pub mod retention;
mod session;
pub mod signals;
mod snapshot;
mod store;
mod tether;
mod visits;
mod worker;

pub use control::Control;
pub use error::{ConfigError, Refusal, StartError, StoreError};
pub use failure::{
    CopySearch, Fault, Incarnation, KEPT_LIMIT_BYTES, Life, Supervision, is_supervisor,
    supervisor_peer,
};
pub use local::LocalCluster;
pub use output::plain;
pub use programs::Program;
pub use protocol::{
    Boot, Channel, Checkpoints, Claim, Cleanup, Context, Death, DeathCause, FromHead, JobSpec,
    Name, Named, Place, Query, QueryId, Reply, SpawnSpec, Stopped, ToHead,
};
pub use remote::{HeadServer, Standing, run_node, secret, upload};
pub use session::{Joined, Session, was_cut_short};
pub use snapshot::{
    JobId, JobInfo, Log, Mishap, NodeInfo, ProcessInfo, ProcessState, ReservationInfo, Role,
    Snapshot, WaitingTasks,
};
pub use store::delete_store;
pub use tether::processes;
pub use visits::Alone;
pub use worker::{attach_to_agent, is_worker};
