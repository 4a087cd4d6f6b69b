//! A member's beacon: a UDP socket that answers with the member's id for as long as that lives.
//!
//! Once it is closed, the member's own kernel refuses what is sent there. So the head learns of an
//! exit at once, and takes no reset connection for one. It trusts a refusal only from an address that
//! has answered before, since a firewall or a wrong `advertise` gives one too.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use futures::future::OptionFuture;
use stayput_gpu_objects::ProcessId;
use stayput_gpu_objects::fork::withhold;
use stayput_transports::Network;
use tokio::net::UdpSocket;
use tokio::time::timeout;

use super::probe;

/// No answer is longer, or could be taken for it.
const QUESTION: &[u8] = b"stayput: who is there?";
const ANSWER: &[u8] = b"stayput!";

pub(super) struct Beacon {
    socket: UdpSocket,
    answer: Vec<u8>,
    pub address: SocketAddr,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Finding {
    There,
    Gone,
    Unknown,
}

fn answer_of(id: ProcessId) -> Vec<u8> {
    postcard::to_extend(&id, ANSWER.to_vec()).expect("an id encodes")
}

impl Beacon {
    pub fn open(network: &Network, id: ProcessId) -> io::Result<Self> {
        let socket = network.bind(std::net::UdpSocket::bind).inspect(withhold)?;
        socket.set_nonblocking(true)?;
        let address = network.advertise(socket.local_addr()?);
        Ok(Self { socket: UdpSocket::from_std(socket)?, answer: answer_of(id), address })
    }

    /// Answers the next question. Cancel safe.
    pub async fn answer(&self) {
        let mut question = [0; QUESTION.len() + 1];
        if let Ok((len, from)) = self.socket.recv_from(&mut question).await
            && question[..len] == *QUESTION
        {
            let _ = self.socket.send_to(&self.answer, from).await;
        }
    }
}

/// Lets a beacon answer while its member waits for the head's welcome.
pub(super) async fn answering<T>(beacon: Option<&Beacon>, welcome: impl Future<Output = T>) -> T {
    let mut welcome = pin!(welcome);
    loop {
        tokio::select! {
            welcome = &mut welcome => return welcome,
            Some(()) = OptionFuture::from(beacon.map(Beacon::answer)) => {}
        }
    }
}

/// Asks once, and waits no longer than `patience`.
pub(super) async fn ask(address: SocketAddr, id: ProcessId, patience: Duration) -> Finding {
    let mut answer = [0; QUESTION.len()];
    let exchange = async {
        let socket = probe::udp_towards(address).await?;
        socket.connect(address).await?;
        socket.send(QUESTION).await?;
        socket.recv(&mut answer).await
    };
    match timeout(patience, exchange).await {
        Ok(Ok(len)) if answer[..len] == answer_of(id) => Finding::There,
        // Another member has its port now.
        Ok(Ok(len)) if answer[..len].starts_with(ANSWER) => Finding::Gone,
        Ok(Err(cause)) if cause.kind() == io::ErrorKind::ConnectionRefused => Finding::Gone,
        _ => Finding::Unknown,
    }
}
