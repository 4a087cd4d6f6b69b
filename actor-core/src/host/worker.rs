//! A worker process's main thread: it starts the system lane, then is its actors' default lane.

use std::process::exit;
use std::sync::Arc;
use std::time::Duration;

use stayput_gpu_objects::{BoxError, Device, ProcessId, TensorError};
use stayput_scheduler::signals::serve_through_warnings;
use stayput_scheduler::{Boot, Control, DeathCause, attach_to_agent};

use super::actor::Catalogue;
use super::lane::MainThread;
use crate::shell::command::Command;
use crate::shell::runtime::Runtime;
use crate::shell::start::{Startup, start};
use crate::shell::turns::lingering;

/// The exit code of a Rust program that panicked.
const CRASHED: i32 = 101;
/// How long a stopped actor's blocking tasks may take to end. They cannot be cancelled.
const BLOCKING_GRACE: Duration = Duration::from_secs(1);

pub(crate) fn run(
    catalogue: Catalogue,
    on_start: impl FnOnce(),
    assign: impl FnOnce(&str, usize) -> Result<(), TensorError>,
) -> ! {
    let (Boot { id, name, secret, network, config, spawner, devices, context }, socket) =
        attach_to_agent().unwrap_or_else(|cause| {
            eprintln!(
                "stayput: this process is named as a worker, but no node agent started it: {cause}"
            );
            exit(2);
        });
    if let Err(cause) = serve_through_warnings(config.grace) {
        eprintln!("stayput: SIGTERM will end this worker at once, since it has no timer: {cause}");
    }
    on_start();
    let is_network_named = network.net_devices.is_named();
    let startup = Startup {
        id,
        name,
        secret,
        network,
        context,
        config,
        local: None,
        on_end: |cause| exit(if cause == DeathCause::Stopped { 0 } else { CRASHED }),
    };
    let (runtime, system) = start(startup, || Control::new(socket)).unwrap_or_else(|cause| {
        eprintln!("stayput: {cause}");
        exit(CRASHED);
    });
    runtime.set_for_process();
    let assigned = devices.map_or(Ok(()), |(kind, count)| assign(&kind, count));
    let ended = assigned
        .map_err(BoxError::from)
        .and_then(|()| host_actors(&runtime, catalogue, spawner, is_network_named));
    runtime.submit(Command::Retire(
        ended.map_or_else(|cause| DeathCause::Crashed(cause.to_string()), |()| DeathCause::Stopped),
    ));
    // The system lane ends the process once nobody needs its objects.
    let _ = system.join();
    exit(CRASHED);
}

/// Returns when the actors and their tasks have been dropped.
fn host_actors(
    runtime: &Runtime,
    catalogue: Catalogue,
    spawner: Option<ProcessId>,
    is_network_named: bool,
) -> Result<(), BoxError> {
    let library = Device::current().backend().and_then(|it| it.collective_backend());
    if let Some(library) = library.filter(|_| is_network_named) {
        // It may have loopback alone, which only a group of several hosts needs to hear.
        let _ = library.allow_network();
    }
    let tasks = Arc::new(super::background::start(runtime.clone())?);
    let lanes = actix::System::with_tokio_rt(|| tasks.clone());
    runtime.runs_tasks.get_or_init(|| spawner.is_none());
    // In a task set of their own, so that the thread can tell when none of them has work.
    lanes.block_on(lingering(
        runtime,
        tokio::task::LocalSet::new().run_until(async {
            let (main, start_lanes) = MainThread::here(runtime.clone(), catalogue);
            runtime.submit(Command::Ready { spawner, main: Box::new(main) });
            start_lanes.await;
        }),
    ));
    let ended = lanes.run();
    Arc::into_inner(tasks).expect("the lanes have ended").shutdown_timeout(BLOCKING_GRACE);
    Ok(ended?)
}
