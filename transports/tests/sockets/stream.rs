//! What a stream shows to the network, and whom it lets in. 127.0.0.2 stands for another host.

use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::sockopt::set_socket_linger;
use stayput_gpu_objects::{BoxError, DType, Device, Envelope, Manifest, Tensor};
use stayput_transports::link::Secret;
use stayput_transports::{Network, Path, TransportSet};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

use crate::garbage::{stderr_of, until_closed};
use crate::pair::{End, Pair, noise, object, secret};

const HERE: [u8; 4] = [127, 0, 0, 1];
const AWAY: [u8; 4] = [127, 0, 0, 2];

fn end(host: [u8; 4], encrypt: bool) -> End {
    let host = IpAddr::from(host);
    End::new(Network { host, advertised: host, encrypt, ..Network::LOOPBACK }, secret())
}

fn contact_of(first: SocketAddr, others: &[SocketAddr]) -> Vec<u8> {
    postcard::to_stdvec(&(first, others)).unwrap()
}

type Recording = Arc<Mutex<Vec<u8>>>;

/// Stands between a pair, and records what passes.
struct Relay {
    producer: SocketAddr,
    from_consumer: Recording,
    from_producer: Recording,
    paths: (Path, Path),
}

async fn forward(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    recording: Recording,
    flipped: Option<usize>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while let len @ 1.. = from.read(&mut buffer).await? {
        let (bytes, before) = (&mut buffer[..len], recording.lock().len());
        if let Some(byte) = flipped.and_then(|at| bytes.get_mut(at.checked_sub(before)?)) {
            *byte ^= 1;
        }
        recording.lock().extend(&*bytes);
        to.write_all(bytes).await?;
    }
    Ok(())
}

impl Relay {
    /// It changes the producer's byte at the position `flipped`.
    async fn between(pair: &Pair, flipped: Option<usize>) -> Self {
        let producer: SocketAddr = postcard::from_bytes(&pair.contact("stream").await).unwrap();
        let listener = TcpListener::bind((producer.ip(), 0)).await.unwrap();
        let contact = contact_of(listener.local_addr().unwrap(), &[]);
        let (from_consumer, from_producer) = (Recording::default(), Recording::default());
        let (up, down) = (from_consumer.clone(), from_producer.clone());
        tokio::spawn(async move {
            let consumer = listener.accept().await.unwrap().0.into_split();
            let producer = TcpStream::connect(producer).await.unwrap().into_split();
            tokio::spawn(forward(consumer.0, producer.1, up, None));
            tokio::spawn(forward(producer.0, consumer.1, down, flipped));
        });
        let paths = pair.paths_by("stream", contact).await.unwrap();
        Self { producer, from_consumer, from_producer, paths }
    }
}

#[tokio::test]
async fn exact_bytes_go_both_ways_with_and_without_encryption() {
    let sizes = [1, 16_383, 16_384, 16_385, 65_536, 3, (2 << 20) + 1, 700];
    let contents = sizes.map(|len_bytes| noise(len_bytes, len_bytes as u64));
    for encrypt in [true, false] {
        let mut pair =
            Pair { producer: end(AWAY, encrypt), consumer: end([127, 0, 0, 3], encrypt) };
        for _ in 0..2 {
            let paths = pair.paths("stream").await;
            // More at once than there are connections, so those are both made and used again.
            let all = (0..2 * sizes.len()).map(|first| pair.carry(&paths, &contents[first / 2..]));
            futures::future::try_join_all(all).await.unwrap();
            pair = Pair { producer: pair.consumer, consumer: pair.producer };
        }
    }
}

/// Gives the contact of a relay that ends each connection after the next of `budgets` bytes from
/// the producer, by a reset or in good order, and counts those connections.
async fn breaking_relay(
    pair: &Pair,
    budgets: impl Iterator<Item = u64> + Send + 'static,
) -> (Vec<u8>, Arc<AtomicUsize>) {
    let producer: SocketAddr = postcard::from_bytes(&pair.contact("stream").await).unwrap();
    let listener = TcpListener::bind((producer.ip(), 0)).await.unwrap();
    let contact = contact_of(listener.local_addr().unwrap(), &[]);
    let broken = Arc::new(AtomicUsize::new(0));
    let count = broken.clone();
    tokio::spawn(async move {
        for budget in budgets {
            let mut near = listener.accept().await.unwrap().0;
            let mut far = TcpStream::connect(producer).await.unwrap();
            let linger = (budget % 2 == 0).then_some(Duration::ZERO);
            [&near, &far].into_iter().for_each(|it| set_socket_linger(it, linger).unwrap());
            let count = count.clone();
            tokio::spawn(async move {
                let ((mut asked, mut to_consumer), (given, mut to_producer)) =
                    (near.split(), far.split());
                let mut given = given.take(budget);
                tokio::select! {
                    _ = tokio::io::copy(&mut asked, &mut to_producer) => {}
                    _ = tokio::io::copy(&mut given, &mut to_consumer) => {}
                }
                count.fetch_add(1, Ordering::Relaxed);
            });
        }
    });
    (contact, broken)
}

#[tokio::test]
async fn a_transfer_goes_on_where_its_connection_broke() {
    let contents = [70_000, 1, (4 << 20) + 5, 300, 1 << 20].map(|len| noise(len, len as u64));
    for encrypt in [true, false] {
        let pair = Pair { producer: end(AWAY, encrypt), consumer: end(HERE, encrypt) };
        // In the handshake, in small regions and in a large one. None lets a whole transfer through.
        let budgets = [0, 301, 50_000, 90_001, 2_500_000, 3, 3_000_001].into_iter().cycle();
        let (contact, broken) = breaking_relay(&pair, budgets).await;
        let paths = pair.paths_by("stream", contact).await.unwrap();
        for first in 0..contents.len() {
            pair.carry(&paths, &contents[first..]).await.unwrap();
        }
        assert!(broken.load(Ordering::Relaxed) >= 14);
    }
}

#[tokio::test]
async fn a_transfer_from_a_gpu_goes_on_where_its_connection_broke() {
    let Some(&gpu) = Device::discover("cuda").unwrap_or_default().first() else {
        assert!(std::env::var_os("CI").is_none(), "CI must have the driver double");
        return drop(writeln!(std::io::stderr(), "skipped: it needs a GPU, or the driver double"));
    };
    let contents = [70_000, (6 << 20) + 5, 300].map(|len| noise(len, len as u64));
    let tensors = contents.each_ref().map(|bytes| {
        Tensor::from_bytes(DType::U8, &[bytes.len()], bytes).unwrap().to_device(gpu).unwrap()
    });
    let sources = Manifest::of(&Envelope::encode::<_, BoxError>(&tensors).unwrap()).1;
    assert!(sources.iter().all(|source| source.as_host().is_none()));
    let pair = Pair::new();
    let (contact, broken) = breaking_relay(&pair, std::iter::repeat(3_000_001)).await;
    let paths = pair.paths_by("stream", contact).await.unwrap();
    pair.carry_from(&sources, &paths, &contents).await.unwrap();
    assert!(broken.load(Ordering::Relaxed) >= 2);
}

/// Enough for several connections, with regions that end inside a piece and ones that span two.
fn large_contents() -> Vec<Vec<u8>> {
    let block = noise(1_000_003, 5);
    let repeated = |len: usize| block.repeat(len / block.len() + 1)[..len].to_vec();
    [5, (20 << 20) + 1, 16 << 20, 70_000, (13 << 20) - 3].map(repeated).into()
}

fn has_two_cores() -> bool {
    let has_two = std::thread::available_parallelism().unwrap().get() > 1;
    if !has_two {
        let _ = writeln!(std::io::stderr(), "skipped: one core gets one connection");
    }
    has_two
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_transfer_takes_several_routes_and_outlasts_those_that_fail() {
    if !has_two_cores() {
        return;
    }
    let contents = large_contents();
    let pair = Pair { producer: end(AWAY, false), consumer: end(HERE, false) };
    let address = |contact: &[u8]| postcard::from_bytes::<SocketAddr>(contact).unwrap();
    let (first, first_breaks) = breaking_relay(&pair, std::iter::repeat(5_000_001)).await;
    let (second, second_breaks) = breaking_relay(&pair, std::iter::repeat(3_000_000)).await;
    let contact = contact_of(address(&first), &[address(&second)]);
    let paths = pair.paths_by("stream", contact).await.unwrap();
    // Which route takes a piece is a race, that the second must win at some time.
    for _ in 0..20 {
        pair.carry(&paths, &contents).await.unwrap();
        if second_breaks.load(Ordering::Relaxed) > 1 {
            break;
        }
    }
    assert!(first_breaks.load(Ordering::Relaxed) > 1 && second_breaks.load(Ordering::Relaxed) > 1);

    let silent = TcpListener::bind((IpAddr::from(AWAY), 0)).await.unwrap();
    let other = address(&Pair::new().contact("stream").await);
    for useless in [silent.local_addr().unwrap(), other] {
        let pair = Pair { producer: end(AWAY, true), consumer: end(HERE, true) };
        let contact = contact_of(address(&pair.contact("stream").await), &[useless]);
        pair.carry(&pair.paths_by("stream", contact).await.unwrap(), &contents).await.unwrap();
    }
}

#[tokio::test]
async fn a_stream_also_listens_on_the_interfaces_that_are_named() {
    let host = IpAddr::from(AWAY);
    for (names, expected) in [("lo", vec![IpAddr::from(HERE)]), ("", Vec::new())] {
        let net_devices = names.parse().unwrap();
        let network = Network { host, advertised: host, net_devices, ..Network::LOOPBACK };
        let pair = Pair { producer: End::new(network, secret()), consumer: end(HERE, true) };
        let (_, others): (SocketAddr, Vec<SocketAddr>) =
            postcard::from_bytes(&pair.contact("stream").await).unwrap();
        let on_loopback = others.iter().map(SocketAddr::ip).filter(IpAddr::is_loopback);
        assert_eq!(Vec::from_iter(on_loopback), expected);
        if let Some(&other) = others.first() {
            let paths = pair.paths_by("stream", contact_of(other, &[])).await.unwrap();
            pair.carry(&paths, &[noise(1000, 1)]).await.unwrap();
        }
    }
}

#[tokio::test]
async fn connections_that_never_stop_breaking_fail_with_the_cause() {
    let (mut pair, stall_timeout) = (Pair::new(), Duration::from_secs(6));
    let id = pair.consumer.id;
    pair.consumer.transports =
        TransportSet::new(id, Network::LOOPBACK, secret(), stall_timeout).unwrap();
    let (contact, _) = breaking_relay(&pair, std::iter::repeat(0)).await;
    let error = pair.paths_by("stream", contact).await.err().unwrap();
    assert!(error.contains("cannot connect to TCP") && error.contains("reset"), "{error}");
}

#[tokio::test]
async fn a_transfer_that_the_producer_has_released_is_not_resumed() {
    let pair = Pair::new();
    let (giver, taker) = pair.paths("stream").await;
    let (id, (sources, mut landing)) =
        (pair.consumer.transports.next_transfer(), object(&[noise(9, 1)]));
    let description = giver.describe(id, &sources).unwrap();
    giver.release(id);
    let error = taker.receive(id, &description, landing.targets("cpu").unwrap()).await.unwrap_err();
    assert_eq!(error, "the connection closed before the last byte".into());
}

#[tokio::test]
async fn the_network_sees_plaintext_only_within_a_host_or_if_both_ends_allow_it() {
    let contents = [noise(100_000, 1)];
    for (host, [there, here], is_plain) in [
        (AWAY, [true, true], false),
        (AWAY, [true, false], false),
        (AWAY, [false, true], false),
        (AWAY, [false, false], true),
        (HERE, [true, true], true),
    ] {
        let pair = Pair { producer: end(host, there), consumer: end(HERE, here) };
        let relay = Relay::between(&pair, None).await;
        pair.carry(&relay.paths, &contents).await.unwrap();
        let seen = relay.from_producer.lock();
        assert!(seen.len() > contents[0].len());
        for part in contents[0].chunks(16).step_by(1000) {
            let is_seen = seen.windows(16).any(|window| window == part);
            assert_eq!(is_seen, is_plain, "at {host:?} with {there} and {here}");
        }
    }
}

#[tokio::test]
async fn a_byte_that_changes_on_an_encrypted_stream_fails_the_transfer() {
    let pair = Pair { producer: end(AWAY, true), consumer: end(HERE, true) };
    let relay = Relay::between(&pair, Some(50_000)).await;
    let error = pair.carry(&relay.paths, &[noise(100_000, 1)]).await.unwrap_err();
    assert!(error.contains("decrypt"), "{error}");
}

#[tokio::test]
async fn a_recorded_handshake_does_not_let_a_second_connection_in() {
    let pair = Pair { producer: end(AWAY, false), consumer: end(HERE, false) };
    let relay = Relay::between(&pair, None).await;
    let recorded = relay.from_consumer.lock().clone();
    // A connection that was let in would stay open, and wait for the name of a transfer.
    let mut second = TcpStream::connect(relay.producer).await.unwrap();
    second.write_all(&recorded).await.unwrap();
    until_closed(second).await;
    pair.carry(&relay.paths, &[noise(1000, 1)]).await.unwrap();
}

#[tokio::test]
async fn another_secret_is_refused_and_logged() {
    if let Some(log) = stderr_of("stream::another_secret_is_refused_and_logged") {
        let start = "stayput: warning: refused a tensor stream from 127.0.0.1:";
        return assert!(log.starts_with(start) && log.lines().count() == 1, "{log}");
    }
    for encrypt in [true, false] {
        let consumer = End::new(Network { encrypt, ..Network::LOOPBACK }, Secret::random());
        let pair = Pair { producer: end(AWAY, encrypt), consumer };
        let contact = pair.contact("stream").await;
        let error = pair.paths_by("stream", contact).await.err().unwrap();
        assert!(error.contains("certificate"), "{error}");

        let pair = Pair { consumer: end(HERE, encrypt), ..pair };
        pair.carry(&pair.paths("stream").await, &[noise(1000, 1)]).await.unwrap();
    }
}

#[tokio::test]
async fn another_member_at_the_producers_address_is_not_taken_for_it() {
    let (pair, other) = (Pair::new(), Pair::new());
    let error = pair.paths_by("stream", other.contact("stream").await).await.err().unwrap();
    assert!(error.contains("another process listens there"), "{error}");
}

#[tokio::test]
async fn listeners_keep_to_the_allowed_ports() {
    use std::net::TcpListener;
    let nixl = std::env::var_os("STAYPUT_NIXL_LIBRARY").map(Into::into);
    stayput_gpu_objects::LibraryPaths { nixl, nccl: None }.set_for_process();
    for name in ["stream", "nixl"] {
        // Below the ports that the kernel hands out, so that nothing else takes it meanwhile.
        let network = Network { ports: Some(20_000..=30_000), ..Network::LOOPBACK };
        let free = network.bind(TcpListener::bind).unwrap().local_addr().unwrap();
        let (ports, net_devices) = (Some(free.port()..=free.port()), "lo".parse().unwrap());
        let end = End::new(Network { ports, net_devices, ..network }, secret());
        match end.transports.answer_probe(end.id, name, true, Vec::new()).await {
            Ok(_) => assert!(TcpListener::bind(free).is_err(), "{name} is not at {free}"),
            Err(cause) if cause.contains("--features nixl") || cause.contains("pip install") => {
                assert!(std::env::var_os("CI").is_none(), "CI must have NIXL: {cause}");
                // The harness would hide `eprintln!` for a test that passes.
                let _ = writeln!(std::io::stderr(), "skipped {name}: {cause}");
            }
            Err(cause) => panic!("{name}: {cause}"),
        }
    }
}
