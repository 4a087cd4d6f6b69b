//! One process's sessions with its peers. Any thread may send and receive; pipes are dialled, and
//! the link proper is driven, by tasks on the thread that started the mesh.
//!
//! A pipe is dialled when there is something to send, and again whenever it breaks, until the peer
//! is forgotten. If both ends dial at once, both read both pipes and write to the same one.

use std::io;
use std::pin::pin;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use stayput_gpu_objects::ProcessId;
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use super::channels::{Channels, Inbox};
use super::{Impairment, Link, Peer, Secret, Traffic, dial};
use crate::password::LocalContact;

/// How long a lazy message, or an acknowledgement, waits for a ride.
const LAZY_DELAY: Duration = Duration::from_millis(1);

/// The answers to hundreds at once would overflow the socket, and be sent again ever later.
const HANDSHAKES_AT_ONCE: usize = 16;

/// Whether someone is waiting for a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Send it at the next [`Mesh::transmit`].
    Now,
    /// Send it with the next urgent message, or within a few milliseconds.
    Lazy,
}

/// What a mesh can carry.
pub trait Mail: Serialize + DeserializeOwned + 'static {}

impl<M: Serialize + DeserializeOwned + 'static> Mail for M {}

/// One process's sessions with its peers, carrying messages of type `M`.
pub struct Mesh<M>(Arc<Shared<M>>);

impl<M> Clone for Mesh<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

pub(super) struct Shared<M> {
    /// The tasks own it, so its socket closes with their thread.
    pub link: Weak<dyn Link>,
    pub me: Arc<Peer>,
    pub channels: Mutex<Channels<M>>,
    pub stirred: Notify,
    /// What finds the shortcuts of peers on this host, if they may be taken.
    pub shortcuts: OnceLock<Secret>,
    /// One for each handshake that this end may begin on the link proper.
    pub handshakes: Semaphore,
    acked: Arc<Notify>,
}

/// While it lives, peers on this host do not wake this process. Its owner sees to it that
/// [`Mesh::receive`] is called instead.
pub struct Poller<'a, M: Mail>(&'a Shared<M>);

impl<M: Mail> Drop for Poller<'_, M> {
    fn drop(&mut self) {
        let has_mail = self.0.channels.lock().remove_poller();
        if has_mail {
            self.0.stirred.notify_one();
        }
    }
}

impl<M: Mail> Mesh<M> {
    /// Starts accepting peers. It must be called where tasks can be spawned locally, and runs until
    /// they are dropped.
    pub fn start(link: Arc<dyn Link>, me: Arc<Peer>) -> Self {
        let ((dials, mut to_dial), start_ticking) =
            (mpsc::unbounded_channel(), Arc::<Notify>::default());
        let shared = Arc::new(Shared {
            link: Arc::downgrade(&link),
            me,
            channels: Mutex::new(Channels::new(dials, start_ticking.clone())),
            stirred: Notify::new(),
            shortcuts: OnceLock::new(),
            handshakes: Semaphore::new(HANDSHAKES_AT_ONCE),
            acked: Arc::default(),
        });
        spawn_local(dial::accept(shared.clone(), link));
        let mesh = shared.clone();
        spawn_local(async move {
            while let Some(signals) = to_dial.recv().await {
                spawn_local(dial::dial(mesh.clone(), signals));
            }
        });
        let mesh = shared.clone();
        spawn_local(async move {
            loop {
                start_ticking.notified().await;
                loop {
                    mesh.channels.lock().start_tick();
                    sleep(LAZY_DELAY).await;
                    if !mesh.channels.lock().tick() {
                        break;
                    }
                }
            }
        });
        Self(shared)
    }

    /// Lets sessions with peers on this host, which have done the same, pass through shared memory.
    /// It must be called where [`start`](Self::start) was.
    pub fn allow_shortcuts(&self, secret: &Secret) -> io::Result<()> {
        let contact = LocalContact::of(secret, self.0.me.id);
        spawn_local(dial::accept_shortcuts(self.0.clone(), contact.bind()?, contact));
        self.0.shortcuts.get_or_init(|| secret.clone());
        Ok(())
    }

    /// Queues a message. Messages to one peer arrive in order, whatever their urgency.
    pub fn send(&self, to: &Arc<Peer>, message: &M, urgency: Urgency) {
        let write =
            |frame| postcard::to_extend(message, frame).expect("the link's messages encode");
        self.0.channels.lock().queue(to, urgency, write);
    }

    /// Sends the urgent messages, and all that is queued with them.
    pub fn transmit(&self) {
        self.0.channels.lock().transmit_urgent();
    }

    /// Appends the messages that have come.
    pub fn receive(&self, inbox: &mut Inbox<M>) {
        let mut channels = self.0.channels.lock();
        channels.read_hot_rings();
        match inbox.is_empty() {
            true => std::mem::swap(inbox, &mut channels.inbox),
            false => inbox.append(&mut channels.inbox),
        }
    }

    /// Makes the next [`receive`](Self::receive) give all that a peer has written to a ring.
    pub fn read_rings_of(&self, process: ProcessId) {
        self.0.channels.lock().read_rings_of(process);
    }

    /// Whether a peer gets all that has been sent to it even if this process ends now: it has
    /// acknowledged that, or it lies in a ring that the peer reads.
    pub fn has_delivered(&self, process: ProcessId) -> bool {
        self.0.channels.lock().has_delivered(process)
    }

    /// Whether [`receive`](Self::receive) may have something to give.
    pub fn has_mail(&self) -> bool {
        self.0.channels.lock().has_mail()
    }

    /// Waits until there may be messages that no [`Poller`] is there to find, or the link proper
    /// has been used. Cancel safe.
    pub async fn stirred(&self) {
        self.0.stirred.notified().await;
    }

    /// See [`Poller`].
    pub fn start_polling(&self) -> Poller<'_, M> {
        self.0.channels.lock().add_poller();
        Poller(&self.0)
    }

    /// How many [`Poller`]s there are.
    pub fn pollers(&self) -> usize {
        self.0.channels.lock().pollers
    }

    /// A count that rises with the messages on the link proper, whose sockets no poller polls.
    pub fn link_frames(&self) -> u64 {
        self.0.channels.lock().link_frames
    }

    /// A count that rises whenever a peer acknowledges something, which takes both directions.
    pub fn heard(&self, process: ProcessId) -> u64 {
        self.0.channels.lock().heard(process)
    }

    /// Replaces the pipes to a silent peer. QUIC doubles its wait after each lost packet, so on its
    /// own it may take as long again as an outage has lasted to notice the end of it.
    pub fn redial(&self, process: ProcessId) {
        self.0.channels.lock().reset(process);
    }

    /// Impairs what comes from a peer, in place of any earlier impairment.
    pub fn impair(&self, from: ProcessId, impairment: Impairment, duration: Duration) {
        self.0.channels.lock().impair(from, impairment, Instant::now() + duration);
    }

    /// Closes the pipes to a dead peer and drops what was queued for it.
    pub fn forget(&self, process: ProcessId) {
        self.0.channels.lock().forget(process);
    }

    /// Waits until every peer has all that was sent to it, or is forgotten. Cancel safe.
    pub async fn flushed(&self) {
        loop {
            let acked = pin!(self.0.acked.notified());
            {
                let mut channels = self.0.channels.lock();
                if channels.is_flushed() {
                    return;
                }
                channels.on_ack = Some(self.0.acked.clone());
            }
            acked.await;
        }
    }

    /// What the link proper has carried.
    pub fn traffic(&self) -> Traffic {
        self.0.link.upgrade().map(|link| link.traffic()).unwrap_or_default()
    }

    /// What shortcuts have carried.
    pub fn shortcut_traffic(&self) -> Traffic {
        self.0.channels.lock().shortcut_traffic
    }
}
