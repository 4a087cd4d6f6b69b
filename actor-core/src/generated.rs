//! What the macros' output refers to. It may change in any release, since the macros change with it.

pub use stayput_gpu_objects::{DeviceKind, Envelope, STAYPUT_DEVICE_KINDS};
pub use stayput_transports::STAYPUT_TRANSPORTS;
pub use {linkme, serde};

pub use crate::__register as register;
pub use crate::actor::{
    ActorSpec, Dispatch, Failure, Fallible, LaneSpec, MethodSpec, NotResult, Probe, STAYPUT_ACTORS,
    State, into_value, local, publish, shared,
};
pub use crate::argument::{Arguments, Inputs};
pub use crate::entry::{STAYPUT_START_HOOKS, run_main, run_test, run_test_as_main};
pub use crate::handle::RawHandle;
pub use crate::service::STAYPUT_SERVICES;
pub use crate::spawn::spawn;
pub use crate::stream::Yields;
pub use crate::task::run_task;

/// Adds an entry to one of the link-time registries above.
#[doc(hidden)]
#[macro_export]
macro_rules! __register {
    ($registry:ident, $type:ty, $entry:expr) => {
        const _: () = {
            #[$crate::generated::linkme::distributed_slice($crate::generated::$registry)]
            #[linkme(crate = $crate::generated::linkme)]
            static __ENTRY: $type = $entry;
        };
    };
}
