//! Opening pipes: dialling, answering, and the greeting that says who is at each end.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;
use stayput_gpu_objects::fork::withhold;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixListener;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::carry::{Opened, carry};
use super::channels::Signals;
use super::mesh::{Mail, Shared};
use super::shortcut::Shortcut;
use super::{Link, Peer};
use crate::door::Door;
use crate::password::LocalContact;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a handshake keeps others waiting. Its peer may be frozen.
const TURN: Duration = Duration::from_millis(100);
const REDIAL_DELAY: Duration = Duration::from_millis(20);
/// The delay grows to this while nothing is heard, as from a peer that has fenced this process.
const REDIAL_DELAY_LIMIT: Duration = Duration::from_secs(1);

/// The first thing that a dialler writes, and on the link proper the listener too.
#[derive(Serialize, Deserialize)]
struct Hello {
    from: Peer,
    /// Addresses are reused, so the dialler says whom it means.
    to: ProcessId,
}

async fn write_hello(
    me: &Peer,
    to: ProcessId,
    writer: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let bytes = postcard::to_stdvec(&Hello { from: me.clone(), to }).map_err(io::Error::other)?;
    let len = u16::try_from(bytes.len()).map_err(io::Error::other)?;
    writer.write_all(&[&len.to_le_bytes(), &bytes[..]].concat()).await
}

/// Gives the process at the other end.
pub(super) async fn read_hello(
    me: ProcessId,
    reader: &mut (impl AsyncRead + Unpin),
) -> io::Result<Peer> {
    let mut bytes = vec![0; reader.read_u16_le().await?.into()];
    reader.read_exact(&mut bytes).await?;
    let hello: Hello = postcard::from_bytes(&bytes).map_err(io::Error::other)?;
    if hello.to == me {
        Ok(hello.from)
    } else {
        Err(io::Error::other("the pipe is meant for another process"))
    }
}

pub(super) async fn accept<M: Mail>(mesh: Arc<Shared<M>>, link: Arc<dyn Link>) {
    while let Some(handshake) = link.accept().await {
        let me = mesh.me.clone();
        let greet = async move {
            let mut pipe = handshake.await?;
            let peer = read_hello(me.id, &mut pipe.reader).await?;
            write_hello(&me, peer.id, &mut pipe.writer).await?;
            Ok((peer, Opened::Link(pipe)))
        };
        spawn_local(answer(mesh.clone(), greet));
    }
}

pub(super) async fn accept_shortcuts<M: Mail>(
    mesh: Arc<Shared<M>>,
    listener: UnixListener,
    contact: LocalContact,
) {
    let (door, me) = (Door::default(), mesh.me.id);
    loop {
        let ((mut socket, _), place) = door.next(|| listener.accept()).await;
        withhold(&socket);
        let greet = async move {
            place.prove(contact.password.admit(&mut socket)).await?;
            let peer = read_hello(me, &mut socket).await?;
            Ok((peer, Opened::Shortcut(Shortcut::take(socket).await?)))
        };
        spawn_local(answer(mesh.clone(), greet));
    }
}

async fn answer<M: Mail>(
    mesh: Arc<Shared<M>>,
    greet: impl Future<Output = io::Result<(Peer, Opened)>>,
) {
    if let Ok(Ok((peer, pipe))) = timeout(HANDSHAKE_TIMEOUT, greet).await {
        let signals = mesh.channels.lock().signals(&Arc::new(peer));
        signals.forgotten.run_until_cancelled(carry(&mesh, &signals, pipe, false)).await;
    }
}

/// `None` if the peer is on another host, or either end takes no shortcuts.
async fn open_shortcut<M>(mesh: &Shared<M>, peer: &Peer) -> io::Result<Option<Shortcut>> {
    let Some(secret) = mesh.shortcuts.get() else { return Ok(None) };
    let open = async {
        let mut socket = LocalContact::of(secret, peer.id).connect().await?;
        write_hello(&mesh.me, peer.id, &mut socket).await?;
        Shortcut::offer(socket).await
    };
    match open.await {
        // The peer is here, and only its queue of connections is full.
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(error),
        opened => Ok(opened.ok()),
    }
}

async fn open<M>(mesh: &Shared<M>, peer: &Peer, may_cut_short: bool) -> io::Result<Opened> {
    if may_cut_short && let Some(shortcut) = open_shortcut(mesh, peer).await? {
        return Ok(Opened::Shortcut(shortcut));
    }
    let link = mesh.link.upgrade().ok_or_else(|| io::Error::other("the link is closed"))?;
    let turn = mesh.handshakes.acquire().await;
    let mut handshake = link.connect(peer.address);
    let early = timeout(TURN, &mut handshake).await;
    drop(turn);
    let mut pipe = match early {
        Ok(pipe) => pipe?,
        Err(_) => handshake.await?,
    };
    write_hello(&mesh.me, peer.id, &mut pipe.writer).await?;
    Ok(Opened::Link(pipe))
}

/// Keeps a pipe to the peer open for as long as there is something to send.
pub(super) async fn dial<M: Mail>(mesh: Arc<Shared<M>>, signals: Arc<Signals>) {
    let (peer, reset) = (&signals.peer, &signals.reset);
    let heard = || mesh.channels.lock().heard(peer.id);
    let keep_dialling = async {
        let (mut delay, mut may_cut_short) = (REDIAL_DELAY, true);
        while mesh.channels.lock().keep_dialling(&signals) {
            let before = heard();
            let opened = tokio::select! {
                opened = timeout(HANDSHAKE_TIMEOUT, open(&mesh, peer, may_cut_short)) => opened,
                () = reset.notified() => continue,
            };
            let is_shortcut = matches!(opened, Ok(Ok(Opened::Shortcut(_))));
            if let Ok(Ok(pipe)) = opened {
                carry(&mesh, &signals, pipe, true).await;
            }
            // A peer that is out of descriptors cannot take a ring, and can still use the link.
            may_cut_short = !is_shortcut || heard() != before;
            if heard() != before {
                delay = REDIAL_DELAY;
            }
            let _ = timeout(delay, reset.notified()).await;
            delay = (delay * 3 / 2).min(REDIAL_DELAY_LIMIT);
        }
    };
    signals.forgotten.run_until_cancelled(keep_dialling).await;
}
