//! The head's listener, and the life of each connection to it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stayput_gpu_objects::ProcessId;
use stayput_transports::link::Secret;
use stayput_transports::{Door, Place};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;

use super::desk::Desk;
use super::wire::{self, ALPN, ECHO, HANDSHAKE_TIMEOUT, Hello, Stream, Terms, Welcome};
use crate::DeathCause;
use crate::config::Config;
use crate::membership::{Dismissal, Entrant, Position, Roll};
use crate::programs::{Program, Programs};
use crate::store::Store;

/// How many refusals are logged in a minute.
const REFUSALS_LOGGED: u32 = 100;
/// How long the nodes get to kill their workers when the cluster stops.
const STOP_GRACE: Duration = Duration::from_secs(5);
/// How long the others then get to hear of it.
const FAREWELL_GRACE: Duration = Duration::from_secs(1);

/// A head that has its ports. It logs to standard error.
pub struct HeadServer {
    listener: TcpListener,
    echo: UdpSocket,
    address: SocketAddr,
    shared: Arc<Shared>,
    saver: Option<JoinHandle<()>>,
}

struct Shared {
    desk: Desk,
    tls: TlsAcceptor,
    programs: Programs,
    terms: Terms,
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
fn open_store(config: &Config, port: u16) -> Result<(Roll, Option<Store>), String> {
    if !config.store {
        return Ok((Roll::new(config.detection), None));
    }
    let machine = config.node_name.clone().unwrap_or_else(super::node::hostname).replace('/', "_");
    let folder = config.state_dir.join("head/stores").join(format!("{machine}-{port}"));
    let (store, roll) = Store::open(&folder, |records| Roll::load(records, config.detection))?;
    let known = roll.snapshot();
    if !known.nodes.is_empty() || !known.jobs.is_empty() {
        let (nodes, jobs) = (known.nodes.len(), known.jobs.len());
        log!("picked up the store at {folder:?} (nodes: {nodes}, jobs: {jobs})");
    }
    Ok((roll, Some(store)))
}

impl HeadServer {
    /// Takes the head's port, for TCP and for UDP, and picks up what its store has.
    pub async fn bind(config: &Config, secret: &Secret) -> Result<Self, String> {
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
        let desk = Desk::new(roll);
        let saver =
            store.map(|store| desk.keep_in(store)).transpose().map_err(|e| e.to_string())?;
        let shared = Shared {
            desk,
            tls: Arc::new(tls).into(),
            programs,
            terms: Terms { detection: config.detection, head_timeout: config.head_timeout },
            clients: TaskTracker::new(),
            nodes: TaskTracker::new(),
            refusals: Mutex::new((Instant::now(), 0)),
        };
        Ok(Self {
            listener,
            echo,
            address: (advertised, port).into(),
            shared: Arc::new(shared),
            saver,
        })
    }

    /// Where other machines reach it.
    pub fn address(&self) -> SocketAddr {
        self.address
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

    /// Serves until a client stops the cluster or `stop` ends, and then stops every node and
    /// deletes its store. On a runtime with one thread, its own starvation kills no member.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        let Self { listener, echo, shared, saver, .. } = self;
        let jobs = shared.desk.clone();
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
        let answer_probes = async {
            let mut probe = [0; ECHO.1 + 1];
            loop {
                if let Ok((len, from)) = echo.recv_from(&mut probe).await
                    && len == ECHO.1
                    && probe.starts_with(ECHO.0)
                    // Or else one forged datagram would go back and forth between two heads.
                    && from.port() != self.address.port()
                {
                    let _ = echo.try_send_to(&probe[..len], from);
                }
            }
        };
        let stopped = async {
            tokio::select! {
                () = shared.desk.stopping.cancelled() => {}
                () = stop => shared.desk.with(Roll::handle_stop),
            }
            shared.nodes.close();
            let _ = timeout(STOP_GRACE, shared.nodes.wait()).await;
        };
        let tick = tokio::spawn(shared.clone().tick());
        tokio::select! {
            () = accept => {}
            () = answer_probes => {}
            () = stopped => {}
        }
        tick.abort();
        shared.desk.close();
        shared.clients.close();
        let _ = timeout(FAREWELL_GRACE, shared.clients.wait()).await;
        let _ = tokio::task::spawn_blocking(move || saver.map(JoinHandle::join)).await;
    }
}

impl Shared {
    async fn tick(self: Arc<Self>) {
        loop {
            self.desk.with(Roll::handle_tick);
            sleep(self.terms.tick()).await;
        }
    }

    async fn serve(self: Arc<Self>, socket: TcpStream, from: SocketAddr, place: Place) {
        let greeted = timeout(HANDSHAKE_TIMEOUT, place.prove(self.greet(socket))).await;
        let served = match greeted
            .unwrap_or_else(|_| Err(io::Error::other("it did not greet in time")))
        {
            Ok((stream, Hello::Join(id, entrant))) => self.admit(stream, id, entrant).await,
            Ok((stream, Hello::Return(id, at))) => self.readmit(stream, id, at).await,
            Ok((stream, Hello::Download(program))) => self.serve_download(stream, program).await,
            Err(cause) => return self.log_refusal(from, &cause),
        };
        if let Err(cause) = served {
            log!("the connection from {from} ended: {cause}");
        }
    }

    async fn greet(&self, socket: TcpStream) -> io::Result<(Stream, Hello)> {
        socket.set_nodelay(true)?;
        let unproven =
            |cause| io::Error::other(format!("it did not prove the cluster's secret ({cause})"));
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
            std::cmp::Ordering::Less => log!("refused {from}: {cause}"),
            std::cmp::Ordering::Equal => {
                log!("refused {from}; no more are logged this minute")
            }
            std::cmp::Ordering::Greater => {}
        }
    }

    async fn admit(&self, mut stream: Stream, id: ProcessId, entrant: Entrant) -> io::Result<()> {
        if let Entrant::Driver(job) = &entrant
            && let Some(program) = job.program
            && self.programs.find(&program).is_none()
        {
            wire::write(&mut stream, &Welcome::SendProgram).await?;
            if let Err(cause) = self.programs.store(&program, &mut stream).await {
                let refusal = Welcome::Refused(format!("the head cannot keep the binary: {cause}"));
                return wire::write(&mut stream, &refusal).await.and(Err(cause));
            }
            log!("received program {program}");
        }
        self.serve_member(stream, id, true, |roll| roll.handle_join(id, entrant)).await
    }

    async fn readmit(&self, stream: Stream, id: ProcessId, at: Position) -> io::Result<()> {
        let greet = |roll: &mut Roll| {
            roll.handle_return(id, at);
            Ok(())
        };
        self.serve_member(stream, id, false, greet).await
    }

    /// A dismissed member's connection stays, since its end shows that the member is gone.
    async fn serve_member(
        &self,
        mut stream: Stream,
        id: ProcessId,
        is_new: bool,
        greet: impl FnOnce(&mut Roll) -> Result<(), String>,
    ) -> io::Result<()> {
        let greet = |roll: &mut Roll| greet(roll).map(|()| roll.node_name(id));
        let (node, connection, mut frames) = match self.desk.connect(id, greet) {
            Ok(connected) => connected,
            Err(reason) => return wire::write(&mut stream, &Welcome::Refused(reason)).await,
        };
        let _served = if node.is_some() { &self.nodes } else { &self.clients }.token();
        if let Some(name) = &node {
            log!("node {name:?} has {}", if is_new { "joined" } else { "come back" });
        }
        // One that returns may give this connection up for another, until it has spoken on it.
        let is_settled = AtomicBool::new(is_new);
        let served = async {
            let welcome = Welcome::Joined(node.clone().unwrap_or_default(), self.terms);
            wire::write(&mut stream, &welcome).await?;
            let written = |frame: &_| {
                connection.note_written(frame);
                None
            };
            let heard = || connection.with(|roll| roll.handle_heard(id));
            let received = |frame| {
                is_settled.store(true, Ordering::Relaxed);
                connection.with(|roll| roll.handle_frame(id, frame));
            };
            wire::carry(stream, &mut frames, written, heard, received).await
        };
        let served = served.await;
        let is_closed = served.as_ref().err().is_none_or(wire::is_closed);
        connection.with(|roll| match &served {
            _ if is_closed && is_settled.load(Ordering::Relaxed) => {
                roll.node_name(id).into_iter().for_each(|name| log!("node {name:?} has left"));
                let gone = DeathCause::Crashed("its connection to the head ended".into());
                roll.handle_exit(id, if served.is_ok() { DeathCause::Stopped } else { gone });
            }
            Err(cause) if wire::is_garbage(cause) => roll.dismiss(id, Dismissal::OutOfStep),
            _ => roll.handle_break(id),
        });
        served.or_else(|cause| if is_closed { Ok(()) } else { Err(cause) })
    }

    async fn serve_download(&self, mut stream: Stream, program: Program) -> io::Result<()> {
        let Some(path) = self.programs.find(&program) else {
            let refusal =
                Welcome::Refused("the binary has been deleted from the head's state_dir".into());
            return wire::write(&mut stream, &refusal).await;
        };
        let mut file = BufReader::with_capacity(1 << 20, tokio::fs::File::open(path).await?);
        wire::write(&mut stream, &Welcome::Program).await?;
        tokio::io::copy_buf(&mut file, &mut stream).await?;
        stream.shutdown().await
    }
}
