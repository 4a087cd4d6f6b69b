//! What a process's store holds, and what it has moved.

use std::sync::Arc;

use stayput_transports::link::Peer;

use crate::proto::request::Stats;
use crate::shell::runtime::Runtime;
use crate::{ActorHandle, Result, StoreStats};

/// The state of an actor's store. The system lane answers, so the actor may be busy. Cancel safe.
pub async fn store_stats(actor: &impl ActorHandle) -> Result<StoreStats> {
    let slot = &actor.__raw().slot;
    ask(&slot.runtime, &slot.process().await?).await
}

/// The state of this process's store. Cancel safe.
pub async fn local_store_stats() -> Result<StoreStats> {
    let runtime = Runtime::current()?;
    ask(&runtime, &runtime.me).await
}

async fn ask(runtime: &Runtime, process: &Arc<Peer>) -> Result<StoreStats> {
    Ok(*runtime.ask(process, Stats {}).reply().await?)
}
