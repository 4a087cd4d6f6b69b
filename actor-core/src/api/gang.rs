//! Ranked actors that start together, with their collective group.

use std::fmt;
use std::future::IntoFuture;
use std::time::Duration;

use futures::future::BoxFuture;
use stayput_scheduler::placement::Packing;

use crate::{ActorHandle, Error, Group, ObjectRef, PlacementGroup, Result, Spawn, try_join_all};

/// Actors with ranks from 0, and their [default](crate::FormGroup::make_default) group.
///
/// Their resources are reserved all at once, so two gangs never each hold half of what they need.
#[derive(Clone, Debug)]
pub struct Gang<H> {
    members: Vec<H>,
    group: Group,
}

/// A gang about to be started. Set its options, then await it.
///
/// If a member fails to start, or the wait is dropped, the members that have started are dropped.
#[must_use = "the gang starts when this is awaited"]
pub struct SpawnGang<H> {
    spawns: Vec<Spawn<H>>,
    packing: Packing,
    timeout: Option<Duration>,
    max_restarts: u32,
}

impl<H: ActorHandle> Gang<H> {
    /// Starts `size` actors. `spawn` is given each one's rank.
    ///
    /// The group forms after the constructors have run: [`Group::current`] works in the methods.
    pub fn spawn(size: usize, spawn: impl FnMut(usize) -> Spawn<H>) -> SpawnGang<H> {
        let spawns = (0..size.min(super::group::MEMBERS_LIMIT + 1)).map(spawn).collect();
        SpawnGang { spawns, packing: Packing::default(), timeout: None, max_restarts: 0 }
    }

    /// Calls every member: `gang.call(|rank| rank.step())`. The refs are in the order of the ranks.
    pub fn call<T>(&self, call: impl FnMut(&H) -> ObjectRef<T>) -> Vec<ObjectRef<T>> {
        self.members.iter().map(call).collect()
    }

    /// Calls every member, and gives their results by rank, or the first error. Neither an error
    /// nor dropping this cancels the calls.
    pub async fn all<T>(&self, call: impl FnMut(&H) -> ObjectRef<T>) -> Result<Vec<T>>
    where
        T: serde::de::DeserializeOwned + 'static,
    {
        try_join_all(self.call(call)).await
    }

    /// The members, by rank.
    pub fn members(&self) -> &[H] {
        &self.members
    }

    /// The collective group that they started with.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// Their collective group now, which is a new one after each
    /// [restart](SpawnGang::max_restarts). Cancel safe.
    pub async fn current_group(&self) -> Result<Group> {
        Group::default_of(&self.members[0].__raw().slot).await
    }
}

impl<H: ActorHandle> SpawnGang<H> {
    /// How the members are laid out over the nodes. The default is on as few as will do.
    pub fn packing(mut self, packing: Packing) -> Self {
        self.packing = packing;
        self
    }

    /// The [timeout](crate::FormGroup::timeout) of their group.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// When a member dies, kills the others and starts all again with a new group, up to this many
    /// times. In all else it is like each member's own [`max_restarts`](Spawn::max_restarts).
    pub fn max_restarts(mut self, restarts: u32) -> Self {
        self.max_restarts = restarts;
        self
    }

    async fn start(mut self) -> Result<Gang<H>> {
        let limit = crate::api::group::MEMBERS_LIMIT;
        if !(1..=limit).contains(&self.spawns.len()) {
            return Err(Error::usage(format!("a gang has 1 to {limit} members")));
        }
        // A member that has been told where to go is left to that.
        let is_free =
            |spawn: &&mut Spawn<H>| spawn.needs.0.placement.is_none() && spawn.neighbour.is_none();
        let free: Vec<_> = self.spawns.iter_mut().filter(is_free).collect();
        if !free.is_empty() {
            let bundles: Vec<_> = free.iter().map(|spawn| spawn.needs.clone()).collect();
            let reserved = PlacementGroup::reserve(bundles, self.packing).await?;
            for (bundle, spawn) in free.into_iter().enumerate() {
                spawn.needs = std::mem::take(&mut spawn.needs).in_bundle(&reserved, bundle);
            }
        }
        if self.max_restarts > 0 {
            let gang: Vec<_> = self.spawns.iter().map(|spawn| spawn.policy.supervisor).collect();
            for Spawn { policy, .. } in &mut self.spawns {
                (policy.max_restarts, policy.group_timeout) = (self.max_restarts, self.timeout);
                policy.gang.clone_from(&gang);
            }
        }
        let members = try_join_all(self.spawns).await?;
        if self.max_restarts > 0 {
            return Ok(Gang { group: Group::default_of(&members[0].__raw().slot).await?, members });
        }
        let mut group = Group::of(&members).make_default();
        if let Some(timeout) = self.timeout {
            group = group.timeout(timeout);
        }
        Ok(Gang { group: group.await?, members })
    }
}

impl<H: ActorHandle> IntoFuture for SpawnGang<H> {
    type Output = Result<Gang<H>>;
    type IntoFuture = BoxFuture<'static, Result<Gang<H>>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}

impl<H: ActorHandle> fmt::Debug for SpawnGang<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SpawnGang({} of {})", self.spawns.len(), H::__spec().name)
    }
}
