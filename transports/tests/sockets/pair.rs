//! A producer and a consumer in this process.

use std::time::Duration;

use stayput_gpu_objects::{
    BoxError, DType, Envelope, Landing, Manifest, ProcessId, Region, Tensor,
};
use stayput_transports::link::Secret;
use stayput_transports::{Network, Path, TransportError, TransportSet};

pub fn secret() -> Secret {
    Secret::from_text(b"shared")
}

/// Bytes with no pattern, the same for one seed.
pub fn noise(len_bytes: usize, seed: u64) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut next = || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        (state >> 32) as u8
    };
    (0..len_bytes).map(|_| next()).collect()
}

/// The sources of a value with these tensors, and a place for them to land.
pub fn object(contents: &[Vec<u8>]) -> (Vec<Region>, Landing) {
    let tensor = |bytes: &Vec<u8>| Tensor::from_bytes(DType::U8, &[bytes.len()], bytes).unwrap();
    let tensors: Vec<_> = contents.iter().map(tensor).collect();
    let (manifest, regions) = Manifest::of(&Envelope::encode::<_, BoxError>(&tensors).unwrap());
    (regions, Landing::new(manifest).unwrap())
}

pub struct End {
    pub id: ProcessId,
    pub transports: TransportSet,
}

impl End {
    pub fn new(network: Network, secret: Secret) -> Self {
        let id = ProcessId::random();
        Self {
            id,
            transports: TransportSet::new(id, network, secret, Duration::from_secs(60)).unwrap(),
        }
    }
}

pub struct Pair {
    pub producer: End,
    pub consumer: End,
}

impl Pair {
    pub fn new() -> Self {
        let [producer, consumer] = [(); 2].map(|()| End::new(Network::LOOPBACK, secret()));
        Self { producer, consumer }
    }

    /// What the producer tells the consumer of how to reach a transport.
    pub async fn contact(&self, name: &str) -> Vec<u8> {
        self.producer.transports.meet(self.consumer.id);
        self.producer
            .transports
            .answer_probe(self.consumer.id, name, true, Vec::new())
            .await
            .unwrap()
    }

    /// The producer's end of a transport, then the consumer's, which is given `contact`.
    pub async fn paths_by(
        &self,
        name: &str,
        contact: Vec<u8>,
    ) -> Result<(Path, Path), TransportError> {
        let Self { producer, consumer } = self;
        consumer.transports.meet(producer.id);
        consumer.transports.probe(producer.id, name, true, |_| async { Ok(contact) }).await;
        let chosen =
            consumer.transports.choose(producer.id, "cpu", Some(name), false, &[])?.unwrap();
        Ok((producer.transports.path_to(consumer.id, name)?, chosen))
    }

    pub async fn paths(&self, name: &str) -> (Path, Path) {
        self.paths_by(name, self.contact(name).await).await.unwrap()
    }

    /// Moves tensors with these contents. If that succeeds, they must have arrived exactly.
    pub async fn carry(
        &self,
        paths: &(Path, Path),
        contents: &[Vec<u8>],
    ) -> Result<(), TransportError> {
        self.carry_from(&object(contents).0, paths, contents).await
    }

    /// The same, from sources that have these contents.
    pub async fn carry_from(
        &self,
        sources: &[Region],
        (giver, taker): &(Path, Path),
        contents: &[Vec<u8>],
    ) -> Result<(), TransportError> {
        let (id, mut landing) = (self.consumer.transports.next_transfer(), object(contents).1);
        let targets = landing.targets("cpu").unwrap();
        targets.iter_mut().for_each(|target| target.as_host_mut().unwrap().fill(0));
        let description = giver.describe(id, sources)?;
        let send =
            async { if giver.is_two_sided() { giver.send(id, sources).await } else { Ok(()) } };
        let moved = tokio::try_join!(taker.receive(id, &description, targets), send);
        giver.release(id);
        moved?;
        let arrived = targets.iter().map(|target| target.as_region().as_host().unwrap());
        assert!(arrived.eq(contents.iter().map(Vec::as_slice)), "other bytes arrived");
        Ok(())
    }
}
