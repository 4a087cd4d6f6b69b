//! What `#[stayput::main]` and `#[stayput::test]` run: a worker, or a driver in its cluster.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Termination};
use std::sync::Once;

use stayput_scheduler::{is_worker, was_cut_short};

use super::driver::{Cluster, Driver, Launch, serve_if_worker};
use crate::host::actor::ActorType;

/// The program's actor types.
#[linkme::distributed_slice]
pub static STAYPUT_ACTORS: [ActorType];

/// What every process of the program runs first.
#[linkme::distributed_slice]
pub static STAYPUT_START_HOOKS: [fn()];

fn run_start_hooks() {
    static RAN: Once = Once::new();
    RAN.call_once(|| STAYPUT_START_HOOKS.iter().for_each(|hook| hook()));
}

/// One of the types that the macros have made in this program.
pub fn linked_type(key: &str) -> Option<ActorType> {
    STAYPUT_ACTORS.iter().copied().find(|it| it.spec.key == key)
}

/// In a spawn's variables, it has the worker make way for one of Python's.
pub const PYTHON_WORKER: &str = "_STAYPUT_PYTHON_WORKER";

/// A worker never returns from this.
fn start_program() {
    if is_worker() && std::env::var_os(PYTHON_WORKER).is_some() {
        let cause = Command::new("python3").args(["-u", "-m", "stayput._worker"]).exec();
        eprintln!("stayput: cannot run python3: {cause}; put it on this node's PATH");
        std::process::exit(2);
    }
    serve_if_worker(Box::new(linked_type), run_start_hooks);
    run_start_hooks();
}

/// Runs a program's `main`, unless this process is one of its workers.
pub fn run_main<F: Future<Output: Termination>>(main: impl FnOnce() -> F) -> ExitCode {
    start_program();
    let mut driver = Driver::start(Launch::this_program(Vec::new()), Cluster::Configured)
        .unwrap_or_else(|cause| {
            eprintln!("stayput: cannot start: {cause}");
            std::process::exit(2);
        });
    driver.serve_all_threads();
    let code = finish(&mut driver, main);
    drop(driver);
    if was_cut_short() { ExitCode::FAILURE } else { code }
}

fn finish<F: Future<Output: Termination>>(
    driver: &mut Driver,
    main: impl FnOnce() -> F,
) -> ExitCode {
    let code = driver.block_on(async { main().await }).report();
    driver.set_status((0..=u8::MAX).find(|&it| ExitCode::from(it) == code).unwrap_or(1));
    code
}

/// Runs the test at `path` on a cluster of its own, unless this process is one of its workers.
///
/// The test harness owns `main`, so a worker gets here by being asked to run this one test.
pub fn run_test<F: Future>(path: &str, test: impl FnOnce() -> F) -> F::Output {
    start_in_harness(path, Cluster::OfTest).block_on(async { test().await })
}

/// Like [`run_test`], but as a program's `main` would run.
pub fn run_test_as_main<F: Future<Output: Termination>>(
    path: &str,
    test: impl FnOnce() -> F,
) -> ExitCode {
    finish(&mut start_in_harness(path, Cluster::Configured), test)
}

fn start_in_harness(path: &str, cluster: Cluster) -> Driver {
    start_program();
    let name = path.split_once("::").map_or(path, |(_crate, name)| name);
    let args = [name, "--exact", "--include-ignored", "--nocapture", "--test-threads=1"];
    Driver::start(Launch::this_program(args.map(str::to_owned).into()), cluster)
        .unwrap_or_else(|cause| panic!("stayput: cannot start: {cause}"))
}
