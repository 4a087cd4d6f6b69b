//! Commands' visits to a program that has a cluster of its own.
//!
//! It listens on an abstract Unix socket, which leaves nothing behind and has no permissions. So each
//! end checks that the other is its own user's.

use std::hash::BuildHasher;
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustc_hash::FxBuildHasher;
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;
use stayput_gpu_objects::fork::withhold;
use stayput_transports::Network;
use stayput_transports::link::Secret;

use crate::config::Config;
use crate::embedded::Inside;
use crate::hub::Hub;
use crate::membership::{Down, Entrant, Up};
use crate::output::Printer;
use crate::placement::NodeId;
use crate::session::{Joined, Session, runtime};
use crate::{Context, Control, DeathCause, FromHead, ToHead};

const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// What a visitor needs to reach the program's processes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Keys {
    pub secret: Secret,
    pub network: Network,
    pub context: Context,
}

/// A socket's name is this, the hash of its `state_dir`, its pid and an id, with slashes between.
fn prefix() -> String {
    format!("stayput-alone/{}/", geteuid().as_raw())
}

fn scope(config: &Config) -> String {
    format!("{:x}", FxBuildHasher.hash_one(&config.state_dir))
}

fn check_user(socket: &UnixStream) -> io::Result<()> {
    match socket_peercred(socket)?.uid == geteuid() {
        true => Ok(()),
        false => Err(io::Error::other("it is another user's")),
    }
}

/// Takes visitors for as long as its runtime lives. A program that cannot listen only gets none.
pub(crate) fn host(
    config: &Config,
    hub: Hub,
    node: NodeId,
    keys: Keys,
) -> impl Future<Output = io::Result<()>> + use<> {
    let (pid, id) = (std::process::id(), ProcessId::random());
    let name = format!("{}{}/{pid}/{id}", prefix(), scope(config));
    let bound = SocketAddr::from_abstract_name(name).and_then(|it| UnixListener::bind_addr(&it));
    async move {
        let listener = bound.inspect(withhold)?;
        listener.set_nonblocking(true)?;
        let listener = tokio::net::UnixListener::from_std(listener)?;
        loop {
            match listener.accept().await.and_then(|(socket, _)| socket.into_std()) {
                Ok(socket) => drop(tokio::spawn(receive(socket, hub.clone(), node, keys.clone()))),
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
        }
    }
}

async fn receive(mut socket: UnixStream, hub: Hub, node: NodeId, keys: Keys) -> io::Result<()> {
    check_user(&socket)?;
    let id = ProcessId::random();
    let greeting = postcard::to_stdvec(&(id, keys)).map_err(io::Error::other)?;
    // A new socket has room for it.
    socket.write_all(&[&(greeting.len() as u32).to_le_bytes(), &greeting[..]].concat())?;
    let mut control = Control::<FromHead, ToHead>::new(socket)?;
    let (mut member, _) = Inside::join(&hub, id, Entrant::Observer, node);
    loop {
        tokio::select! {
            said = control.receive() => match said {
                Some(message) => member.say(Up::Client(message)),
                None => break,
            },
            news = member.next() => if let Down::Client(news) = news {
                control.send(news);
            },
        }
    }
    hub.take_exit(id, DeathCause::Stopped);
    Ok(())
}

/// A program of this user's that has a cluster of its own.
pub struct Alone {
    /// Its driver's process id.
    pub pid: u32,
    /// Whether it has the same `state_dir`.
    pub is_in_scope: bool,
    socket: String,
}

impl Alone {
    /// All of them in this network namespace.
    pub fn all(config: &Config) -> Vec<Self> {
        let (prefix, scope) = (prefix(), scope(config));
        let sockets = std::fs::read("/proc/net/unix").unwrap_or_default();
        let parse = |line: &str| {
            let socket = line.split_once(" @")?.1;
            let mut parts = socket.strip_prefix(&prefix)?.split('/');
            let is_in_scope = parts.next()? == scope;
            Some(Self { pid: parts.next()?.parse().ok()?, is_in_scope, socket: socket.into() })
        };
        let mut all = Vec::from_iter(String::from_utf8_lossy(&sockets).lines().filter_map(parse));
        // A visitor's connection has the name too.
        all.sort_by(|one, other| one.socket.cmp(&other.socket));
        all.dedup_by(|one, other| one.socket == other.socket);
        all
    }
}

impl Session {
    /// Joins such a program's cluster as an observer. It must not be called in a tokio runtime.
    pub fn visit(program: &Alone) -> io::Result<(Self, Joined)> {
        let mut socket =
            UnixStream::connect_addr(&SocketAddr::from_abstract_name(&program.socket)?)?;
        check_user(&socket)?;
        socket.set_read_timeout(Some(GREETING_TIMEOUT))?;
        let mut len = [0; 4];
        socket.read_exact(&mut len)?;
        let mut greeting = vec![0; u32::from_le_bytes(len) as usize];
        socket.read_exact(&mut greeting)?;
        let (id, Keys { secret, network, context }) =
            postcard::from_bytes(&greeting).map_err(io::Error::other)?;

        let (runtime, (_, printing)) = (runtime()?, Printer::start(false)?);
        let control = runtime.block_on(async { Control::new(socket) })?;
        let session = Self::start(runtime, printing, async |ended| drop(ended.await))?;
        Ok((session, Joined { id, secret, network, context, control }))
    }
}
