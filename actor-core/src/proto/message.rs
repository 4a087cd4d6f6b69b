//! The messages that processes exchange over the link. None carries a tensor's bytes.
//!
//! A message is moved many times, and past 128 bytes each move is a call. So what is rare is boxed.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use stayput_gpu_objects::ledger::{Loan, Note};
use stayput_gpu_objects::{DType, Manifest, ObjectId, ProcessId, Structure};
use stayput_scheduler::Name;
use stayput_transports::group;
use stayput_transports::link::Peer;

use super::request::{AnyReply, AnyRequest, RequestId};
use super::spec::ActorSpec;
use crate::Error;

#[derive(Serialize, Deserialize)]
pub enum Message {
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
    Request(RequestId, Box<AnyRequest>, WireRefs),
    Reply(RequestId, Box<Result<AnyReply, Error>>, WireRefs),
    /// End a fetch and its lease. `landed` says whether its transfers succeeded.
    Close {
        fetch: RequestId,
        landed: bool,
    },
    /// From one member of a group to another. Its one ref, if any, is an attachment.
    Note {
        note: Box<group::Note>,
        pushed: Option<Box<Pushed>>,
        refs: WireRefs,
    },
}

const _: () = assert!(size_of::<(Arc<Peer>, Message)>() <= 128);

/// What follows the first message in `bytes`, if that is one. It is for the fuzzer.
#[doc(hidden)]
pub fn skip_message(bytes: &[u8]) -> Option<&[u8]> {
    postcard::take_from_bytes::<Message>(bytes).ok().map(|(_, rest)| rest)
}

/// How an object is to end early.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Ending {
    Cancel {
        upstream: bool,
    },
    Deadline(Duration),
    /// Cancel its call, and those upstream, once nobody holds it.
    Unneeded,
    /// Revoke it after this long.
    Expiry(Duration),
}

/// An actor to be made. Recipes store it, so its serde form must not change.
#[derive(Clone, Serialize, Deserialize)]
pub struct ActorOptions {
    pub key: String,
    pub constructor_id: u32,
    pub mailbox_limit: usize,
    pub fetch_budget_bytes: u64,
    pub name: Option<Name>,
    pub lineage: Option<Lineage>,
}

impl ActorOptions {
    pub fn new(spec: &ActorSpec, lineage: Option<Lineage>) -> Self {
        Self {
            key: spec.key.to_owned(),
            constructor_id: spec.constructor_id,
            mailbox_limit: 16_384,
            fetch_budget_bytes: 1 << 30,
            name: None,
            lineage,
        }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CallHeader {
    /// The actor's token.
    pub actor: ObjectId,
    /// The method's signature in the caller's build.
    pub method: SmolStr,
    extras: Option<Box<Extras>>,
}

/// What most calls do without.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Extras {
    /// The only transport for its arguments and its result.
    pub transport: Option<Arc<str>>,
    pub lineage: Option<Lineage>,
    /// Until the deadline of the calls that it makes.
    pub time_left: Option<Duration>,
    /// Whether it makes a lost result again.
    pub is_rebuild: bool,
    /// Whether it neither waits for its caller's other calls nor holds them up.
    pub is_unordered: bool,
}

impl CallHeader {
    pub fn new(actor: ObjectId, method: &'static str, lineage: Option<Lineage>) -> Self {
        let extras = lineage.map(|_| Box::new(Extras { lineage, ..Extras::default() }));
        Self { actor, method: SmolStr::new_static(method), extras }
    }

    pub fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    pub fn take_extras(&mut self) -> Extras {
        self.extras.take().map_or_else(Extras::default, |extras| *extras)
    }

    pub fn is_rebuild(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.is_rebuild)
    }
}

/// Where a call comes from, if a method made it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Lineage {
    /// The first call of the chain.
    pub trace: ObjectId,
    pub parent: ObjectId,
}

/// What spares an attachment's receiver the fetch.
#[derive(Serialize, Deserialize)]
pub enum Pushed {
    /// Where its tensor lies, for a receiver that can map it.
    Place { manifest: Box<Manifest>, transport: String, description: Vec<u8> },
    /// A small host tensor itself, for another host. There is then no object.
    Bytes(DType, Vec<usize>, #[serde(with = "serde_bytes")] Vec<u8>),
}

#[derive(Serialize, Deserialize)]
pub enum WireArgument {
    /// A small value, which takes the message's next `refs` refs.
    Inline {
        #[serde(with = "serde_bytes")]
        body: Vec<u8>,
        refs: usize,
    },
    /// The value of the message's next ref.
    Object,
    Several(Several),
}

/// An argument that is made of those that follow it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Several {
    /// A list of this many.
    List(usize),
    /// The `Some` of the next.
    Some,
}

#[derive(Serialize, Deserialize)]
pub enum WireOutcome {
    Inline(#[serde(with = "serde_bytes")] Vec<u8>, Option<Box<Structure>>),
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
pub type WireRefs = Option<Box<RefTable>>;

#[derive(Serialize, Deserialize)]
pub struct RefTable {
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
