//! The `stream` transport: TCP between the two processes. It works wherever the link does.
//!
//! The consumer keeps a few connections to each producer. It names a piece of a transfer on one, and
//! the producer writes those bytes there. A connection that is dropped halfway is closed, never
//! reused, so a pair cannot get out of step. When one breaks, the consumer asks for the rest on a new
//! one.

mod giving;
mod pieces;
mod taking;
mod wire;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use giving::Giver;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use stayput_gpu_objects::fork::withhold;
use stayput_gpu_objects::{BoxError, ProcessId, Region, RegionMut};
use taking::Taker;
use tokio::net::TcpListener;
use wire::{Handshake, Wanted};

use crate::transport::{decode_description, encode_description};
use crate::{Network, Remote, Setup, Transfer, Transport, TransportSpec};

const NAME: &str = "stream";

pub(crate) const SPEC: TransportSpec = TransportSpec::two_sided(NAME, Stream::start).rank(0);

/// The advertised address, and those on the interfaces that the user has named.
type Contact = (SocketAddr, Vec<SocketAddr>);

struct Stream {
    me: ProcessId,
    contact: Contact,
    stall_timeout: Duration,
    handshake: Arc<Handshake>,
    giver: Giver,
    takers: Mutex<FxHashMap<ProcessId, Arc<Taker>>>,
}

impl Stream {
    fn start(setup: &Setup) -> Result<Arc<dyn Transport>, BoxError> {
        let (handshake, giver) = (Arc::new(Handshake::new(setup)?), Giver::default());
        let listen = |host: IpAddr| {
            let network = Network { host, ..setup.network.clone() };
            let listener = network.bind(std::net::TcpListener::bind).inspect(withhold)?;
            listener.set_nonblocking(true)?;
            let address = listener.local_addr()?;
            tokio::spawn(giver.clone().listen(TcpListener::from_std(listener)?, handshake.clone()));
            std::io::Result::Ok(address)
        };
        let first = listen(setup.network.host)?;
        let other = |host| match first.ip().is_unspecified() {
            true => Some(SocketAddr::new(host, first.port())),
            false => listen(host).ok(),
        };
        let others = setup.network.other_addresses().into_iter().filter_map(other).collect();
        Ok(Arc::new(Self {
            me: setup.process(),
            contact: (setup.network.advertise(first), others),
            stall_timeout: setup.stall_timeout,
            handshake,
            giver,
            takers: Mutex::default(),
        }))
    }
}

#[async_trait]
impl Transport for Stream {
    fn contact(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.contact).expect("a contact encodes")
    }

    async fn probe(&self, producer: &Remote) -> Result<(), BoxError> {
        let (first, others): Contact = postcard::from_bytes(producer.contact())?;
        let (addresses, handshake) = ([first].into_iter().chain(others), self.handshake.clone());
        let taker =
            Taker::connect(producer.process(), addresses, handshake, self.stall_timeout / 3);
        let taker = Arc::new(taker.await?);
        self.takers.lock().insert(producer.process(), taker);
        Ok(())
    }

    fn describe(&self, transfer: &Transfer, sources: &[Region]) -> Result<Vec<u8>, BoxError> {
        self.giver.expect(transfer, sources);
        encode_description(NAME, &sources.iter().map(Region::len_bytes).collect::<Vec<_>>())
    }

    async fn send(&self, transfer: &Transfer, _: &[Region]) -> Result<(), BoxError> {
        self.giver.send(transfer).await
    }

    async fn receive(
        &self,
        transfer: &Transfer,
        description: &[u8],
        targets: &mut [RegionMut],
    ) -> Result<(), BoxError> {
        let lens: Vec<usize> = decode_description(NAME, description, targets.len())?;
        if !lens.into_iter().eq(targets.iter().map(RegionMut::len_bytes)) {
            return Err("the sources and the targets differ in size".into());
        }
        let taker = self.takers.lock().get(&transfer.remote().process()).cloned();
        let nothing = Wanted {
            consumer: self.me,
            transfer: transfer.id(),
            from_byte: 0,
            to_byte: 0,
            is_resumed: false,
        };
        taker.ok_or("the producer is gone")?.receive((transfer, nothing), targets).await
    }

    fn release(&self, transfer: &Transfer) {
        self.giver.release(transfer);
    }

    fn forget(&self, process: ProcessId) {
        self.takers.lock().remove(&process);
    }
}
