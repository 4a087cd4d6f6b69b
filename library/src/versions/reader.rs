//! Reading a publisher's value as it is.

use std::collections::BTreeSet;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use stayput_actor_core::Error;
use stayput_gpu_objects::delta::{Change, Write, write_all};

use super::error::{Result, VersionError};
use super::follower::{Follower, Update};
use super::link::Joined;
use super::protocol::{Edition, News, Role, Value};
use super::taking::Landing;
use crate::agreement::{Standing, VersionId};
use crate::reshard::{Buffers, DEFAULT_SCRATCH_BYTES, Layout, Limits, Move, Schedule, Step};

/// One whole version.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Version<T> {
    /// Its number.
    pub number: u64,
    /// What was published.
    pub value: T,
}

/// With `after`, it waits for a version other than that.
async fn news(
    follower: &Follower,
    after: Option<Option<VersionId>>,
) -> Result<Option<(Box<Edition>, Arc<Joined>)>> {
    let call = |joined: &Joined| {
        joined.registry.news(joined.member, follower.report(joined, Standing::default()), after)
    };
    Ok(match follower.ask(call).await? {
        (News::Edition(edition, _), joined) => Some((edition, joined)),
        _ => None,
    })
}

/// The tensors of a name's latest version, for a [`Plan`](crate::reshard::Plan). It waits for the
/// first. No tensor moves. Cancel safe.
pub async fn layout(name: &str) -> Result<Layout, VersionError> {
    let follower = Follower::open(name, Role::Reader, Buffers::new()).await?;
    news(&follower, Some(None)).await?;
    Ok(Layout::clone(&follower.layout().1))
}

/// Reads the versions of a [`Publisher`](super::Publisher). It holds the last one that it read.
pub struct Reader<T> {
    follower: Follower,
    /// The last version that was read, or failed to be.
    tried: Option<VersionId>,
    value: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Reader<T> {
    /// Opens a name in the job's namespace, whether or not it has a publisher yet. Cancel safe.
    pub async fn open(name: &str) -> Result<Self, Error> {
        let follower = Follower::open(name, Role::Reader, Buffers::new()).await?;
        Ok(Self { follower, tried: None, value: PhantomData })
    }

    /// The latest version, if there is one. Cancel safe.
    pub async fn latest(&mut self) -> Result<Option<Version<T>>, VersionError> {
        match news(&self.follower, None).await? {
            Some((edition, joined)) => self.read(&edition, &joined).await.map(Some),
            None => Ok(None),
        }
    }

    /// The latest version, once it is newer than the last that this reader has read or failed to.
    /// Cancel safe.
    pub async fn newer(&mut self) -> Result<Version<T>, VersionError> {
        let news = news(&self.follower, Some(self.tried)).await?;
        let (edition, joined) = news.expect("the registry waits for a version");
        self.read(&edition, &joined).await
    }

    async fn read(&mut self, edition: &Edition, joined: &Joined) -> Result<Version<T>> {
        let fetched = fetch(&self.follower, edition, joined).await;
        let mut buffers = self.follower.store.buffers.write().await;
        self.tried = Some(edition.id);
        let (Update { held, writes }, Value { skeleton, names }) = fetched?;

        self.follower.store.content.lock().held = None;
        let used = BTreeSet::from_iter(names);
        buffers.retain(|name, _| used.contains(name));
        for (name, writes) in writes {
            match &writes[..] {
                [Write { change: Change::Whole(new), .. }] => _ = buffers.insert(name, new.clone()),
                // It becomes a copy first if the last version is still in use.
                deltas => write_all(buffers.get_mut(&name).map(|buffer| (buffer, deltas)))?,
            }
        }
        self.follower.store.hold(held);
        self.follower.tell(Standing::default());
        let tensors = names.iter().map(|name| buffers[name].clone()).collect();
        Ok(Version {
            number: edition.id.number,
            value: skeleton.decode(tensors).map_err(Error::from)?,
        })
    }
}

async fn fetch<'a>(
    follower: &Follower,
    edition: &'a Edition,
    joined: &Joined,
) -> Result<(Update, &'a Value)> {
    let Some(value) = &edition.value else {
        let name = &follower.link.name;
        let reason =
            format!("{name:?} is published in pieces, with no value; read it with a Replica");
        return Err(VersionError::Mismatch { reason });
    };
    let layout = follower.layout().1;
    let steps = BTreeSet::from_iter(&value.names).into_iter();
    let steps =
        steps.map(|name| Step::of(&Move::of(name), &layout, 0)).collect::<Result<_, _>>()?;
    let limits = Limits { scratch_bytes: DEFAULT_SCRATCH_BYTES, may_cut: false, turn: 0 };
    let schedule = Arc::new(Schedule::new(steps, &layout, limits)?);
    Ok((follower.take(joined, edition, schedule, Landing::Replacing).await?, value))
}

impl<T> fmt::Debug for Reader<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").field("name", &self.follower.link.name).finish_non_exhaustive()
    }
}
