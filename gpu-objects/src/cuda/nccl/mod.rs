//! NVIDIA's collective library, loaded at run time.
//!
//! Communicators are non-blocking, so every wait is a poll that can give up. They end by
//! `ncclCommAbort` alone, since the orderly way waits for the other ranks.

mod call;
mod communicator;
mod library;
mod reach;

use call::Position;
use communicator::Comm;
use library::{Config, UniqueId, library};

use super::gpu::Gpu;
use crate::{BoxError, CollectiveBackend, Communicator, Device, GiveUp};

pub(super) struct Nccl;

impl CollectiveBackend for Nccl {
    fn name(&self) -> &'static str {
        "nccl"
    }

    fn version(&self) -> Result<String, BoxError> {
        let library = library()?;
        if library.is_shared {
            reach::check_shared()?;
        }
        Ok(library.version.to_string())
    }

    fn allow_network(&self) -> Result<(), BoxError> {
        Ok(reach::allow_network()?)
    }

    fn rendezvous(&self, device: Device) -> Result<Vec<u8>, BoxError> {
        let library = library()?;
        device.context::<Gpu>()?.bind()?;
        let _confined = reach::confine();
        Ok(library.unique_id()?.0.to_vec())
    }

    fn join(
        &self,
        device: Device,
        rendezvous: &[u8],
        rank: usize,
        size: usize,
        give_up: GiveUp<'_>,
    ) -> Result<Box<dyn Communicator>, BoxError> {
        let id = rendezvous.try_into().map_err(|_| "the rendezvous was not made by NCCL")?;
        let (library, confined) = (library()?, reach::confine());
        let config = Config::non_blocking(confined.is_some().then_some(c"Socket"));
        let position = Position { device, rank, size };
        Ok(Box::new(Comm::join(library, position, UniqueId(id), config, give_up)?))
    }
}
