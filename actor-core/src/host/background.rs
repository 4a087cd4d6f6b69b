//! The tokio tasks that actors start. They have a thread of their own, so no method holds them up.
//!
//! Nobody may be waiting for such a task, so its panic ends the process as a method's does. tokio
//! offers no way to tell whether the panic is caught, short of a flag for the whole build.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::panic::{self, PanicHookInfo};
use std::pin::pin;
use std::sync::OnceLock;

use stayput_gpu_objects::name_limit;
use stayput_scheduler::DeathCause;
use tokio::runtime::{Builder, Handle};

use super::call::Call;
use super::waits::{FIRST, RUNNING};
use crate::proto::error::bounded;
use crate::shell::command::Command;
use crate::shell::runtime::Runtime;

static TASKS: OnceLock<Handle> = OnceLock::new();

thread_local! {
    /// Whether this thread runs users' async tasks. One for blocking tasks does not.
    static RUNS_TASKS: Cell<bool> = const { Cell::new(false) };
    static PANIC_LOCATION: Cell<Option<String>> = const { Cell::new(None) };
}

tokio::task_local! {
    /// Set around an actor's last steps, which report their own panics.
    pub(super) static STOPPING: ();
}

/// The main thread is to block on it.
pub(super) fn start(runtime: Runtime) -> io::Result<tokio::runtime::Runtime> {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("stayput-tasks").on_thread_park(note_thread);
    let tasks = builder.enable_all().build().map_err(name_limit)?;
    TASKS.get_or_init(|| tasks.handle().clone()).spawn(async { note_thread() });
    let previous = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        previous(panic);
        let location = panic.location().map(ToString::to_string);
        let _ = PANIC_LOCATION.try_with(|it| it.set(location));
        if is_in_task() {
            crash(&runtime, panic);
        }
    }));
    Ok(tasks)
}

/// This thread runs users' async tasks.
pub(super) fn note_thread() {
    RUNS_TASKS.set(true);
}

/// Where this thread last panicked.
pub(super) fn panic_location() -> String {
    PANIC_LOCATION.take().unwrap_or_else(|| "an unknown place".to_owned())
}

fn is_in_task() -> bool {
    RUNS_TASKS.get()
        && tokio::task::try_id().is_some()
        && RUNNING.try_with(|_| ()).is_err()
        && STOPPING.try_get().is_err()
}

fn crash(runtime: &Runtime, panic: &PanicHookInfo<'_>) {
    let (name, message) = (&runtime.me.name, panic.payload_as_str().unwrap_or("(not text)"));
    let text = format!("a task of {name} panicked at {}: {message}", panic_location());
    let cause = DeathCause::Panicked(bounded(text));
    match FIRST.get().filter(|_| !runtime.is_inherited()) {
        Some(host) => host.close_and_crash(cause),
        None => runtime.submit(Command::Retire(cause)),
    }
}

/// For a user lane, which has a runtime of its own: the tasks that the call starts go here instead.
pub(super) async fn starting_tasks_here(call: Call) {
    let (mut work, tasks) = (pin!(call.run()), TASKS.get().expect("it starts before the lanes"));
    poll_fn(|context| {
        let _here = tasks.enter();
        work.as_mut().poll(context)
    })
    .await
}
