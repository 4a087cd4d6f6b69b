//! The traits of the public types. A private field could take one away, and programs count on them.
//!
//! The compiler makes these checks.

use std::fmt::Debug;
use std::hash::Hash;
use std::rc::Rc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use stayput::collective::{FormGroup, Group, GroupError, P2pOp, Task};
use stayput::pages::{Page, PageError, PageList, PagePool};
use stayput::pipeline::{
    FormPipeline, Header, Incoming, Message, Pipeline, PipelineError, Received, Receiving, Sending,
    Sent,
};
use stayput::reshard::{Layout, Move, Piece, Plan, ReshardError, Sharded};
use stayput::transport::{Region, RegionMut, Setup, Transfer, TransportSpec};
use stayput::unified::TableError;
use stayput::versions::{
    Publisher, Reader, Replica, ShardPublisher, VersionError, VersionId, Weights,
};
use stayput::{
    CodecError, DType, DeathCause, Device, Error, Fetch, FetchIntoError, Gang, Needs, ObjectId,
    ObjectRef, Offloadable, Outline, PlacementGroup, Pool, RefStream, Spawn, SpawnGang, StoreStats,
    Tensor, TensorError, UnifiedTensor, Yield, chaos, cluster,
};

use crate::cast::LogHandle as Handle;

/// A ref and its kin hold no `T`, so they are `Send` and `Sync` whatever that is.
type Local = Rc<u8>;

macro_rules! implement {
    ($([$($bounds:tt)*] $($type:ty),*;)*) => {$(
        const _: () = {
            const fn check<T: Send + Sync + Unpin + $($bounds)*>() {}
            $(check::<$type>();)*
        };
    )*};
}

implement! {
    [Clone + Debug + Eq + Hash + Serialize + DeserializeOwned]
        ObjectRef<Local>, Handle, ObjectId, DType, VersionId;
    [Clone + Debug + Serialize + DeserializeOwned]
        Tensor, Group, PlacementGroup, Pipeline, UnifiedTensor, PageList, Piece, Sharded,
        StoreStats, DeathCause, cluster::NodeInfo;
    [Clone + std::error::Error + Eq + Serialize + DeserializeOwned]
        Error, TensorError, CodecError, GroupError, PipelineError, TableError, PageError,
        ReshardError, VersionError;
    [std::error::Error]
        FetchIntoError<Tensor>;
    [Copy + Debug + Eq + Hash]
        Device;
    [Clone + Debug]
        Needs, Gang<Handle>, Outline, P2pOp, Message, Header, Received, PagePool, Page, Layout,
        Move, Plan, Replica, Region, Setup, Transfer, TransportSpec, chaos::Process, cluster::LocalNode;
    [Debug]
        Pool<Handle>, RefStream<Local>, Yield<Local>, Offloadable<Tensor>, Incoming, Sent,
        Publisher<Local>, Reader<Local>, ShardPublisher, Weights, RegionMut;
    [Debug + IntoFuture<IntoFuture: Send>]
        ObjectRef<Tensor>, Spawn<Handle>, SpawnGang<Handle>, FormGroup, Task<Tensor>, FormPipeline,
        Sending<'_>, Receiving<'_>, Fetch<Tensor>;
}

fn send(_: impl Future + Send) {}

fn any<T>() -> T {
    unreachable!()
}

/// An `async fn` is `Send` only while its body is, and users spawn these.
#[expect(dead_code, reason = "it only has to compile")]
fn futures_are_send(actor: Handle, object: ObjectRef<Tensor>, mut tensor: Tensor) {
    let time = std::time::Duration::ZERO;
    send(stayput::kill(&actor));
    send(stayput::stop(&actor));
    send(stayput::room(&actor));
    send(stayput::store_stats(&actor));
    send(stayput::has_transport(&actor, ""));
    send(stayput::named::<Handle>(""));
    send(stayput::wait([object.clone()], 1, time));
    send(cluster::nodes());
    send(PlacementGroup::reserve([Needs::new()], Default::default()));
    send(object.fetch().into_buffers(tensor.clone()));
    send(object.outline());
    send(object.replicate(1));
    send(object.revoke());
    send(tensor.unique(time));
    send(async { any::<Pool<Handle>>().resize(1).await });
    send(async { any::<Outline>().fetch([""]).await });
    send(async { any::<Yield<Tensor>>().send(any()).await });
    send(async { any::<RefStream<Tensor>>().next().await });
    send(async { any::<Group>().destroy().await });
    send(async { any::<Pipeline>().recv("").into_buffers(&mut []).await });
    send(async { any::<UnifiedTensor>().gather(&[0]).await });
    send(async { any::<PagePool>().fetch(&any(), time).await });
    send(async { any::<Sharded>().layout().await });
    send(async { any::<Plan>().run(&any(), &mut any()).await });
    send(async { any::<Publisher<Tensor>>().publish(&any()).await });
    send(async { any::<Reader<Tensor>>().newer().await });
    send(async { any::<ShardPublisher>().publish(0, &any()).await });
    send(async { any::<Replica>().apply(any::<Replica>().fetch().await?).await });
    send(async { any::<Replica>().weights().await });
}
