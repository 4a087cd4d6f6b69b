//! Starting the system lane's thread.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use rustc_hash::FxHashMap;
use stayput_gpu_objects::budget::{self, Budget};
use stayput_gpu_objects::ledger::Ledger;
use stayput_gpu_objects::{BoxError, ProcessId, Store, host};
use stayput_scheduler::config::ProcessConfig;
use stayput_scheduler::{Context, Control, DeathCause, FromHead, LocalCluster, ToHead};
use stayput_transports::link::{Inbox, Link, Mesh, Peer, QuicLink, Secret};
use stayput_transports::{Courier, Network, set_memory_domain};

use super::{End, System, actors, control, peers};
use crate::protocol::Message;
use crate::runtime::Runtime;

pub(super) const THREAD_NAME: &str = "stayput-system";

pub(crate) struct Startup {
    pub id: ProcessId,
    pub name: String,
    pub secret: Secret,
    pub network: Network,
    pub context: Context,
    pub config: ProcessConfig,
    pub local: Option<LocalCluster>,
    /// Runs on the thread when the lane has ended, before its store is freed.
    pub on_end: fn(DeathCause),
}

/// Starts the lane, or says why this process cannot have one. The head is told why, too.
pub(crate) fn start(
    startup: Startup,
    open_control: impl FnOnce() -> io::Result<Control<ToHead, FromHead>> + Send + 'static,
) -> Result<(Runtime, JoinHandle<()>), String> {
    let (report, reported) = mpsc::channel();
    let lane = async move || {
        let (head, on_end) = (open_control().map_err(|cause| cause.to_string())?, startup.on_end);
        match connect(startup) {
            Ok((runtime, mesh)) => Ok(Box::new(System::new(runtime, mesh, head, on_end))),
            Err(cause) => {
                head.send(ToHead::Exiting(DeathCause::Crashed(cause.to_string())));
                head.close().await;
                Err(cause.to_string())
            }
        }
    };
    let run = move || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let tokio =
            builder.enable_all().build_local(Default::default()).map_err(|cause| cause.to_string());
        let (tokio, system) =
            match tokio.and_then(|tokio| tokio.block_on(lane()).map(|started| (tokio, started))) {
                Ok(started) => started,
                Err(cause) => return drop(report.send(Err(cause))),
            };
        let runtime = system.runtime.clone();
        let _ = report.send(Ok(runtime.clone()));
        // A broken invariant here must not leave the other threads waiting.
        let _ = tokio.block_on(tokio.spawn_local(control::run(system)));
        runtime.close();
        drop(runtime.turns.system.lock().take());
    };
    let thread = thread::Builder::new().name(THREAD_NAME.into()).spawn(run);
    let thread = thread.map_err(|cause| cause.to_string())?;
    Ok((reported.recv().map_err(|_| "the system lane panicked")??, thread))
}

fn connect(startup: Startup) -> Result<(Runtime, Mesh<Message>), BoxError> {
    let Startup { id, name, secret, network, context, config, local, .. } = startup;
    let settings = (config.clone(), network.clone());
    config.libraries.set_for_process();
    host::configure(config.arena_idle);
    budget::configure(Budget {
        host_limit_bytes: config.memory_limit_bytes,
        device_limit_bytes: config.device_memory_limit_bytes,
        spill_dir: config.spill_dir.clone(),
        wait: config.memory_wait,
    });
    config.memory_domain.iter().for_each(|domain| set_memory_domain(domain));
    let link = QuicLink::bind(&network, &secret)?;
    let courier = Courier::new(id, network, secret.clone(), config.stall_timeout)?;
    if let Some(transport) = &config.transport {
        courier.check_name(transport).map_err(|cause| format!("STAYPUT_TRANSPORT: {cause}"))?;
    }
    let me = Arc::new(Peer { id, name, address: link.address() });
    let mesh = Mesh::start(Arc::new(link), me.clone());
    if !config.quic_only {
        mesh.allow_shortcuts(&secret)
            .map_err(|cause| format!("cannot listen on a Unix socket: {cause}"))?;
    }
    let runtime = Runtime::new(me, courier, config.transport, context, local);
    runtime.settings.get_or_init(|| settings);
    if config.spin {
        runtime.turns.polled.get_or_init(|| mesh.clone());
    }
    Ok((runtime, mesh))
}

impl System {
    fn new(
        runtime: Runtime,
        mesh: Mesh<Message>,
        head: Control<ToHead, FromHead>,
        on_end: fn(DeathCause),
    ) -> Self {
        Self {
            end: End { on_end, cause: DeathCause::Unknown },
            peers: peers::Peers::new(runtime.me.clone()),
            outbox: Default::default(),
            departed: Default::default(),
            ledger: Ledger::new(runtime.me.id),
            runtime,
            mesh,
            head,
            inbox: Inbox::new(),
            commands: VecDeque::new(),
            loopback: VecDeque::new(),
            store: Store::default(),
            slots: FxHashMap::default(),
            promises: FxHashMap::default(),
            asked: FxHashMap::default(),
            mourning: FxHashMap::default(),
            silences: Default::default(),
            searches: FxHashMap::default(),
            endings: Default::default(),
            following: Default::default(),
            incarnate: None,
            pressure: Default::default(),
            broadcasts: FxHashMap::default(),
            waiters: BTreeSet::new(),
            fetches: FxHashMap::default(),
            splits: FxHashMap::default(),
            mapped_by: FxHashMap::default(),
            tokens: FxHashMap::default(),
            origins: FxHashMap::default(),
            chores: Default::default(),
            actors: actors::Actors::default(),
            queries: FxHashMap::default(),
            waits: 0,
            retiring: None,
            is_unwinding: false,
            shut_down: false,
            is_broken: false,
        }
    }
}
