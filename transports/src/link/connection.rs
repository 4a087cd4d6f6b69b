//! The life of one pipe: the greeting, then frames both ways until it breaks.
//!
//! Whatever goes wrong on a pipe, garbage included, costs that pipe and nothing else.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stayput_gpu_objects::ProcessId;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::UnixListener;
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::mesh::{Channel, MeshEvent, Shared, Writer};
use super::session::{HEADER_BYTES, Header};
use super::{Peer, Pipe, shortcut};
use crate::door::Door;
use crate::password::LocalContact;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a handshake keeps others waiting. Its peer may be frozen.
const TURN: Duration = Duration::from_millis(100);
const REDIAL_DELAY: Duration = Duration::from_millis(20);
/// The delay grows to this while nothing is heard, as from a peer that has fenced this process.
const REDIAL_DELAY_LIMIT: Duration = Duration::from_secs(1);
/// The most memory that a frame gets on the word of its header.
const FIRST_READ_BYTES: usize = 128 << 10;

/// The first thing that each end writes.
#[derive(Serialize, Deserialize)]
struct Hello {
    from: Peer,
    /// Addresses are reused, so the dialler says whom it means.
    to: ProcessId,
    shortcut: Option<LocalContact>,
}

#[derive(Clone, Copy)]
struct Role {
    dialled: bool,
    is_shortcut: bool,
}

async fn write_hello<M>(mesh: &Shared<M>, to: ProcessId, pipe: &mut Pipe) -> io::Result<()> {
    let hello = Hello { from: Peer::clone(&mesh.me), to, shortcut: mesh.shortcut.get() };
    let bytes = postcard::to_stdvec(&hello).map_err(io::Error::other)?;
    let len = u16::try_from(bytes.len()).map_err(io::Error::other)?;
    pipe.writer.write_all(&[&len.to_le_bytes(), &bytes[..]].concat()).await
}

async fn read_hello(me: ProcessId, reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Hello> {
    let mut bytes = vec![0; reader.read_u16_le().await?.into()];
    reader.read_exact(&mut bytes).await?;
    let hello: Hello = postcard::from_bytes(&bytes).map_err(io::Error::other)?;
    if hello.to == me {
        Ok(hello)
    } else {
        Err(io::Error::other("the pipe is meant for another process"))
    }
}

pub(super) async fn accept<M: Serialize + DeserializeOwned + 'static>(mesh: Rc<Shared<M>>) {
    while let Some(handshake) = mesh.link.accept().await {
        spawn_local(answer(mesh.clone(), handshake, false));
    }
}

pub(super) async fn accept_shortcuts<M: Serialize + DeserializeOwned + 'static>(
    mesh: Rc<Shared<M>>,
    listener: UnixListener,
    contact: LocalContact,
) {
    let door = Door::new();
    loop {
        let ((mut socket, _), place) = door.next(|| listener.accept()).await;
        let traffic = mesh.shortcut_traffic.clone();
        let handshake = async move {
            place.prove(contact.password.admit(&mut socket)).await?;
            shortcut::pipe(socket, &traffic)
        };
        spawn_local(answer(mesh.clone(), handshake, true));
    }
}

async fn answer<M: Serialize + DeserializeOwned + 'static>(
    mesh: Rc<Shared<M>>,
    handshake: impl Future<Output = io::Result<Pipe>>,
    is_shortcut: bool,
) {
    let greet = async {
        let mut pipe = handshake.await?;
        let hello = read_hello(mesh.me.id, &mut pipe.reader).await?;
        write_hello(&mesh, hello.from.id, &mut pipe).await?;
        io::Result::Ok((pipe, hello.from))
    };
    if let Ok(Ok((pipe, peer))) = timeout(HANDSHAKE_TIMEOUT, greet).await {
        let channel = mesh.channel(&Arc::new(peer));
        let role = Role { dialled: false, is_shortcut };
        channel.forgotten.run_until_cancelled(carry(&mesh, &channel, pipe, role)).await;
    }
}

/// Tries a shortcut, once. A peer on another host has none that can be reached.
fn dial_shortcut<M: Serialize + DeserializeOwned + 'static>(
    mesh: Rc<Shared<M>>,
    channel: Rc<Channel>,
    contact: LocalContact,
) {
    spawn_local(async move {
        let run = async {
            let mut pipe = shortcut::pipe(contact.connect().await?, &mesh.shortcut_traffic)?;
            write_hello(&mesh, channel.peer.id, &mut pipe).await?;
            carry(&mesh, &channel, pipe, Role { dialled: true, is_shortcut: true }).await;
            io::Result::Ok(())
        };
        channel.forgotten.run_until_cancelled(run).await;
    });
}

pub(super) async fn dial<M: Serialize + DeserializeOwned + 'static>(
    mesh: Rc<Shared<M>>,
    channel: Rc<Channel>,
) {
    let connect = || async {
        let turn = mesh.handshakes.acquire().await;
        let mut handshake = mesh.link.connect(channel.peer.address);
        let early = timeout(TURN, &mut handshake).await;
        drop(turn);
        let mut pipe = match early {
            Ok(pipe) => pipe?,
            Err(_) => handshake.await?,
        };
        write_hello(&mesh, channel.peer.id, &mut pipe).await?;
        io::Result::Ok(pipe)
    };
    let keep_dialling = async {
        let mut delay = REDIAL_DELAY;
        while !channel.has_pipe() && !channel.session.borrow().is_flushed() {
            let heard = channel.heard.get();
            let connected = tokio::select! {
                connected = timeout(HANDSHAKE_TIMEOUT, connect()) => connected,
                () = channel.reset.notified() => continue,
            };
            if let Ok(Ok(pipe)) = connected {
                carry(&mesh, &channel, pipe, Role { dialled: true, is_shortcut: false }).await;
            }
            if channel.heard.get() != heard {
                delay = REDIAL_DELAY;
            }
            let _ = timeout(delay, channel.reset.notified()).await;
            delay = (delay * 3 / 2).min(REDIAL_DELAY_LIMIT);
        }
        channel.dialling.set(false);
    };
    channel.forgotten.run_until_cancelled(keep_dialling).await;
}

/// Runs a pipe until it breaks. A dialler sends at once, and checks the answer as it comes.
async fn carry<M: Serialize + DeserializeOwned + 'static>(
    mesh: &Rc<Shared<M>>,
    channel: &Rc<Channel>,
    pipe: Pipe,
    Role { dialled, is_shortcut }: Role,
) {
    let rank = (is_shortcut, dialled == (mesh.me.id < channel.peer.id));
    let writer = Rc::new(Writer { wake: Notify::new(), rank });
    channel.add_writer(writer.clone());
    let read = async {
        let mut reader = BufReader::new(pipe.reader);
        if dialled {
            let hello = read_hello(mesh.me.id, &mut reader).await?;
            if let (false, Some(_), Some(contact)) =
                (is_shortcut, mesh.shortcut.get(), hello.shortcut)
            {
                dial_shortcut(mesh.clone(), channel.clone(), contact);
            }
        }
        read_frames(mesh, channel, reader).await
    };
    let _: io::Result<()> = tokio::select! {
        biased;
        result = write_frames(channel, &writer, pipe.writer) => result,
        result = read => result,
        () = channel.reset.notified(), if !is_shortcut => Ok(()),
    };
    channel.remove_writer(&writer);
    mesh.transmit(channel);
}

async fn write_frames(
    channel: &Channel,
    writer: &Rc<Writer>,
    mut pipe: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let next = || {
        channel.is_current(writer).then(|| channel.session.borrow_mut().poll_transmit()).flatten()
    };
    loop {
        match next() {
            Some(frame) => pipe.write_all(&frame).await?,
            None => writer.wake.notified().await,
        }
    }
}

/// Takes memory as the bytes arrive, not as they are announced.
async fn read_payload(
    pipe: &mut (impl AsyncRead + Unpin),
    len_bytes: usize,
) -> io::Result<Vec<u8>> {
    let mut payload = Vec::new();
    while payload.len() < len_bytes {
        let filled = payload.len();
        let more = (len_bytes - filled).min(filled.max(FIRST_READ_BYTES));
        payload.reserve_exact(more);
        payload.resize(filled + more, 0);
        pipe.read_exact(&mut payload[filled..]).await?;
    }
    Ok(payload)
}

async fn read_frames<M: Serialize + DeserializeOwned + 'static>(
    mesh: &Shared<M>,
    channel: &Rc<Channel>,
    mut pipe: BufReader<impl AsyncRead + Unpin>,
) -> io::Result<()> {
    loop {
        let (mut header, starts_burst) = ([0; HEADER_BYTES], pipe.buffer().is_empty());
        pipe.read_exact(&mut header).await?;
        let impaired = mesh.impairments.borrow().get(&channel.peer.id).copied();
        if let Some((impairment, until)) = impaired {
            impairment.pass(until, starts_burst).await?;
        }
        let header = Header::parse(header)?;
        let payload = read_payload(&mut pipe, header.len_bytes).await?;

        let mut messages = Vec::new();
        let mut rest = &payload[..];
        while !rest.is_empty() {
            let (message, after) = postcard::take_from_bytes(rest).map_err(io::Error::other)?;
            messages.push(message);
            rest = after;
        }
        let ack = header.ack;
        let is_new = channel.session.borrow_mut().handle_frame(header)?;
        channel.heard.set(channel.heard.get().max(ack));
        if is_new {
            let _ = mesh.events.send(MeshEvent::Messages(channel.peer.clone(), messages));
            mesh.transmit_soon(channel);
        }
        mesh.acked.notify_waiters();
    }
}
