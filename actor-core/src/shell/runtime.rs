//! A process's connection to its system lane, which any thread may use.
//!
//! Invariants:
//! 1. Submitting a command never blocks, and after shutdown merely drops it.
//! 2. Object numbers are taken under the queue's lock, so births reach each keeper in rising
//!    order, as the ledger requires.
//! 3. Each way for user code to make objects has a limit of its own, as calls have, or else
//!    [keeps pace](Runtime::keep_pace) with the lane. That bounds the queue.
//! 4. In a forked child it has shut down, and touches nothing that it shares with the parent.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::{Mutex, MutexGuard, RwLock};
use rustc_hash::FxHashMap;
use stayput_gpu_objects::fork::{Moment, PerProcess};
use stayput_gpu_objects::{
    Device, Fences, HoldersReply, MemoryOwner, ObjectId, ProcessId, Subject, TensorError,
    add_memory_owner,
};
use stayput_scheduler::config::ProcessConfig;
use stayput_scheduler::{Context, Incarnation, LocalCluster};
use stayput_transports::link::{Peer, TICKS_PER_DETECTION};
use stayput_transports::{Network, TransportSet};
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore, oneshot};

use super::command::Command;
use super::groups::LinkPost;
use super::io::{Linux, Platform};
use super::journal::Journal;
use super::proxy_call::PROXY_CALLS_LIMIT;
use super::slot::Slot;
use super::streams::Streams;
use super::supervision::Follower;
use super::traps::Traps;
use super::turns::Turns;
use super::turns::wake::Attention;
use crate::{Error, Result};

/// How many commands may be queued before a thread that makes objects has to pause, and how long.
const BACKLOG_LIMIT: usize = 4096;
const PAUSE: Duration = Duration::from_millis(1);

thread_local! {
    static CURRENT: RefCell<Option<Runtime>> = const { RefCell::new(None) };
}

/// Set in a driver and in a worker, but not in a test binary, which runs many clusters at once.
static PROCESS_WIDE: RwLock<Option<Runtime>> = RwLock::new(None);

#[derive(Clone)]
pub struct Runtime(Arc<Shared>);

/// For what the runtime itself owns.
pub struct WeakRuntime(Weak<Shared>);

impl WeakRuntime {
    pub fn upgrade(&self) -> Option<Runtime> {
        self.0.upgrade().map(Runtime)
    }
}

/// What a process is given to run on.
pub struct Setup {
    pub me: Arc<Peer>,
    pub transports: TransportSet,
    pub context: Context,
    /// The cluster, if it is this process's own.
    pub local: Option<LocalCluster>,
    pub config: ProcessConfig,
    pub network: Network,
    /// The size of a broadcast's chunks.
    pub chunk_bytes: usize,
    pub platform: Box<dyn Platform>,
}

pub struct Shared {
    setup: Setup,
    /// The system lane's control thread.
    pub system: Handle,
    pub turns: Turns,
    /// In a worker, whether it was started for tasks.
    pub runs_tasks: OnceLock<bool>,
    /// In the worker of a restartable actor, what it is made from.
    pub incarnation: OnceLock<Incarnation>,
    /// By supervisor.
    pub followers: Mutex<FxHashMap<ProcessId, Weak<Follower>>>,
    /// One for each proxy call that this process may yet start.
    pub proxy_call_turns: Arc<Semaphore>,
    pub traps: Traps,
    pub streams: Streams,
    detection: Mutex<Duration>,
    pub journal: Mutex<Journal>,
    made: Moment,
    queue: Mutex<Queue>,
    control: Notify,
    requests_made: AtomicU64,
    this: Weak<Shared>,
}

#[derive(Default)]
struct Queue {
    commands: VecDeque<Command>,
    objects_made: u64,
    closed: bool,
    /// Whether some thread is dropping the commands of the closed queue.
    discarding: bool,
    attention: Attention,
}

/// Empties a closed queue. Dropping a command may submit another, so this loops and never recurses.
fn discard(mut queue: MutexGuard<'_, Queue>) {
    if mem::replace(&mut queue.discarding, true) {
        return;
    }
    while !queue.commands.is_empty() {
        let commands = mem::take(&mut queue.commands);
        MutexGuard::unlocked(&mut queue, || drop(commands));
    }
    queue.discarding = false;
}

impl Deref for Runtime {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Deref for Shared {
    type Target = Setup;

    fn deref(&self) -> &Setup {
        &self.setup
    }
}

impl PartialEq for Runtime {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Runtime {
    /// It must be called on the system lane's control thread.
    pub fn new(setup: Setup) -> Self {
        let shared = Arc::new_cyclic(|this: &Weak<Shared>| Shared {
            system: Handle::current(),
            turns: Turns::default(),
            detection: Mutex::new(setup.context.detection),
            setup,
            runs_tasks: OnceLock::new(),
            incarnation: OnceLock::new(),
            followers: Mutex::default(),
            proxy_call_turns: Arc::new(Semaphore::new(PROXY_CALLS_LIMIT)),
            traps: Traps::default(),
            streams: Streams::default(),
            journal: Mutex::default(),
            made: Moment::now(),
            queue: Mutex::default(),
            control: Notify::new(),
            requests_made: AtomicU64::new(0),
            this: this.clone(),
        });
        add_memory_owner(shared.this.clone());
        let post = Box::new(LinkPost(WeakRuntime(shared.this.clone())));
        let consent = shared.transports.consent(shared.config.transport.clone());
        shared.transports.groups().attach(shared.me.clone(), post, consent, Handle::current());
        Self(shared)
    }

    /// One that has shut down, for a ref that must hold the error of having no runtime.
    pub fn dormant() -> Self {
        static DORMANT: OnceLock<(tokio::runtime::Runtime, Runtime)> = OnceLock::new();
        let make = || {
            let (id, network) = (ProcessId::random(), Network::LOOPBACK);
            let me =
                Arc::new(Peer { id, name: "no runtime".into(), address: (network.host, 0).into() });
            let tokio =
                tokio::runtime::Builder::new_current_thread().build().expect("it opens nothing");
            let _inside = tokio.enter();
            let runtime = Self::new(Setup {
                me,
                transports: TransportSet::without_transports(id),
                context: Context::default(),
                local: None,
                config: ProcessConfig::default(),
                network,
                chunk_bytes: super::fetch::CHUNK_BYTES,
                platform: Box::new(Linux),
            });
            runtime.close();
            (tokio, runtime)
        };
        DORMANT.get_or_init(make).1.clone()
    }

    pub fn current() -> Result<Self> {
        let of_thread = CURRENT.try_with(|current| current.borrow().clone()).ok().flatten();
        let runtime = of_thread.or_else(|| PROCESS_WIDE.read().clone());
        if runtime.as_ref().is_some_and(Self::is_inherited) {
            return Err(Error::usage(
                "a forked child is no part of the cluster; send its results to its parent, or spawn \
                 an actor in its place",
            ));
        }
        runtime.ok_or_else(|| {
            Error::usage(
                "no Stayput runtime runs here; mark main with #[stayput::main] or the test with \
                 #[stayput::test], and in a test spawn and put from its own thread or tokio tasks",
            )
        })
    }

    /// Whether this process is a fork of the one that it runs in.
    pub fn is_inherited(&self) -> bool {
        self.made.is_inherited()
    }

    fn lock_queue(&self) -> MutexGuard<'_, Queue> {
        static OF_CHILD: PerProcess<Mutex<Queue>> = PerProcess::unmade();
        if !self.is_inherited() {
            return self.queue.lock();
        }
        let mut queue = OF_CHILD.lock();
        queue.closed = true;
        queue
    }

    pub fn downgrade(&self) -> WeakRuntime {
        WeakRuntime(self.this.clone())
    }

    /// How long a peer may be silent.
    pub fn detection(&self) -> Duration {
        *self.detection.lock()
    }

    pub fn tick_length(&self) -> Duration {
        self.detection() / TICKS_PER_DETECTION
    }

    pub fn set_detection(&self, detection: Duration) {
        *self.detection.lock() = detection;
    }

    pub fn set_for_thread(runtime: Option<Self>) {
        CURRENT.replace(runtime);
    }

    pub fn set_for_process(&self) {
        let earlier = PROCESS_WIDE.write().replace(self.clone());
        drop(earlier);
    }

    pub fn submit(&self, command: Command) {
        self.submit_births(0, |_| (command, ()));
    }

    /// Submits a command that creates `count` objects, the first of which `make` is given.
    pub fn submit_births<R>(&self, count: usize, make: impl FnOnce(ObjectId) -> (Command, R)) -> R {
        let mut queue = self.lock_queue();
        let (command, result) = make(self.take_ids(&mut queue, count));
        if queue.closed {
            queue.commands.push_back(command);
            discard(queue);
            return result;
        }
        let wake = queue.attention.handle_command(command.can_wait(), self.is_on_duty());
        queue.commands.push_back(command);
        drop(queue);
        if wake {
            self.wake_control();
        }
        result
    }

    /// Pauses once if the lane is far behind, since a thread can make and drop objects faster than
    /// it frees them. It does not wait for the lane, so no lock that the caller holds can hang it.
    pub fn keep_pace(&self) {
        if !self.is_on_duty() && self.lock_queue().commands.len() > BACKLOG_LIMIT {
            std::thread::sleep(PAUSE);
        }
    }

    /// An id for an object that this process keeps itself, for which order does not matter.
    pub fn own_object_id(&self) -> ObjectId {
        self.take_ids(&mut self.lock_queue(), 1)
    }

    /// A hold on an object that something else keeps alive until the keeper has recorded this.
    pub fn hold_covered(&self, object: ObjectId, keeper: Arc<Peer>) -> Arc<Slot> {
        let slot = Arc::new(Slot::new(self, object, keeper));
        self.submit(Command::Hold(slot.clone()));
        slot
    }

    fn take_ids(&self, queue: &mut Queue, count: usize) -> ObjectId {
        let first = ObjectId::new(self.me.id, queue.objects_made);
        queue.objects_made += count as u64;
        first
    }

    pub fn wake_control(&self) {
        if !self.is_inherited() {
            self.control.notify_one();
        }
    }

    /// Cancel safe.
    pub async fn control_woken(&self) {
        self.control.notified().await;
    }

    /// Swaps the submitted commands into `batch`, which is empty.
    pub fn take_commands(&self, batch: &mut VecDeque<Command>) {
        let mut queue = self.lock_queue();
        mem::swap(&mut queue.commands, batch);
        queue.attention.handle_taken();
    }

    /// If the control thread `will_look` soon, it is woken only for commands that cannot wait. True
    /// if it will not, and some are waiting.
    pub fn promise_look(&self, will_look: bool) -> bool {
        let mut queue = self.lock_queue();
        let has_commands = !queue.commands.is_empty();
        queue.attention.handle_sleep(will_look, has_commands)
    }

    /// Fails what is queued, and all that comes later.
    pub fn close(&self) {
        let mut queue = self.lock_queue();
        queue.closed = true;
        discard(queue);
    }

    /// Calls `then` once the device work has ended, from another thread if it has not yet.
    pub fn after(&self, fences: Fences, then: impl FnOnce(Result<()>) + Send + 'static) {
        if fences.are_done() {
            return then(Ok(()));
        }
        drop(self.blocking(move || then(fences.wait().map_err(Error::from))));
    }

    /// Runs a task on the control thread. It must not compute.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.platform.spawn(&self.system, Box::pin(work));
    }

    /// Runs a task on other threads, until it ends or its receiver is dropped.
    pub fn start<T: Send + 'static>(
        &self,
        threads: &Handle,
        work: impl Future<Output = T> + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let ((mut sender, receiver), work) = (oneshot::channel(), Box::pin(work));
        let task = async move {
            tokio::select! {
                biased;
                () = sender.closed() => {}
                output = work => drop(sender.send(output)),
            }
        };
        self.platform.spawn(threads, Box::pin(task));
        receiver
    }

    /// Runs a function that may block, whether or not its receiver is kept.
    pub fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (sender, receiver) = oneshot::channel();
        self.platform.spawn_blocking(&self.system, Box::new(|| drop(sender.send(work()))));
        receiver
    }

    /// See [`Platform::end_of`].
    pub fn end_of(&self, process: ProcessId) -> Option<BoxFuture<'static, ()>> {
        self.platform.end_of(&self.transports, process)
    }

    /// A number for a request, or a query, that this process has not used.
    pub fn next_request(&self) -> u64 {
        self.requests_made.fetch_add(1, Ordering::Relaxed)
    }
}

impl MemoryOwner for Shared {
    fn ask(&self, subject: Subject, answer: HoldersReply) {
        if let Some(shared) = self.this.upgrade() {
            Runtime(shared).submit(Command::Holders { subject, answer });
        }
    }

    fn relieve(
        &self,
        device: Device,
        len_bytes: u64,
        may_spill: bool,
    ) -> Result<bool, TensorError> {
        let relieve =
            |shared| super::spill::relieve(&Runtime(shared), device, len_bytes, may_spill);
        self.this.upgrade().map_or(Ok(false), relieve)
    }
}
