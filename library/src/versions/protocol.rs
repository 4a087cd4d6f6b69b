//! What passes between a name's registry and its members.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stayput_actor_core::ObjectRef;
use stayput_gpu_objects::{ObjectId, Skeleton};

use super::error::{Result, VersionError};
use crate::agreement::{MemberId, Rank, Round, Standing, VersionId};
use crate::reshard::{Description, Layout, Pieces};

/// The most ranks that a trainer or a generator has.
const RANKS_LIMIT: usize = 1 << 16;

pub(super) fn rank(rank: usize, ranks: usize) -> Result<Rank> {
    let reason = match ranks {
        _ if rank >= ranks => format!("there is no rank {rank} among {ranks}"),
        ..=RANKS_LIMIT => return Ok(Rank { rank, ranks }),
        _ => format!("{ranks} ranks are more than the limit of {RANKS_LIMIT}"),
    };
    Err(VersionError::Mismatch { reason })
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Role {
    /// With no rank, each value that it publishes is a version.
    Publisher(Option<Rank>),
    Reader,
    Replica {
        generator: String,
        rank: Rank,
    },
}

/// An object of a member's process. It tells of that one's death, and leads other readers to its store.
pub(super) type Token = ObjectRef<u64>;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Joining {
    pub role: Role,
    pub node: Option<String>,
    pub token: Token,
    /// The highest number of a version that it knows of, from a registry that has been lost.
    pub last_number: u64,
}

/// A value without its tensors, and the name of the piece that each of those is.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Value {
    pub skeleton: Skeleton,
    pub names: Vec<String>,
}

/// What a publisher publishes.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Offer {
    pub step: Option<u64>,
    pub pieces: ObjectRef<Pieces>,
    /// Unless they are those of its last offer.
    pub descriptions: Option<Packed<Vec<Description>>>,
    /// It counts the publisher's offers.
    pub serial: u64,
    /// For each piece, the serial of the first offer that had it as it is now.
    pub since: Vec<u64>,
    pub value: Option<Value>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Published {
    Version(VersionId),
    /// Other ranks have yet to publish the step.
    Waiting,
    Refused(String),
}

/// What a reader has.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Report {
    pub standing: Standing,
    /// What is in its buffers.
    pub holds: Option<VersionId>,
    /// The key of its schedule, if others may read that from its buffers.
    pub lends: Option<u64>,
    /// Whether it maps the publishers' memory, and so takes no deltas.
    pub is_near: bool,
    /// The fingerprint of the last layout that it was sent.
    pub layout: Option<u64>,
    /// How many publishers it knows to have gone.
    pub departures: u64,
}

/// One version, for one reader.
#[derive(Serialize, Deserialize)]
pub(super) struct Edition {
    pub id: VersionId,
    /// With its fingerprint, unless the reader has it.
    pub layout: Option<(u64, Packed<Arc<Layout>>)>,
    /// For each of the layout's tensors, the number of the last version in which it was written.
    pub written: Vec<u64>,
    pub holders: Vec<Holder>,
    /// The version that the holders' bases are of.
    pub base: Option<VersionId>,
    pub value: Option<Value>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Holder {
    pub pieces: ObjectRef<Pieces>,
    /// The same publisher's pieces of the version that the reader holds, if those are kept.
    pub base: Option<ObjectId>,
    pub node: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum News {
    /// With the round that it is for, if the reader is a replica.
    Edition(Box<Edition>, Option<Round>),
    Agreed(VersionId),
    /// The name has no version, and the reader does not wait for one.
    Nothing,
    /// There is no publisher, and so many have gone.
    Departures(u64),
    Failed(VersionError),
}

/// One batch of a schedule, as the changes from one version to another, or whole.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Want {
    pub schedule: u64,
    pub batch: usize,
    pub version: VersionId,
    pub base: Option<VersionId>,
}

/// Where to get a batch.
#[derive(Serialize, Deserialize)]
pub(super) enum Source {
    Publisher,
    Relay(MemberId, Token),
}

/// Plain data that travels without the names of its fields, since there is much of it.
#[derive(Clone)]
pub(super) struct Packed<T>(pub T);

impl<T: Serialize> Serialize for Packed<T> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer
            .serialize_bytes(&postcard::to_stdvec(&self.0).map_err(serde::ser::Error::custom)?)
    }
}

impl<'de, T: serde::de::DeserializeOwned> Deserialize<'de> for Packed<T> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = bytes::Bytes::deserialize(deserializer)?;
        postcard::from_bytes(&bytes).map(Self).map_err(serde::de::Error::custom)
    }
}
