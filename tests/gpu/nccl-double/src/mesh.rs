//! The sockets between the ranks of one communicator (rules 1 and 7).
//!
//! A thread for each peer files its messages by lane, so a write never waits for the program.

use std::collections::{HashMap, VecDeque};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::error::{Code, INTERNAL_ERROR, Result, system};
use crate::network;

const ABORTED: Code = INTERNAL_ERROR;
const RETRY: Duration = Duration::from_millis(1);

/// Messages from one peer keep their order within a lane.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Lane {
    /// The UUID of the sender's device.
    Device,
    WillSend,
    WillReceive,
    WillCollect,
    Data,
    /// Says that one message of data has been received.
    Receipt,
    /// How many collectives the sender has in a group.
    Grouping,
    Collective,
}

#[derive(Default)]
pub struct Inbox {
    messages: HashMap<(usize, u8), VecDeque<Vec<u8>>>,
    sockets: HashMap<usize, Arc<TcpStream>>,
    /// It stays open, as that of NCCL's proxy does.
    listener: Option<TcpListener>,
    aborted: bool,
}

impl Inbox {
    pub fn take(&mut self, peer: usize, lane: Lane) -> Option<Vec<u8>> {
        self.messages.get_mut(&(peer, lane as u8))?.pop_front()
    }

    pub fn has(&self, peer: usize, lane: Lane) -> bool {
        self.messages.get(&(peer, lane as u8)).is_some_and(|queue| !queue.is_empty())
    }
}

pub struct Mesh {
    pub rank: usize,
    pub size: usize,
    inbox: Mutex<Inbox>,
    changed: Condvar,
}

impl Mesh {
    pub fn new(rank: usize, size: usize) -> Arc<Self> {
        Arc::new(Self { rank, size, inbox: Mutex::default(), changed: Condvar::new() })
    }

    /// Learns from the root where all listen. Then it dials the ranks below this one, and is dialled
    /// by those above.
    pub fn connect(self: &Arc<Self>, root: SocketAddr) -> Result {
        let listener = network::listen()?;
        listener.set_nonblocking(true).map_err(system)?;
        let own = listener.local_addr().map_err(system)?;
        let (mut answer, mut table) =
            (self.retry(|| network::check_in(root, (self.rank, self.size), own))?, Vec::new());
        self.retry(|| answer.read_to_end(&mut table))?;
        let table = String::from_utf8_lossy(&table);
        for (peer, address) in table.split(' ').enumerate().take(self.rank) {
            self.retry(|| {
                let mut socket = TcpStream::connect(address)?;
                socket.write_all(&self.rank.to_ne_bytes())?;
                self.adopt(peer, socket)
            })?;
        }
        for _ in self.rank + 1..self.size {
            self.retry(|| {
                let (mut socket, _) = listener.accept()?;
                self.adopt(read_number(&mut socket)?, socket)
            })?;
        }
        self.inbox.lock().listener = Some(listener);
        Ok(())
    }

    fn retry<T>(&self, mut attempt: impl FnMut() -> io::Result<T>) -> Result<T> {
        loop {
            match attempt() {
                Ok(found) => return Ok(found),
                Err(_) if self.is_aborted() => return Err(ABORTED),
                Err(_) => thread::sleep(RETRY),
            }
        }
    }

    fn adopt(self: &Arc<Self>, peer: usize, socket: TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let (mesh, socket) = (self.clone(), Arc::new(socket));
        let mut inbox = self.inbox.lock();
        if inbox.aborted {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        inbox.sockets.insert(peer, socket.clone());
        let thread = thread::Builder::new().name("nccl-double-peer".into());
        thread.spawn(move || mesh.listen(peer, &socket)).map(drop)
    }

    fn listen(&self, peer: usize, socket: &TcpStream) -> io::Result<()> {
        let mut reader = BufReader::new(socket);
        loop {
            let lane = read_number(&mut reader)? as u8;
            let mut message = vec![0; read_number(&mut reader)?];
            reader.read_exact(&mut message)?;
            self.deliver(peer, lane, message);
        }
    }

    fn deliver(&self, peer: usize, lane: u8, message: Vec<u8>) {
        self.inbox.lock().messages.entry((peer, lane)).or_default().push_back(message);
        self.changed.notify_all();
    }

    /// Sends to any rank, this one included. A message to a dead one is lost.
    pub fn post(&self, peer: usize, lane: Lane, message: &[u8]) {
        if peer == self.rank {
            return self.deliver(peer, lane as u8, message.to_vec());
        }
        let Some(socket) = self.inbox.lock().sockets.get(&peer).cloned() else { return };
        let header = [lane as usize, message.len()];
        let mut writer = BufWriter::new(&*socket);
        let _ = writer.write_all(bytemuck::bytes_of(&header)).and(writer.write_all(message));
    }

    /// Waits until `find` gives something, or the communicator is aborted.
    pub fn wait<T>(&self, mut find: impl FnMut(&mut Inbox) -> Option<T>) -> Result<T> {
        let mut inbox = self.inbox.lock();
        while !inbox.aborted {
            if let Some(found) = find(&mut inbox) {
                return Ok(found);
            }
            self.changed.wait(&mut inbox);
        }
        Err(ABORTED)
    }

    pub fn receive(&self, peer: usize, lane: Lane) -> Result<Vec<u8>> {
        self.wait(|inbox| inbox.take(peer, lane))
    }

    /// Waits until the communicator is aborted.
    pub fn hang<T>(&self) -> Result<T> {
        self.wait(|_| None)
    }

    pub fn abort(&self) {
        let mut inbox = self.inbox.lock();
        inbox.aborted = true;
        inbox.listener = None;
        for (_, socket) in inbox.sockets.drain() {
            let _ = socket.shutdown(Shutdown::Both);
        }
        self.changed.notify_all();
    }

    pub fn is_aborted(&self) -> bool {
        self.inbox.lock().aborted
    }
}

fn read_number(reader: &mut impl Read) -> io::Result<usize> {
    let mut bytes = [0; size_of::<usize>()];
    reader.read_exact(&mut bytes).map(|()| usize::from_ne_bytes(bytes))
}
