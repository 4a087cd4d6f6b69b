//! Starting an actor: its name, a process, then a call to its constructor.

use std::sync::Arc;

use stayput_gpu_objects::ProcessId;
use stayput_scheduler::{DeathCause, Name, Named, Query, Refusal, SpawnSpec, ToHead};
use stayput_transports::link::Peer;
use tokio::sync::oneshot;

use super::handle::RawHandle;
use super::names::{self, Found, Purpose};
use super::spawn::{IfTaken, Spawn};
use crate::host::note_call_blocked;
use crate::proto::request::Detach;
use crate::shell::calls::{Source, construct};
use crate::shell::command::Command;
use crate::shell::query::Queried;
use crate::shell::runtime::Runtime;
use crate::shell::slot::{Outcome, Slot};
use crate::shell::supervision::Terms;
use crate::{Error, Result};

/// The most that an actor's variables may take, names and values together.
const ENV_LIMIT_BYTES: usize = 1 << 20;

impl<H> Spawn<H> {
    fn is_supervised(&self) -> bool {
        self.policy.max_restarts > 0 || self.if_taken == IfTaken::Replace || !self.policy.is_awaited
    }

    fn failed(&self, cause: impl Into<String>) -> Error {
        Error::Spawn { actor: self.spec.name.to_owned(), cause: cause.into() }
    }

    /// It gives the actor's name, if it has one.
    fn check(&self, runtime: &Runtime) -> Result<Option<Name>, Refusal> {
        self.spec.check_names()?;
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
        if self.neighbour.is_some() && self.is_supervised() {
            return Err(
                "replace() or max_restarts() needs a process of its own, so leave beside() out"
                    .into(),
            );
        }
        if self.name.is_none() && (self.is_detached || self.namespace.is_some()) {
            return Err("detached() and namespace() need a name()".into());
        }
        let namespace = self.namespace.as_ref().unwrap_or(&runtime.context.namespace);
        self.name.as_ref().map(|name| names::checked(namespace, name)).transpose()
    }

    /// The worker that it needs.
    async fn worker(&self, arguments: &[Source]) -> Result<SpawnSpec> {
        // What it reserves could keep the task that makes its argument from running.
        for input in arguments.iter().filter_map(Source::slot).filter(|_| !self.needs.0.is_empty())
        {
            input.finished().await;
        }
        let claim = self.needs.0.claim(self.spec.name).await.map_err(|it| self.failed(it))?;
        Ok(SpawnSpec { claim, env: self.env.clone(), is_detached: self.is_detached })
    }

    async fn terms(&self, runtime: &Runtime, arguments: &[Source]) -> Result<Terms> {
        let worker = self.worker(arguments).await?;
        Terms::new(runtime, self.policy.clone(), worker, self.options.clone(), arguments)
    }

    /// The actor that ends up with the name, if another had it. Or else the claim on the name.
    async fn settle_name(
        &self,
        runtime: &Runtime,
        name: &Name,
        arguments: &[Source],
    ) -> Result<Result<RawHandle, Queried>> {
        let is_replacing = self.if_taken == IfTaken::Replace;
        let purpose = if is_replacing { Purpose::Replace } else { Purpose::Create };
        let fix = loop {
            match (names::look_up(runtime, self.spec, name, purpose).await?, self.if_taken) {
                (Found::Nothing(claim), _) => return Ok(Err(claim)),
                (_, IfTaken::Fail) => break "use get_or_create() to share it",
                (Found::Actor(handle), IfTaken::Get) => return Ok(Ok(handle)),
                (Found::Actor(_), IfTaken::Replace) => {
                    break "to be replaced it must be started with replace() or max_restarts(), so \
                           stop it first";
                }
                (Found::Replaceable(slot), _) => {
                    match self.terms(runtime, arguments).await?.replace(&slot, !is_replacing).await
                    {
                        Ok(true) => {
                            return Ok(Ok(RawHandle::new(slot, self.options.mailbox_limit, false)));
                        }
                        Ok(false) => {}
                        Err(Error::Refused { reason }) => return Err(self.failed(reason)),
                        Err(error) => return Err(error),
                    }
                }
            }
        };
        let Name { namespace, name } = name;
        Err(self.failed(format!("namespace {namespace:?} has an actor named {name:?}; {fix}")))
    }

    pub(super) async fn start(mut self, runtime: Runtime) -> Result<H> {
        let name = self.check(&runtime).map_err(|it| self.failed(it))?;
        let arguments = std::mem::take(&mut self.arguments).prepare(&runtime)?;
        let _blocked = note_call_blocked(&runtime);
        let mut _claim_on_name = None;
        if let Some(name) = &name {
            match self.settle_name(&runtime, name, &arguments).await? {
                Ok(handle) => return Ok((self.handle)(handle)),
                Err(claim) => _claim_on_name = Some(claim),
            }
        }

        let mut unclaimed = Unclaimed { runtime: &runtime, process: None, cause: None };
        let (mailbox_limit, is_packed) = (self.options.mailbox_limit, self.neighbour.is_some());
        let is_restartable = self.is_supervised();
        // A restartable actor's name is its supervisor's.
        self.options.name = name.clone().filter(|_| !is_restartable);
        let slot = if let Some(neighbour) = &self.neighbour {
            neighbour.check_runtime(&runtime)?;
            let process = neighbour.process().await?;
            constructed(construct(&runtime, &process, self.options, arguments)).await?
        } else if is_restartable {
            let terms = self.terms(&runtime, &arguments).await?;
            unclaimed.process = Some(self.policy.supervisor);
            terms.supervise(&runtime).await?
        } else {
            let launched = unclaimed.launch(self.worker(&arguments).await?).await?;
            let process = launched.map_err(|it| self.failed(it))?;
            match constructed(construct(&runtime, &process, self.options, arguments)).await {
                Ok(slot) => slot,
                Err(error) => {
                    unclaimed.cause = Some(error.as_cause(&process.name));
                    drop(unclaimed);
                    runtime.loss_of(&process).await;
                    return Err(error);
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
