//! A generator's own copy of the weights, which moves from one whole version to the next.
//!
//! Invariants:
//! 1. While a version is served, only `apply` writes to the buffers, under their write lock, and all
//!    that it needs is on their devices and has been checked.
//! 2. What is staged is dropped only when the registry sends the rank to fetch again, or the user
//!    takes the buffers.
//! 3. A report leaves under the lock of the state that it tells of, so reports arrive in order.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::Mutex;
use stayput_gpu_objects::{Tensor, random_bytes};
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard};

use super::error::{Result, VersionError};
use super::follower::{Follower, Update};
use super::link::Joined;
use super::protocol::{self, Edition, News, Role};
use super::taking::{Landing, write_in_place};
use crate::agreement::{Round, Standing, VersionId};
use crate::reshard::{Buffers, Limits, Plan, Schedule};

/// Takes each version of a name into buffers whose addresses never change, all or nothing.
///
/// [`fetch`](Self::fetch) goes on beside serving, and [`apply`](Self::apply) is short. Clones are the
/// same replica, so one task can fetch while others serve.
#[derive(Clone)]
pub struct Replica(Arc<Shared>);

struct Shared {
    follower: Follower,
    plan: Plan,
    /// Fetches take turns. It has the last schedule, with the fingerprint of its layout.
    fetching: tokio::sync::Mutex<Option<(u64, Arc<Schedule>)>>,
    /// Held while a fetch counts on the buffers' content.
    taking: tokio::sync::Mutex<()>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    serving: Option<VersionId>,
    staged: Option<(Round, Update)>,
}

impl State {
    fn standing(&self) -> Standing {
        Standing { serving: self.serving, staged: self.staged.as_ref().map(|staged| staged.0) }
    }

    fn has_staged(&self, version: VersionId) -> bool {
        self.staged.as_ref().is_some_and(|(round, _)| round.version == version)
    }
}

impl Replica {
    /// Opens a name in the job's namespace, for a generator of one rank. Nothing else may hold the
    /// buffers. Cancel safe.
    pub async fn open(
        name: &str,
        plan: Plan,
        buffers: BTreeMap<String, Tensor>,
    ) -> Result<Self, VersionError> {
        let generator = format!("{:x}", u64::from_le_bytes(random_bytes()));
        Self::open_rank(name, plan, buffers, &generator, 0, 1).await
    }

    /// The same for one rank of a generator, in the place of whoever had that rank. All of its ranks
    /// give the same `generator`, and no other generator does.
    pub async fn open_rank(
        name: &str,
        plan: Plan,
        mut buffers: BTreeMap<String, Tensor>,
        generator: &str,
        rank: usize,
        ranks: usize,
    ) -> Result<Self, VersionError> {
        let role =
            Role::Replica { generator: generator.into(), rank: protocol::rank(rank, ranks)? };
        plan.check(&buffers)?;
        for (name, buffer) in buffers.iter_mut().filter(|(name, _)| plan.writes_to(name)) {
            if !buffer.is_unique() {
                return Err(VersionError::InUse { buffer: name.clone() });
            }
            // None is served before all of it has been written.
            buffer.set_valid(true);
        }
        let follower = Follower::open(name, role, buffers).await?;
        let (fetching, taking, state) = Default::default();
        Ok(Self(Arc::new(Shared { follower, plan, fetching, taking, state })))
    }

    /// Waits for a version other than the one that is served, and stages the latest beside it. It
    /// returns once every rank of the generator has that, so all of them must call this. Until the
    /// version is applied, another call gives it again.
    ///
    /// After an error the replica serves what it did. Cancel safe.
    pub async fn fetch(&self) -> Result<VersionId, VersionError> {
        let Shared { follower, fetching, state, .. } = &*self.0;
        let mut schedule = fetching.lock().await;
        let mut begins = true;
        loop {
            let call = |joined: &Joined| {
                let state = state.lock();
                joined.registry.turn(
                    joined.member,
                    follower.report(joined, state.standing()),
                    begins,
                )
            };
            let (edition, round, joined) = match follower.ask(call).await? {
                (News::Edition(edition, Some(round)), joined) => (edition, round, joined),
                (News::Agreed(version), _) => return Ok(version),
                _ => unreachable!("a replica is sent to a round, or told its end"),
            };
            if let Err(error) = self.0.stage(&joined, &edition, round, &mut schedule).await {
                drop(joined.registry.fail(joined.member, round, error.to_string()));
                return Err(error);
            }
            begins = false;
        }
    }

    /// Moves to a version that any rank's [`fetch`](Self::fetch) has given. It waits until no
    /// [`Weights`] is held, and needs no network. For the version that is served it does nothing, so
    /// a rank can call it at the start of each request.
    ///
    /// After an error other than a device's, nothing has been written. Cancel safe.
    pub async fn apply(&self, version: VersionId) -> Result<(), VersionError> {
        let Shared { follower, state, .. } = &*self.0;
        let unstaged = |state: &State| match state.serving == Some(version) {
            true => Ok(()),
            false => Err(VersionError::NotFetched { wanted: Some(version) }),
        };
        if let Some(state) = Some(state.lock()).filter(|state| !state.has_staged(version)) {
            return unstaged(&state);
        }
        let mut buffers = follower.store.buffers.write().await;
        let mut state = state.lock();
        let Some((round, update)) = state.staged.take_if(|(round, _)| round.version == version)
        else {
            return unstaged(&state);
        };
        let written = write_in_place(&mut buffers, &update.writes);
        match &written {
            Ok(()) => {
                follower.store.hold(update.held);
                state.serving = Some(version);
            }
            Err(VersionError::InUse { .. }) => state.staged = Some((round, update)),
            Err(_) => (state.serving, *follower.store.content.lock()) = Default::default(),
        }
        drop(buffers);
        follower.tell(state.standing());
        written
    }

    /// The version that is served, if there is one.
    pub fn version(&self) -> Option<VersionId> {
        self.0.state.lock().serving
    }

    /// The buffers, which stay at one version while the result is held. It waits for an
    /// [`apply`](Self::apply) that has been called, so drop one result before you ask for the next.
    /// Cancel safe.
    pub async fn weights(&self) -> Result<Weights, VersionError> {
        let buffers = self.0.follower.store.buffers.clone().read_owned().await;
        let version = self.version().ok_or(VersionError::NotFetched { wanted: None })?;
        Ok(Weights { buffers, version })
    }

    /// The buffers, for writing. It waits for a transfer that is under way, and drops what is staged.
    /// The next version is checked against every block, and so undoes the writes. Cancel safe.
    pub async fn buffers_mut(&self) -> BuffersMut {
        let mark = |_: &mut State| {
            let mut content = self.0.follower.store.content.lock();
            content.held.iter_mut().for_each(|held| held.is_edited = true);
        };
        BuffersMut(self.0.take_buffers(mark).await)
    }

    /// Stops serving, and drops what is staged. The next fetch then writes to the buffers as it goes,
    /// with only the plan's scratch memory beside them. Cancel safe.
    pub async fn suspend(&self) {
        self.0.take_buffers(|state| state.serving = None).await;
    }
}

impl Shared {
    async fn take_buffers(
        &self,
        change: impl FnOnce(&mut State),
    ) -> OwnedRwLockWriteGuard<Buffers> {
        let _taking = self.taking.lock().await;
        let buffers = self.follower.store.buffers.clone().write_owned().await;
        let mut state = self.state.lock();
        (state.staged, self.follower.store.content.lock().shelf) = (None, None);
        change(&mut state);
        self.follower.tell(state.standing());
        buffers
    }

    async fn stage(
        &self,
        joined: &Joined,
        edition: &Edition,
        round: Round,
        schedule: &mut Option<(u64, Arc<Schedule>)>,
    ) -> Result<()> {
        let _taking = self.taking.lock().await;
        let landing = {
            let buffers = self.follower.store.buffers.read().await;
            let mut state = self.state.lock();
            if let Some((_, update)) =
                state.staged.take().filter(|it| it.0.version == round.version)
            {
                state.staged = Some((round, update));
                return Ok(());
            }
            self.plan.check(&buffers)?;
            if state.serving.is_some() { Landing::Staged } else { Landing::InPlace }
        };
        let (fingerprint, layout) = self.follower.layout();
        let known = schedule.take().filter(|known| known.0 == fingerprint);
        // Replicas with the same plan must have the same batches, to get them from each other.
        let limits = Limits { scratch_bytes: self.plan.scratch_bytes, may_cut: true, turn: 0 };
        let new = || Schedule::new(self.plan.steps.clone(), &layout, limits).map(Arc::new);
        let current = known.map_or_else(new, |known| Ok(known.1))?;
        *schedule = Some((fingerprint, current.clone()));

        let update = self.follower.take(joined, edition, current, landing).await?;
        if landing == Landing::InPlace {
            self.follower.store.hold(update.held.clone());
        }
        self.state.lock().staged = Some((round, update));
        Ok(())
    }
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.0.follower.link.name;
        f.debug_struct("Replica").field("name", name).field("version", &self.version()).finish()
    }
}

/// A [`Replica`]'s buffers by name, all at one version.
#[derive(Debug)]
pub struct Weights {
    buffers: OwnedRwLockReadGuard<Buffers>,
    version: VersionId,
}

impl Weights {
    /// Which version that is.
    pub fn version(&self) -> VersionId {
        self.version
    }
}

impl Deref for Weights {
    type Target = BTreeMap<String, Tensor>;

    fn deref(&self) -> &Self::Target {
        &self.buffers
    }
}

/// A [`Replica`]'s buffers by name, for writing.
#[derive(Debug)]
pub struct BuffersMut(OwnedRwLockWriteGuard<Buffers>);

impl Deref for BuffersMut {
    type Target = BTreeMap<String, Tensor>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for BuffersMut {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
