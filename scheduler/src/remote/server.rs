//! The head's listener, and the life of each connection to it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stayput_gpu_objects::ProcessId;
use stayput_transports::link::Secret;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::TaskTracker;

use super::wire::{self, ALPN, ECHO, HANDSHAKE_TIMEOUT, Hello, Stream, Welcome};
use crate::config::Config;
use crate::head::Head;
use crate::hub::Hub;
use crate::placement::Capacity;
use crate::programs::{Program, Programs};
use crate::{DeathCause, FromHead, JobSpec};

/// How much output may wait for a driver. Past it lines are dropped, though not from the log.
const BACKLOG_LIMIT_BYTES: usize = 16 << 20;
/// How many refusals are logged in a minute.
const REFUSALS_LOGGED: u32 = 100;
/// How long to wait after a failed accept, which mostly means that descriptors ran out.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
/// How long the nodes get to kill their workers when the cluster stops.
const STOP_GRACE: Duration = Duration::from_secs(5);

/// A head that has its ports. It logs to standard error.
pub struct HeadServer {
    listener: TcpListener,
    echo: UdpSocket,
    address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    hub: Hub,
    tls: TlsAcceptor,
    programs: Programs,
    silence: Duration,
    nodes: TaskTracker,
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

impl HeadServer {
    /// Takes the head's port, for TCP and for UDP.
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
        let shared = Shared {
            hub: Hub::new(tokio::runtime::Handle::current(), config.detection),
            tls: Arc::new(tls).into(),
            programs: Programs::open(&config.state_dir.join("head"))?,
            silence: config.detection,
            nodes: TaskTracker::new(),
            refusals: Mutex::new((Instant::now(), 0)),
        };
        Ok(Self { listener, echo, address: (advertised, port).into(), shared: Arc::new(shared) })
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

    /// Serves until a client stops the cluster or `stop` ends, and then stops every node.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        let Self { listener, echo, shared, .. } = self;
        let accept = async {
            loop {
                match listener.accept().await {
                    Ok((socket, from)) => drop(tokio::spawn(shared.clone().serve(socket, from))),
                    Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
                }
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
        tokio::select! {
            () = accept => {}
            () = answer_probes => {}
            () = shared.hub.stopping.cancelled() => {}
            () = stop => shared.hub.with(Head::handle_stop),
        }
        shared.nodes.close();
        let _ = timeout(STOP_GRACE, shared.nodes.wait()).await;
    }
}

impl Shared {
    async fn serve(self: Arc<Self>, socket: TcpStream, from: SocketAddr) {
        let greeted = timeout(HANDSHAKE_TIMEOUT, self.greet(socket)).await;
        let served = match greeted
            .unwrap_or_else(|_| Err(io::Error::other("it did not greet in time")))
        {
            Ok((stream, Hello::Node(capacity, address))) => {
                self.nodes.track_future(self.serve_node(stream, capacity, address)).await
            }
            Ok((stream, Hello::Client(id, job))) => self.serve_client(stream, id, job).await,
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

    async fn serve_node(
        &self,
        mut stream: Stream,
        capacity: Capacity,
        address: IpAddr,
    ) -> io::Result<()> {
        let (order, mut orders) = mpsc::unbounded_channel();
        let (id, name) = self.hub.add_node(capacity, address, false, order);
        log!("node {name:?} at {address} has joined");
        let served = async {
            wire::write(&mut stream, &Welcome::Joined(name.clone(), self.silence)).await?;
            let take = |message| self.hub.with(|head| head.handle_node_message(id, message));
            wire::carry(stream, self.silence, &mut orders, |_| {}, take).await
        };
        let served = served.await;
        self.hub.remove_node(id, true);
        log!("node {name:?} has left");
        served
    }

    async fn serve_client(
        &self,
        mut stream: Stream,
        id: ProcessId,
        job: Option<JobSpec>,
    ) -> io::Result<()> {
        if let Some(program) = job.as_ref().and_then(|job| job.program)
            && self.programs.find(&program).is_none()
        {
            wire::write(&mut stream, &Welcome::SendProgram).await?;
            if let Err(cause) = self.programs.store(&program, &mut stream).await {
                let refusal = Welcome::Refused(format!("the head cannot keep the binary: {cause}"));
                return wire::write(&mut stream, &refusal).await.and(Err(cause));
            }
            log!("received program {program}");
            let in_use: Vec<_> =
                self.hub.with(|head| head.job_specs().filter_map(|job| job.program).collect());
            self.programs.prune(&in_use);
        }
        wire::write(&mut stream, &Welcome::Joined(String::new(), self.silence)).await?;

        let ((tell, mut told), backlog) =
            (mpsc::unbounded_channel(), Arc::new(AtomicUsize::new(0)));
        let weight = |message: &FromHead| match message {
            FromHead::Output(name, _, line) => name.len() + line.len() + size_of::<FromHead>(),
            _ => 0,
        };
        let waiting = backlog.clone();
        let sink = move |message| {
            if weight(&message) == 0 || waiting.load(Ordering::Relaxed) < BACKLOG_LIMIT_BYTES {
                waiting.fetch_add(weight(&message), Ordering::Relaxed);
                let _ = tell.send(message);
            }
        };
        self.hub.add_client(id, job, None, Box::new(sink));
        let written =
            |message: &FromHead| _ = backlog.fetch_sub(weight(message), Ordering::Relaxed);
        let take = |message| self.hub.with(|head| head.handle_message(id, message));
        let served = wire::carry(stream, self.silence, &mut told, written, take).await;
        let cause = served.as_ref().map_or_else(
            |cause| DeathCause::Crashed(format!("its connection to the head ended: {cause}")),
            |()| DeathCause::Stopped,
        );
        self.hub.remove_client(id, cause);
        served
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
