//! NVIDIA's collective library, loaded at run time.
//!
//! Communicators are non-blocking, so every wait is a poll that can give up. They end by
//! `ncclCommAbort` alone, since the orderly way waits for the other ranks.

mod call;
mod communicator;
mod library;

use communicator::Comm;
use library::{UniqueId, library};

use super::gpu::Gpu;
use crate::{BoxError, CollectiveBackend, Communicator, Device, GiveUp};

pub(super) struct Nccl;

impl CollectiveBackend for Nccl {
    fn name(&self) -> &'static str {
        "nccl"
    }

    fn version(&self) -> Result<String, BoxError> {
        Ok(library()?.version.to_string())
    }

    fn rendezvous(&self, device: Device) -> Result<Vec<u8>, BoxError> {
        let library = library()?;
        device.context::<Gpu>()?.bind()?;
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
        Ok(Box::new(Comm::join(library()?, device, UniqueId(id), rank, size, give_up)?))
    }
}
