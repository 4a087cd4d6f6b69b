//! A distributed actor runtime whose tensors stay where they are made.
//!
//! Each actor is a process. A call returns an [`ObjectRef`] at once; pass that to another actor,
//! and the tensors in it go straight there by the fastest path there is. They are freed when the
//! last ref is dropped.
//!
//! Start at [`actor`] and [`main`]. The README has a whole program, and `docs/` the manual.
//!
//! # What is promised
//!
//! 1. **A program that follows the user docs keeps working.** It is broken only where users gain,
//!    with the upgrade step in `CHANGELOG.md`. Everything else changes freely, and no code is kept
//!    only so that old programs run.
//! 2. **Stored data keeps opening,** unchanged or through a tested migration. Every stored format
//!    carries a version.
//!
//! The user docs are this documentation, the README, and the manual's guide and reference. A program
//! may count on `main`, methods and tasks running inside a tokio 1 runtime.
//!
//! A later release may add items, methods and trait implementations, provided methods to any trait,
//! and variants and fields to whatever is `#[non_exhaustive]`. These, for example, change freely:
//!
//! - items that are hidden from this documentation, and the code that the macros write;
//! - the crates that this one is made of, such as `stayput-actor-core`;
//! - the text of errors, of reasons and of `Debug`;
//! - the type of the future behind an `.await`, beyond its output and its being `Send`;
//! - the serde form of this crate's types, and all else that passes between processes. Every
//!   process of a cluster must be built with the same release.

mod library;
#[cfg(doctest)]
mod manual;
mod registration;

#[doc(no_inline)]
pub use half::{bf16, f16};
pub use library::*;
#[doc(hidden)]
pub use stayput_actor_core::generated as __generated;
pub use stayput_actor_core::{
    ActorHandle, Arg, DeathCause, Error, Fetch, FetchIntoError, Gang, Needs, ObjectRef,
    Offloadable, Outline, Packing, PlacementGroup, Pool, RefStream, Result, Spawn, SpawnGang,
    StoreStats, TensorInfo, Yield, checkpoint, has_transport, incarnation, is_cancelled, kill,
    local_store_stats, named, named_in, put, restored, room, room_in, stop, store_stats, this,
    time_left, try_join_all, via, wait, watch, with_deadline, without_deadline,
};
pub use stayput_gpu_objects::{
    BoxError, CodecError, DType, Device, Element, ObjectId, ProcessId, Tensor, TensorError,
    safetensors,
};
/// For a type `Trainer` it adds `Trainer::spawn`, which takes the arguments of `new`, and the type
/// `TrainerHandle`, which has every method of the block that takes `&self` or `&mut self`. With no
/// `new`, the actor is made by `Default`. Put helpers in another `impl` block.
///
/// Parameters and results are serde types. A method may be async, and may return a `Result` whose
/// error converts to `Box<dyn Error>`. One with a [`Yield`] parameter gives its caller a stream.
///
/// Calls run one at a time, in each caller's order, on the default lane. A `&self` method of a
/// `Send + Sync` type can have a lane of its own instead:
///
/// ```
/// # #[derive(Default)] struct Server;
/// #[stayput::actor(lane(requests, limit = 64, unordered))]
/// impl Server {
///     #[stayput(lane = requests)]
///     async fn answer(&self, prompt: String) -> String {
///         prompt.to_uppercase()
///     }
/// }
/// ```
///
/// | Lane option | Meaning | Default |
/// |---|---|---|
/// | `limit = N` | how many calls run at once | 1 |
/// | `threads = N` | on at most how many threads | 1 if all its methods are async, else `limit` |
/// | `unordered` | a call starts when its arguments are ready, not in its caller's order | ordered |
///
/// `#[stayput::actor(unordered)]` does the last for the default lane, and
/// `#[stayput::actor(implements(Model))]` names the actor's [interfaces](interface).
///
/// | In `#[stayput(..)]` on a method | Meaning |
/// |---|---|
/// | `lane = NAME` | it runs on that lane |
/// | `transport = "nixl"` | the tensors of its arguments and its result move by that transport alone |
/// | `retries = N` | a call is sent again, up to `N` times, if its [restartable](Spawn::max_restarts) actor dies under it |
/// | `rebuild` | it always gives the same result, so it is also run again for one that is lost; `retries` is then 3 unless given |
/// | `batch = N` | its parameters and its result are `Vec`s, with an element for each of up to `N` calls |
/// | `batch_wait_ms = N` | how long a batch that is not full waits for more calls; 2 unless given |
/// | `on_start` | it is not on the handle, and runs after the constructor, at every start |
/// | `on_stop` | it is not on the handle, and runs before the actor is dropped in good order |
///
/// A hook takes no arguments and no other option.
pub use stayput_macros::actor;
/// For a trait `Model` it adds `ModelHandle`, which has every method that takes `&self` or
/// `&mut self`. That leads to any actor that implements the trait, so a client needs only the trait.
/// Lanes and the methods' options are written on the trait, as for an [`actor`].
///
/// ```
/// #[stayput::interface]
/// trait Model {
///     fn answer(&self, prompt: String) -> String;
/// }
///
/// #[derive(Default)]
/// struct Parrot;
///
/// #[stayput::actor(implements(Model))]
/// impl Parrot {}
///
/// impl Model for Parrot {
///     fn answer(&self, prompt: String) -> String {
///         prompt
///     }
/// }
///
/// # #[stayput::main] async fn main() -> stayput::Result<()> {
/// let model: ModelHandle = Parrot::spawn().await?.into();
/// assert_eq!(model.answer("hello").await?, "hello");
/// # Ok(()) }
/// ```
///
/// Where `implements` names a trait, its handle must have the same path.
pub use stayput_macros::interface;
/// Actors run in this same binary, started again, and never run `main`. When `main` returns they
/// get a second to finish their calls, and are then killed. `on_stop` hooks and drops get
/// `stop_timeout_ms`; if one is cut short, the program exits with 1.
pub use stayput_macros::main;
/// For a function `resize` it adds `resize::call(..)`, which takes the same arguments, or refs to
/// them, and returns a ref to the result at once. The function runs on a warm worker, near its
/// largest input, once its arguments are finished. `resize(..)` still calls it here.
///
/// ```
/// #[stayput::task(cpus = 0.5)]
/// fn square(x: u64) -> u64 {
///     x * x
/// }
///
/// # #[stayput::main] async fn main() -> stayput::Result<()> {
/// assert_eq!(square::call(square::call(3)).await?, 81);
/// let spread = square::call_with(square::needs().spread(), 4);
/// # assert_eq!(spread.await?, 16); Ok(()) }
/// ```
///
/// The options are `cpus`, which is 1 by default, `gpus` and `retries`. [`Needs`] has the rest.
///
/// A task is taken to be safe to run again. That happens, up to `retries` times, if its worker dies
/// under it or with its result. The default is 3; with 0 it runs at most once.
pub use stayput_macros::task;
/// It works under plain `cargo test`, in unit and integration tests, and shows the actors' output
/// with the test's own.
pub use stayput_macros::test;

/// What most programs need.
pub mod prelude {
    #[doc(no_inline)]
    pub use serde::{Deserialize, Serialize};

    pub use crate::{DType, Device, ObjectRef, Tensor, bf16, f16};
}

/// The nodes that a program runs on.
pub mod cluster {
    pub use stayput_actor_core::cluster::{LocalNode, drain, nodes, this_node};
    pub use stayput_actor_core::{NodeInfo, ResourceUsage};
}

/// Faults on request, for your own tests: crashes, freezes, partitions, loss, delay, lost nodes, and
/// named points of the object protocol. Start at [`Process`](chaos::Process).
///
/// A fault may still happen if the future that asks for it is dropped.
pub mod chaos {
    pub use stayput_actor_core::chaos::{
        Effect, Point, Process, crash_node, cut_node, freeze_node, set_detection,
    };
}

/// Collective operations, and sends and receives, among a group of actors. Start at [`Group`](collective::Group).
pub mod collective {
    pub use stayput_actor_core::{FormGroup, Group};
    pub use stayput_gpu_objects::ReduceOp;
    pub use stayput_transports::group::{GroupError, P2pOp, Task};
}

/// Adding a way to move tensors. See [`register_transport!`].
pub mod transport {
    #[doc(no_inline)]
    pub use async_trait::async_trait;
    pub use stayput_gpu_objects::{Region, RegionMut};
    pub use stayput_transports::{
        Moved, PathChoice, Remote, Setup, Transfer, TransferId, Transport, TransportSpec,
    };
}

/// Adding a kind of device. See [`register_device!`].
pub mod device {
    pub use stayput_gpu_objects::{
        CollectiveBackend, Communicator, DeviceBackend, DeviceContext, DeviceInfo, DeviceMemory,
        DeviceUsage, Fence, GiveUp, Operation,
    };
}

/// Your own kernels, and other libraries' streams, on GPU tensors.
///
/// Take the runtime's [stream](cuda::Stream::of), pass [`Tensor::device_address`] and
/// [`Tensor::device_address_mut`] to the kernel, and return or drop the tensors without waiting.
/// For work on any other stream, [track](cuda::Stream::track) that stream.
///
/// The default feature `cudarc` adds that crate, the runtime's stream in its type as `stream`, and
/// `try_from` for a [`Stream`](cuda::Stream) of a `CudaStream` and a [`Tensor`] of a `CudaSlice`.
pub mod cuda {
    #[cfg(feature = "cudarc")]
    #[doc(no_inline)]
    pub use cudarc;
    pub use stayput_gpu_objects::cuda::Stream;
    #[cfg(feature = "cudarc")]
    pub use stayput_gpu_objects::cuda::stream;
}
