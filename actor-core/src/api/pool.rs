//! Actors with one type of handle that share a stream of calls.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use futures::future::join_all;
use parking_lot::RwLock;
use tokio_util::task::AbortOnDropHandle;

use crate::shell::runtime::Runtime;
use crate::{ActorHandle, Error, ObjectRef, RefStream, Result, Spawn};

/// Actors that serve the same calls. Each call goes to the one with the fewest unfinished, or
/// to the one that a key picks.
///
/// It can be resized while other tasks call it. A member that has died gets no more calls.
pub struct Pool<H> {
    runtime: Runtime,
    spawn: Box<dyn Fn() -> Spawn<H> + Send + Sync>,
    members: RwLock<Vec<Member<H>>>,
    /// Where the next search starts, so that idle members take turns.
    turn: AtomicUsize,
    resizing: tokio::sync::Mutex<()>,
}

struct Member<H> {
    handle: H,
    is_alive: Arc<AtomicBool>,
    _watch: AbortOnDropHandle<()>,
}

impl<H> Member<H> {
    fn is_alive(&self) -> bool {
        self.is_alive.load(Ordering::Relaxed)
    }
}

impl<H: ActorHandle> Pool<H> {
    /// Starts `size` actors, each from a call of `spawn`. If this fails or is dropped, so are they.
    pub async fn new(
        size: usize,
        spawn: impl Fn() -> Spawn<H> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (members, turn, resizing) = Default::default();
        let pool =
            Self { runtime: Runtime::current()?, spawn: Box::new(spawn), members, turn, resizing };
        pool.resize(size).await.map(|()| pool)
    }

    /// How many live members it has.
    pub fn size(&self) -> usize {
        self.members.read().iter().filter(|member| member.is_alive()).count()
    }

    /// Makes one call, on the least busy member: `pool.call(|worker| worker.embed(text))`.
    pub fn call<T>(&self, call: impl FnOnce(&H) -> ObjectRef<T>) -> ObjectRef<T> {
        self.call_on(self.least_busy(), call)
    }

    /// Like [`call`](Self::call), for a method that yields.
    pub fn stream<T>(&self, call: impl FnOnce(&H) -> RefStream<T>) -> RefStream<T> {
        self.stream_from(self.least_busy(), call)
    }

    /// Makes one call, on the member that every call with an equal key goes to, however busy it is.
    ///
    /// When a member goes, only its keys move. A new one takes an even share from the others.
    pub fn call_by_key<T>(
        &self,
        key: impl Hash,
        call: impl FnOnce(&H) -> ObjectRef<T>,
    ) -> ObjectRef<T> {
        self.call_on(self.owner_of(key), call)
    }

    /// Like [`call_by_key`](Self::call_by_key), for a method that yields.
    pub fn stream_by_key<T>(
        &self,
        key: impl Hash,
        call: impl FnOnce(&H) -> RefStream<T>,
    ) -> RefStream<T> {
        self.stream_from(self.owner_of(key), call)
    }

    fn least_busy(&self) -> Option<H> {
        let members = self.members.read();
        let start = self.turn.fetch_add(1, Ordering::Relaxed) % members.len().max(1);
        let live = members[start..].iter().chain(&members[..start]).filter(|each| each.is_alive());
        live.min_by_key(|it| it.handle.__raw().unfinished()).map(|it| it.handle.clone())
    }

    /// By rendezvous hashing.
    fn owner_of(&self, key: impl Hash) -> Option<H> {
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        let score = |member: &&Member<H>| {
            let mut hasher = hasher.clone();
            member.handle.__raw().hash(&mut hasher);
            hasher.finish()
        };
        let members = self.members.read();
        members.iter().filter(|it| it.is_alive()).max_by_key(score).map(|it| it.handle.clone())
    }

    fn call_on<T>(&self, member: Option<H>, call: impl FnOnce(&H) -> ObjectRef<T>) -> ObjectRef<T> {
        member.map_or_else(|| self.refusal(), |member| call(&member))
    }

    fn stream_from<T>(
        &self,
        member: Option<H>,
        call: impl FnOnce(&H) -> RefStream<T>,
    ) -> RefStream<T> {
        member.map_or_else(|| RefStream::open(&self.runtime, |_| self.refusal()), |it| call(&it))
    }

    fn refusal<T>(&self) -> ObjectRef<T> {
        ObjectRef::refused(&self.runtime, Error::usage("the pool has no live actor; resize() it"))
    }

    /// Starts actors, or lets the least busy go, until `size` are alive.
    ///
    /// A new one takes calls as soon as it is ready, and one that goes first finishes those that it
    /// has. If this fails or is dropped, those that did start stay.
    pub async fn resize(&self, size: usize) -> Result<()> {
        let _resizing = self.resizing.lock().await;
        let missing = {
            let mut members = self.members.write();
            members.retain(Member::is_alive);
            members
                .sort_by_cached_key(|member| std::cmp::Reverse(member.handle.__raw().unfinished()));
            members.truncate(size);
            size - members.len()
        };
        join_all((0..missing).map(|_| self.add((self.spawn)()))).await.into_iter().collect()
    }

    /// Starts one more member from a spawn of its own, such as one of another
    /// [type](Spawn::upcast). If this fails or is dropped, so is the actor.
    pub async fn add(&self, spawn: Spawn<H>) -> Result<()> {
        let handle = spawn.await?;
        let is_alive = Arc::new(AtomicBool::new(true));
        let (ended, flag) = (crate::watch(&handle), is_alive.clone());
        let watch = self.runtime.system.spawn(async move {
            ended.await;
            flag.store(false, Ordering::Relaxed);
        });
        self.members.write().push(Member {
            handle,
            is_alive,
            _watch: AbortOnDropHandle::new(watch),
        });
        Ok(())
    }
}

impl<H: ActorHandle> std::fmt::Debug for Pool<H> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Pool({} of {})", self.size(), H::__spec().name)
    }
}
