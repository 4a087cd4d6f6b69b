//! The actor at either end.

use rustix::process::{Resource, Rlimit, setrlimit};
use stayput::prelude::*;
use stayput::{Result, Spawn};
use stayput_conformance::Sample;
use stayput_transports::NixlCounts;

use crate::support::{Gate, eventually, promptly};

pub const MIB: usize = 1 << 20;
const SPARE_ADDRESSES_BYTES: usize = 250 * MIB;

pub fn tensors(lens_bytes: &[usize], seed: u64) -> Vec<Tensor> {
    (seed..).zip(lens_bytes).map(|(seed, &len)| Sample::bytes(len, seed).tensor()).collect()
}

#[derive(Default)]
pub struct Peer(Vec<Tensor>);

#[stayput::actor]
impl Peer {
    pub fn make(&self, lens_bytes: Vec<usize>, seed: u64) -> Vec<Tensor> {
        tensors(&lens_bytes, seed)
    }

    pub fn is_exact(&self, value: Vec<Tensor>, lens_bytes: Vec<usize>, seed: u64) -> bool {
        value == tensors(&lens_bytes, seed)
    }

    /// Keeps views of the object's memory.
    pub async fn view(&mut self, object: ObjectRef<Vec<Tensor>>) -> Result<()> {
        self.0 = object.fetch().transport("shm").await?;
        Ok(())
    }

    pub fn keep(&mut self, lens_bytes: Vec<usize>, seed: u64) {
        self.0 = tensors(&lens_bytes, seed);
    }

    pub fn kept(&self) -> Vec<Tensor> {
        self.0.clone()
    }

    pub fn pass(&self, gate: std::path::PathBuf) {
        Gate::pass(&gate);
    }

    /// Drops a fetch once its read has been posted, which must not end by itself.
    pub async fn drop_a_read(&self, object: ObjectRef<Vec<Tensor>>) {
        let before = NixlCounts::now().requests;
        let posted = eventually("it is posted", async || NixlCounts::now().requests > before);
        tokio::select! {
            fetched = object.fetch().into_future() => panic!("it ended with {fetched:?}"),
            () = posted => {}
        }
    }

    /// The start of a tensor whose arena a [cramped](Self::cramp) process cannot map.
    pub fn make_unmappable(&self) -> Result<Tensor> {
        // It gets some room back when UCX unmaps the segments of a peer that has gone.
        Ok(Tensor::full(&[SPARE_ADDRESSES_BYTES + 64 * MIB], 7u8)?.slice(0, 0..100)?)
    }

    pub fn is_sevens(&self, tensor: Tensor) -> Result<bool> {
        Ok(tensor.as_slice::<u8>()? == [7; 100])
    }

    /// Starts the agent, and then leaves the process little address space.
    pub async fn cramp(&self, object: ObjectRef<Vec<Tensor>>) -> Result<()> {
        object.fetch().transport("nixl").await?;
        let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
        let pages: usize = sizes.split(' ').next().unwrap().parse().unwrap();
        let limit = Some((pages * 4096 + SPARE_ADDRESSES_BYTES) as u64);
        setrlimit(Resource::As, Rlimit { current: limit, maximum: limit }).unwrap();
        Ok(())
    }

    pub fn counts(&self) -> NixlCounts {
        NixlCounts::now()
    }

    /// Exits while another thread is loading UCX.
    pub async fn exit_during_start(&self, code: i32) {
        std::thread::spawn(|| stayput_transports::nixl_status(&Default::default()));
        let maps = || std::fs::read_to_string("/proc/self/maps").unwrap();
        eventually("UCX is mapped", async || maps().contains("libucp")).await;
        self.exit(code)
    }

    pub fn exit(&self, code: i32) {
        std::process::exit(code)
    }
}

pub fn peer() -> Spawn<PeerHandle> {
    Peer::spawn().transport("nixl")
}

pub async fn pair(with: impl Fn(Spawn<PeerHandle>) -> Spawn<PeerHandle>) -> [PeerHandle; 2] {
    [with(peer()).await.unwrap(), with(peer()).await.unwrap()]
}

pub async fn read(
    producer: &PeerHandle,
    consumer: &PeerHandle,
    lens_bytes: &[usize],
    seed: u64,
) -> Result<bool> {
    promptly(consumer.is_exact(producer.make(lens_bytes, seed), lens_bytes, seed)).await
}

pub async fn hand_over(producer: &PeerHandle, consumer: &PeerHandle, lens: &[usize], seed: u64) {
    assert_eq!(read(producer, consumer, lens, seed).await, Ok(true));
}

pub async fn counts(peer: &PeerHandle) -> NixlCounts {
    promptly(peer.counts()).await.unwrap()
}
