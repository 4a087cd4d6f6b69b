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

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use stayput_gpu_objects::fork::{Moment, PerProcess};
use stayput_gpu_objects::{
    Device, Fences, ObjectId, ProcessId, Subject, TensorError, Testimony, Witness, add_witness,
};
use stayput_scheduler::config::ProcessConfig;
use stayput_scheduler::{Context, Incarnation, LocalCluster};
use stayput_transports::link::Peer;
use stayput_transports::{Courier, Network};
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore};

use crate::chaos::Traps;
use crate::errand::ERRANDS_LIMIT;
use crate::host::Host;
use crate::journal::Journal;
use crate::slot::Slot;
use crate::stream::Streams;
use crate::supervision::Follower;
use crate::system::{Command, LinkPost, Turns};
use crate::{Error, Result};

/// How many commands may be queued before a thread that makes objects has to pause, and how long.
const BACKLOG_LIMIT: usize = 4096;
const PAUSE: Duration = Duration::from_millis(1);

thread_local! {
    static CURRENT: RefCell<Option<Runtime>> = const { RefCell::new(None) };
}

/// Set in a driver and in a worker, but not in a test binary, which runs many clusters at once.
static PROCESS_WIDE: OnceLock<Runtime> = OnceLock::new();

#[derive(Clone)]
pub(crate) struct Runtime(Arc<Shared>);

/// For what the runtime itself owns.
pub(crate) struct WeakRuntime(Weak<Shared>);

impl WeakRuntime {
    pub fn upgrade(&self) -> Option<Runtime> {
        self.0.upgrade().map(Runtime)
    }
}

pub(crate) struct Shared {
    pub me: Arc<Peer>,
    pub courier: Courier,
    /// The only transport that this process fetches with.
    pub forced_transport: Option<String>,
    /// The system lane's control thread.
    pub system: Handle,
    pub turns: Turns,
    pub context: Context,
    /// The cluster, if it is this process's own.
    pub local: Option<LocalCluster>,
    /// What it was started with.
    pub settings: OnceLock<(ProcessConfig, Network)>,
    /// The actor that this process was started for, if any.
    pub first_host: OnceLock<Arc<Host>>,
    /// In a worker, whether it was started for tasks.
    pub runs_tasks: OnceLock<bool>,
    /// In the worker of a restartable actor, what it is made from.
    pub incarnation: OnceLock<Incarnation>,
    /// By guardian.
    pub followers: Mutex<FxHashMap<ProcessId, Weak<Follower>>>,
    /// One for each errand that this process may yet start.
    pub errand_turns: Arc<Semaphore>,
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
    /// Whether the control thread has been woken for the commands.
    announced: bool,
    /// Whether it will look here soon in any case.
    attended: bool,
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

impl PartialEq for Runtime {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Runtime {
    /// It must be called on the system lane's control thread.
    pub fn new(
        me: Arc<Peer>,
        courier: Courier,
        forced_transport: Option<String>,
        context: Context,
        local: Option<LocalCluster>,
    ) -> Self {
        let shared = Arc::new_cyclic(|this: &Weak<Shared>| Shared {
            me,
            courier,
            forced_transport,
            system: Handle::current(),
            turns: Turns::default(),
            detection: Mutex::new(context.detection),
            context,
            local,
            settings: OnceLock::new(),
            first_host: OnceLock::new(),
            runs_tasks: OnceLock::new(),
            incarnation: OnceLock::new(),
            followers: Mutex::default(),
            errand_turns: Arc::new(Semaphore::new(ERRANDS_LIMIT)),
            traps: Traps::default(),
            streams: Streams::default(),
            journal: Mutex::default(),
            made: Moment::now(),
            queue: Mutex::default(),
            control: Notify::new(),
            requests_made: AtomicU64::new(0),
            this: this.clone(),
        });
        add_witness(shared.this.clone());
        let post = Box::new(LinkPost(WeakRuntime(shared.this.clone())));
        let consent = shared.courier.consent(shared.forced_transport.clone());
        shared.courier.groups().attach(shared.me.clone(), post, consent, Handle::current());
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
            let courier = Courier::without_transports(id);
            let runtime = Self::new(me, courier, None, Context::default(), None);
            runtime.close();
            (tokio, runtime)
        };
        DORMANT.get_or_init(make).1.clone()
    }

    pub fn current() -> Result<Self> {
        let of_thread = CURRENT.try_with(|current| current.borrow().clone()).ok().flatten();
        let runtime = of_thread.or_else(|| PROCESS_WIDE.get().cloned());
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

    pub fn set_detection(&self, detection: Duration) {
        *self.detection.lock() = detection;
    }

    pub fn set_for_thread(runtime: Option<Self>) {
        CURRENT.replace(runtime);
    }

    pub fn set_for_process(&self) {
        PROCESS_WIDE.get_or_init(|| self.clone());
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
        let is_covered = (queue.attended && command.can_wait()) || self.is_on_duty();
        let wake = !queue.announced && !is_covered;
        queue.announced |= wake;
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
        queue.announced = false;
    }

    /// If the control thread `will_look` soon, it is woken only for commands that cannot wait. True
    /// if it will not, and some are waiting.
    pub fn promise_look(&self, will_look: bool) -> bool {
        let mut queue = self.lock_queue();
        queue.attended = will_look;
        !will_look && !queue.commands.is_empty()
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
        self.system.spawn_blocking(move || then(fences.wait().map_err(Error::from)));
    }

    /// A number for a request, or a query, that this process has not used.
    pub fn next_request(&self) -> u64 {
        self.requests_made.fetch_add(1, Ordering::Relaxed)
    }
}

impl Witness for Shared {
    fn ask(&self, subject: Subject, answer: Testimony) {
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
        let relieve = |shared| Runtime(shared).relieve(device, len_bytes, may_spill);
        self.this.upgrade().map_or(Ok(false), relieve)
    }
}
