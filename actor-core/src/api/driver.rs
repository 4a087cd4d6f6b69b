//! Starting and ending a driver or a worker, for a program that owns its `main`.
//!
//! The macros are one user of this. A binding for another language is another: it supplies its own
//! [`Launch`], and [actor types](ActorType) that it makes at run time.

use std::path::PathBuf;
use std::thread::JoinHandle;

use stayput_gpu_objects::{BoxError, Device, TensorError, name_limit};
use stayput_scheduler::config::Config;
use stayput_scheduler::{JobSpec, Joined, LocalCluster, Session, StartError, ToHead, is_worker};

pub use super::argument::Arguments;
pub use super::dynamic::*;
pub use super::handle::RawHandle;
pub use super::object_ref::put_as;
pub use super::spawn::spawn_as;
pub use super::task::run_task;
pub use crate::host::actor::{ActorType, Catalogue, Constructed, Constructor, Instance};
pub use crate::host::failure::{Failure, Returned, publish};
pub use crate::host::inputs::{Batch, Inputs};
use crate::host::worker;
pub use crate::host::{running_call, wake_on_cancel};
pub use crate::proto::error::ErrorValue;
pub use crate::proto::spec::{ActorSpec, LaneSpec, MethodSpec};
use crate::shell::command::Command;
use crate::shell::journal::leave_records;
use crate::shell::runtime::Runtime;
pub use crate::shell::stack::INTERPRETER;
use crate::shell::start::{Startup, start};
use crate::shell::turns::lingering;

/// The driver's variables that its workers on other machines get, besides its settings.
const RUST_VARIABLES: [&str; 2] = ["RUST_LOG", "RUST_BACKTRACE"];

/// The exit code of a Rust program that panics.
const PANICKED: u8 = 101;

/// The command that starts a worker. It must lead to [`serve`].
#[derive(Default)]
pub struct Launch {
    /// Other machines get a copy of it.
    pub executable: PathBuf,
    /// Its arguments.
    pub arguments: Vec<String>,
    /// The variables that it gets, besides its node's.
    pub env: Vec<(String, String)>,
    /// The job's name, if that is not this program's.
    pub name: Option<String>,
    /// Settings that outrank the variables and the file.
    pub settings: Vec<(String, String)>,
}

impl Launch {
    /// This keeps working after the program's file is rebuilt or deleted.
    pub fn this_program(arguments: Vec<String>) -> Self {
        Self { executable: "/proc/self/exe".into(), arguments, ..Self::default() }
    }
}

/// In a process that was started as a worker, runs `on_start` and then hosts actors until the process
/// ends. In any other it does nothing.
pub fn serve_if_worker(catalogue: Catalogue, on_start: impl FnOnce()) {
    if is_worker() {
        worker::run(catalogue, on_start, Device::assign);
    }
}

/// Hosts actors until the process ends, in a worker that has lost its `argv[0]` to an interpreter.
/// `assign` gives the process so many devices of a kind.
pub fn serve(
    catalogue: Catalogue,
    assign: impl FnOnce(&str, usize) -> Result<(), TensorError>,
) -> ! {
    worker::run(catalogue, || (), assign)
}

/// Where a driver runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cluster {
    /// At the settings' address; with none, in its own process.
    Configured,
    /// In its own process.
    Own,
    /// In its own process, with its workers' output left to the test harness.
    OfTest,
}

/// A job. Dropping it ends the job, and waits for its workers; another can then be started.
///
/// The user's tasks go first, and their handles with them, so that actors can stop in good order.
pub struct Driver {
    user: tokio::runtime::Runtime,
    client: Client,
}

impl Driver {
    /// It must not be called in a tokio runtime.
    pub fn start(launch: Launch, cluster: Cluster) -> Result<Self, BoxError> {
        let config = Config::load(&launch.settings)?;
        config.warnings.iter().for_each(|warning| stayput_gpu_objects::log!(WARN, "{warning}"));
        let program = std::env::args_os().next().map(PathBuf::from).unwrap_or_default();
        let mut job = JobSpec {
            name: launch.name.unwrap_or_else(|| {
                program.file_name().unwrap_or_default().to_string_lossy().into_owned()
            }),
            env: launch.env,
            worker_args: launch.arguments,
            namespace: config.namespace.clone(),
            ..JobSpec::default()
        };
        let is_test = cluster == Cluster::OfTest;
        let client = if cluster != Cluster::Configured || config.address.is_none() {
            let (session, joined, local) =
                Session::local(&config, (job, &launch.executable), is_test)?;
            Client::start("driver", &config, session, joined, Some(local))?
        } else {
            job.env.splice(..0, config.job_variables());
            let inherited = |name: &str| Some((name.to_owned(), std::env::var(name).ok()?));
            job.env.extend(RUST_VARIABLES.into_iter().filter_map(inherited));
            job.folder = std::env::current_dir().ok().filter(|folder| folder.to_str().is_some());
            let (session, joined) = Session::remote(&config, Some((job, &launch.executable)))?;
            Client::start("driver", &config, session, joined, None)?
        };
        let (mut user, runtime) =
            (tokio::runtime::Builder::new_multi_thread(), client.runtime.clone());
        user.enable_all().on_thread_start(move || Runtime::set_for_thread(Some(runtime.clone())));
        Ok(Self { user: user.build().map_err(name_limit)?, client })
    }

    /// Lets any thread of the process spawn and put, and not only the driver's own.
    pub fn serve_all_threads(&self) {
        self.client.runtime.set_for_process();
    }

    /// Has the head hear, when this is dropped, that the program exits with this code.
    pub fn set_status(&mut self, code: u8) {
        self.client.status = Some(code);
    }

    /// Runs a part of the program on this thread.
    pub fn block_on<F: Future>(&self, work: F) -> F::Output {
        /// Also clears the thread's runtime when a test panics.
        struct Current;
        impl Drop for Current {
            fn drop(&mut self) {
                Runtime::set_for_thread(None);
            }
        }
        Runtime::set_for_thread(Some(self.client.runtime.clone()));
        let _current = Current;
        self.user.block_on(lingering(&self.client.runtime, work))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        leave_records(&self.client.runtime);
    }
}

/// A process that is in a cluster without being a worker.
pub(crate) struct Client {
    pub runtime: Runtime,
    session: Option<Session>,
    status: Option<u8>,
    system: Option<JoinHandle<()>>,
}

impl Client {
    pub fn start(
        name: &str,
        config: &Config,
        session: Session,
        Joined { id, secret, network, context, control }: Joined,
        local: Option<LocalCluster>,
    ) -> Result<Self, StartError> {
        let (name, config) = (name.to_owned(), config.process.clone());
        let startup = Startup { id, name, secret, network, context, config, local, on_end: drop };
        let (runtime, system) = start(startup, || Ok(control))?;
        runtime.submit(Command::Head(ToHead::Ready(runtime.me.clone())));
        Ok(Self { runtime, session: Some(session), status: None, system: Some(system) })
    }
}

/// The store goes last, when no worker is left to have a view of it.
impl Drop for Client {
    fn drop(&mut self) {
        let status = self.status.or(std::thread::panicking().then_some(PANICKED));
        self.session.as_mut().zip(status).into_iter().for_each(|(it, code)| it.end_with(code));
        self.session = None;
        self.runtime.submit(Command::Shutdown);
        if let Some(system) = self.system.take() {
            let _ = system.join();
        }
    }
}
