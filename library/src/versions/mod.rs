//! Weights that are published under a name, version after version.
//!
//! Each tensor is an object of its own, and a version is a list of their refs. A tensor that has not
//! changed keeps its ref, so a reader that has it does not fetch it again.

mod registry;

use std::fmt;
use std::marker::PhantomData;

use futures::future::try_join_all;
use registry::{Edition, News, Registry, RegistryHandle};
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stayput_actor_core::{Error, ObjectRef, put};
use stayput_gpu_objects::{Envelope, Skeleton, Tensor, TensorKey};

/// Why a version could not be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum VersionError {
    /// The last publisher has died or been dropped. Asking again waits for another.
    #[error("the publisher of {name:?} is gone; ask again to wait for another")]
    #[non_exhaustive]
    PublisherGone {
        /// The weights' name.
        name: String,
    },
    /// A call or a fetch failed.
    #[error(transparent)]
    Runtime(#[from] Error),
}

async fn registry(name: &str) -> Result<RegistryHandle, Error> {
    Registry::spawn().get_or_create(format!("versions of {name}")).await
}

/// A call that ends with whoever waits for it.
struct Attended<T>(ObjectRef<T>);

impl<T> Drop for Attended<T> {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// Publishes versions of a serde value. It never waits for a reader.
pub struct Publisher<T> {
    registry: RegistryHandle,
    /// The last version's tensors. While they are held here, a write to one goes to a copy.
    last: FxHashMap<TensorKey, (Tensor, ObjectRef<Tensor>)>,
    _presence: Attended<()>,
    value: PhantomData<fn(T)>,
}

impl<T: Serialize + DeserializeOwned> Publisher<T> {
    /// Starts publishing under a name in the job's namespace. The numbers go on from any earlier
    /// publisher's, as long as a reader has kept the name open. Cancel safe.
    pub async fn open(name: &str) -> Result<Self, Error> {
        let registry = registry(name).await?;
        let token = put(())?;
        let _presence = Attended(stayput_actor_core::without_deadline(|| registry.attend(token)));
        Ok(Self { registry, last: FxHashMap::default(), _presence, value: PhantomData })
    }

    /// Makes this the latest version, and gives its number. The first is 1. No tensor moves.
    ///
    /// If the wait is dropped, the version is still published.
    pub async fn publish(&mut self, value: &T) -> Result<u64, Error> {
        let (skeleton, tensors) = Skeleton::of(&Envelope::encode::<T, Error>(value)?)?;
        let (mut kept, mut refs) = (FxHashMap::default(), Vec::new());
        for tensor in tensors {
            let key = tensor.key();
            let object = match kept.get(&key).or(self.last.get(&key)) {
                Some((_, object)) => ObjectRef::clone(object),
                None => put(tensor.clone())?,
            };
            refs.push(object.clone());
            kept.insert(key, (tensor, object));
        }
        self.last = kept;
        self.registry.publish(Edition { number: 0, skeleton, tensors: refs }).await
    }
}

impl<T> fmt::Debug for Publisher<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").finish_non_exhaustive()
    }
}

/// One whole version.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Version<T> {
    /// Its number.
    pub number: u64,
    /// What was published.
    pub value: T,
}

/// Reads the versions of a name. It holds the last one that it read.
pub struct Reader<T> {
    name: String,
    registry: RegistryHandle,
    held: Vec<ObjectRef<Tensor>>,
    /// The last version that was read, or failed to be.
    tried: u64,
    /// How many publishers are known to have gone.
    departures: u64,
    value: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Reader<T> {
    /// Opens a name in the job's namespace, whether or not it has a publisher yet. Cancel safe.
    pub async fn open(name: &str) -> Result<Self, Error> {
        let (name, registry) = (name.to_owned(), registry(name).await?);
        Ok(Self { name, registry, held: Vec::new(), tried: 0, departures: 0, value: PhantomData })
    }

    /// The latest version, if there is one. Cancel safe.
    pub async fn latest(&mut self) -> Result<Option<Version<T>>, VersionError> {
        match self.registry.latest().await? {
            Some(edition) => self.read(edition).await.map(Some),
            None => Ok(None),
        }
    }

    /// The latest version, once it is newer than the last that this reader has read or failed to.
    /// Cancel safe.
    pub async fn newer(&mut self) -> Result<Version<T>, VersionError> {
        let news = Attended(self.registry.news(self.tried, self.departures));
        match (&news.0).await? {
            News::Edition(edition) => self.read(edition).await,
            News::Departures(departures) => {
                self.departures = departures;
                Err(VersionError::PublisherGone { name: self.name.clone() })
            }
        }
    }

    async fn read(&mut self, edition: Edition) -> Result<Version<T>, VersionError> {
        let Edition { number, skeleton, tensors } = edition;
        let fetched = try_join_all(tensors.iter().map(IntoFuture::into_future)).await;
        self.tried = number;
        let value = skeleton.decode(fetched?).map_err(Error::from)?;
        self.held = tensors;
        Ok(Version { number, value })
    }
}

impl<T> fmt::Debug for Reader<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").field("name", &self.name).finish_non_exhaustive()
    }
}
