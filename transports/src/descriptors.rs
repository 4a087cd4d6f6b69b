//! Passes arenas' file descriptors between the processes of one host, and maps each once.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use stayput_gpu_objects::fork::withhold;
use stayput_gpu_objects::host::ArenaId;
use stayput_gpu_objects::{BoxError, ProcessId};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;

use crate::Remote;
use crate::door::Door;
use crate::password::{LocalContact, Password};

/// Arenas by id, for as long as something else keeps them.
struct Table<A>(Mutex<FxHashMap<ArenaId, Weak<A>>>);

impl<A> Table<A> {
    fn get(&self, id: ArenaId) -> Option<Arc<A>> {
        self.0.lock().get(&id)?.upgrade()
    }

    fn insert(&self, id: ArenaId, arena: &Arc<A>) {
        let mut table = self.0.lock();
        if table.insert(id, Arc::downgrade(arena)).is_none() {
            table.retain(|_, arena| arena.strong_count() > 0);
        }
    }
}

/// An arena that can be shown to other processes.
pub(crate) trait Shareable: Send + Sync + 'static {
    fn file(&self) -> Result<BorrowedFd<'_>, BoxError>;

    /// Closes when the arena is dropped, if it ever is.
    fn watch(&self) -> Option<watch::Receiver<()>>;

    /// At a consumer: its owner has hung up.
    fn let_go(self: Arc<Self>) {}
}

/// Lets one task at a time ask a producer for an arena.
type Turn = tokio::sync::Mutex<()>;

/// One end of the exchange of arenas of type `A`.
pub(crate) struct Exchange<A> {
    contact: LocalContact,
    offered: Arc<Table<A>>,
    mapped: Table<A>,
    producers: Mutex<FxHashMap<ProcessId, Arc<Turn>>>,
}

impl<A: Shareable> Exchange<A> {
    pub fn start() -> io::Result<Self> {
        let (contact, listener) = LocalContact::listen()?;
        let offered = Arc::new(Table(Mutex::default()));
        tokio::spawn(serve(listener, contact.password, offered.clone()));
        Ok(Self { contact, offered, mapped: Table(Mutex::default()), producers: Mutex::default() })
    }

    pub fn contact(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.contact).expect("a contact encodes")
    }

    /// Lets consumers ask for an arena.
    pub fn offer(&self, id: ArenaId, arena: &Arc<A>) {
        self.offered.insert(id, arena);
    }

    pub async fn probe(&self, producer: &Remote) -> Result<(), BoxError> {
        let reached = connect(producer).await;
        reached.map_err(|cause| {
            format!("the producer is on another host, network namespace or memory domain ({cause})")
        })?;
        self.producers.lock().entry(producer.process).or_default();
        Ok(())
    }

    /// The producer's arena, mapped by `open` unless it is mapped already.
    ///
    /// With `keep`, the mapping lasts until the producer hangs up, which it does when it drops the
    /// arena or dies. Otherwise the mapping goes with its last view.
    pub async fn arena(
        &self,
        producer: &Remote,
        id: ArenaId,
        keep: bool,
        open: impl FnOnce(OwnedFd) -> Result<A, BoxError>,
    ) -> Result<Arc<A>, BoxError> {
        if let Some(arena) = self.mapped.get(id) {
            return Ok(arena);
        }
        // The rest may block; see `Mapper::map`.
        tokio::task::yield_now().await;
        let turn =
            self.producers.lock().get(&producer.process).cloned().ok_or("the producer is gone")?;
        let _turn = turn.lock().await;
        if let Some(arena) = self.mapped.get(id) {
            return Ok(arena);
        }
        let mut socket = connect(producer).await?;
        socket.write_all(&id.to_bytes()).await?;
        let file = socket.async_io(Interest::READABLE, || receive_file(socket.as_fd())).await?;
        let arena = Arc::new(open(file)?);
        self.mapped.insert(id, &arena);
        if keep {
            let kept = arena.clone();
            tokio::spawn(async move {
                let _ = socket.read_u8().await;
                // Unmapping device memory may wait for the device.
                tokio::task::spawn_blocking(|| kept.let_go());
            });
        }
        Ok(arena)
    }

    /// The other processes' arenas that are mapped here.
    pub fn mapped(&self) -> Vec<Arc<A>> {
        self.mapped.0.lock().values().filter_map(Weak::upgrade).collect()
    }

    pub fn forget(&self, process: ProcessId) {
        self.producers.lock().remove(&process);
    }
}

async fn connect(producer: &Remote) -> Result<UnixStream, BoxError> {
    Ok(postcard::from_bytes::<LocalContact>(&producer.contact)?.connect().await?)
}

async fn serve<A: Shareable>(listener: UnixListener, password: Password, offered: Arc<Table<A>>) {
    let door = Door::default();
    loop {
        let ((mut socket, _), place) = door.next(|| listener.accept()).await;
        withhold(&socket);
        let offered = offered.clone();
        tokio::spawn(async move {
            place.prove(password.admit(&mut socket)).await?;
            let mut id = [0; 8];
            socket.read_exact(&mut id).await?;
            let arena = offered.get(ArenaId::from_bytes(id)).ok_or("no such arena")?;
            let file = arena.file()?;
            socket.async_io(Interest::WRITABLE, || send_file(socket.as_fd(), file)).await?;
            let watch = arena.watch();
            drop(arena);
            let dropped = async { watch?.changed().await.err() };
            tokio::select! {
                _ = socket.read_u8() => {}
                Some(_) = dropped => {}
            }
            Ok::<(), BoxError>(())
        });
    }
}

/// Passes a descriptor over a Unix socket, along with one byte.
pub fn send_file(socket: BorrowedFd<'_>, file: BorrowedFd<'_>) -> io::Result<()> {
    let files = [file];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Takes the descriptor that [`send_file`] passed.
pub fn receive_file(socket: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.ok_or_else(|| {
        io::Error::other(
            "no descriptor came: the sender is gone or cannot export it, or `ulimit -n` is too low",
        )
    })
}
