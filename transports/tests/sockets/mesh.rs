//! The mesh over real QUIC on loopback.

use std::io::{self, Cursor};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use stayput_gpu_objects::ProcessId;
use stayput_transports::Network;
use stayput_transports::link::{
    Impairment, Inbox, Link, Mesh, Peer, Pipe, QuicLink, Secret, Traffic, Urgency,
};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::task::LocalSet;

type Reader = Box<dyn AsyncRead + Unpin>;

/// A link that passes what each pipe reads after its greeting, and the pipe's number, to `tamper`.
#[derive(Clone)]
struct Tampered {
    link: Arc<QuicLink>,
    pipes: Arc<AtomicU64>,
    tamper: fn(Reader, u64) -> Reader,
}

#[async_trait(?Send)]
impl Link for Tampered {
    fn address(&self) -> SocketAddr {
        self.link.address()
    }

    async fn connect(&self, address: SocketAddr) -> io::Result<Pipe> {
        self.link.connect(address).await
    }

    async fn accept(&self) -> Option<LocalBoxFuture<'static, io::Result<Pipe>>> {
        let (handshake, this) = (self.link.accept().await?, self.clone());
        Some(Box::pin(async move {
            let mut pipe = handshake.await?;
            let len = pipe.reader.read_u16_le().await?;
            let mut greeting = len.to_le_bytes().to_vec();
            (&mut pipe.reader).take(len.into()).read_to_end(&mut greeting).await?;
            let rest = (this.tamper)(pipe.reader, this.pipes.fetch_add(1, Ordering::Relaxed));
            Ok(Pipe { reader: Box::new(Cursor::new(greeting).chain(rest)), ..pipe })
        }))
    }

    fn traffic(&self) -> Traffic {
        self.link.traffic()
    }
}

pub fn bind(secret: &Secret) -> QuicLink {
    QuicLink::bind(&Network::LOOPBACK, secret).unwrap()
}

pub struct End {
    pub me: Arc<Peer>,
    pub mesh: Mesh<String>,
    pipes_accepted: Arc<AtomicU64>,
}

impl End {
    pub fn new(secret: &Secret) -> Self {
        Self::tampered(secret, |reader, _| reader)
    }

    fn tampered(secret: &Secret, tamper: fn(Reader, u64) -> Reader) -> Self {
        let link = Tampered { link: Arc::new(bind(secret)), pipes: Arc::default(), tamper };
        let (address, pipes_accepted) = (link.address(), link.pipes.clone());
        let me = Arc::new(Peer { id: ProcessId::random(), name: "end".to_owned(), address });
        Self { mesh: Mesh::start(Arc::new(link), me.clone()), me, pipes_accepted }
    }

    pub fn with_shortcuts(secret: &Secret) -> Self {
        let end = Self::new(secret);
        end.mesh.allow_shortcuts(secret).unwrap();
        end
    }

    fn pipes_accepted(&self) -> u64 {
        self.pipes_accepted.load(Ordering::Relaxed)
    }

    fn send(&self, to: &End, message: &str) {
        self.mesh.send(&to.me, &message.to_owned(), Urgency::Now);
        self.mesh.transmit();
    }

    /// At least `count` messages.
    async fn receive(&mut self, count: usize) -> Vec<String> {
        let mut inbox = Inbox::new();
        self.mesh.receive(&mut inbox);
        while inbox.len() < count {
            self.mesh.stirred().await;
            self.mesh.receive(&mut inbox);
        }
        inbox.into_iter().map(|(_, message)| message).collect()
    }
}

pub fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let bounded = async { tokio::time::timeout(Duration::from_secs(60), test).await };
    runtime.block_on(LocalSet::new().run_until(bounded)).expect("it hangs");
}

/// Both ends send numbered messages at once, and each must get all of the other's, in order.
pub async fn exchange(a: &mut End, b: &mut End, count: usize) {
    let messages: Vec<_> = (0..count).map(|number| format!("{number:0>40}")).collect();
    for (number, message) in messages.iter().enumerate() {
        let urgency = if number % 3 == 1 { Urgency::Lazy } else { Urgency::Now };
        a.mesh.send(&b.me, message, urgency);
        b.mesh.send(&a.me, message, urgency);
        a.mesh.transmit();
        b.mesh.transmit();
        if number % 5 == 0 {
            tokio::task::yield_now().await;
        }
    }
    tokio::join!(a.mesh.flushed(), b.mesh.flushed());
    for end in [a, b] {
        assert_eq!(end.receive(count).await, messages);
        assert!(!end.mesh.has_mail() || end.receive(0).await.is_empty());
    }
}

#[test]
fn a_wrong_secret_is_refused_and_members_still_get_through() {
    run(async {
        let secret = Secret::random();
        let (mut member, other) = (End::new(&secret), End::new(&secret));
        let stranger = bind(&Secret::random());
        let error = stranger.connect(member.me.address).await.err().unwrap();
        assert!(error.to_string().contains("certificate"), "{error}");

        let link = bind(&secret);
        let knock = async { stranger.accept().await.unwrap().await };
        let (dialled, accepted) = tokio::join!(link.connect(stranger.address()), knock);
        assert!(dialled.is_err() && accepted.is_err());

        other.send(&member, "hello");
        assert_eq!(member.receive(1).await, ["hello"]);
        assert_eq!(member.pipes_accepted(), 1);
    });
}

#[test]
fn a_process_does_not_get_what_was_meant_for_an_earlier_one_at_its_address() {
    run(async {
        let secret = Secret::random();
        let (mut heir, sender) = (End::new(&secret), End::new(&secret));
        let earlier = Arc::new(Peer { id: ProcessId::random(), ..Peer::clone(&heir.me) });
        sender.mesh.send(&earlier, &"stale".to_owned(), Urgency::Now);
        sender.mesh.transmit();
        // A second pipe means that the first was turned away.
        while heir.pipes_accepted() < 2 {
            tokio::task::yield_now().await;
        }
        sender.mesh.forget(earlier.id);
        sender.send(&heir, "fresh");
        sender.mesh.flushed().await;
        assert_eq!(heir.receive(1).await, ["fresh"]);
    });
}

#[test]
fn both_ends_dial_at_once() {
    run(async {
        let secret = Secret::random();
        let mut crossings = 0;
        for _ in 0..10 {
            let (mut a, mut b) = (End::new(&secret), End::new(&secret));
            exchange(&mut a, &mut b, 200).await;
            exchange(&mut a, &mut b, 200).await;
            crossings += a.pipes_accepted().min(b.pipes_accepted());
        }
        assert!(crossings > 0);
    });
}

#[test]
fn pipes_that_are_cut_lose_and_repeat_nothing() {
    run(async {
        let secret = Secret::random();
        let cut = |reader: Reader, pipe| -> Reader { Box::new(reader.take(pipe * pipe * 97)) };
        let mut a = End::tampered(&secret, cut);
        let mut b = End::tampered(&secret, cut);
        for _ in 0..30 {
            exchange(&mut a, &mut b, 100).await;
        }
        assert!(a.pipes_accepted() + b.pipes_accepted() > 10);
    });
}

pub fn frame(len_bytes: u32, sequence: u64, ack: u64, payload: &[u8]) -> Vec<u8> {
    [&len_bytes.to_le_bytes()[..], &sequence.to_le_bytes(), &ack.to_le_bytes(), payload].concat()
}

#[test]
fn a_garbage_frame_costs_one_pipe() {
    fn with_garbage(reader: Reader, pipe: u64) -> Reader {
        let garbage = match pipe {
            0 => frame(u32::MAX, 0, 0, &[]),
            1 => frame(2, 5, 0, b"\x01a"),
            2 => frame(2, 0, 5, b"\x01a"),
            3 => frame(4, 0, 0, b"\x01a\x09b"),
            _ => Vec::new(),
        };
        Box::new(Cursor::new(garbage).chain(reader))
    }

    run(async {
        let secret = Secret::random();
        let mut receiver = End::tampered(&secret, with_garbage);
        let sender = End::new(&secret);
        sender.send(&receiver, "hello");
        sender.mesh.flushed().await;
        assert_eq!(receiver.receive(1).await, ["hello"]);
        assert_eq!(receiver.pipes_accepted(), 5);
    });
}

#[test]
fn processes_of_one_host_need_no_packet() {
    run(async {
        let secret = Secret::random();
        let (mut a, mut b) = (End::with_shortcuts(&secret), End::with_shortcuts(&secret));
        exchange(&mut a, &mut b, 5000).await;
        // Far more than a ring holds, so both writers have to wait for room.
        let large = "x".repeat(20 << 20);
        a.send(&b, &large);
        b.send(&a, &large);
        assert!(b.receive(1).await == [&*large] && a.receive(1).await == [large]);
        assert_eq!([a.mesh.traffic(), b.mesh.traffic()], [Traffic::default(); 2]);
    });
}

#[test]
fn shortcuts_that_break_lose_and_repeat_nothing() {
    run(async {
        let secret = Secret::random();
        let (mut a, mut b) = (End::with_shortcuts(&secret), End::with_shortcuts(&secret));
        for round in 0..10 {
            let (end, other) = if round % 2 == 0 { (&a, &b) } else { (&b, &a) };
            end.mesh.impair(other.me.id, Impairment::Loss(1.0), Duration::from_millis(30));
            exchange(&mut a, &mut b, 300).await;
        }
        assert!(a.mesh.shortcut_traffic().received_bytes > 0);
    });
}

#[test]
fn what_comes_while_a_poller_does_not_look_is_announced_when_it_leaves() {
    run(async {
        let secret = Secret::random();
        let (mut a, mut b) = (End::with_shortcuts(&secret), End::with_shortcuts(&secret));
        exchange(&mut a, &mut b, 10).await;
        let mesh = b.mesh.clone();
        let poller = mesh.start_polling();
        while mesh.stirred().now_or_never().is_some() {}
        a.send(&b, "unseen");
        assert!(mesh.has_mail() && mesh.stirred().now_or_never().is_none());
        drop(poller);
        assert!(mesh.stirred().now_or_never().is_some());
        assert_eq!(b.receive(1).await, ["unseen"]);
    });
}

#[test]
fn more_peers_than_are_polled_all_get_through_to_a_poller() {
    run(async {
        let secret = Secret::random();
        let hub = End::with_shortcuts(&secret);
        let peers: Vec<_> = (0..40).map(|_| End::with_shortcuts(&secret)).collect();
        let _poller = hub.mesh.start_polling();
        for round in 0..20 {
            peers.iter().for_each(|peer| peer.send(&hub, &round.to_string()));
            let mut inbox = Inbox::new();
            while inbox.len() < peers.len() {
                tokio::task::yield_now().await;
                hub.mesh.receive(&mut inbox);
            }
            assert!(inbox.iter().all(|(_, message)| *message == round.to_string()));
        }
    });
}

#[test]
fn a_shortcut_needs_both_ends_to_allow_it() {
    run(async {
        let secret = Secret::random();
        let (mut a, mut b) = (End::with_shortcuts(&secret), End::new(&secret));
        exchange(&mut a, &mut b, 2000).await;
        assert_eq!([a.mesh.shortcut_traffic(), b.mesh.shortcut_traffic()], [Traffic::default(); 2]);
    });
}
