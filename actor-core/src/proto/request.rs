//! What one process asks of another's system lane. Each request has its reply's type.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{Envelope, Manifest, ObjectId, ProcessId, Structure};
use stayput_transports::group::{Backend, Roster};
use stayput_transports::link::{Impairment, Peer};
use stayput_transports::{TransferId, TransportError};

use super::faults::{Effect, Point};
use super::inspection::{Inspection, StoreStats, Waiting, Wanted};

/// Names a request among those that one process has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

pub trait Request: Into<AnyRequest> + 'static {
    type Reply: Send;

    fn wrap(reply: Self::Reply) -> AnyReply;

    /// `None` if it is another request's.
    fn unwrap(reply: AnyReply) -> Option<Self::Reply>;
}

/// Who waits for the reply to an `R`.
pub struct Asker<R> {
    pub peer: Arc<Peer>,
    pub id: RequestId,
    request: PhantomData<fn(R)>,
}

impl<R> Asker<R> {
    pub fn new(peer: Arc<Peer>, id: RequestId) -> Self {
        Self { peer, id, request: PhantomData }
    }
}

/// Each entry is a request's name, its fields, and its reply's type.
macro_rules! requests {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $kind:ty),* } -> $reply:ty;)*) => {
        $(
            $(#[$doc])*
            #[derive(Serialize, Deserialize)]
            pub struct $name { $(pub $field: $kind),* }

            impl From<$name> for AnyRequest {
                fn from(request: $name) -> Self {
                    Self::$name(request)
                }
            }

            impl Request for $name {
                type Reply = $reply;

                fn wrap(reply: $reply) -> AnyReply {
                    AnyReply::$name(reply)
                }

                fn unwrap(reply: AnyReply) -> Option<$reply> {
                    if let AnyReply::$name(reply) = reply { Some(reply) } else { None }
                }
            }
        )*

        /// A request as it travels.
        #[derive(Serialize, Deserialize)]
        pub enum AnyRequest { $($name($name)),* }

        /// A reply as it travels.
        #[derive(Serialize, Deserialize)]
        pub enum AnyReply { $($name($reply)),* }

        /// A request that has arrived, and that can be answered only in its reply's type.
        pub enum Received { $($name($name, Asker<$name>)),* }

        impl AnyRequest {
            pub fn name(&self) -> &'static str {
                match self { $(Self::$name(_) => stringify!($name)),* }
            }

            pub fn received(self, from: Arc<Peer>, id: RequestId) -> Received {
                match self {
                    $(Self::$name(request) => Received::$name(request, Asker::new(from, id))),*
                }
            }
        }
    };
}

requests! {
    /// When the object is finished, lease its memory until the fetch is closed, and describe it.
    /// The routes are a guess that saves a round trip.
    Fetch { object: ObjectId, routes: Vec<Route> } -> Fetched;
    /// Describe one kind of a leased object's tensors for another route.
    Describe { fetch: RequestId, route: Route } -> Offer;
    /// Give another description of a transfer, which may take time to make.
    Prepare { fetch: RequestId, transfer: TransferId } -> Result<Vec<u8>, TransportError>;
    /// Run the producer's half of a two-sided transfer.
    Transmit { fetch: RequestId, transfer: TransferId } -> Result<(), TransportError>;
    /// Exchange contacts for a transport. `is_asked` says whether the user has named it.
    Probe { transport: String, is_asked: bool, contact: Vec<u8> } -> Result<Vec<u8>, TransportError>;
    /// Start a transport, to learn whether it can be.
    Check { transport: String } -> Result<(), TransportError>;
    /// Name the only transport that this process fetches with, if it has one.
    ForcedTransport {} -> Option<String>;

    /// Give a ref to an object or, with a service and its argument, to what that makes of it.
    Derive { object: ObjectId, service: Option<ServiceCall> } -> OneRef;
    /// Count a supervisor among an object's holders, or count it no more.
    Pin { object: ObjectId, supervisor: Arc<Peer>, is_pinned: bool } -> ();
    /// Fetch the message's one ref, and give a ref to the copy.
    Replicate {} -> OneRef;
    /// Give this process's copy of a dead keeper's object.
    GiveCopy { object: ObjectId } -> Option<Copied>;
    /// Make a proxy call's result again, if it still stands for the object that is `lost`.
    Rebuild { object: ObjectId, lost: ObjectId } -> Rebuilding;
    /// The message's one ref is a stream's next item. It is answered once that has a fate.
    Yield { stream: ObjectId, inline: Option<(Bytes, Structure)> } -> ItemFate;

    /// Say from where a large object is to be fetched, now that `failed` has not given it.
    Join { fetch: RequestId, node: Option<String>, failed: Option<ProcessId> } -> Joined;
    /// It is answered when a fetch that was alone is to go on in chunks, for others to have.
    Company { fetch: RequestId } -> ();
    /// Give a ref to a relay of this object.
    GiveRelay { object: ObjectId } -> OneRef;
    /// Give a ref to one of a relay's chunks, once it has come.
    Chunk { relay: ObjectId, index: usize } -> OneRef;

    /// Form a group, as its rank 0. The reply's one ref, if any, is the group's token.
    Form { formation: Box<Formation> } -> (Arc<Roster>, Backend);
    /// End a group.
    Leave { group: ObjectId } -> ();
    /// Give the default group.
    DefaultGroup {} -> Option<(Arc<Roster>, Backend)>;

    /// Give a handle to an actor that is one of these types or traits, unless it has ended.
    Attach { actor: ObjectId, types: Vec<String> } -> Option<Attached>;
    /// Keep an actor running with no handle.
    Detach { actor: ObjectId } -> ();
    /// Call the sender, an incarnation of this supervisor's, no more. The reply follows the last call.
    StopCalling { supervisor: ProcessId } -> ();
    /// End a packed actor.
    Kill { actor: ObjectId } -> ();
    /// End an actor once its calls have run. It fails as `Outlive` does.
    Stop { actor: ObjectId } -> Never;
    /// It fails with the actor's end, once that has been dropped or has crashed.
    Outlive { actor: ObjectId } -> Never;

    /// It is answered after everything sent before it has been handled.
    Ping {} -> ();
    Stats {} -> Box<StoreStats>;
    Inspect { wanted: Wanted } -> Box<Inspection>;
    /// What made an unfinished object, and what it waits for.
    Explain { object: ObjectId } -> Option<Box<(String, Waiting)>>;
    Stack { call: ObjectId } -> Vec<String>;
    Trap { point: Point, effect: Effect } -> ();
    Impair { from: ProcessId, impairment: Impairment, duration: Duration } -> ();
}

/// A reply that is all in the message's one ref.
#[derive(Serialize, Deserialize)]
pub struct OneRef;

/// The reply to a request that only ever fails.
#[derive(Serialize, Deserialize)]
pub enum Never {}

/// How a consumer wants the tensors on one kind of device.
#[derive(Serialize, Deserialize)]
pub struct Route {
    pub kind: String,
    pub transport: String,
    pub transfer: TransferId,
    /// Whether it will keep views, each of which then needs a hold.
    pub map: bool,
}

#[derive(Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "a box would cost every fetch an allocation")]
pub enum Fetched {
    /// The message's refs are the value's, then those of each offer. There is one entry for each
    /// route, empty if the object has nothing of that kind.
    Leased {
        manifest: Manifest,
        refs: usize,
        offers: Vec<Option<Offer>>,
        /// Whether other members of a group with the consumer hold the object too.
        for_many: bool,
        /// See [`Envelope::published_on`].
        published_on: Option<Arc<[String]>>,
    },
    /// The value is that of the message's one ref.
    Moved,
    /// The value, when a process fetches from itself.
    #[serde(skip)]
    Here(Arc<Envelope>),
}

#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub description: Result<Vec<u8>, TransportError>,
    /// How many of the message's refs are holds for views.
    pub refs: usize,
    /// Whether some of the memory is a third process's, which the producer only has a view of.
    pub forwarded: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Copied {
    /// A small value, with the message's refs.
    Inline(#[serde(with = "serde_bytes")] Vec<u8>, Structure),
    /// The copy is the message's one ref.
    Kept,
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub enum Rebuilding {
    /// Another fetch may now succeed.
    FetchAgain,
    Impossible,
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub enum ItemFate {
    Taken,
    /// Its stream has been dropped.
    Dropped,
}

#[derive(Serialize, Deserialize)]
pub enum Joined {
    /// The fetch is to take this process's chunks.
    Source(Arc<Peer>),
    /// It is alone for now.
    Alone,
    /// It is no part of a broadcast.
    Apart,
}

/// A group to be formed.
#[derive(Serialize, Deserialize)]
pub struct Formation {
    pub members: Vec<Arc<Peer>>,
    pub timeout: Duration,
    pub backend: Option<String>,
    pub is_default: bool,
}

/// The message's one ref is the actor's token, unless the actor is restartable.
#[derive(Serialize, Deserialize)]
pub struct Attached {
    pub mailbox_limit: usize,
    pub is_packed: bool,
}

/// A function that a keeper is to run on one of its objects.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServiceCall {
    pub name: String,
    pub argument: Bytes,
    /// Another object that the function gets too, if the keeper has it.
    pub beside: Option<ObjectId>,
}
