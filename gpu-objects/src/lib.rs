//! Tensors, devices, arenas, the object store and its ledger of holders.
//!
//! This crate knows nothing of sockets. Programs use it through `stayput`; what that crate does
//! not re-export is internal and may change in any release.

pub mod budget;
mod codec;
pub mod cuda;
pub mod delta;
mod device;
mod dtype;
mod envelope;
mod error;
mod explained;
pub mod fork;
pub mod fp8;
mod free_list;
pub mod gather;
mod hold;
pub mod host;
mod ids;
mod landing;
mod layout;
pub mod ledger;
mod limits;
pub mod logging;
mod manifest;
mod memory_owner;
mod native;
mod paged;
mod region;
pub mod safetensors;
mod skeleton;
mod span;
mod storage;
mod store;
mod tensor;

pub use codec::{
    ANY_FLOAT_NAME, CodecError, HOLD_KEY, Structure, TENSOR_KEY, from_plain, serialize_as_member,
    to_plain,
};
pub use device::{
    BoxError, CollectiveBackend, Communicator, Device, DeviceBackend, DeviceContext, DeviceInfo,
    DeviceKind, DeviceMemory, DeviceUsage, Fence, Fences, GiveUp, Kind, Operation, ReduceOp,
    STAYPUT_DEVICE_KINDS, check_devices, device_usage,
};
pub use dtype::{DType, Element};
pub use envelope::{Envelope, INLINE_LIMIT_BYTES};
pub use error::TensorError;
pub use explained::Unavailable;
pub use hold::{Held, Hold};
pub use ids::{ObjectId, ProcessId, random_bytes};
pub use landing::{Buffers, Landing};
#[doc(hidden)]
pub use limits::name_limit;
pub use manifest::{Manifest, StoredManifest};
pub use memory_owner::{HoldersReply, MemoryOwner, Subject, add_memory_owner};
pub use native::{LibraryPaths, NativeLibrary};
pub use paged::Paged;
pub use region::{Region, RegionMut};
pub use skeleton::Skeleton;
pub use span::{Pinned, Span, SpanId, Wanted};
pub use storage::{StorageId, copies_on_write};
pub use store::{Store, Stored};
pub use tensor::{Tensor, TensorKey};
