//! One process's transports: started on first use, probed once for each peer, and counted.
//!
//! The transport set also owns the threads on which transports run. They are apart from the thread that
//! drives the link, so that a large copy delays no call.

mod path;
mod peers;

use std::collections::BTreeMap;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
pub use path::{Instance, Path};
use peers::Known;
pub use peers::PathChoice;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::{Device, ProcessId, name_limit};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::OnceCell;

use crate::error::TransportError;
use crate::group::{self, Groups};
use crate::link::Secret;
use crate::pick::unknown;
use crate::transport::Starter;
use crate::trust::Withheld;
use crate::{Consent, Network, Presence, Setup, TransferId, TransportSpec, shm, stream};

const THREADS_LIMIT: usize = 8;

/// The bytes that one transport has moved for a process. A mapped byte counts as moved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Moved {
    /// To consumers.
    pub sent_bytes: u64,
    /// From producers.
    pub received_bytes: u64,
}

struct Entry {
    spec: TransportSpec,
    instance: OnceCell<Result<Instance, TransportError>>,
}

/// A process's transports. Any thread may use it.
pub struct TransportSet {
    setup: Setup,
    entries: Vec<Entry>,
    threads: Mutex<Option<Runtime>>,
    handle: OnceLock<Handle>,
    peers: Mutex<FxHashMap<ProcessId, Known>>,
    moved: Mutex<BTreeMap<&'static str, Moved>>,
    transfers: AtomicU64,
    /// Outlasts `shut_down`. Each view keeps the transport set through its hold, and so keeps this.
    presence: Mutex<Option<UnixListener>>,
}

impl TransportSet {
    /// Collects the registered transports, and starts none. The error names a duplicate.
    pub fn new(
        process: ProcessId,
        network: Network,
        secret: Secret,
        stall_timeout: Duration,
    ) -> Result<Self, TransportError> {
        let mut specs = vec![
            shm::SPEC,
            crate::cuda_ipc::SPEC,
            crate::nixl::SPEC,
            group::transfer::SPEC,
            stream::SPEC,
        ];
        for spec in crate::STAYPUT_TRANSPORTS {
            if specs.iter().any(|other| other.name.eq_ignore_ascii_case(spec.name)) {
                return Err(format!(
                    "two transports are registered as {:?}; rename one",
                    spec.name
                )
                .into());
            }
            specs.push(*spec);
        }
        Ok(Self::with(
            Setup { process, network, secret, stall_timeout, groups: Arc::default() },
            specs,
        ))
    }

    /// One that moves nothing.
    pub fn without_transports(process: ProcessId) -> Self {
        let (network, secret, stall_timeout) =
            (Network::LOOPBACK, Secret::random(), Duration::ZERO);
        Self::with(
            Setup { process, network, secret, stall_timeout, groups: Arc::default() },
            Vec::new(),
        )
    }

    /// One whose transports the caller has started, and whose threads are the current runtime's.
    pub fn with_started(process: ProcessId, started: Vec<(TransportSpec, Instance)>) -> Self {
        let mut transports = Self::without_transports(process);
        let entry = |(spec, instance)| Entry { spec, instance: OnceCell::from(Ok(instance)) };
        transports.entries = started.into_iter().map(entry).collect();
        transports.setup.stall_timeout = Duration::MAX;
        transports.handle = Handle::current().into();
        transports
    }

    fn with(setup: Setup, specs: Vec<TransportSpec>) -> Self {
        Self {
            setup,
            entries: specs
                .into_iter()
                .map(|spec| Entry { spec, instance: OnceCell::new() })
                .collect(),
            threads: Mutex::new(None),
            handle: OnceLock::new(),
            peers: Mutex::default(),
            moved: Mutex::default(),
            transfers: AtomicU64::new(0),
            presence: Mutex::new(None),
        }
    }

    /// The groups that this process is in.
    pub fn groups(&self) -> &Groups {
        &self.setup.groups
    }

    /// What the user has allowed here, given the transport that all fetches must use.
    pub fn consent(&self, transport: Option<String>) -> Consent {
        Consent { is_network_named: self.setup.network.net_devices.is_named(), transport }
    }

    /// Says why this process cannot use a transport, if so. That starts it, unless it would open the
    /// process to the network. This must run on the transfer [threads](Self::threads).
    pub async fn check(&self, name: &str) -> Result<(), TransportError> {
        let index = self.position(name)?;
        match &self.entries[index] {
            Entry { spec: TransportSpec { guard: Some(guard), .. }, instance }
                if !instance.initialized() =>
            {
                self.blocking(guard.check).await?
            }
            _ => self.start(index).await.map(drop),
        }
    }

    /// The threads that transports run on. They start with the first call.
    pub fn threads(&self) -> Result<&Handle, TransportError> {
        if let Some(handle) = self.handle.get() {
            return Ok(handle);
        }
        let mut threads = self.threads.lock();
        if self.handle.get().is_none() {
            let count = stayput_cpu_kernels::cores().min(THREADS_LIMIT);
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(count).thread_name("stayput-transfer").enable_all();
            // A runtime that cannot be built is dropped, which tokio allows only outside its own.
            let built = std::thread::scope(|scope| {
                let building =
                    std::thread::Builder::new().spawn_scoped(scope, || builder.build())?;
                building.join().unwrap_or_else(|_| Err(std::io::Error::other("tokio panicked")))
            });
            *threads = Some(built.map_err(no_thread)?);
        }
        Ok(self.handle.get_or_init(|| threads.as_ref().expect("just started").handle().clone()))
    }

    /// Stops every transfer and closes every socket, without waiting for a transport that hangs.
    pub fn shut_down(&self) {
        self.groups().shut_down();
        let peers: Vec<_> = self.peers.lock().keys().copied().collect();
        peers.into_iter().for_each(|peer| self.forget(peer));
        if let Some(threads) = self.threads.lock().take() {
            threads.shutdown_background();
        }
    }

    /// An error that lists the known transports, unless `name` is one.
    pub fn check_name(&self, name: &str) -> Result<(), TransportError> {
        self.position(name).map(drop)
    }

    fn position(&self, name: &str) -> Result<usize, TransportError> {
        let names = || self.entries.iter().map(|entry| entry.spec.name);
        Ok(names()
            .position(|known| known.eq_ignore_ascii_case(name))
            .ok_or_else(|| unknown(name, names()))?)
    }

    /// Whether a transport moves tensors from a `kind` of device to where they arrive here.
    pub fn carries(&self, name: &str, kind: &str) -> bool {
        self.position(name).is_ok_and(|index| {
            (self.entries[index].spec.carries)(kind, Device::arrival(kind).kind())
        })
    }

    /// Starts keeping facts about a peer, until it is [forgotten](Self::forget).
    pub fn meet(&self, process: ProcessId) {
        self.peers.lock().entry(process).or_default();
    }

    /// Drops all that is kept about a dead peer.
    pub fn forget(&self, process: ProcessId) {
        self.peers.lock().remove(&process);
        for instance in self.entries.iter().filter_map(|entry| entry.instance.get()?.as_ref().ok())
        {
            instance.forget(process);
        }
    }

    /// Whether a process may still have views of this host's memory, whatever is said of it.
    pub fn presence_of(&self, process: ProcessId) -> Presence {
        Presence::of(&self.setup.secret, process)
    }

    fn show_presence(&self) -> Result<(), TransportError> {
        let mut presence = self.presence.lock();
        if presence.is_none() {
            let shown = self.presence_of(self.setup.process).show();
            *presence = Some(shown.map_err(|cause| format!("cannot listen on a socket: {cause}"))?);
        }
        Ok(())
    }

    /// A new transfer's id.
    pub fn next_transfer(&self) -> TransferId {
        TransferId(self.transfers.fetch_add(1, Ordering::Relaxed))
    }

    /// Runs a step of a transport's start.
    async fn blocking<T: Send + 'static>(
        &self,
        step: impl FnOnce(&Setup) -> T + Send + 'static,
    ) -> Result<T, TransportError> {
        let (setup, (tell, told)) = (self.setup.clone(), tokio::sync::oneshot::channel());
        let runtime = Handle::current();
        // tokio's own way panics when no thread can be had.
        let run = move || {
            let _inside = runtime.enter();
            drop(tell.send(step(&setup)));
        };
        std::thread::Builder::new().name("stayput-start".into()).spawn(run).map_err(no_thread)?;
        let ended = tokio::time::timeout(self.setup.stall_timeout, told).await;
        Ok(ended
            .map_err(|_| "it did not start in time")?
            .map_err(|_| "it failed to start, with a panic")?)
    }

    /// Whether a transport may start although nobody has asked for it by name.
    async fn allows_unasked(&self, index: usize) -> Result<(), Withheld> {
        let Some(guard) = self.entries[index].spec.guard else { return Ok(()) };
        self.blocking(guard.allows_unasked).await.map_err(Withheld::Useless)?
    }

    async fn start(&self, index: usize) -> Result<Instance, TransportError> {
        let Entry { spec, instance } = &self.entries[index];
        let starter = spec.starter;
        if let (Starter::Mapping(_), false) = (starter, instance.initialized()) {
            self.show_presence()?;
        }
        let start = move |setup: &Setup| match starter {
            Starter::Copying(start) => {
                start(setup).map(|transport| Instance { transport, mapper: None })
            }
            Starter::Mapping(start) => start(setup)
                .map(|mapper| Instance { transport: mapper.clone(), mapper: Some(mapper) }),
        };
        let started = || async { Ok(self.blocking(start).await??) };
        instance.get_or_init(started).await.clone()
    }

    /// Counts a finished transfer.
    pub fn count(&self, path: &Path, sent_bytes: u64, received_bytes: u64) {
        let mut moved = self.moved.lock();
        let moved = moved.entry(path.name()).or_default();
        moved.sent_bytes += sent_bytes;
        moved.received_bytes += received_bytes;
    }

    /// The bytes moved so far, by transport.
    pub fn moved(&self) -> BTreeMap<String, Moved> {
        self.moved.lock().iter().map(|(name, moved)| (name.to_string(), *moved)).collect()
    }
}

impl Drop for TransportSet {
    fn drop(&mut self) {
        self.shut_down();
    }
}

fn no_thread(cause: std::io::Error) -> String {
    format!("cannot start a thread: {}", name_limit(cause))
}
