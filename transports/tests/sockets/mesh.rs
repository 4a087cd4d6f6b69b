//! The mesh over real QUIC on loopback.

use std::cell::Cell;
use std::io::{self, Cursor};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::LocalBoxFuture;
use stayput_gpu_objects::ProcessId;
use stayput_transports::Network;
use stayput_transports::link::{
    Link, Mesh, MeshEvent, Peer, Pipe, QuicLink, Secret, Traffic, Urgency,
};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::LocalSet;

type Reader = Box<dyn AsyncRead + Unpin>;

/// A link that passes what each pipe reads after its greeting, and the pipe's number, to `tamper`.
#[derive(Clone)]
struct Tampered {
    link: Rc<QuicLink>,
    pipes: Rc<Cell<u64>>,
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
            let rest = (this.tamper)(pipe.reader, this.pipes.replace(this.pipes.get() + 1));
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
    events: UnboundedReceiver<MeshEvent<String>>,
    pipes_accepted: Rc<Cell<u64>>,
}

impl End {
    pub fn new(secret: &Secret) -> Self {
        Self::tampered(secret, |reader, _| reader)
    }

    fn tampered(secret: &Secret, tamper: fn(Reader, u64) -> Reader) -> Self {
        let link = Tampered { link: Rc::new(bind(secret)), pipes: Rc::default(), tamper };
        let (address, pipes_accepted) = (link.address(), link.pipes.clone());
        let me = Arc::new(Peer { id: ProcessId::random(), name: "end".to_owned(), address });
        let (mesh, events) = Mesh::start(Box::new(link), me.clone());
        Self { me, mesh, events, pipes_accepted }
    }

    fn send(&self, to: &End, message: &str) {
        self.mesh.send(&to.me, &message.to_owned(), Urgency::Now);
    }

    async fn receive(&mut self, count: usize) -> Vec<String> {
        let mut received = Vec::new();
        while received.len() < count {
            let MeshEvent::Messages(_, messages) = self.events.recv().await.unwrap();
            received.extend(messages);
        }
        received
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
        if number % 5 == 0 {
            tokio::task::yield_now().await;
        }
    }
    tokio::join!(a.mesh.flushed(), b.mesh.flushed());
    for end in [a, b] {
        assert_eq!(end.receive(count).await, messages);
        assert!(end.events.is_empty());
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
        assert_eq!(member.pipes_accepted.get(), 1);
    });
}

#[test]
fn a_process_does_not_get_what_was_meant_for_an_earlier_one_at_its_address() {
    run(async {
        let secret = Secret::random();
        let (mut heir, sender) = (End::new(&secret), End::new(&secret));
        let earlier = Arc::new(Peer { id: ProcessId::random(), ..Peer::clone(&heir.me) });
        sender.mesh.send(&earlier, &"stale".to_owned(), Urgency::Now);
        // A second pipe means that the first was turned away.
        while heir.pipes_accepted.get() < 2 {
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
            crossings += a.pipes_accepted.get().min(b.pipes_accepted.get());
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
        assert!(a.pipes_accepted.get() + b.pipes_accepted.get() > 10);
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
        assert_eq!(receiver.pipes_accepted.get(), 5);
    });
}

#[test]
fn a_session_moves_to_a_shortcut_in_mid_flow_and_loses_nothing() {
    run(async {
        let secret = Secret::random();
        let (mut a, mut b) = (End::new(&secret), End::new(&secret));
        a.mesh.allow_shortcuts().unwrap();
        b.mesh.allow_shortcuts().unwrap();
        while [&a, &b].iter().any(|end| end.mesh.shortcut_traffic().received_bytes < 100_000) {
            exchange(&mut a, &mut b, 500).await;
        }
        // Far more than the socket holds, so the writer has to wait for room.
        let (large, before) = ("x".repeat(20 << 20), a.mesh.traffic().sent_bytes);
        a.send(&b, &large);
        assert!(b.receive(1).await == [large]);
        assert!(a.mesh.traffic().sent_bytes - before < 1 << 20);
    });
}

#[test]
fn a_shortcut_needs_both_ends_to_allow_it() {
    run(async {
        let secret = Secret::random();
        let (mut a, mut b) = (End::new(&secret), End::new(&secret));
        a.mesh.allow_shortcuts().unwrap();
        exchange(&mut a, &mut b, 2000).await;
        assert_eq!([a.mesh.shortcut_traffic(), b.mesh.shortcut_traffic()], [Traffic::default(); 2]);
    });
}
