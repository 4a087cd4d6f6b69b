//! Everything that a mesh knows of its peers, which any thread may work on under the mesh's lock.
//!
//! A ring is *hot* if it has been used lately. While some thread is on the *poller*, it polls the
//! hot rings, and their writers make no system call.
//!
//! Invariants:
//! 1. Frames join the one inbox in their session's order, whichever pipe and thread bring them.
//! 2. A ring is armed, or its task is due to read it, or it is hot and there is a poller. So no
//!    message lies unnoticed.
//! 3. Only its task reads the ring of an impaired peer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{io, mem};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use stayput_gpu_objects::ProcessId;
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::session::{HEADER_BYTES, Header, Session};
use super::shortcut::Shortcut;
use super::{Impairment, Peer, Traffic, Urgency};

/// How many rings are polled. The others cost their writers a system call for each burst.
const HOT_RINGS: usize = 32;

/// Messages with their senders, the oldest first.
pub type Inbox<M> = VecDeque<(Arc<Peer>, M)>;

/// What the tasks of one peer's pipes wait on.
pub(super) struct Signals {
    pub peer: Arc<Peer>,
    pub forgotten: CancellationToken,
    /// Ends every handshake, and every pipe of the link proper.
    pub reset: Notify,
}

/// Names one pipe for good.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct PipeId {
    pub peer: ProcessId,
    number: u64,
}

/// This end of an open pipe.
struct End {
    id: PipeId,
    /// Whether it is a shortcut, then whether the process with the lower id dialled it. Both ends
    /// write to the highest.
    rank: (bool, bool),
    /// Wakes its task.
    wake: Arc<Notify>,
    shortcut: Option<Box<Shortcut>>,
}

/// Everything about one peer.
struct Channel {
    signals: Arc<Signals>,
    session: Session,
    /// In order of rank.
    ends: Vec<End>,
    is_dialling: bool,
    /// How many frames the peer has acknowledged.
    heard: u64,
    is_urgent: bool,
    /// The tick since which something has waited for a ride.
    lazy_since: Option<u64>,
    /// Whether it is in the list that each tick looks at.
    is_listed: bool,
}

/// What waits for a ride.
#[derive(Default)]
struct Lazy {
    peers: Vec<ProcessId>,
    ticks: u64,
    is_ticking: bool,
    start_ticking: Arc<Notify>,
}

impl Lazy {
    fn add(&mut self, channel: &mut Channel) {
        channel.lazy_since.get_or_insert(self.ticks);
        if !mem::replace(&mut channel.is_listed, true) {
            self.peers.push(channel.signals.peer.id);
            if !mem::replace(&mut self.is_ticking, true) {
                self.start_ticking.notify_one();
            }
        }
    }
}

pub(super) struct Channels<M> {
    all: FxHashMap<ProcessId, Channel>,
    pub inbox: Inbox<M>,
    /// By sender, each with its end.
    impairments: FxHashMap<ProcessId, (Impairment, Instant)>,
    urgent: Vec<ProcessId>,
    lazy: Lazy,
    /// The coldest first.
    hot: VecDeque<PipeId>,
    pub pollers: usize,
    pub shortcut_traffic: Traffic,
    /// How many frames with messages have gone to the link proper, or come from it.
    pub link_frames: u64,
    /// Signalled, once, when a session may have become flushed.
    pub on_ack: Option<Arc<Notify>>,
    dials: mpsc::UnboundedSender<Arc<Signals>>,
    pipes_made: u64,
}

fn end(all: &mut FxHashMap<ProcessId, Channel>, id: PipeId) -> Option<&mut End> {
    all.get_mut(&id.peer)?.ends.iter_mut().find(|end| end.id == id)
}

fn shortcut(all: &mut FxHashMap<ProcessId, Channel>, id: PipeId) -> Option<&mut Shortcut> {
    end(all, id)?.shortcut.as_deref_mut()
}

/// Delivers a frame's messages if they are new, which it says. A bad frame delivers none.
fn deliver<M: DeserializeOwned>(
    (peer, session, heard): (&Arc<Peer>, &mut Session, &mut u64),
    inbox: &mut Inbox<M>,
    header: Header,
    mut payload: &[u8],
) -> io::Result<bool> {
    let before = inbox.len();
    let mut decode = || {
        while !payload.is_empty() {
            let message;
            (message, payload) = postcard::take_from_bytes(payload).map_err(io::Error::other)?;
            inbox.push_back((peer.clone(), message));
        }
        session.handle_frame(header)
    };
    let is_new = decode();
    if !matches!(is_new, Ok(true)) {
        inbox.truncate(before);
    }
    is_new.inspect(|_| *heard = header.ack.max(*heard))
}

/// Sessions and pipes.
impl<M: DeserializeOwned> Channels<M> {
    /// Each peer that is to be dialled goes to `dials`.
    pub fn new(dials: mpsc::UnboundedSender<Arc<Signals>>, start_ticking: Arc<Notify>) -> Self {
        Self {
            all: FxHashMap::default(),
            inbox: Inbox::new(),
            impairments: FxHashMap::default(),
            urgent: Vec::new(),
            lazy: Lazy { start_ticking, ..Lazy::default() },
            hot: VecDeque::new(),
            pollers: 0,
            shortcut_traffic: Traffic::default(),
            link_frames: 0,
            on_ack: None,
            dials,
            pipes_made: 0,
        }
    }

    fn channel<'a>(
        all: &'a mut FxHashMap<ProcessId, Channel>,
        peer: &Arc<Peer>,
    ) -> &'a mut Channel {
        all.entry(peer.id).or_insert_with(|| Channel {
            signals: Arc::new(Signals {
                peer: peer.clone(),
                forgotten: CancellationToken::new(),
                reset: Notify::new(),
            }),
            session: Session::default(),
            ends: Vec::new(),
            is_dialling: false,
            heard: 0,
            is_urgent: false,
            lazy_since: None,
            is_listed: false,
        })
    }

    pub fn signals(&mut self, peer: &Arc<Peer>) -> Arc<Signals> {
        Self::channel(&mut self.all, peer).signals.clone()
    }

    /// Queues the message that `write` appends.
    pub fn queue(
        &mut self,
        to: &Arc<Peer>,
        urgency: Urgency,
        write: impl FnOnce(Vec<u8>) -> Vec<u8>,
    ) {
        let channel = Self::channel(&mut self.all, to);
        channel.session.handle_message(write);
        match urgency {
            Urgency::Now if mem::replace(&mut channel.is_urgent, true) => {}
            Urgency::Now => self.urgent.push(to.id),
            Urgency::Lazy => self.lazy.add(channel),
        }
    }

    pub fn transmit_urgent(&mut self) {
        for position in 0..self.urgent.len() {
            self.transmit(self.urgent[position]);
        }
        self.urgent.clear();
    }

    /// Sends what has waited for a whole tick. False if there is no need for another.
    pub fn tick(&mut self) -> bool {
        let listed = mem::take(&mut self.lazy.peers);
        for &peer in &listed {
            let Some(channel) = self.all.get_mut(&peer) else { continue };
            channel.is_listed = false;
            // In a busy exchange there is always something young waiting, and its ride is near.
            match channel.lazy_since {
                Some(since) if since < self.lazy.ticks => self.transmit(peer),
                Some(_) => self.lazy.add(channel),
                None => {}
            }
        }
        self.lazy.is_ticking = !listed.is_empty();
        self.lazy.is_ticking
    }

    /// A tick's wait begins.
    pub fn start_tick(&mut self) {
        self.lazy.ticks += 1;
    }

    /// Has whatever the session has ready written, dialling if need be.
    fn transmit(&mut self, peer: ProcessId) {
        let Some(channel) = self.all.get_mut(&peer) else { return };
        (channel.is_urgent, channel.lazy_since) = (false, None);
        match channel.ends.last_mut() {
            Some(End { shortcut: Some(shortcut), .. }) => {
                let sent = shortcut.write(|| channel.session.poll_transmit());
                self.shortcut_traffic = self.shortcut_traffic + sent;
            }
            Some(end) => end.wake.notify_one(),
            None if channel.session.is_flushed() || channel.is_dialling => {}
            None => channel.is_dialling = self.dials.send(channel.signals.clone()).is_ok(),
        }
    }

    /// Whether the peer's dialler is still needed. If not, the next message starts another.
    pub fn keep_dialling(&mut self, signals: &Signals) -> bool {
        let channel = self.all.get_mut(&signals.peer.id);
        channel.filter(|_| !signals.forgotten.is_cancelled()).is_some_and(|channel| {
            channel.is_dialling = channel.ends.is_empty() && !channel.session.is_flushed();
            channel.is_dialling
        })
    }

    /// The new pipe's name, and what wakes its task. `None` if the peer has been forgotten.
    pub fn add_pipe(
        &mut self,
        signals: &Signals,
        is_from_lower_id: bool,
        shortcut: Option<Shortcut>,
    ) -> Option<(PipeId, Arc<Notify>)> {
        let peer = signals.peer.id;
        let channel = self.all.get_mut(&peer).filter(|_| !signals.forgotten.is_cancelled())?;
        self.pipes_made += 1;
        let (id, wake) = (PipeId { peer, number: self.pipes_made }, Arc::new(Notify::new()));
        let (rank, shortcut) = ((shortcut.is_some(), is_from_lower_id), shortcut.map(Box::new));
        let at = channel.ends.partition_point(|other| other.rank <= rank);
        channel.ends.insert(at, End { id, rank, wake: wake.clone(), shortcut });
        if at + 1 == channel.ends.len() {
            channel.session.handle_new_pipe();
            self.transmit(peer);
        }
        Some((id, wake))
    }

    pub fn remove_pipe(&mut self, id: PipeId) {
        self.hot.retain(|hot| *hot != id);
        let Some(channel) = self.all.get_mut(&id.peer) else { return };
        if channel.ends.last().is_some_and(|current| current.id == id) {
            channel.session.handle_new_pipe();
        }
        channel.ends.retain(|end| end.id != id);
        self.transmit(id.peer);
    }

    /// The next bytes for a pipe of the link proper.
    pub fn next_frame(&mut self, id: PipeId) -> Option<Bytes> {
        let channel = self.all.get_mut(&id.peer)?;
        channel.ends.last().filter(|current| current.id == id)?;
        let frame = channel.session.poll_transmit()?;
        self.link_frames += u64::from(frame.len() > HEADER_BYTES);
        Some(frame)
    }

    /// Takes a frame from one.
    pub fn take_frame(&mut self, id: PipeId, header: Header, payload: &[u8]) -> io::Result<()> {
        end(&mut self.all, id).ok_or_else(|| io::Error::other("the peer has been forgotten"))?;
        let channel = self.all.get_mut(&id.peer).expect("it has the pipe");
        let from = (&channel.signals.peer, &mut channel.session, &mut channel.heard);
        if deliver(from, &mut self.inbox, header, payload)? {
            self.lazy.add(channel);
            self.link_frames += 1;
        }
        self.note_ack();
        Ok(())
    }

    fn note_ack(&mut self) {
        self.on_ack.take().inspect(|waiters| waiters.notify_waiters());
    }

    pub fn heard(&self, process: ProcessId) -> u64 {
        self.all.get(&process).map_or(0, |channel| channel.heard)
    }

    pub fn is_flushed(&self) -> bool {
        self.all.values().all(|channel| channel.session.is_flushed())
    }

    /// It first writes what is queued.
    pub fn has_delivered(&mut self, process: ProcessId) -> bool {
        self.transmit(process);
        self.all.get(&process).is_none_or(|channel| {
            let shortcut = channel.ends.last().and_then(|end| end.shortcut.as_ref());
            channel.session.is_flushed() || shortcut.is_some_and(|it| it.has_delivered())
        })
    }

    pub fn reset(&self, process: ProcessId) {
        self.all.get(&process).inspect(|channel| channel.signals.reset.notify_waiters());
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.impairments.remove(&process);
        self.hot.retain(|hot| hot.peer != process);
        if let Some(channel) = self.all.remove(&process) {
            channel.signals.forgotten.cancel();
            self.note_ack();
        }
    }

    pub fn impair(&mut self, from: ProcessId, impairment: Impairment, until: Instant) {
        self.impairments.insert(from, (impairment, until));
        while let Some(position) = self.hot.iter().position(|hot| hot.peer == from) {
            self.cool(position);
        }
    }

    /// The peer's impairment and its end, unless that has passed.
    pub fn impairment(&self, from: ProcessId) -> Option<(Impairment, Instant)> {
        self.impairments.get(&from).copied().filter(|(_, until)| Instant::now() < *until)
    }
}

/// Rings.
impl<M: DeserializeOwned> Channels<M> {
    pub fn has_bytes(&mut self, id: PipeId) -> bool {
        shortcut(&mut self.all, id).is_some_and(|shortcut| shortcut.ring.has_bytes())
    }

    /// Whether the inbox or a hot ring has anything.
    pub fn has_mail(&mut self) -> bool {
        !self.inbox.is_empty() || (0..self.hot.len()).any(|at| self.has_bytes(self.hot[at]))
    }

    pub fn read_hot_rings(&mut self) {
        for position in 0..self.hot.len() {
            self.read_ring(self.hot[position]);
        }
    }

    pub fn read_rings_of(&mut self, peer: ProcessId) {
        let channel = self.all.get(&peer).filter(|_| self.impairment(peer).is_none());
        let pipes = Vec::from_iter(channel.iter().flat_map(|it| &it.ends).map(|end| end.id));
        pipes.into_iter().for_each(|id| self.read_ring(id));
    }

    pub fn read_ring(&mut self, id: PipeId) {
        let Some(channel) = self.all.get_mut(&id.peer) else { return };
        let end = channel.ends.iter_mut().find(|end| end.id == id);
        let shortcut = end.and_then(|end| end.shortcut.as_mut());
        let Some(shortcut) = shortcut.filter(|shortcut| shortcut.ring.has_bytes()) else { return };
        let mut has_news = false;
        let received = shortcut.read(|header, payload| {
            let from = (&channel.signals.peer, &mut channel.session, &mut channel.heard);
            deliver(from, &mut self.inbox, header, payload).map(|is_new| has_news |= is_new)
        });
        self.shortcut_traffic = self.shortcut_traffic + received;
        if has_news {
            self.lazy.add(channel);
        }
        self.note_ack();
    }

    /// Ends a turn of a ring's task: uses any room that has been made, and keeps invariant 2. True if
    /// the task is to read again.
    pub fn leave_ring(&mut self, id: PipeId) -> bool {
        if shortcut(&mut self.all, id).is_some_and(|shortcut| shortcut.is_behind()) {
            self.transmit(id.peer);
        }
        let is_impaired = self.impairment(id.peer).is_some();
        if !is_impaired && !self.hot.contains(&id) && end(&mut self.all, id).is_some() {
            if self.hot.len() == HOT_RINGS {
                self.cool(0);
            }
            self.hot.push_back(id);
        }
        let is_polled = self.pollers > 0 && !is_impaired;
        shortcut(&mut self.all, id).is_some_and(|shortcut| !is_polled && shortcut.ring.arm())
    }

    fn cool(&mut self, position: usize) {
        let end = self.hot.remove(position).and_then(|id| end(&mut self.all, id));
        if let Some(End { shortcut: Some(shortcut), wake, .. }) = end
            && shortcut.ring.arm()
        {
            wake.notify_one();
        }
    }

    pub fn add_poller(&mut self) {
        self.pollers += 1;
        for &id in self.hot.iter().take_while(|_| self.pollers == 1) {
            shortcut(&mut self.all, id).inspect(|shortcut| shortcut.ring.disarm());
        }
    }

    /// True if it was the last, and leaves mail behind.
    pub fn remove_poller(&mut self) -> bool {
        self.pollers -= 1;
        let mut has_mail = self.pollers == 0 && !self.inbox.is_empty();
        for &id in self.hot.iter().take_while(|_| self.pollers == 0) {
            has_mail |= shortcut(&mut self.all, id).is_some_and(|shortcut| shortcut.ring.arm());
        }
        has_mail
    }
}
