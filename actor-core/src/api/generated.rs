//! What the macros' output refers to. It may change in any release, since the macros change with it.

pub use stayput_gpu_objects::{DeviceKind, Envelope, STAYPUT_DEVICE_KINDS};
pub use stayput_transports::STAYPUT_TRANSPORTS;
pub use {linkme, serde};

pub use super::argument::Arguments;
pub use super::entry::{STAYPUT_ACTORS, STAYPUT_START_HOOKS, run_main, run_test, run_test_as_main};
pub use super::handle::RawHandle;
pub use super::spawn::spawn;
pub use super::stream::Yields;
pub use super::task::{run_async_task, run_task};
pub use crate::__register as register;
pub use crate::host::actor::{ActorType, Dispatch, Serves, Share, State, construct, shared};
pub use crate::host::failure::{
    Failure, Fallible, NotResult, NotSerde, Probe, Returned, failure, left_out, publish,
};
pub use crate::host::inputs::{Inputs, Take};
pub use crate::proto::spec::{ActorSpec, LaneSpec, MethodSpec};
pub use crate::shell::service::STAYPUT_SERVICES;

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
