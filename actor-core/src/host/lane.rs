//! The threads on which methods run. Each hosts one actix actor, which takes started calls.
//!
//! The default lane is the process's main thread. A user lane's threads start as they are needed.

use std::collections::VecDeque;
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use actix::{Actor, ActorContext, Addr, Arbiter, AsyncContext, Context, Handler, Message, System};
use futures::FutureExt;
use futures::future::select;
use parking_lot::MutexGuard;
use stayput_gpu_objects::name_limit;
use tokio::sync::{mpsc, oneshot};

use super::actor::Catalogue;
use super::background::{STOPPING, note_thread, starting_tasks_here};
use super::call::{Call, OwnInstance, SharedInstance};
use super::waits::FIRST;
use super::{Host, Job, stop};
use crate::proto::actors::Identity;
use crate::proto::message::ActorOptions;
use crate::proto::spec::ActorSpec;
use crate::shell::hosting::{Hosted, Hosting};
use crate::shell::runtime::Runtime;
use crate::shell::stack::ThreadId;
use crate::shell::turns::{linger_once, note_lane_thread};

/// How many calls a thread runs before its other tasks, and packed actors, have a turn.
const CALLS_IN_A_ROW: usize = 256;

/// A thread's actix actor, which sets this as it starts.
type Address = Arc<OnceLock<Addr<LaneActor>>>;
/// Something for the main thread to do.
type MainTask = Box<dyn FnOnce() + Send>;

struct Thread {
    address: Address,
    running: usize,
    /// Started calls, in order, that the thread has yet to pick up.
    assigned: VecDeque<Box<Job>>,
    /// Whether it is sure to look at those, as it is until it has started.
    is_awake: bool,
}

impl Thread {
    fn new(address: Address) -> Self {
        Self { address, running: 0, assigned: VecDeque::new(), is_awake: true }
    }
}

/// Tells a thread that it has been assigned a call. To clone the address itself would allocate.
pub(super) struct Wakeup(Address);

impl Wakeup {
    pub fn send(self) {
        self.0.get().expect("only a thread that has started sleeps").do_send(RunNext);
    }
}

/// The process's main thread, which has the default lane of each of its actors.
pub(super) struct MainThread {
    runtime: Runtime,
    catalogue: Catalogue,
    system: System,
    main_tasks: mpsc::UnboundedSender<MainTask>,
    _open: oneshot::Sender<()>,
}

impl MainThread {
    /// It must be called once, in an actix system. The future starts the lanes in the task set that
    /// polls it, and ends when the thread is to.
    pub fn here(runtime: Runtime, catalogue: Catalogue) -> (Self, impl Future<Output = ()>) {
        let ((main_tasks, mut to_do), (open, ended)) =
            (mpsc::unbounded_channel::<MainTask>(), oneshot::channel());
        let run = async move {
            let work = async {
                while let Some(main_task) = to_do.recv().await {
                    main_task();
                }
            };
            select(pin!(work), ended).await;
        };
        (Self { runtime, catalogue, system: System::current(), main_tasks, _open: open }, run)
    }
}

impl Hosting for MainThread {
    fn find(&self, key: &str) -> Option<&'static ActorSpec> {
        (self.catalogue)(key).map(|found| found.spec)
    }

    fn start(&self, identity: Arc<Identity>, options: &ActorOptions) -> Arc<dyn Hosted> {
        let found = (self.catalogue)(&options.key).expect("it has been found before");
        let host = Host::start(self.runtime.clone(), self, found, &identity, options);
        if !identity.is_packed {
            FIRST.get_or_init(|| host.clone());
        }
        host
    }

    fn end(self: Box<Self>) {
        self.system.stop();
    }
}

/// The threads of each of one actor's lanes.
pub(super) struct Lanes {
    host: Weak<Host>,
    spec: &'static ActorSpec,
    threads: Vec<Vec<Thread>>,
    /// The user lanes' own.
    arbiters: Vec<Arbiter>,
    system: System,
    main: mpsc::UnboundedSender<MainTask>,
    /// The actor, if user lanes share it.
    pub shared: Option<SharedInstance>,
}

impl Lanes {
    pub fn start(host: Weak<Host>, spec: &'static ActorSpec, main: &MainThread) -> Self {
        let mut threads: Vec<_> = spec.all_lanes().map(|_| Vec::new()).collect();
        threads[0].push(Thread::new(Address::default()));
        Self {
            host,
            spec,
            threads,
            arbiters: Vec::new(),
            system: main.system.clone(),
            main: main.main_tasks.clone(),
            shared: None,
        }
    }

    /// Starts the default lane, once its host can be reached.
    pub fn open(&self) {
        let (host, address) = (self.host.clone(), self.threads[0][0].address.clone());
        let _ = self
            .main
            .send(Box::new(|| drop(LaneActor::create(LaneActor::at(host, (0, 0), address)))));
    }

    /// Hands a call to the least busy thread of its lane. It comes back if the lane can have none.
    pub fn assign(
        &mut self,
        lane: usize,
        job: Box<Job>,
    ) -> Result<Option<Wakeup>, (Box<Job>, std::io::Error)> {
        let threads = &mut self.threads[lane];
        if threads.len() < self.spec.lane(lane).threads
            && threads.iter().all(|thread| thread.running > 0)
        {
            System::set_current(self.system.clone());
            let address = Address::default();
            let start = LaneActor::at(self.host.clone(), (lane, threads.len()), address.clone());
            match Arbiter::try_new() {
                Ok(arbiter) => {
                    LaneActor::start_in_arbiter(&arbiter.handle(), start);
                    threads.push(Thread::new(address));
                    self.arbiters.push(arbiter);
                }
                Err(cause) if threads.is_empty() => return Err((job, name_limit(cause))),
                Err(_) => {}
            }
        }
        let thread =
            threads.iter_mut().min_by_key(|thread| thread.running).expect("a lane has a thread");
        thread.running += 1;
        thread.assigned.push_back(job);
        Ok((!std::mem::replace(&mut thread.is_awake, true)).then(|| Wakeup(thread.address.clone())))
    }

    /// A call that was assigned to this thread has ended.
    pub fn note_end(&mut self, (lane, thread): (usize, usize)) {
        self.threads[lane][thread].running -= 1;
    }

    pub fn stop(&mut self, host: Arc<Host>, in_good_order: bool) {
        let (address, shared) = (self.threads[0][0].address.clone(), self.shared.take());
        let stop = Stop { shared, host, in_good_order };
        let _ =
            self.main.send(Box::new(move || address.get().expect("it was opened").do_send(stop)));
        self.arbiters.drain(..).for_each(|arbiter| _ = arbiter.stop());
    }
}

struct RunNext;

impl Message for RunNext {
    type Result = ();
}

/// Carries the lanes' share of the actor, so that it is dropped on the thread that made it.
struct Stop {
    shared: Option<SharedInstance>,
    host: Arc<Host>,
    in_good_order: bool,
}

impl Message for Stop {
    type Result = ();
}

struct LaneActor {
    host: Weak<Host>,
    /// The lane's position, and this thread's in it.
    place: (usize, usize),
    /// On the default lane, the actor.
    instance: OwnInstance,
}

impl Actor for LaneActor {
    type Context = Context<Self>;
}

impl Handler<RunNext> for LaneActor {
    type Result = ();

    fn handle(&mut self, _: RunNext, context: &mut Context<Self>) {
        let Some(host) = self.host.upgrade() else { return };
        let (lane, thread) = self.place;
        for _ in 0..CALLS_IN_A_ROW {
            let mut state = host.state.lock();
            // A user lane's first thread gets the next call, unless it has others to go on with.
            if lane > 0 && thread == 0 && state.lanes.threads[lane][0].running == 0 {
                let has_call = || host.state.lock().lanes.threads[lane][0].running > 0;
                MutexGuard::unlocked(&mut state, || linger_once(&host.runtime, has_call));
            }
            let thread = &mut state.lanes.threads[lane][thread];
            let Some(job) = thread.assigned.pop_front() else {
                thread.is_awake = false;
                return;
            };
            let shared = state.lanes.shared.as_ref().filter(|_| lane > 0).cloned();
            let is_cancelled = !state.cancelled.is_empty() && state.cancelled.contains(&job.object);
            let start = Instant::now();
            state.begun.insert(job.object, (start, ThreadId::current()));
            drop(state);
            let (host, place, own) = (host.clone(), self.place, self.instance.clone());
            let call = Call { host, place, own, shared, job, is_cancelled, start };
            match lane {
                0 => run_from_here(call.run()),
                _ => run_from_here(starting_tasks_here(call)),
            }
        }
        let address = context.address();
        actix::spawn(async move { address.do_send(RunNext) });
    }
}

impl Handler<Stop> for LaneActor {
    type Result = ();

    fn handle(&mut self, Stop { shared, host, in_good_order }: Stop, context: &mut Context<Self>) {
        let actor = self.instance.take();
        context.stop();
        run_from_here(STOPPING.scope((), stop::run(host, actor, shared, in_good_order)));
    }
}

/// The first poll is here, so that calls begin in order, and a plain method needs no task.
fn run_from_here(work: impl Future<Output = ()> + 'static) {
    let mut work = Box::pin(work);
    if work.as_mut().now_or_never().is_none() {
        actix::spawn(work);
    }
}

impl LaneActor {
    /// What makes one, on its own thread. It first looks for the calls that were assigned meanwhile.
    fn at(
        host: Weak<Host>,
        place: (usize, usize),
        address: Address,
    ) -> impl FnOnce(&mut Context<Self>) -> Self + Send {
        move |context| {
            note_thread();
            note_lane_thread();
            address.get_or_init(|| context.address()).do_send(RunNext);
            Self { host, place, instance: Rc::default() }
        }
    }
}
