//! Publishing versions: a whole value, or one rank's pieces.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use stayput_actor_core::{Error, put};
use stayput_gpu_objects::{Envelope, Skeleton};

use super::error::VersionError;
use super::link::{Joined, Link};
use super::protocol::{self, Offer, Packed, Published, Role, Value};
use crate::agreement::{MemberId, Rank, VersionId};
use crate::reshard::{Description, Piece, Pieces, describe};

struct Offers {
    link: Link,
    serial: u64,
    /// The last offer's pieces, each with the serial of the first that had it. While they are held
    /// here a write to one goes to a copy, so one that has the same memory has not been written.
    last: BTreeMap<String, (Piece, u64)>,
    /// What a registry is known to have.
    described: Option<(MemberId, Vec<Description>)>,
}

impl Offers {
    async fn open(name: &str, rank: Option<Rank>) -> Result<Self, Error> {
        let link = Link::open(name, Role::Publisher(rank), 0).await?;
        Ok(Self { link, serial: 0, last: BTreeMap::new(), described: None })
    }

    async fn publish(
        &mut self,
        step: Option<u64>,
        pieces: Pieces,
        value: Option<Value>,
    ) -> Result<Published, Error> {
        let (object, descriptions) = (put(pieces.clone())?, describe(&pieces));
        self.serial += 1;
        let dated = pieces.into_iter().map(|(name, piece)| {
            let same = self.last.get(&name).filter(|(old, _)| old.is_same(&piece));
            let since = same.map_or(self.serial, |(_, since)| *since);
            (name, (piece, since))
        });
        self.last = dated.collect();
        let since = self.last.values().map(|(_, since)| *since).collect();
        let offer =
            Offer { step, pieces: object, descriptions: None, serial: self.serial, since, value };

        let known = self.described.take().filter(|known| known.1 == descriptions).map(|it| it.0);
        let call = |Joined { registry, member, .. }: &Joined| {
            let descriptions = (known != Some(*member)).then(|| Packed(descriptions.clone()));
            registry.publish(*member, Offer { descriptions, ..offer.clone() })
        };
        let (published, joined) = match self.link.ask(true, &call).await {
            // The registry was lost, and all that it knew. The next takes the offer afresh.
            Err(Error::Died { .. }) => self.link.ask(true, &call).await?,
            other => other?,
        };
        self.described = Some((joined.member, descriptions));
        if let Published::Version(version) = published {
            self.link.note(version);
        }
        Ok(published)
    }
}

/// Publishes versions of a serde value. It never waits for a reader.
///
/// A [`Reader`](super::Reader) gets the value. A [`Replica`](super::Replica) knows each tensor by the
/// fields, keys and positions that lead to it, joined by dots.
pub struct Publisher<T> {
    offers: Offers,
    value: PhantomData<fn(T)>,
}

impl<T: Serialize + DeserializeOwned> Publisher<T> {
    /// Starts publishing under a name in the job's namespace. The numbers go on from any earlier
    /// publisher's, as long as a reader has kept the name open. Cancel safe.
    pub async fn open(name: &str) -> Result<Self, Error> {
        Ok(Self { offers: Offers::open(name, None).await?, value: PhantomData })
    }

    /// Makes this the latest version, and gives its number. The first is 1. No tensor moves.
    ///
    /// If the wait is dropped, the version is still published.
    pub async fn publish(&mut self, value: &T) -> Result<u64, Error> {
        let envelope = Envelope::encode::<T, Error>(value)?;
        let ((skeleton, tensors), paths) = (Skeleton::of(&envelope)?, Skeleton::paths(&envelope));
        // A reader takes tied tensors once, by the first of their names.
        let mut first = FxHashMap::<_, &String>::default();
        for (tensor, path) in tensors.iter().zip(&paths) {
            first.entry(tensor.key()).and_modify(|it| *it = path.min(it)).or_insert(path);
        }
        let names = tensors.iter().map(|tensor| first[&tensor.key()].clone()).collect();
        let pieces = paths.into_iter().zip(tensors.into_iter().map(Piece::whole)).collect();
        match self.offers.publish(None, pieces, Some(Value { skeleton, names })).await? {
            Published::Version(version) => Ok(version.number),
            _ => unreachable!("whole tensors with no rank are a version at once"),
        }
    }
}

impl<T> fmt::Debug for Publisher<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").field("name", &self.offers.link.name).finish_non_exhaustive()
    }
}

/// Publishes one rank's pieces of a model. A step becomes a version once every rank has published
/// it. No rank waits for another, or for a reader.
pub struct ShardPublisher(Offers);

impl ShardPublisher {
    /// Starts publishing under a name in the job's namespace, in the place of whoever had this rank.
    /// Cancel safe.
    pub async fn open(name: &str, rank: usize, ranks: usize) -> Result<Self, VersionError> {
        Ok(Self(Offers::open(name, Some(protocol::rank(rank, ranks)?)).await?))
    }

    /// Publishes this rank's pieces of a step, and gives the version if they were the last. No tensor
    /// moves. The last rank gets an error, and there is no version, if the ranks' pieces disagree or
    /// leave some of a tensor out.
    ///
    /// If the wait is dropped, the pieces are still published.
    pub async fn publish(
        &mut self,
        step: u64,
        pieces: &Pieces,
    ) -> Result<Option<VersionId>, VersionError> {
        match self.0.publish(Some(step), pieces.clone(), None).await? {
            Published::Version(version) => Ok(Some(version)),
            Published::Waiting => Ok(None),
            Published::Refused(reason) => {
                let reason = format!("step {step} of {:?} is refused: {reason}", self.0.link.name);
                Err(VersionError::Mismatch { reason })
            }
        }
    }
}

impl fmt::Debug for ShardPublisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShardPublisher").field("name", &self.0.link.name).finish_non_exhaustive()
    }
}
