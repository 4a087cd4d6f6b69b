//! The head's listener, and the life of each connection to it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stayput_gpu_objects::{ProcessId, log};
use stayput_transports::link::Secret;
use stayput_transports::{Door, Place};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;

use super::wire::{self, ALPN, HANDSHAKE_TIMEOUT, Hello, Stream, Terms, Welcome};
use super::{absences, probe, saver};
use crate::config::Config;
use crate::hub::{Hub, Stage, take_exit};
use crate::membership::{Dismissal, Entrant, Position, Roll};
use crate::programs::{Program, Programs};
use crate::store::Store;
use crate::{DeathCause, StartError, StoreError};

/// How many refusals are logged in a minute.
const REFUSALS_LOGGED: u32 = 100;
/// How long the nodes get to kill their workers when the cluster stops.
const STOP_GRACE: Duration = Duration::from_secs(5);
/// How long the others then get to hear of it.
const ORDERLY_STOP_GRACE: Duration = Duration::from_secs(1);
const IDLE_POLL: Duration = Duration::from_millis(250);
const SAVE_POLL: Duration = Duration::from_millis(2);

/// A head that has its ports. It logs to standard error.
pub struct HeadServer {
    listener: TcpListener,
    echo: UdpSocket,
    address: SocketAddr,
    shared: Arc<Shared>,
    /// The folder of its store, and the thread that writes there.
    store: Option<(PathBuf, JoinHandle<()>)>,
}

struct Shared {
    hub: Hub,
    tls: TlsAcceptor,
    programs: Programs,
    terms: Terms,
    launch: Option<String>,
    stall_timeout: Duration,
    /// The connections of nodes, and those of other members.
    nodes: TaskTracker,
    clients: TaskTracker,
    /// When this minute's count began, and the count.
    refusals: Mutex<(Instant, u32)>,
}

async fn bind(address: SocketAddr) -> io::Result<(TcpListener, UdpSocket)> {
    let mut tries = if address.port() == 0 { 0..20 } else { 0..0 };
    loop {
        let listener = TcpListener::bind(address).await?;
        match UdpSocket::bind(listener.local_addr()?).await {
            Err(_) if tries.next().is_some() => {}
            echo => return Ok((listener, echo?)),
        }
    }
}

/// A home folder is often shared, so the store's name has the machine's and the port.
fn open_store(config: &Config, port: u16) -> Result<(Roll, Option<Store>), StoreError> {
    if !config.store {
        return Ok((Roll::new(config.detection), None));
    }
    let machine = config.node_name.clone().unwrap_or_else(super::node::hostname).replace('/', "_");
    let folder = config.state_dir.join("head/stores").join(format!("{machine}-{port}"));
    let (store, mut roll) = Store::open(&folder, |records| Roll::load(records, config.detection))?;
    roll.handle_version(wire::VERSION);
    let known = roll.snapshot();
    if !known.nodes.is_empty() || !known.jobs.is_empty() {
        let (nodes, jobs) = (known.nodes.len(), known.jobs.len());
        log!(INFO, "picked up the store at {folder:?} (nodes: {nodes}, jobs: {jobs})");
    }
    Ok((roll, Some(store)))
}

impl HeadServer {
    /// Takes the head's port, for TCP and for UDP, and picks up what its store has.
    pub async fn bind(config: &Config, secret: &Secret) -> Result<Self, StartError> {
        let (host, advertised) = config.resolve_host(None)?;
        let wanted = SocketAddr::new(host, config.port);
        let (listener, echo) = bind(wanted).await.map_err(|cause| match cause.kind() {
            io::ErrorKind::AddrInUse => {
                format!(
                    "port {} of {host} is in use; stop the head that has it, or set `port`",
                    config.port
                )
            }
            _ => format!("cannot listen on {wanted}: {cause}"),
        })?;
        let port = listener.local_addr().map_err(|cause| cause.to_string())?.port();
        let (tls, _) = secret.tls(ALPN).map_err(|cause| cause.to_string())?;
        let (programs, (roll, store)) =
            (Programs::open(&config.state_dir.join("head"))?, open_store(config, port)?);
        let hub = Hub::new(roll, tokio::runtime::Handle::current());
        let keep = |store: Store| Ok((store.folder().to_owned(), saver::start(&hub, store)?));
        let store = store.map(keep).transpose().map_err(|cause: io::Error| cause.to_string())?;
        let shared = Shared {
            hub,
            tls: Arc::new(tls).into(),
            programs,
            terms: Terms {
                detection: config.detection,
                head_timeout: config.head_timeout,
                run: ProcessId::random(),
            },
            launch: config.launch.clone(),
            stall_timeout: config.process.stall_timeout,
            clients: TaskTracker::new(),
            nodes: TaskTracker::new(),
            refusals: Mutex::new((Instant::now(), 0)),
        };
        Ok(Self {
            listener,
            echo,
            address: (advertised, port).into(),
            shared: Arc::new(shared),
            store,
        })
    }

    /// Where other machines reach it.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The folder of its store, if it has one.
    pub fn store(&self) -> Option<&Path> {
        self.store.as_ref().map(|(folder, _)| folder.as_path())
    }

    /// Where this machine reaches it.
    pub fn local_address(&self) -> SocketAddr {
        let bound = self.listener.local_addr().unwrap_or(self.address);
        match bound.ip() {
            IpAddr::V4(ip) if ip.is_unspecified() => {
                (std::net::Ipv4Addr::LOCALHOST, bound.port()).into()
            }
            IpAddr::V6(ip) if ip.is_unspecified() => {
                (std::net::Ipv6Addr::LOCALHOST, bound.port()).into()
            }
            _ => bound,
        }
    }

    /// Ends at the first moment, once it is polled, at which no job has a driver.
    pub fn idle(&self) -> impl Future<Output = ()> + use<> {
        let hub = self.shared.hub.clone();
        async move {
            while hub.with(|roll| roll.snapshot().jobs.iter().any(|job| job.is_running)) {
                sleep(IDLE_POLL).await;
            }
        }
    }

    /// Serves until a client stops the cluster, or `stop` ends. That ends only the head, whose members
    /// wait for the next, unless it has no store or `is_last`. On a runtime with one thread, its own
    /// starvation kills no member.
    pub async fn run(self, stop: impl Future<Output = ()>, is_last: bool) {
        let Self { listener, echo, shared, store, .. } = self;
        let hub = &shared.hub;
        for id in hub.with(|roll| roll.member_ids()) {
            tokio::spawn(absences::follow(hub.clone(), id, shared.terms.detection));
        }
        let jobs = shared.hub.clone();
        let in_use =
            move || jobs.with(|roll| roll.job_specs().filter_map(|job| job.program).collect());
        tokio::spawn(shared.programs.clone().keep_pruned(in_use));
        let accept = async {
            let door = Door::default();
            loop {
                let ((socket, from), place) = door.next(|| listener.accept()).await;
                tokio::spawn(shared.clone().serve(socket, from, place));
            }
        };
        let stopped = async {
            tokio::select! {
                biased;
                () = hub.stopping.cancelled() => {}
                () = stop => match store.is_some() && !is_last {
                    true => {
                        hub.with(Roll::handle_pause);
                        return shared.all_saved().await;
                    }
                    false => hub.with(Roll::handle_stop),
                },
            }
            shared.nodes.close();
            let _ = timeout(STOP_GRACE, shared.nodes.wait()).await;
            shared.all_saved().await;
            // Then none waits for the head, and the next head waits for none.
            hub.with(|roll| {
                roll.member_ids().into_iter().for_each(|id| roll.dismiss(id, Dismissal::Stopped));
            });
            shared.all_saved().await;
        };
        let tick = tokio::spawn(shared.clone().tick());
        tokio::select! {
            () = accept => {}
            () = probe::answer(&echo, self.address.port()) => {}
            () = stopped => {}
        }
        tick.abort();
        drop(listener);
        if let Some((folder, _)) = store.as_ref().filter(|_| !hub.stage().is_store_doomed()) {
            log!(
                INFO,
                "the head ends, and picks up its store at {folder:?} when it is started again"
            );
        }
        hub.close();
        shared.clients.close();
        if hub.stopping.is_cancelled() {
            let _ = timeout(ORDERLY_STOP_GRACE, shared.clients.wait()).await;
        }
        let _ = tokio::task::spawn_blocking(move || store.map(|(_, saver)| saver.join())).await;
    }
}

impl Shared {
    async fn tick(self: Arc<Self>) {
        loop {
            self.hub.with(Roll::handle_tick);
            sleep(self.terms.tick()).await;
        }
    }

    async fn all_saved(&self) {
        let saved = async {
            while !self.hub.with(|roll| roll.is_saved()) {
                sleep(SAVE_POLL).await;
            }
        };
        let _ = timeout(STOP_GRACE, saved).await;
    }

    async fn serve(self: Arc<Self>, socket: TcpStream, from: SocketAddr, place: Place) {
        let greeted = timeout(HANDSHAKE_TIMEOUT, place.prove(self.greet(socket))).await;
        let served = match greeted
            .unwrap_or_else(|_| Err(io::Error::other("it did not greet in time")))
        {
            Ok((mut stream, Hello::Join(.., Some(launch))))
                if self.launch.as_ref() != Some(&launch) =>
            {
                let refusal = format!("the head at that port is not that of {launch}; set port");
                wire::write(&mut stream, &Welcome::Refused(refusal)).await
            }
            Ok((stream, Hello::Join(id, entrant, beacon, _))) => {
                self.admit(stream, id, entrant, beacon).await
            }
            Ok((stream, Hello::Return(id, at, beacon))) => {
                self.readmit(stream, id, at, beacon).await
            }
            Ok((stream, Hello::Download(program))) => self.serve_download(stream, program).await,
            Ok((mut stream, Hello::Upload(program))) => {
                let taken = async {
                    self.take_program(&mut stream, program).await?;
                    wire::write(&mut stream, &Welcome::Program).await
                };
                taken.await
            }
            // A member gives up its other attempts once it has a connection.
            Err(cause) if wire::is_closed(&cause) => return,
            Err(cause) => return self.log_refusal(from, &cause),
        };
        if let Err(cause) = served {
            log!(WARN, "the connection from {from} ended: {cause}");
        }
    }

    async fn greet(&self, socket: TcpStream) -> io::Result<(Stream, Hello)> {
        socket.set_nodelay(true)?;
        let unproven = |cause: io::Error| {
            io::Error::new(cause.kind(), format!("it did not prove the cluster's secret ({cause})"))
        };
        let mut stream = self.tls.accept(socket).await.map_err(unproven)?.into();
        wire::compare_versions(&mut stream).await?.map_err(io::Error::other)?;
        let hello = wire::read(&mut stream).await?;
        Ok((stream, hello))
    }

    fn log_refusal(&self, from: SocketAddr, cause: &io::Error) {
        let (since, count) = &mut *self.refusals.lock();
        if since.elapsed() > Duration::from_secs(60) {
            (*since, *count) = (Instant::now(), 0);
        }
        *count = count.saturating_add(1);
        match (*count).cmp(&REFUSALS_LOGGED) {
            std::cmp::Ordering::Less => log!(WARN, "refused {from}: {cause}"),
            std::cmp::Ordering::Equal => {
                log!(WARN, "refused {from}; no more are logged this minute")
            }
            std::cmp::Ordering::Greater => {}
        }
    }

    async fn admit(
        &self,
        mut stream: Stream,
        id: ProcessId,
        entrant: Entrant,
        beacon: Option<SocketAddr>,
    ) -> io::Result<()> {
        let is_observer = matches!(entrant, Entrant::Observer);
        let check = |roll: &mut Roll, stage| match roll.store_error() {
            _ if is_observer => Ok(()),
            _ if stage != Stage::Serving => Err(Welcome::Later("the cluster is stopping".into())),
            error => error.map_or(Ok(()), |reason| Err(Welcome::Later(reason.into()))),
        };
        let stage = self.hub.stage();
        if let Err(refusal) = self.hub.with(|roll| check(roll, stage)) {
            return wire::write(&mut stream, &refusal).await;
        }
        if let Entrant::Node { capacity, former, .. } = &entrant
            && let Err(reason) = absences::settle_name(&self.hub, &capacity.name, *former).await
        {
            return wire::write(&mut stream, &Welcome::Later(reason.into())).await;
        }
        if let Entrant::Driver(job) | Entrant::Submitted(job, _) = &entrant
            && let Some(program) = job.program
        {
            self.take_program(&mut stream, program).await?;
        }
        let proven = absences::proven(id, beacon).await;
        let greet = |roll: &mut Roll, stage| {
            check(roll, stage)?;
            roll.handle_join(id, entrant).map_err(|cause| Welcome::Refused(cause.into()))?;
            proven.into_iter().for_each(|address| roll.handle_beacon(id, address));
            Ok(())
        };
        self.serve_member(stream, id, beacon, "joined", greet).await
    }

    /// Asks for a binary, unless it is here.
    async fn take_program(&self, stream: &mut Stream, program: Program) -> io::Result<()> {
        if self.programs.find(&program).await.is_none() {
            wire::write(stream, &Welcome::SendProgram).await?;
            if let Err(cause) = self.programs.store(&program, stream, self.stall_timeout).await {
                let refusal = Welcome::Refused(format!("the head cannot keep the binary: {cause}"));
                return wire::write(stream, &refusal).await.and(Err(cause));
            }
            log!(INFO, "received program {program}");
        }
        Ok(())
    }

    async fn readmit(
        &self,
        stream: Stream,
        id: ProcessId,
        at: Position,
        beacon: Option<SocketAddr>,
    ) -> io::Result<()> {
        let greet = |roll: &mut Roll, _| {
            roll.handle_return(id, at);
            Ok(())
        };
        self.serve_member(stream, id, beacon, "come back", greet).await
    }

    /// A dismissed member's connection stays, since its end is the moment to ask whether it is gone.
    async fn serve_member(
        &self,
        mut stream: Stream,
        id: ProcessId,
        beacon: Option<SocketAddr>,
        arrival: &str,
        greet: impl FnOnce(&mut Roll, Stage) -> Result<(), Welcome>,
    ) -> io::Result<()> {
        let greet = |roll: &mut Roll, stage| greet(roll, stage).map(|()| roll.node_name(id));
        let unless_closed = |roll: &mut Roll, stage| match stage {
            Stage::Closed { .. } => Err(Welcome::Later("the head is ending".into())),
            _ => greet(roll, stage),
        };
        let (node, connection, mut frames) = match self.hub.connect(id, unless_closed) {
            Ok(connected) => connected,
            Err(refusal) => return wire::write(&mut stream, &refusal).await,
        };
        let _served = if node.is_some() { &self.nodes } else { &self.clients }.token();
        node.iter().for_each(|name| log!(INFO, "node {name:?} has {arrival}"));
        if let Some(address) = beacon {
            tokio::spawn(absences::meet_beacon(self.hub.clone(), id, address));
        }
        let served = async {
            let welcome = Welcome::Joined(node.clone().unwrap_or_default(), self.terms);
            wire::write(&mut stream, &welcome).await?;
            let written = |frame: &_| {
                connection.note_written(frame);
                None
            };
            let heard = || connection.with(|roll| roll.handle_heard(id));
            let received = |frame| connection.with(|roll| roll.handle_frame(id, frame));
            wire::carry(stream, &mut frames, written, heard, received).await
        };
        let served = served.await;
        connection.with(|roll| match &served {
            // Only the member itself can close TLS in good order.
            Ok(()) => take_exit(roll, id, DeathCause::Stopped),
            Err(cause) if wire::is_garbage(cause) => roll.dismiss(id, Dismissal::OutOfStep),
            Err(_) => roll.handle_break(id),
        });
        if served.is_err() && beacon.is_some() {
            tokio::spawn(absences::follow(self.hub.clone(), id, self.terms.detection));
        }
        served.or_else(|cause| if wire::is_closed(&cause) { Ok(()) } else { Err(cause) })
    }

    async fn serve_download(&self, mut stream: Stream, program: Program) -> io::Result<()> {
        let Some(path) = self.programs.find(&program).await else {
            let refusal = Welcome::Refused(
                "the binary has been deleted from the head's state_dir, or damaged".into(),
            );
            return wire::write(&mut stream, &refusal).await;
        };
        let mut file = BufReader::with_capacity(1 << 20, tokio::fs::File::open(path).await?);
        wire::write(&mut stream, &Welcome::Program).await?;
        tokio::io::copy_buf(&mut file, &mut stream).await?;
        stream.shutdown().await
    }
}
