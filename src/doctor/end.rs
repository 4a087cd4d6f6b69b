//! The actor at either end of a pair, and the bytes that it makes and checks.

use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde::{Deserialize, Serialize};
use stayput::collective::Group;
use stayput::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

pub const LEN_BYTES: usize = 64 << 20;
/// The bytes are windows of this size on a little noise, so checking them reads no other memory.
const WINDOW_BYTES: usize = 64 << 10;
const WINDOWS: usize = LEN_BYTES / WINDOW_BYTES;
/// In this many rounds no window comes twice.
pub const ROUNDS: usize = 4;

/// Those of the process's node.
#[derive(Serialize, Deserialize)]
pub struct Limits {
    pub dev_shm_free_bytes: u64,
    /// `None` if there is none.
    pub locked_limit_bytes: Option<u64>,
}

pub struct End {
    noise: Vec<u8>,
}

impl End {
    fn windows(&self, round: usize) -> impl Iterator<Item = &[u8]> {
        self.noise.windows(WINDOW_BYTES).skip(round * WINDOWS).take(WINDOWS)
    }

    /// The time from `start` until every byte has been read where it arrived.
    fn read(&self, tensor: &Tensor, round: usize, start: Instant) -> Result<Duration> {
        if tensor.device() != Device::current() {
            return Err(format!("the tensor arrived on {}", tensor.device()).into());
        }
        // A GPU reads by a copy within itself. The way to the host is no part of the path.
        let mut on_gpu = None;
        if !tensor.device().is_cpu() {
            tensor.copy()?.slice(0, ..1)?.to_vec::<u8>()?;
            on_gpu = Some(start.elapsed());
        }
        let host = tensor.to_device(Device::CPU)?;
        if !host.as_bytes()?.chunks(WINDOW_BYTES).eq(self.windows(round)) {
            return Err("the bytes that arrived are not those that were sent".into());
        }
        Ok(on_gpu.unwrap_or_else(|| start.elapsed()))
    }
}

#[stayput::actor]
impl End {
    pub fn new() -> Self {
        let mut state = 1u64;
        let next = |_| {
            state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
            (state >> 56) as u8
        };
        Self { noise: (0..WINDOW_BYTES + ROUNDS * WINDOWS).map(next).collect() }
    }

    /// The id of its GPU. By its answer, every earlier call has ended.
    pub fn gpu(&self) -> Option<String> {
        Device::current().info().map(|info| info.id().to_owned())
    }

    pub fn limits(&self) -> Limits {
        let is_exempt =
            capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
        let locked_limit_bytes = getrlimit(Resource::Memlock).current.filter(|_| !is_exempt);
        Limits { dev_shm_free_bytes: super::hints::dev_shm_free_bytes(), locked_limit_bytes }
    }

    pub fn make(&self, round: usize) -> Result<Tensor> {
        let mut tensor = Tensor::allocate(Device::CPU, DType::U8, &[LEN_BYTES])?;
        let parts = tensor.make_mut_bytes()?.chunks_mut(WINDOW_BYTES);
        parts.zip(self.windows(round)).for_each(|(part, window)| part.copy_from_slice(window));
        Ok(tensor.to_device(Device::current())?)
    }

    pub async fn fetch(&self, tensor: ObjectRef<Tensor>, round: usize) -> Result<Duration> {
        let start = Instant::now();
        self.read(&tensor.await?, round, start)
    }

    pub async fn broadcast(&self, group: Group, tensor: Tensor) -> Result<()> {
        group.broadcast(&tensor, 0).await?;
        Ok(())
    }

    pub async fn listen(&self, group: Group, round: usize) -> Result<Duration> {
        let like = Tensor::allocate(Device::current(), DType::U8, &[LEN_BYTES])?;
        let start = Instant::now();
        self.read(&group.broadcast(&like, 0).await?, round, start)
    }
}
