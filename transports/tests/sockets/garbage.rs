//! Whatever arrives at a listener costs that connection and nothing else.

use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use futures::future::select_all;
use stayput_gpu_objects::ProcessId;
use stayput_transports::link::{Link, Peer, Pipe, QuicLink, SERVER_NAME, Secret};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket, UnixStream};

use crate::mesh::{End, bind, exchange, frame, run};
use crate::pair::{Pair, noise, secret};

/// More than a listener has places for.
const CROWD: usize = 140;

/// Runs a test again in a process of its own, and returns its standard error. `None` in that one.
pub fn stderr_of(test: &str) -> Option<String> {
    const MARK: &str = "SOCKETS_TEST_IS_ALONE";
    if std::env::var_os(MARK).is_some() {
        return None;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args([test, "--exact"]).env(MARK, "1").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}");
    Some(String::from_utf8(output.stderr).unwrap())
}

/// Waits for the other end to close, which must not take as long as it has patience for silence.
pub async fn until_closed(mut reader: impl AsyncRead + Unpin) -> Vec<u8> {
    let mut answer = Vec::new();
    let closed = tokio::time::timeout(Duration::from_secs(25), reader.read_to_end(&mut answer));
    let _ = closed.await.expect("the connection stays open");
    answer
}

/// Sends bytes and no more, and returns what came back before the other end closed.
async fn offer(mut socket: impl AsyncRead + AsyncWrite + Unpin, bytes: &[u8]) -> Vec<u8> {
    let _ = socket.write_all(bytes).await;
    let _ = socket.shutdown().await;
    until_closed(socket).await
}

fn junk() -> impl Iterator<Item = Vec<u8>> {
    let sizes = [0, 1, 7, 15, 16, 17, 40, 1200, 70_000];
    sizes.into_iter().flat_map(|len| [noise(len, len as u64), vec![0; len], vec![0xff; len]])
}

/// Opens silent connections until the listener closes one, and returns the rest.
async fn crowd<S: AsyncRead + Unpin, F: Future<Output = S>>(connect: impl Fn() -> F) -> Vec<S> {
    let mut sockets = Vec::new();
    for _ in 0..CROWD {
        sockets.push(connect().await);
        tokio::task::yield_now().await;
    }
    select_all(sockets.iter_mut().map(|socket| Box::pin(until_closed(socket)))).await;
    sockets
}

/// A Unix listener's name, then the two halves of its password.
type Contact = (u128, u128, u128);

async fn knock(contact: Contact) -> UnixStream {
    UnixStream::connect(format!("\0stayput-0-{:032x}", contact.0)).await.unwrap()
}

async fn enter(contact: Contact) -> UnixStream {
    let mut socket = knock(contact).await;
    socket.write_u128(contact.1).await.unwrap();
    assert_eq!(socket.read_u128().await.unwrap(), contact.2);
    socket
}

/// The greeting of a new process.
fn hello(to: &End) -> Vec<u8> {
    let from = Peer { id: ProcessId::random(), ..Peer::clone(&to.me) };
    let bytes = postcard::to_stdvec(&(from, to.me.id)).unwrap();
    [&(bytes.len() as u16).to_le_bytes(), &bytes[..]].concat()
}

/// That of an end's shortcut, which follows from the secret.
fn shortcut_to(end: &End) -> Contact {
    let number = |part| {
        let token = secret().token(&format!("the {part} of the shortcut to {}", end.me.id));
        u128::from_str_radix(&token, 16).unwrap()
    };
    (number("name"), number("challenge"), number("answer"))
}

/// A pipe that has been greeted back.
async fn greet(link: &QuicLink, to: &End, then: &[u8]) -> Pipe {
    let mut pipe = link.connect(to.me.address).await.unwrap();
    pipe.writer.write_all(&[&hello(to), then].concat()).await.unwrap();
    let mut answer = vec![0; pipe.reader.read_u16_le().await.unwrap().into()];
    pipe.reader.read_exact(&mut answer).await.unwrap();
    pipe
}

/// Junk for a greeting and for a frame, and frames that are too large or cut short.
fn bad_pipes(to: &End) -> Vec<Vec<u8>> {
    let frames =
        [frame(u32::MAX, 0, 0, b"x"), frame(256 << 20, 0, 0, b"x"), frame(9, 0, 0, b"\x08a")];
    let greeted = junk().chain(frames).map(|bytes| [hello(to), bytes].concat());
    junk().chain([hello(to)[..10].to_vec()]).chain(greeted).collect()
}

#[test]
fn the_link_outlasts_a_members_garbage() {
    run(async {
        let (mut end, mut old, link) = (End::new(&secret()), End::new(&secret()), bind(&secret()));
        exchange(&mut end, &mut old, 10).await;
        for bytes in bad_pipes(&end) {
            let pipe = link.connect(end.me.address).await.unwrap();
            offer(tokio::io::join(pipe.reader, pipe.writer), &bytes).await;
        }
        exchange(&mut end, &mut old, 10).await;
        exchange(&mut end, &mut End::new(&secret()), 10).await;
    });
}

#[test]
fn a_frame_that_is_only_announced_takes_no_memory() {
    fn mapped_kib() -> u64 {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        status.split_once("VmSize:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    if stderr_of("garbage::a_frame_that_is_only_announced_takes_no_memory").is_some() {
        return;
    }
    run(async {
        let (mut end, link, before) = (End::new(&secret()), bind(&secret()), mapped_kib());
        let mut pipes = Vec::new();
        for _ in 0..8 {
            pipes.push(greet(&link, &end, &frame(256 << 20, 0, 0, b"x")).await);
        }
        exchange(&mut end, &mut End::new(&secret()), 10).await;
        assert!(mapped_kib() < before + (256 << 10));
    });
}

#[test]
fn the_link_outlasts_random_datagrams() {
    run(async {
        let (mut end, mut old) = (End::new(&secret()), End::new(&secret()));
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        for round in 0..20 {
            for (seed, len) in (round * 8..).zip([0, 1, 20, 50, 1199, 1200, 1472, 9000]) {
                // The second starts as the first packet of a QUIC handshake does.
                for start in [&[][..], &[0xc0, 0, 0, 0, 1, 8]] {
                    let datagram = [start, &noise(len, seed)].concat();
                    socket.send_to(&datagram, end.me.address).await.unwrap();
                }
            }
            exchange(&mut end, &mut old, 10).await;
        }
        exchange(&mut end, &mut End::new(&secret()), 10).await;
    });
}

#[test]
fn strangers_on_the_link_are_logged_once_in_a_while() {
    if let Some(log) = stderr_of("garbage::strangers_on_the_link_are_logged_once_in_a_while") {
        let start = "stayput: warning: refused a link from 127.0.0.1:";
        return assert!(log.starts_with(start) && log.lines().count() < 5, "{log}");
    }
    run(async {
        let (mut end, stranger) = (End::new(&secret()), bind(&Secret::random()));
        for _ in 0..10 {
            assert!(stranger.connect(end.me.address).await.is_err());
        }
        exchange(&mut end, &mut End::new(&secret()), 10).await;
    });
}

#[test]
fn the_shortcut_outlasts_garbage_and_a_silent_crowd() {
    run(async {
        let mut end = End::with_shortcuts(&secret());
        let contact = shortcut_to(&end);
        for bytes in junk() {
            assert_eq!(offer(knock(contact).await, &bytes).await, [0u8; 0]);
        }
        for bytes in bad_pipes(&end) {
            offer(enter(contact).await, &bytes).await;
        }
        let _crowd = crowd(|| knock(contact)).await;
        let mut member = End::with_shortcuts(&secret());
        exchange(&mut member, &mut end, 10).await;
        assert!(member.mesh.shortcut_traffic().received_bytes > 0);
    });
}

#[test]
fn the_exchange_of_descriptors_outlasts_garbage_and_a_silent_crowd() {
    run(async {
        let pair = Pair::new();
        let contact = postcard::from_bytes(&pair.contact("shm").await).unwrap();
        for bytes in junk() {
            assert_eq!(offer(knock(contact).await, &bytes).await, [0u8; 0]);
            assert_eq!(offer(enter(contact).await, &bytes).await, [0u8; 0]);
        }
        let _crowd = crowd(|| knock(contact)).await;
        pair.carry(&pair.paths("shm").await, &[noise(1000, 1)]).await.unwrap();
    });
}

#[test]
fn the_stream_listener_outlasts_garbage_and_a_silent_crowd() {
    run(async {
        let pair = Pair::new();
        let (paths, contents) = (pair.paths("stream").await, [noise(1000, 1)]);
        let address: SocketAddr = postcard::from_bytes(&pair.contact("stream").await).unwrap();
        let knock = || async { TcpStream::connect(address).await.unwrap() };
        let member = Arc::new(secret().tls(b"stayput-stream/3").unwrap().1);
        let member = tokio_rustls::TlsConnector::from(member);
        for bytes in junk() {
            offer(knock().await, &bytes).await;
            // The start of a TLS handshake's record, and of the largest message.
            offer(knock().await, &[&[22, 3, 1, 64, 0, 1, 255, 255, 255], &bytes[..]].concat())
                .await;
            let entered = member.connect(SERVER_NAME.try_into().unwrap(), knock().await).await;
            offer(entered.unwrap(), &bytes).await;
        }
        let _crowd = crowd(knock).await;
        pair.carry(&paths, &contents).await.unwrap();
        let pair = Pair { consumer: Pair::new().consumer, ..pair };
        pair.carry(&pair.paths("stream").await, &contents).await.unwrap();
    });
}
