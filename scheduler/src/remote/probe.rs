//! Datagrams that the head sends back, which show what gets through between it and a member.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use rustix::net::sockopt::{ip_mtu, ipv6_mtu};
use stayput_gpu_objects::{log, random_bytes};
use tokio::net::UdpSocket;
use tokio::time::timeout;

use super::wire::Failure;

/// The head sends a datagram back if it starts so, and has such a size.
const MARK: &[u8] = b"stayput?";
const SIZES: RangeInclusive<usize> = 24..=9216;
/// QUIC's smallest full datagram.
const QUIC_BYTES: usize = 1200;
/// How often a probe is sent, and how long each is waited for: the first, and then larger ones.
const FIRST: (u32, Duration) = (10, Duration::from_millis(500));
const LARGER: (u32, Duration) = (3, Duration::from_millis(200));
/// The search for the largest that passes ends within this.
const STEP_BYTES: usize = 32;

/// The head's side. It never ends.
pub(super) async fn answer(socket: &UdpSocket, port: u16) {
    let mut probe = vec![0; SIZES.end() + 1];
    loop {
        if let Ok((len, from)) = socket.recv_from(&mut probe).await
            && SIZES.contains(&len)
            && probe.starts_with(MARK)
            // Or else one forged datagram would go back and forth between two heads.
            && from.port() != port
        {
            let _ = socket.try_send_to(&probe[..len], from);
        }
    }
}

pub(super) async fn udp_towards(address: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr = match address.ip() {
        ip if ip.is_loopback() => ip,
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    UdpSocket::bind((any, 0)).await
}

struct Path(UdpSocket, SocketAddr);

impl Path {
    async fn passes(&self, len_bytes: usize, (tries, wait): (u32, Duration)) -> bool {
        let (mut probe, mut answer) = ([MARK, &random_bytes::<16>()].concat(), vec![0; len_bytes]);
        probe.resize(len_bytes, 0);
        for _ in 0..tries {
            let _ = self.0.send_to(&probe, self.1).await;
            if timeout(wait, self.0.recv_from(&mut answer)).await.is_ok() && answer == probe {
                return true;
            }
        }
        false
    }

    /// What this machine takes it to be now.
    async fn mtu(&self) -> io::Result<usize> {
        let socket = udp_towards(self.1).await?;
        socket.connect(self.1).await?;
        Ok(if self.1.is_ipv4() { ip_mtu(&socket) } else { ipv6_mtu(&socket) }? as usize)
    }
}

/// Calls travel over UDP, so a member that only TCP reaches would be of no use. With `is_thorough`,
/// it warns if something on the way drops large packets in silence.
pub(super) async fn check(head: SocketAddr, is_thorough: bool) -> Result<(), Failure> {
    let path = Path(udp_towards(head).await?, head);
    if !path.passes(*SIZES.start(), FIRST).await {
        return Err(Failure::Refused(format!(
            "the head at {head} answers over TCP but not over UDP; open that port, and the nodes' `ports`, to UDP"
        )));
    }
    let (Ok(mtu), headers) = (path.mtu().await, if head.is_ipv4() { 28 } else { 48 }) else {
        return Ok(());
    };
    if mtu < QUIC_BYTES + headers {
        return Err(Failure::Refused(format!(
            "the way to the head at {head} has an MTU of {mtu}, and calls need {}; raise it",
            QUIC_BYTES + headers
        )));
    }
    let (mut passing, mut lost) = (*SIZES.start(), (mtu - headers).min(*SIZES.end()));
    if !is_thorough || head.ip().is_loopback() || path.passes(lost, LARGER).await {
        return Ok(());
    }
    while lost - passing > STEP_BYTES {
        let middle = passing.midpoint(lost);
        *(if path.passes(middle, LARGER).await { &mut passing } else { &mut lost }) = middle;
    }
    log!(
        WARN,
        "packets of {} bytes are lost on the way to the head at {head}, though the MTU here is {mtu}, so \
         binaries and tensors may stall; set the MTU to {} on both machines, or raise that of the \
         switches between them",
        lost + headers,
        passing + headers
    );
    Ok(())
}
