//! What `#[stayput::main]` and `#[stayput::test]` run: a worker, or a driver in its cluster.

use std::future::Future;
use std::process::Termination;
use std::sync::Once;
use std::thread::JoinHandle;

use stayput_gpu_objects::BoxError;
use stayput_scheduler::config::Config;
use stayput_scheduler::{JobSpec, Joined, LocalCluster, Session, ToHead, is_worker, was_cut_short};

use crate::runtime::Runtime;
use crate::system::{self, Command, Executor, Startup};
use crate::worker;

/// The driver's variables that its workers on other machines get, besides its settings.
const RUST_VARIABLES: [&str; 2] = ["RUST_LOG", "RUST_BACKTRACE"];

/// What every process of the program runs first.
#[linkme::distributed_slice]
pub static STAYPUT_START_HOOKS: [fn()];

pub(crate) fn run_start_hooks() {
    static RAN: Once = Once::new();
    RAN.call_once(|| STAYPUT_START_HOOKS.iter().for_each(|hook| hook()));
}

/// Runs a program's `main`, unless this process is one of its workers.
pub fn run_main<F: Future<Output: Termination>>(main: impl FnOnce() -> F) -> F::Output {
    if is_worker() {
        worker::run();
    }
    let driver = Driver::start(Vec::new(), false).unwrap_or_else(|cause| {
        eprintln!("stayput: cannot start: {cause}");
        std::process::exit(2);
    });
    driver.client.runtime.set_for_process();
    let output = driver.run(main);
    if was_cut_short() {
        output.report();
        std::process::exit(1);
    }
    output
}

/// Runs the test at `path` on a cluster of its own, unless this process is one of its workers.
///
/// The test harness owns `main`, so a worker gets here by being asked to run this one test.
pub fn run_test<F: Future>(path: &str, test: impl FnOnce() -> F) -> F::Output {
    run_in_harness(path, test, true)
}

/// Like [`run_test`], but on the cluster that a program's `main` would use.
pub fn run_test_as_main<F: Future>(path: &str, test: impl FnOnce() -> F) -> F::Output {
    run_in_harness(path, test, false)
}

fn run_in_harness<F: Future>(path: &str, test: impl FnOnce() -> F, is_test: bool) -> F::Output {
    if is_worker() {
        worker::run();
    }
    let name = path.split_once("::").map_or(path, |(_crate, name)| name);
    let args = [name, "--exact", "--include-ignored", "--nocapture", "--test-threads=1"];
    match Driver::start(args.map(str::to_owned).into(), is_test) {
        Ok(driver) => driver.run(test),
        Err(cause) => panic!("stayput: cannot start: {cause}"),
    }
}

/// A process that is in a cluster without being a worker.
pub(crate) struct Client {
    pub runtime: Runtime,
    session: Option<Session>,
    system: Option<JoinHandle<()>>,
}

impl Client {
    pub fn start(
        name: &str,
        config: &Config,
        session: Session,
        Joined { id, secret, network, context, control }: Joined,
        local: Option<LocalCluster>,
    ) -> Result<Self, String> {
        let (runtime, system) = system::start(
            Startup {
                id,
                name: name.to_owned(),
                secret,
                network,
                context,
                config: config.process.clone(),
                local,
                on_end: drop,
            },
            || Ok(control),
        )?;
        runtime.submit(Command::Head(ToHead::Ready(runtime.me.clone())));
        Ok(Self { runtime, session: Some(session), system: Some(system) })
    }
}

/// The store goes last, when no worker is left to have a view of it.
impl Drop for Client {
    fn drop(&mut self) {
        self.session = None;
        self.runtime.submit(Command::Shutdown);
        if let Some(system) = self.system.take() {
            let _ = system.join();
        }
    }
}

/// The user's tasks go first, and their handles with them, so that actors can stop in good order.
struct Driver {
    user: tokio::runtime::Runtime,
    client: Client,
}

impl Driver {
    /// A test always has a cluster of its own.
    fn start(worker_args: Vec<String>, is_test: bool) -> Result<Self, BoxError> {
        run_start_hooks();
        let config = Config::load(&[])?;
        config.warnings.iter().for_each(|warning| eprintln!("stayput: warning: {warning}"));
        let program = std::env::args_os().next().map(std::path::PathBuf::from).unwrap_or_default();
        let mut job = JobSpec {
            name: program.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            worker_args,
            namespace: config.namespace.clone(),
            ..JobSpec::default()
        };
        let client = if is_test || config.address.is_none() {
            let (session, joined, local) = Session::local(&config, job, is_test)?;
            Client::start("driver", &config, session, joined, Some(local))?
        } else {
            job.env = config.job_variables();
            let inherited = |name: &str| Some((name.to_owned(), std::env::var(name).ok()?));
            job.env.extend(RUST_VARIABLES.into_iter().filter_map(inherited));
            job.folder = std::env::current_dir().ok().filter(|folder| folder.to_str().is_some());
            let (session, joined) = Session::remote(&config, Some(job))?;
            Client::start("driver", &config, session, joined, None)?
        };
        let (mut user, runtime) =
            (tokio::runtime::Builder::new_multi_thread(), client.runtime.clone());
        user.enable_all().on_thread_start(move || Runtime::set_for_thread(Some(runtime.clone())));
        Ok(Self { user: user.build()?, client })
    }

    fn run<F: Future>(self, main: impl FnOnce() -> F) -> F::Output {
        /// Also clears the thread's runtime when a test panics.
        struct Current(Driver);
        impl Drop for Current {
            fn drop(&mut self) {
                self.0.client.runtime.leave_records();
                Runtime::set_for_thread(None);
            }
        }
        Runtime::set_for_thread(Some(self.client.runtime.clone()));
        let current = Current(self);
        let Driver { user, client } = &current.0;
        user.block_on(client.runtime.lingering(Executor::Alone, async { main().await }))
    }
}
