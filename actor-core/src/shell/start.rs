//! Starting the system lane's thread.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use stayput_gpu_objects::budget::{self, Budget};
use stayput_gpu_objects::{BoxError, ProcessId, host, name_limit};
use stayput_scheduler::config::ProcessConfig;
use stayput_scheduler::{Context, Control, DeathCause, FromHead, LocalCluster, StartError, ToHead};
use stayput_transports::link::{Link, Mesh, Peer, QuicLink, Secret};
use stayput_transports::{Network, TransportSet, set_memory_domain};

use super::control;
use super::fetch::CHUNK_BYTES;
use super::io::{Linux, Sockets};
use super::runtime::{Runtime, Setup};
use super::system::System;
use crate::proto::message::Message;

pub(super) const THREAD_NAME: &str = "stayput-system";

pub struct Startup {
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
pub fn start(
    startup: Startup,
    open_control: impl FnOnce() -> io::Result<Control<ToHead, FromHead>> + Send + 'static,
) -> Result<(Runtime, JoinHandle<()>), StartError> {
    let (report, reported) = mpsc::channel();
    let lane = async move || {
        let (mut head, on_end) =
            (open_control().map_err(|cause| cause.to_string())?, startup.on_end);
        match connect(startup) {
            Ok((runtime, mesh)) => {
                let (start, news) = (Instant::now(), head.take_incoming());
                let sockets = Sockets { start, mesh: mesh.clone(), head: Some(head) };
                runtime.turns.install(System::new(runtime.clone(), Box::new(sockets), on_end));
                Ok((runtime.clone(), control::run(runtime, mesh, news, start.into())))
            }
            Err(cause) => {
                let death = DeathCause::Crashed(cause.to_string());
                head.send(ToHead::Exiting(death.clone()));
                head.close().await;
                // A worker ends here, and so does not print what its spawner is told.
                on_end(death);
                Err(cause.to_string())
            }
        }
    };
    let run = move || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let tokio =
            builder.enable_all().build_local(Default::default()).map_err(|cause| cause.to_string());
        let (tokio, (runtime, run)) =
            match tokio.and_then(|tokio| tokio.block_on(lane()).map(|started| (tokio, started))) {
                Ok(started) => started,
                Err(cause) => return drop(report.send(Err(cause))),
            };
        let _ = report.send(Ok(runtime.clone()));
        // A broken invariant here must not leave the other threads waiting.
        let _ = tokio.block_on(tokio.spawn_local(run));
        runtime.close();
        drop(runtime.turns.take_system());
    };
    let thread = thread::Builder::new().name(THREAD_NAME.into()).spawn(run);
    let thread = thread.map_err(|cause| name_limit(cause).to_string())?;
    Ok((reported.recv().map_err(|_| "the system lane panicked")??, thread))
}

fn connect(startup: Startup) -> Result<(Runtime, Mesh<Message>), BoxError> {
    let Startup { id, name, secret, network, context, config, local, .. } = startup;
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
    let transports = TransportSet::new(id, network.clone(), secret.clone(), config.stall_timeout)?;
    if let Some(transport) = &config.transport {
        transports.check_name(transport).map_err(|cause| format!("STAYPUT_TRANSPORT: {cause}"))?;
    }
    let me = Arc::new(Peer { id, name, address: link.address() });
    let mesh = Mesh::start(Arc::new(link), me.clone());
    if !config.quic_only {
        mesh.allow_shortcuts(&secret)
            .map_err(|cause| format!("cannot listen on a Unix socket: {cause}"))?;
    }
    let (chunk_bytes, platform) = (CHUNK_BYTES, Box::new(Linux));
    let runtime = Runtime::new(Setup {
        me,
        transports,
        context,
        local,
        config,
        network,
        chunk_bytes,
        platform,
    });
    if runtime.config.spin {
        runtime.turns.polled.get_or_init(|| mesh.clone());
    }
    Ok((runtime, mesh))
}
