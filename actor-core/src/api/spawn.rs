//! The options of an actor that is about to be started.

use std::fmt;
use std::future::IntoFuture;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use stayput_scheduler::config::Override;

use super::argument::Arguments;
use super::handle::RawHandle;
use super::needs::needs_options;
use crate::proto::message::ActorOptions;
use crate::proto::spec::ActorSpec;
use crate::shell::needs::Requirements;
use crate::shell::runtime::Runtime;
use crate::shell::slot::Slot;
use crate::shell::supervision::Policy;
use crate::{ActorHandle, Needs, Result, host};

/// What a spawn does if an actor has its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfTaken {
    Fail,
    Get,
    Replace,
}

/// An actor about to be started. Set its options, then await it for the handle.
///
/// The wait ends when the constructor has returned. If that fails, or the wait is dropped, no
/// process is left. If no node could ever hold the actor it fails at once; if the nodes are only
/// full, it says so on standard error and waits.
#[must_use = "the actor starts when this is awaited"]
pub struct Spawn<H> {
    pub(super) arguments: Arguments,
    pub(super) options: ActorOptions,
    pub(super) needs: Needs,
    pub(super) memory_limit_bytes: Option<u64>,
    pub(super) env: Vec<(String, String)>,
    pub(super) name: Option<String>,
    pub(super) namespace: Option<String>,
    pub(super) if_taken: IfTaken,
    pub(super) is_detached: bool,
    pub(super) policy: Policy,
    /// The actor whose process it is to share.
    pub(super) neighbour: Option<Arc<Slot>>,
    pub(super) spec: &'static ActorSpec,
    pub(super) handle: fn(RawHandle) -> H,
}

/// The body of an actor's generated `spawn`.
pub fn spawn<H: ActorHandle>(arguments: Arguments) -> Spawn<H> {
    spawn_as(H::__spec(), arguments, H::__from_raw)
}

/// Likewise for a type that is known only at run time. `handle` wraps the actor's handle.
pub fn spawn_as<H>(
    spec: &'static ActorSpec,
    arguments: Arguments,
    handle: fn(RawHandle) -> H,
) -> Spawn<H> {
    Spawn {
        spec,
        arguments,
        options: ActorOptions::new(spec, host::lineage()),
        needs: Needs::new(),
        memory_limit_bytes: None,
        env: Vec::new(),
        name: None,
        namespace: None,
        if_taken: IfTaken::Fail,
        is_detached: false,
        policy: Policy::default(),
        neighbour: None,
        handle,
    }
}

impl<H> Spawn<H> {
    /// How many unfinished calls each process may have on each lane. The default is 16,384.
    pub fn mailbox_limit(mut self, calls: usize) -> Self {
        self.options.mailbox_limit = calls;
        self
    }

    /// How many bytes of arguments may be fetched ahead for calls that have not started. The
    /// default is 1 GiB. The next call in line always gets its arguments, however large.
    pub fn fetch_budget_bytes(mut self, bytes: u64) -> Self {
        self.options.fetch_budget_bytes = bytes;
        self
    }

    /// The most host memory that the actor's tensors may take. By default only what the machine, or
    /// its container, has left limits them.
    pub fn memory_limit_bytes(mut self, bytes: u64) -> Self {
        self.memory_limit_bytes = Some(bytes);
        self.setting(Override::MemoryLimitBytes(bytes))
    }

    /// The most memory that the actor's tensors may take on each of its accelerators.
    pub fn device_memory_limit_bytes(self, bytes: u64) -> Self {
        self.setting(Override::DeviceMemoryLimitBytes(bytes))
    }

    /// Lets the actor's cold objects move, when memory is short, from its accelerators to the host
    /// and on to a file in this folder of its node. They come back when they are fetched.
    pub fn spill_to(self, folder: impl AsRef<std::path::Path>) -> Self {
        self.setting(Override::SpillDir(folder.as_ref().to_owned()))
    }

    /// How long an allocation past a limit waits for others to let go of the actor's objects, before
    /// it fails. The default is 2 s.
    pub fn memory_wait(self, wait: Duration) -> Self {
        self.setting(Override::MemoryWait(wait))
    }

    /// Makes the actor fetch with this transport alone. If it cannot work, fetches fail.
    pub fn transport(self, name: impl Into<String>) -> Self {
        self.setting(Override::Transport(name.into()))
    }

    /// The network devices that the actor's NIXL and NCCL may use, such as `mlx5_0:1` or `eth0`,
    /// or `all`. Name only a network that you trust: their traffic is not encrypted.
    pub fn net_devices<S: AsRef<str>>(self, names: impl IntoIterator<Item = S>) -> Self {
        let names: Vec<_> = names.into_iter().map(|name| name.as_ref().to_owned()).collect();
        self.setting(Override::NetDevices(names))
    }

    fn setting(mut self, setting: Override) -> Self {
        self.env.push(setting.into_variable());
        self
    }

    /// Sets a variable in the actor's process, which otherwise has its node's.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Lets any job find the actor with [`named`](crate::named), for as long as it runs. The spawn
    /// fails if another actor has the name.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Like [`name`](Self::name), but if an actor has the name, its handle is the result and nothing
    /// starts. Of callers that do this at once, one starts the actor.
    ///
    /// A stored actor whose binary is missing, or is of another release of Stayput, is
    /// [replaced](Self::replace) by this one.
    pub fn get_or_create(mut self, name: impl Into<String>) -> Self {
        self.if_taken = IfTaken::Get;
        self.name(name)
    }

    /// Like [`name`](Self::name), but this actor takes the place of the one that has the name, which may be
    /// another build's. Handles to that one lead to this one, and its checkpoint is this one's. That
    /// one must have been started with [`max_restarts`](Self::max_restarts), or by this.
    ///
    /// The old one serves while this one is constructed, so there must be room for both. If that fails,
    /// or the wait is dropped by then, it serves on. Otherwise it finishes the calls that it has and
    /// stops, while later calls wait. If it has saved another checkpoint meanwhile, the constructor runs
    /// once more, in a new process.
    ///
    /// It stays detached if it was, and keeps its `max_restarts` unless this has some.
    pub fn replace(mut self, name: impl Into<String>) -> Self {
        self.if_taken = IfTaken::Replace;
        self.name(name)
    }

    /// The namespace of its name, in place of the job's.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// Keeps a named actor running with no handle, and after its job has ended, until it is killed
    /// or the cluster stops.
    pub fn detached(mut self) -> Self {
        self.is_detached = true;
        self
    }

    /// Starts the actor again after its process has died, up to this many times; `u32::MAX` for no
    /// limit. Its handles and its name keep working, and its constructor gets the same arguments.
    ///
    /// Calls that were under way fail, unless their method has `#[stayput(retries = N)]`. Calls made
    /// during a restart wait for it. A node that is drained or stopped uses up no restart. See also [`checkpoint`](crate::checkpoint).
    pub fn max_restarts(mut self, restarts: u32) -> Self {
        self.policy.max_restarts = restarts;
        self
    }

    /// The wait before the second restart in a row, which then doubles up to 30 s. The default is
    /// 100 ms. The first restart, and one after 10 s of service, comes at once.
    pub fn restart_backoff(mut self, backoff: Duration) -> Self {
        self.policy.backoff = backoff.min(Duration::from_secs(u32::MAX.into()));
        self
    }

    /// Packs the actor into another's process, which makes it far lighter.
    ///
    /// All actors of a process run their default lanes on one thread, and share its devices and its
    /// fate. A panic in this one ends only this one.
    pub fn beside(mut self, actor: &impl ActorHandle) -> Self {
        self.neighbour = Some(actor.__raw().slot.clone());
        self
    }

    /// Makes the result a handle of a trait that the actor implements, so that a [`Pool`](crate::Pool)
    /// or a [`Gang`](crate::Gang) can have actors of several types.
    pub fn upcast<I: ActorHandle + From<H>>(self) -> Spawn<I> {
        let Self {
            arguments,
            options,
            needs,
            memory_limit_bytes,
            env,
            name,
            namespace,
            if_taken,
            is_detached,
            policy,
            neighbour,
            spec,
            ..
        } = self;
        Spawn {
            arguments,
            options,
            needs,
            memory_limit_bytes,
            env,
            name,
            namespace,
            if_taken,
            is_detached,
            policy,
            neighbour,
            spec,
            handle: I::__from_raw,
        }
    }

    needs_options!();

    fn needs_mut(&mut self) -> &mut Requirements {
        &mut self.needs.0
    }
}

impl<H: Send + 'static> IntoFuture for Spawn<H> {
    type Output = Result<H>;
    type IntoFuture = BoxFuture<'static, Result<H>>;

    fn into_future(self) -> Self::IntoFuture {
        let runtime = Runtime::current();
        Box::pin(async { self.start(runtime?).await })
    }
}

impl<H> fmt::Debug for Spawn<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Spawn")
            .field("actor", &self.spec.name)
            .field("needs", &self.needs)
            .finish_non_exhaustive()
    }
}
