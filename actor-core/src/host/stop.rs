//! An actor's last steps, on its default lane: its `on_stop` hook, and its drop.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use futures::FutureExt;
use stayput_scheduler::DeathCause;

use super::Host;
use super::actor::Constructed;
use super::call::{SharedInstance, outcome};
use super::failure::publish;
use crate::Error;
use crate::shell::command::Command;

pub(super) async fn run(
    host: Arc<Host>,
    actor: Option<Constructed>,
    shared: Option<SharedInstance>,
    in_good_order: bool,
) {
    host.runtime.submit(Command::Stopping);
    let hook = async {
        if let Some(actor) = actor.as_ref().filter(|_| in_good_order) {
            actor.instance().stop().await?;
        }
        publish(())
    };
    let hooked = outcome((&host.name, "on_stop"), AssertUnwindSafe(hook).catch_unwind().await);
    let dropped = catch_unwind(AssertUnwindSafe(|| drop((shared, actor))));
    let dropped = outcome((&host.name, "drop"), dropped.map(|()| publish(())));
    let failure = hooked.and(dropped).err().map(|error| match error {
        // Its message has been printed.
        Error::Panic { .. } => DeathCause::Panicked(error.to_string()),
        _ => {
            stayput_gpu_objects::log!(ERROR, "{error}");
            DeathCause::Crashed(error.to_string())
        }
    });
    host.runtime.submit(Command::Stopped(host.id, failure));
}
