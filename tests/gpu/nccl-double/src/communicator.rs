//! A communicator's state, and the threads that do its init and its launches (rules 1 to 3, and 8).

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::device::{Device, Turn};
use crate::error::{Code, IN_PROGRESS, INVALID_ARGUMENT, INVALID_USAGE, Result, SUCCESS};
use crate::error::{ensure, fatal, system, warn};
use crate::kernel::{self, Kind, Operation};
use crate::mesh::{Lane, Mesh};
use crate::{hooks, network};

/// The least time from a call to its launch.
const LATENESS: Duration = Duration::from_micros(200);

/// By handle. No handle is issued twice.
pub static LIVE: Mutex<BTreeMap<usize, Arc<Communicator>>> = Mutex::new(BTreeMap::new());

pub struct Communicator {
    pub mesh: Arc<Mesh>,
    device: Device,
    blocking: bool,
    state: Mutex<Code>,
    settled: Condvar,
    /// What each peer has been told.
    connected: Mutex<HashSet<(usize, Lane)>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Communicator {
    /// Makes one on the current device, and gives its handle.
    pub fn create(rank: usize, size: usize, blocking: bool) -> Result<usize> {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let (mesh, device) = (Mesh::new(rank, size), Device::current()?);
        let (state, settled, connected, threads) = Default::default();
        let made = Self { mesh, device, blocking, state, settled, connected, threads };
        let handle = NEXT.fetch_add(16, SeqCst);
        LIVE.lock().insert(handle, Arc::new(made));
        Ok(handle)
    }

    pub fn get(handle: usize) -> Result<Arc<Self>> {
        ensure(handle != 0, INVALID_ARGUMENT, "the communicator is null")?;
        let live = LIVE.lock().get(&handle).cloned();
        Ok(live.unwrap_or_else(|| fatal("a communicator was used after its abort")))
    }

    pub fn state(&self) -> Code {
        *self.state.lock()
    }

    /// An error stays for good.
    fn set_state(&self, code: Code) {
        let mut state = self.state.lock();
        if let SUCCESS | IN_PROGRESS = *state {
            *state = code;
        }
        self.settled.notify_all();
    }

    pub fn ensure_ready(&self) -> Result {
        if self.state() == IN_PROGRESS {
            let reason = "a communicator was used before its last call had returned ncclSuccess";
            self.set_state(warn(INVALID_ARGUMENT, reason));
        }
        as_result(self.state())
    }

    /// Runs `job` on a new thread. The job ends the call by setting the state, or by failing.
    fn start(self: &Arc<Self>, job: impl FnOnce(&Self) -> Result + Send + 'static) -> Result {
        self.set_state(IN_PROGRESS);
        let this = self.clone();
        let thread = thread::Builder::new().name("nccl-double".into()).spawn(move || {
            thread::sleep(LATENESS);
            job(&this).unwrap_or_else(|code| this.set_state(code));
        });
        let mut threads = self.threads.lock();
        threads.retain(|thread| !thread.is_finished());
        threads.push(thread.map_err(system)?);
        drop(threads);
        if !self.blocking {
            return Err(IN_PROGRESS);
        }
        let mut state = self.state.lock();
        self.settled.wait_while(&mut state, |state| *state == IN_PROGRESS);
        as_result(*state)
    }

    pub fn init(self: &Arc<Self>, root: SocketAddr) -> Result {
        self.start(move |this| {
            let mesh = &this.mesh;
            mesh.connect(root)?;
            (0..mesh.size).for_each(|peer| mesh.post(peer, Lane::Device, &this.device.uuid));
            let devices = (0..mesh.size).map(|peer| mesh.receive(peer, Lane::Device));
            let distinct = devices.collect::<Result<HashSet<_>>>()?.len() == mesh.size;
            ensure(distinct, INVALID_USAGE, "duplicate GPU: two ranks are on one device")?;
            this.set_state(SUCCESS);
            Ok(())
        })
    }

    pub fn launch(self: &Arc<Self>, stream: usize, operations: Vec<Operation>) -> Result {
        hooks::LARGEST_GROUP.fetch_max(operations.len() as u64, SeqCst);
        self.start(move |this| {
            hooks::pass("launch", || this.mesh.is_aborted());
            if this.mesh.size > 1 {
                network::check_shared_memory()?;
            }
            this.connect(&operations)?;
            let turn = this.device.launch(stream)?;
            this.set_state(SUCCESS);
            // Before the stream moves on, so that an idle stream never hides a failure.
            this.execute(&turn, &operations).unwrap_or_else(|code| this.set_state(code));
            Ok(())
        })
    }

    fn connect(&self, operations: &[Operation]) -> Result {
        let mesh = &self.mesh;
        let (mut awaited, mut unmatched_own_sends) = (Vec::new(), 0);
        for operation in operations {
            let (peers, ours, theirs) = match operation.kind {
                Kind::Send { to } => {
                    unmatched_own_sends += i64::from(to == mesh.rank);
                    (to..to + 1, Lane::WillSend, Lane::WillReceive)
                }
                Kind::Receive { from } => {
                    unmatched_own_sends -= i64::from(from == mesh.rank);
                    (from..from + 1, Lane::WillReceive, Lane::WillSend)
                }
                _ => (0..mesh.size, Lane::WillCollect, Lane::WillCollect),
            };
            for peer in peers.filter(|peer| self.connected.lock().insert((*peer, ours))) {
                mesh.post(peer, ours, &[]);
                awaited.push((peer, theirs));
            }
        }
        let reason = "a send to self and its receive must be in one group";
        ensure(unmatched_own_sends == 0, INVALID_USAGE, reason)?;
        awaited.into_iter().try_for_each(|(peer, lane)| mesh.receive(peer, lane).map(drop))
    }

    fn execute(&self, turn: &Turn, operations: &[Operation]) -> Result {
        self.device.await_turn(turn)?;
        hooks::pass("kernel", || self.mesh.is_aborted());
        if let Err(code) = hooks::enter("kernel") {
            self.set_state(code);
            return self.mesh.hang();
        }
        kernel::run(&self.mesh, &self.device, operations)
    }

    pub fn abort(handle: usize) -> Result {
        let this = Self::get(handle)?;
        hooks::pass("abort", || false);
        this.mesh.abort();
        let threads = std::mem::take(&mut *this.threads.lock());
        threads.into_iter().for_each(|thread| drop(thread.join()));
        LIVE.lock().remove(&handle);
        Ok(())
    }
}

fn as_result(code: Code) -> Result {
    if code == SUCCESS { Ok(()) } else { Err(code) }
}
