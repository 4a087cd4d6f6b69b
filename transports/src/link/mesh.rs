//! The tokio shell around one process's sessions. It lives on one thread, where tasks can be spawned locally.
//!
//! A pipe is dialled when there is something to send, and again whenever it breaks, until the peer
//! is forgotten. If both ends dial at once, both read both pipes and write to the same one.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use stayput_gpu_objects::ProcessId;
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::task::spawn_local;
use tokio_util::sync::CancellationToken;

use super::session::Session;
use super::{Impairment, Link, Peer, Traffic, connection};
use crate::password::LocalContact;

/// How long a lazy message, or an acknowledgement, waits for a ride.
const LAZY_DELAY: Duration = Duration::from_millis(1);

/// The answers to hundreds at once would overflow the socket, and be sent again ever later.
const HANDSHAKES_AT_ONCE: usize = 16;

/// Whether someone is waiting for a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Send it as soon as this thread is free.
    Now,
    /// Send it with the next urgent message, or within a few milliseconds.
    Lazy,
}

/// What a mesh reports.
#[derive(Debug)]
pub enum MeshEvent<M> {
    /// The next messages from a peer.
    Messages(Arc<Peer>, Vec<M>),
}

/// One process's sessions with its peers, carrying messages of type `M`.
pub struct Mesh<M>(Rc<Shared<M>>);

pub(super) struct Shared<M> {
    pub link: Box<dyn Link>,
    pub me: Arc<Peer>,
    pub events: mpsc::UnboundedSender<MeshEvent<M>>,
    /// How peers on this host can take a shortcut, if they may.
    pub shortcut: Cell<Option<LocalContact>>,
    pub shortcut_traffic: Rc<Cell<Traffic>>,
    /// Signalled when a session may have become flushed.
    pub acked: Notify,
    /// One for each handshake that this end may begin.
    pub handshakes: Semaphore,
    /// By sender, each with its end.
    pub impairments: RefCell<FxHashMap<ProcessId, (Impairment, tokio::time::Instant)>>,
    channels: RefCell<FxHashMap<ProcessId, Rc<Channel>>>,
    lazy: RefCell<Vec<Rc<Channel>>>,
    lazy_added: Notify,
}

/// Everything about one peer.
pub(super) struct Channel {
    pub peer: Arc<Peer>,
    pub session: RefCell<Session>,
    pub forgotten: CancellationToken,
    pub dialling: Cell<bool>,
    /// How many frames the peer has acknowledged.
    pub heard: Cell<u64>,
    /// Ends every pipe and handshake.
    pub reset: Notify,
    /// The writers of the open pipes. Only the last one writes.
    writers: RefCell<Vec<Rc<Writer>>>,
    /// Since when something has waited for a ride.
    lazy_since: Cell<Option<Instant>>,
    /// Whether it is in the list that the timer looks at.
    is_listed: Cell<bool>,
}

pub(super) struct Writer {
    pub wake: Notify,
    /// Whether it is a shortcut, then whether the end with the lower id dialled it. Both ends write
    /// to the highest.
    pub rank: (bool, bool),
}

impl Channel {
    pub fn is_current(&self, writer: &Rc<Writer>) -> bool {
        self.writers.borrow().last().is_some_and(|current| Rc::ptr_eq(current, writer))
    }

    pub fn has_pipe(&self) -> bool {
        !self.writers.borrow().is_empty()
    }

    pub fn add_writer(&self, writer: Rc<Writer>) {
        let mut writers = self.writers.borrow_mut();
        let at = writers.partition_point(|other| other.rank <= writer.rank);
        writers.insert(at, writer);
        if at + 1 == writers.len() {
            self.session.borrow_mut().handle_new_pipe();
        }
    }

    pub fn remove_writer(&self, writer: &Rc<Writer>) {
        if self.is_current(writer) {
            self.session.borrow_mut().handle_new_pipe();
        }
        self.writers.borrow_mut().retain(|other| !Rc::ptr_eq(other, writer));
    }
}

impl<M: Serialize + DeserializeOwned + 'static> Shared<M> {
    pub fn channel(&self, peer: &Arc<Peer>) -> Rc<Channel> {
        let new = || Channel {
            peer: peer.clone(),
            session: RefCell::default(),
            forgotten: CancellationToken::new(),
            dialling: Cell::new(false),
            heard: Cell::new(0),
            reset: Notify::new(),
            writers: RefCell::default(),
            lazy_since: Cell::new(None),
            is_listed: Cell::new(false),
        };
        self.channels.borrow_mut().entry(peer.id).or_insert_with(|| Rc::new(new())).clone()
    }

    /// Has whatever the session has ready written, dialling if need be.
    pub fn transmit(self: &Rc<Self>, channel: &Rc<Channel>) {
        channel.lazy_since.set(None);
        if let Some(writer) = channel.writers.borrow().last() {
            writer.wake.notify_one();
        } else if !channel.session.borrow().is_flushed() && !channel.dialling.replace(true) {
            spawn_local(connection::dial(self.clone(), channel.clone()));
        }
    }

    pub fn transmit_soon(&self, channel: &Rc<Channel>) {
        if channel.lazy_since.get().is_none() {
            channel.lazy_since.set(Some(Instant::now()));
        }
        if !channel.is_listed.replace(true) {
            self.lazy.borrow_mut().push(channel.clone());
            self.lazy_added.notify_one();
        }
    }

    async fn transmit_lazy(self: Rc<Self>) {
        loop {
            self.lazy_added.notified().await;
            tokio::time::sleep(LAZY_DELAY).await;
            for channel in self.lazy.take() {
                channel.is_listed.set(false);
                // In a busy exchange there is always something young waiting, and its ride is near.
                match channel.lazy_since.get() {
                    Some(since) if since.elapsed() >= LAZY_DELAY => self.transmit(&channel),
                    Some(_) => self.transmit_soon(&channel),
                    None => {}
                }
            }
        }
    }
}

impl<M: Serialize + DeserializeOwned + 'static> Mesh<M> {
    /// Starts accepting peers. It runs until its thread's tasks are dropped.
    pub fn start(
        link: Box<dyn Link>,
        me: Arc<Peer>,
    ) -> (Self, mpsc::UnboundedReceiver<MeshEvent<M>>) {
        let (events, receiver) = mpsc::unbounded_channel();
        let shared = Rc::new(Shared {
            link,
            me,
            events,
            shortcut: Cell::new(None),
            shortcut_traffic: Rc::default(),
            acked: Notify::new(),
            handshakes: Semaphore::new(HANDSHAKES_AT_ONCE),
            impairments: RefCell::default(),
            channels: RefCell::default(),
            lazy: RefCell::default(),
            lazy_added: Notify::new(),
        });
        spawn_local(connection::accept(shared.clone()));
        spawn_local(shared.clone().transmit_lazy());
        (Self(shared), receiver)
    }

    /// Lets sessions with peers on this host, which have done the same, move to a Unix socket.
    pub fn allow_shortcuts(&self) -> std::io::Result<()> {
        let (contact, listener) = LocalContact::listen()?;
        self.0.shortcut.set(Some(contact));
        spawn_local(connection::accept_shortcuts(self.0.clone(), listener, contact));
        Ok(())
    }

    /// Queues a message. Messages to one peer arrive in order, whatever their urgency.
    pub fn send(&self, to: &Arc<Peer>, message: &M, urgency: Urgency) {
        let channel = self.0.channel(to);
        let write =
            |frame| postcard::to_extend(message, frame).expect("the link's messages encode");
        channel.session.borrow_mut().handle_message(write);
        match urgency {
            Urgency::Now => self.0.transmit(&channel),
            Urgency::Lazy => self.0.transmit_soon(&channel),
        }
    }

    /// A count that rises whenever a peer acknowledges something, which takes both directions.
    pub fn heard(&self, process: ProcessId) -> u64 {
        self.0.channels.borrow().get(&process).map_or(0, |channel| channel.heard.get())
    }

    /// Replaces the pipes to a silent peer. QUIC doubles its wait after each lost packet, so on its
    /// own it may take as long again as an outage has lasted to notice the end of it.
    pub fn redial(&self, process: ProcessId) {
        if let Some(channel) = self.0.channels.borrow().get(&process) {
            channel.reset.notify_waiters();
        }
    }

    /// Impairs what comes from a peer, in place of any earlier impairment.
    pub fn impair(&self, from: ProcessId, impairment: Impairment, duration: Duration) {
        let until = tokio::time::Instant::now() + duration;
        self.0.impairments.borrow_mut().insert(from, (impairment, until));
    }

    /// Closes the pipes to a dead peer and drops what was queued for it.
    pub fn forget(&self, process: ProcessId) {
        self.0.impairments.borrow_mut().remove(&process);
        if let Some(channel) = self.0.channels.borrow_mut().remove(&process) {
            channel.forgotten.cancel();
            self.0.acked.notify_waiters();
        }
    }

    /// Waits until every peer has all that was sent to it, or is forgotten. Cancel safe.
    pub async fn flushed(&self) {
        let is_flushed = |channel: &Rc<Channel>| channel.session.borrow().is_flushed();
        while !self.0.channels.borrow().values().all(is_flushed) {
            self.0.acked.notified().await;
        }
    }

    /// What the link proper has carried.
    pub fn traffic(&self) -> Traffic {
        self.0.link.traffic()
    }

    /// What shortcuts have carried.
    pub fn shortcut_traffic(&self) -> Traffic {
        self.0.shortcut_traffic.get()
    }
}
