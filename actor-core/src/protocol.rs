//! The messages that processes exchange over the link. None carries a tensor's bytes.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ledger::{Loan, Note};
use stayput_gpu_objects::{Manifest, ObjectId, ProcessId, Structure};
use stayput_scheduler::Name;
use stayput_transports::TransferId;
use stayput_transports::group::{self, Backend, Roster};
use stayput_transports::link::{Impairment, Peer};

use crate::actor::ActorSpec;
use crate::chaos::{Effect, Point};
use crate::inspection::{Inspection, Wanted};
use crate::{Error, StoreStats};

/// The method number of a constructor. Its result is the object that handles hold.
pub(crate) const CONSTRUCTOR: u32 = u32::MAX;

/// Names a request among those that one process has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct RequestId(pub u64);

#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// Make an actor. Its token is the sender's object number `sequence`.
    Construct {
        sequence: u64,
        options: Box<ActorOptions>,
        arguments: Vec<WireArgument>,
        refs: WireRefs,
    },
    /// Run a method. Its result is the sender's object number `sequence`. With `will_ask`, the
    /// sender asks for a stored result if it wants it, so word of one need not hurry.
    Call {
        sequence: u64,
        header: CallHeader,
        will_ask: bool,
        arguments: Vec<WireArgument>,
        refs: WireRefs,
    },
    /// Make the sender's objects from number `sequence` on out of the parts of a tuple.
    Split {
        tuple: ObjectId,
        sequence: u64,
        parts: usize,
    },
    /// Say when this object is finished. Its caller is told without asking.
    Subscribe(ObjectId),
    Finished {
        object: ObjectId,
        outcome: WireOutcome,
        refs: WireRefs,
    },
    Ledger(Note),
    /// The ledger's [`Note::Introduce`], with the way to reach that process.
    Introduce(Arc<Peer>),
    /// The sender no longer waits for the end of an actor.
    Unwatch(RequestId),
    /// It only draws an acknowledgement.
    Probe,
    /// The sender's restartable actor takes no more calls.
    Closing,
    /// The message's one ref has the same value as this object.
    Spare(ObjectId, WireRefs),
    /// To an object's keeper.
    End(ObjectId, Ending),
    /// From an object's keeper to its holders.
    Revoked(ObjectId),
    Request(RequestId, Request, WireRefs),
    Response(RequestId, Box<Result<Response, Error>>, WireRefs),
    /// End a fetch and its lease. `landed` says whether its transfers succeeded.
    Close {
        fetch: RequestId,
        landed: bool,
    },
    /// From one member of a group to another. Its one ref, if any, is a parcel.
    Note {
        note: Box<group::Note>,
        pushed: Option<Box<Pushed>>,
        refs: WireRefs,
    },
}

/// What follows the first message in `bytes`, if that is one. It is for the fuzzer.
#[doc(hidden)]
pub fn skip_message(bytes: &[u8]) -> Option<&[u8]> {
    postcard::take_from_bytes::<Message>(bytes).ok().map(|(_, rest)| rest)
}

/// How an object is to end early.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Ending {
    Cancel {
        upstream: bool,
    },
    Deadline(Duration),
    /// Cancel its call, and those upstream, once nobody holds it.
    Unneeded,
    /// Revoke it after this long.
    Lease(Duration),
}

/// An actor to be made.
#[derive(Serialize, Deserialize)]
pub(crate) struct ActorOptions {
    pub key: String,
    pub interface_id: u32,
    pub mailbox_limit: usize,
    pub fetch_budget_bytes: u64,
    pub name: Option<Name>,
    pub lineage: Option<Lineage>,
}

impl ActorOptions {
    pub fn new(spec: &ActorSpec) -> Self {
        Self {
            key: spec.key.to_owned(),
            interface_id: spec.interface_id,
            mailbox_limit: 16_384,
            fetch_budget_bytes: 1 << 30,
            name: None,
            lineage: crate::host::lineage(),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CallHeader {
    /// The actor's token.
    pub actor: ObjectId,
    /// What the caller takes the actor to be. It may run another program.
    pub interface_id: u32,
    pub method: u32,
    /// The only transport for its arguments and its result.
    pub transport: Option<Arc<str>>,
    pub lineage: Option<Lineage>,
    /// Whether it makes a lost result again. It then overtakes its caller's later calls, which may
    /// be waiting for that result.
    pub is_rebuild: bool,
}

impl CallHeader {
    pub fn new(spec: &ActorSpec, actor: ObjectId, method: u32) -> Self {
        let interface_id = spec.interface_id;
        Self { actor, interface_id, method, transport: None, lineage: None, is_rebuild: false }
    }
}

/// Where a call comes from, if a method made it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Lineage {
    /// The first call of the chain.
    pub trace: ObjectId,
    pub parent: ObjectId,
}

/// Where a parcel's tensor lies, for a receiver that can map it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Pushed {
    pub manifest: Manifest,
    pub transport: String,
    pub description: Vec<u8>,
}

/// A group to be formed.
#[derive(Serialize, Deserialize)]
pub(crate) struct Formation {
    pub members: Vec<Arc<Peer>>,
    pub timeout: Duration,
    pub backend: Option<String>,
    pub is_default: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum WireArgument {
    /// A small value, which takes the message's next `refs` refs.
    Inline {
        #[serde(with = "serde_bytes")]
        body: Vec<u8>,
        refs: usize,
    },
    /// The value of the message's next ref.
    Object,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum WireOutcome {
    Inline(#[serde(with = "serde_bytes")] Vec<u8>, Structure),
    /// `home` has the bytes.
    Stored {
        len_bytes: u64,
        home: ProcessId,
    },
    Failed(Box<Error>),
    /// The process is ending, and has not run the call.
    Declined(Box<Error>),
}

/// The refs of one message.
pub(crate) type WireRefs = Option<Box<RefTable>>;

#[derive(Serialize, Deserialize)]
pub(crate) struct RefTable {
    pub loan: Option<Loan>,
    pub keepers: Vec<Arc<Peer>>,
    /// Each object, and its keeper's position. With none, the sender has just made the object and
    /// recorded the receiver as its holder.
    pub refs: Vec<(ObjectId, Option<usize>)>,
    /// The last refs are spares. For each, the position of the ref whose spare it is.
    pub spare_of: Vec<usize>,
    /// At the sender: the positions of the refs whose keepers may yet lack a call or an introduction.
    #[serde(skip)]
    pub unsure: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// When the object is finished, lease its memory until `Close`, and describe it. The routes
    /// are a guess that saves a round trip.
    Fetch {
        object: ObjectId,
        routes: Vec<Route>,
    },
    /// Describe one kind of a leased object's tensors for another route.
    Describe {
        fetch: RequestId,
        route: Route,
    },
    /// Asks for another description of a transfer, which may take time to make.
    Prepare {
        fetch: RequestId,
        transfer: TransferId,
    },
    /// Run the producer's half of a two-sided transfer.
    Send {
        fetch: RequestId,
        transfer: TransferId,
    },
    Probe {
        transport: String,
        /// Whether the user has named that transport.
        is_asked: bool,
        contact: Vec<u8>,
    },
    /// Give a ref to an object or, with a service and its argument, to what that makes of it.
    Derive {
        object: ObjectId,
        service: Option<(String, bytes::Bytes)>,
    },
    /// Answered after everything sent before it has been handled.
    Ping,
    Stats,
    /// Start a transport, to learn whether it can be.
    Check(String),
    /// Name the only transport that this process fetches with, if it has one.
    ForcedTransport,
    /// Form a group, as its rank 0.
    Form(Box<Formation>),
    /// End a group.
    Leave(ObjectId),
    /// Give a handle to an actor, if it has this interface.
    Attach {
        actor: ObjectId,
        interface: String,
    },
    /// Keep an actor running with no handle.
    Detach(ObjectId),
    /// End a packed actor.
    Kill(ObjectId),
    /// End an actor once its calls have run. Answered when it has been dropped.
    Stop(ObjectId),
    /// Answered, with the error, when an actor has ended before its process.
    Outlive(ObjectId),
    /// Give the default group.
    Group,
    /// Count a guardian among an object's holders.
    Pin {
        object: ObjectId,
        guardian: Arc<Peer>,
    },
    /// Fetch the message's one ref, and give a ref to the copy.
    Replicate,
    /// Give this process's copy of a dead keeper's object, or a ref to it.
    Copy(ObjectId),
    /// Make an errand's result again, if it still stands for the object that is `lost`.
    Rebuild {
        object: ObjectId,
        lost: ObjectId,
    },
    /// From where a large object is to be fetched, now that `failed` has not given it.
    Join {
        fetch: RequestId,
        node: Option<String>,
        failed: Option<ProcessId>,
    },
    /// Answered when a fetch that was alone is to go on in chunks, for others to have.
    Company(RequestId),
    /// Give a ref to a relay of this object.
    Relay(ObjectId),
    /// Give a ref to one of a relay's chunks, once it has come.
    Chunk {
        relay: ObjectId,
        index: usize,
    },
    /// The message's one ref is a stream's next item. Answered when that has been taken.
    Yield {
        stream: ObjectId,
        inline: Option<(bytes::Bytes, Structure)>,
    },
    Trap(Point, Effect),
    Impair {
        from: ProcessId,
        impairment: Impairment,
        duration: Duration,
    },
    Inspect(Wanted),
}

/// How a consumer wants the tensors on one kind of device.
#[derive(Serialize, Deserialize)]
pub(crate) struct Route {
    pub kind: String,
    pub transport: String,
    pub transfer: TransferId,
    /// Whether it will keep views, each of which then needs a hold.
    pub map: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Response {
    /// The message's refs are the value's, then those of each offer. There is one entry for each
    /// route, empty if the object has nothing of that kind.
    Fetched {
        manifest: Manifest,
        refs: usize,
        offers: Vec<Option<Offer>>,
        /// Whether other members of a group with the consumer hold the object too.
        for_many: bool,
        /// See [`Envelope::published_on`](stayput_gpu_objects::Envelope::published_on).
        published_on: Option<Arc<[String]>>,
    },
    /// The value is that of the message's one ref.
    Moved,
    Described(Offer),
    /// Whose chunks to fetch. With none, the fetch is alone for now.
    Source(Option<Arc<Peer>>),
    /// The message's one ref is the actor's token.
    Attached {
        mailbox_limit: usize,
        is_packed: bool,
    },
    /// The actor has ended, or the object is not to be had.
    Ended,
    /// A small value, with the message's refs.
    Inline(#[serde(with = "serde_bytes")] Vec<u8>, Structure),
    Inspection(Box<Inspection>),
    /// A contact, a description, or nothing after a send; or else what went wrong.
    Transport(Result<Vec<u8>, String>),
    Pong,
    ForcedTransport(Option<String>),
    Stats(Box<StoreStats>),
    /// The message's one ref, if any, is the group's token.
    Formed(Arc<Roster>, Backend),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    pub description: Result<Vec<u8>, String>,
    /// How many of the message's refs are holds for views.
    pub refs: usize,
    /// Whether some of the memory is a third process's, which the producer only has a view of.
    pub forwarded: bool,
}
