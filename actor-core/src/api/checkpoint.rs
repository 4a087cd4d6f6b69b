//! What a restartable actor leaves for its next incarnation.

use serde::Serialize;
use serde::de::DeserializeOwned;
use stayput_gpu_objects::Envelope;
use stayput_scheduler::{KEPT_LIMIT_BYTES, Query};

use crate::shell::query::Queried;
use crate::shell::runtime::Runtime;
use crate::shell::supervision::{Flat, read_checkpoint, to_bytes, too_large};
use crate::{Error, Result, host};

/// Inside a [restartable](crate::Spawn::max_restarts) actor, saves a value for [`restored`] to give
/// to its later incarnations. Anywhere else it does nothing.
///
/// The head keeps the last one. The result of the method that saves it is held back until the head
/// has it, so whoever has seen the result can count on the checkpoint. While the head's disk is full the
/// call fails, and the latest checkpoint is stored once there is room. It may have tensors, up to
/// 16 MiB in all, but no refs or handles.
pub fn checkpoint<T: Serialize + DeserializeOwned>(value: &T) -> Result<()> {
    const WHAT: &str = "the checkpoint";
    const FIX: &str = "save the state to a file, and checkpoint its path";
    let runtime = Runtime::current()?;
    if runtime.incarnation.get().is_none() {
        return Ok(());
    }
    let envelope = Envelope::encode::<T, Error>(value)?;
    if !envelope.holds().is_empty() {
        return Err(Error::usage(
            "a checkpoint cannot keep a ref or a handle alive; pass it to the constructor, or give \
             the actor a name",
        ));
    }
    if envelope.len_bytes() > KEPT_LIMIT_BYTES as u64 {
        return Err(too_large(envelope.len_bytes(), WHAT, FIX));
    }
    let saving =
        Queried::new(&runtime, Query::Checkpoint(to_bytes(&Flat::of(&envelope)?, WHAT, FIX)?));
    if let Some(mut saving) = host::finish_after(saving) {
        runtime.spawn(async move { drop(saving.reply().await) });
    }
    Ok(())
}

/// Inside an actor, the last [`checkpoint`] of its earlier incarnations, if they left one.
///
/// An earlier build may have written it. Fields and variants then match by name.
pub fn restored<T: Serialize + DeserializeOwned>() -> Result<Option<T>> {
    let runtime = Runtime::current()?;
    let bytes = runtime.incarnation.get().and_then(|incarnation| incarnation.checkpoint.as_ref());
    bytes.map(|bytes| read_checkpoint(bytes)).transpose()
}

/// Inside an actor, how many incarnations of it there were before this one.
pub fn incarnation() -> u32 {
    let runtime = Runtime::current().ok();
    runtime.and_then(|runtime| Some(runtime.incarnation.get()?.number)).unwrap_or(0)
}
