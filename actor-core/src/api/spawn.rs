//! Starting an actor: its name, a process, then a call to its constructor.

use std::fmt;
use std::future::IntoFuture;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use stayput_gpu_objects::ProcessId;
use stayput_scheduler::config::Override;
use stayput_scheduler::{DeathCause, Name, Named, Query, Refusal, SpawnSpec, ToHead};
use stayput_transports::link::Peer;
use tokio::sync::oneshot;

use super::argument::Arguments;
use super::handle::RawHandle;
use super::names;
use super::needs::needs_options;
use crate::host::{self};
use crate::proto::message::ActorOptions;
use crate::proto::request::Detach;
use crate::proto::spec::ActorSpec;
use crate::shell::blocked::note_blocked;
use crate::shell::calls::{Source, construct};
use crate::shell::command::Command;
use crate::shell::needs::Requirements;
use crate::shell::query::Queried;
use crate::shell::runtime::Runtime;
use crate::shell::slot::{Outcome, Slot};
use crate::shell::supervision::{Policy, supervise};
use crate::{ActorHandle, Error, Needs, Result};

/// The most that an actor's variables may take, names and values together.
const ENV_LIMIT_BYTES: usize = 1 << 20;

/// An actor about to be started. Set its options, then await it for the handle.
///
/// The wait ends when the constructor has returned. If that fails, or the wait is dropped, no
/// process is left. If no node could ever hold the actor it fails at once; if the nodes are only
/// full, it says so on standard error and waits.
#[must_use = "the actor starts when this is awaited"]
pub struct Spawn<H> {
    arguments: Arguments,
    options: ActorOptions,
    pub(crate) needs: Needs,
    memory_limit_bytes: Option<u64>,
    env: Vec<(String, String)>,
    name: Option<String>,
    namespace: Option<String>,
    may_get: bool,
    is_detached: bool,
    pub(crate) policy: Policy,
    /// The actor whose process it is to share.
    pub(crate) neighbour: Option<Arc<Slot>>,
    spec: &'static ActorSpec,
    handle: fn(RawHandle) -> H,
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
        may_get: false,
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
    pub fn get_or_create(mut self, name: impl Into<String>) -> Self {
        self.may_get = true;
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

    needs_options!();

    fn needs_mut(&mut self) -> &mut Requirements {
        &mut self.needs.0
    }

    /// It gives the actor's name, if it has one.
    fn check(&self, runtime: &Runtime) -> Result<Option<Name>, Refusal> {
        if self.options.mailbox_limit == 0 {
            return Err("mailbox_limit is 0, so no call could be made".into());
        }
        if self.memory_limit_bytes == Some(0) {
            return Err("memory_limit_bytes is 0; leave it out for no limit".into());
        }
        for (name, value) in &self.env {
            if name.is_empty() || name.contains(['=', '\0']) {
                return Err(format!("{name:?} cannot name a variable").into());
            }
            if value.contains('\0') {
                return Err(
                    format!("the value of {name} has a zero byte; pass it as an argument").into()
                );
            }
        }
        let env_bytes: usize = self.env.iter().map(|(name, value)| name.len() + value.len()).sum();
        if env_bytes > ENV_LIMIT_BYTES {
            return Err(format!(
                "its variables take over {ENV_LIMIT_BYTES} bytes; pass arguments instead"
            )
            .into());
        }
        if self.neighbour.is_some()
            && (self.is_detached || !self.needs.0.is_empty() || !self.env.is_empty())
        {
            return Err(
                "beside() shares a process, so give its options to that process's first actor"
                    .into(),
            );
        }
        if self.neighbour.is_some() && self.policy.max_restarts > 0 {
            return Err("max_restarts() needs a process of its own, so leave beside() out".into());
        }
        if self.name.is_none() && (self.is_detached || self.namespace.is_some()) {
            return Err("detached() and namespace() need a name()".into());
        }
        let namespace = self.namespace.as_ref().unwrap_or(&runtime.context.namespace);
        self.name.as_ref().map(|name| names::checked(namespace, name)).transpose()
    }

    async fn start(mut self, runtime: Runtime) -> Result<H> {
        let label = self.spec.name;
        let failed = |cause: Refusal| Error::Spawn { actor: label.to_owned(), cause: cause.into() };
        let name = self.check(&runtime).map_err(failed)?;
        let arguments = self.arguments.prepare(&runtime)?;
        let _blocked = note_blocked(&runtime);
        let mut _claim_on_name = None;
        if let Some(name @ Name { namespace, name: text }) = &name {
            match names::look_up(&runtime, self.spec, name, true).await? {
                Ok(handle) if self.may_get => return Ok((self.handle)(handle)),
                Ok(_) => {
                    return Err(failed(format!(
                        "namespace {namespace:?} has an actor named {text:?}; use get_or_create() to share it"
                    ).into()));
                }
                Err(claim) => _claim_on_name = Some(claim),
            }
        }

        let mut unclaimed = Unclaimed { runtime: &runtime, process: None, cause: None };
        let (mailbox_limit, is_packed) = (self.options.mailbox_limit, self.neighbour.is_some());
        let is_restartable = self.policy.max_restarts > 0;
        // A restartable actor's name is its supervisor's.
        self.options.name = name.clone().filter(|_| !is_restartable);
        let slot = if let Some(neighbour) = &self.neighbour {
            neighbour.check_runtime(&runtime)?;
            let process = neighbour.process().await?;
            constructed(construct(&runtime, &process, self.options, arguments)).await?
        } else {
            // What it reserves could keep the task that makes its argument from running.
            for input in
                arguments.iter().filter_map(Source::slot).filter(|_| !self.needs.0.is_empty())
            {
                input.finished().await;
            }
            let claim = self.needs.0.claim(label).await.map_err(failed)?;
            let spec = SpawnSpec { claim, env: self.env, is_detached: self.is_detached };
            if is_restartable {
                unclaimed.process = Some(self.policy.supervisor);
                supervise(&runtime, self.policy, spec, self.options, arguments).await?
            } else {
                let process = unclaimed.launch(spec).await?.map_err(failed)?;
                match constructed(construct(&runtime, &process, self.options, arguments)).await {
                    Ok(slot) => slot,
                    Err(error) => {
                        unclaimed.cause = Some(error.as_cause(&process.name));
                        drop(unclaimed);
                        runtime.loss_of(&process).await;
                        return Err(error);
                    }
                }
            }
        };
        if let Some(name) = name {
            let named = Named { peer: slot.keeper.clone(), actor: slot.object };
            runtime.submit(Command::Head(ToHead::Register(name.clone(), named)));
            if self.is_detached {
                // This process may exit next. The answer comes once the head has stored the name.
                Queried::new(&runtime, Query::Name { name, claim: false }).reply().await?;
            }
        }
        if self.is_detached && !is_restartable {
            runtime.ask(&slot.keeper, Detach { actor: slot.object }).reply().await?;
        }
        unclaimed.process = None;
        Ok((self.handle)(RawHandle::new(slot, mailbox_limit, is_packed)))
    }
}

async fn constructed(token: Arc<Slot>) -> Result<Arc<Slot>> {
    match token.finished().await {
        Outcome::Failed(error) | Outcome::Unheard(error) => Err(*error),
        Outcome::Here(_) | Outcome::Stored { .. } => Ok(token),
    }
}

/// Kills a worker whose spawn has failed, or was dropped.
struct Unclaimed<'a> {
    runtime: &'a Runtime,
    process: Option<ProcessId>,
    /// Why its constructor failed.
    cause: Option<DeathCause>,
}

impl Unclaimed<'_> {
    async fn launch(&mut self, spec: SpawnSpec) -> Result<Result<Arc<Peer>, Refusal>> {
        let (id, (reply, started)) =
            (*self.process.insert(ProcessId::random()), oneshot::channel());
        self.runtime.submit(Command::Spawn { id, spec: Box::new(spec), reply });
        Ok(started.await.map_err(|_| Error::Shutdown)?.map_err(|cause| cause.to_string().into()))
    }
}

impl Drop for Unclaimed<'_> {
    fn drop(&mut self) {
        if let Some(process) = self.process {
            let dropped =
                || DeathCause::Crashed("its spawn was given up before it had started".into());
            let cause = self.cause.take().unwrap_or_else(dropped);
            self.runtime.submit(Command::Head(ToHead::Abandon(process, cause)));
        }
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
