//! What a simulated process can reach: the clock, its sockets, its threads and its program's state.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{BoxFuture, LocalBoxFuture};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use stayput_actor_core::proto::message::Message;
use stayput_actor_core::proto::request::AnyRequest;
use stayput_actor_core::shell::io::{Platform, Wires};
use stayput_gpu_objects::ProcessId;
use stayput_gpu_objects::host::Arena;
use stayput_scheduler::ToHead;
use stayput_transports::TransportSet;
use stayput_transports::link::session::Session;
use stayput_transports::link::{Impairment, Inbox, Peer, Traffic, Urgency};
use tokio::runtime::Handle;

use crate::promises::Promise;
use crate::schedule::Time;
use crate::tally::Tally;
use crate::trace::describe;
use crate::values::{Facts, Holdings};

pub struct Kernel {
    pub now: Time,
    pub rng: Rng,
    pub ports: Vec<Port>,
    /// Each region that a transport has described.
    pub places: Vec<(Arc<Arena>, usize)>,
    pub facts: Facts,
    pub tally: Tally,
    pub broken: Option<(Promise, String)>,
    /// A line for each event, if the run is traced.
    pub trace: Option<Vec<String>>,
}

/// One process's.
pub struct Port {
    pub peer: Arc<Peer>,
    /// Processes of one machine can map each other's memory.
    pub machine: u8,
    pub has_ended: bool,
    /// Each is dropped when it ends.
    pub end_signs: Vec<oneshot::Sender<()>>,
    pub links: BTreeMap<ProcessId, Link>,
    pub inbox: Inbox<Message>,
    pub requests: Requests,
    pub holdings: Holdings,
}

/// What it has asked of the world since that last looked.
#[derive(Default)]
pub struct Requests {
    pub tasks: Vec<BoxFuture<'static, ()>>,
    pub sleeps: Vec<(Time, oneshot::Sender<()>)>,
    pub to_head: Vec<ToHead>,
    pub redials: Vec<ProcessId>,
}

/// Its end of its link to another.
#[derive(Default)]
pub struct Link {
    pub session: Session,
    pub heard: u64,
    pub is_dead: bool,
}

impl Kernel {
    pub fn new(rng: Rng) -> Self {
        let (now, ports, places, facts, tally, broken) = Default::default();
        Self { now, rng, ports, places, facts, tally, broken, trace: None }
    }

    pub fn port_of(&mut self, process: ProcessId) -> Option<&mut Port> {
        self.ports.iter_mut().find(|port| port.peer.id == process)
    }

    pub fn note(&mut self, line: impl FnOnce() -> String) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("      {}", line()));
        }
    }

    pub fn check(&mut self, holds: bool, promise: Promise, how: impl FnOnce() -> String) {
        if !holds {
            self.broken.get_or_insert_with(|| (promise, how()));
        }
    }
}

/// The way to all that, for one process.
#[derive(Clone)]
pub struct Env {
    pub kernel: Arc<Mutex<Kernel>>,
    pub me: usize,
}

impl Env {
    pub fn lock(&self) -> MutexGuard<'_, Kernel> {
        self.kernel.lock()
    }

    pub fn port(&self) -> MappedMutexGuard<'_, Port> {
        MutexGuard::map(self.lock(), |kernel| &mut kernel.ports[self.me])
    }

    pub fn link(&self, to: ProcessId) -> MappedMutexGuard<'_, Link> {
        MappedMutexGuard::map(self.port(), |port| port.links.entry(to).or_default())
    }

    /// A number below `limit`.
    pub fn roll(&self, limit: u32) -> u32 {
        self.lock().rng.u32(..limit)
    }

    pub fn start(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.port().requests.tasks.push(Box::pin(task));
    }

    pub async fn sleep(&self, delay: Time) {
        let (waker, woken) = oneshot::channel();
        self.port().requests.sleeps.push((delay, waker));
        let _ = woken.await;
    }
}

impl Wires for Env {
    fn now(&self) -> Duration {
        Duration::from_millis(self.lock().now.into())
    }

    fn tell_head(&self, message: ToHead) {
        self.port().requests.to_head.push(message);
    }

    fn close(&mut self) -> LocalBoxFuture<'static, ()> {
        Box::pin(async {})
    }

    fn send(&self, to: &Arc<Peer>, message: &Message, _: Urgency) {
        self.lock().note(|| format!("p{} to {}: {}", self.me, to.name, describe(message)));
        if let Message::Request(_, request, _) = message
            && let AnyRequest::Chunk(_) = **request
        {
            self.lock().tally.chunks += 1;
        }
        let write = |frame| postcard::to_extend(message, frame).expect("messages encode");
        self.link(to.id).session.handle_message(write);
    }

    /// The world takes the frames after each step.
    fn transmit(&self) {}

    fn receive(&self, inbox: &mut Inbox<Message>) {
        inbox.append(&mut self.port().inbox);
    }

    /// A frame is in the inbox as soon as it has come.
    fn read_rings_of(&self, _: ProcessId) {}

    fn has_delivered(&self, process: ProcessId) -> bool {
        let link = self.link(process);
        link.is_dead || link.session.is_flushed()
    }

    fn heard(&self, process: ProcessId) -> u64 {
        self.link(process).heard
    }

    fn redial(&self, process: ProcessId) {
        self.port().requests.redials.push(process);
    }

    fn forget(&self, process: ProcessId) {
        self.link(process).is_dead = true;
    }

    fn impair(&self, _: ProcessId, _: Impairment, _: Duration) {
        unimplemented!("the faults here are the world's")
    }

    fn traffic(&self) -> (Traffic, Traffic) {
        Default::default()
    }
}

impl Platform for Env {
    fn spawn(&self, _: &Handle, work: BoxFuture<'static, ()>) {
        self.port().requests.tasks.push(work);
    }

    /// Only a spilled object's return blocks here.
    fn spawn_blocking(&self, _: &Handle, work: Box<dyn FnOnce() + Send>) {
        let (env, delay) = (self.clone(), self.roll(4));
        self.lock().tally.restores += 1;
        self.start(async move {
            env.sleep(delay).await;
            work();
        });
    }

    fn end_of(&self, _: &TransportSet, process: ProcessId) -> Option<BoxFuture<'static, ()>> {
        let machine = self.port().machine;
        let (sign, ended) = oneshot::channel();
        let mut kernel = self.lock();
        kernel
            .port_of(process)
            .filter(|it| it.machine == machine && !it.has_ended)?
            .end_signs
            .push(sign);
        kernel.tally.quarantines += 1;
        Some(ended.map(drop).boxed())
    }
}
