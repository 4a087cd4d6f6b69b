//! How a message's tensors travel. Unless they are small, they stay with the sender until asked for.

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, try_join_all};
use serde::{Deserialize, Serialize};
use stayput_actor_core::internal::member_of;
use stayput_actor_core::{Error, ObjectRef, put};
use stayput_gpu_objects::{DType, Device, Tensor, TensorError};
use stayput_transports::group::{P2pOp, Task};

use super::error::Result;
use super::message::{Header, Layouts};
use super::{Backend, Pipeline, PipelineError};

/// Copying this much twice is quicker than a second round trip.
const INLINE_LIMIT_BYTES: usize = 8 << 10;

#[derive(Serialize, Deserialize)]
pub(super) enum Cargo {
    /// The bytes of each.
    Inline(Vec<Bytes>),
    /// With, for each, whether it is on the host.
    Ref(ObjectRef<Vec<Tensor>>, Vec<bool>),
    /// A send of the group's for each, tagged from the message's number on, and the same.
    Sends(Vec<bool>),
    /// The receives of those, once they have been issued.
    #[serde(skip)]
    Arriving(Arriving),
}

type Arriving = Shared<BoxFuture<'static, Result<Vec<Tensor>>>>;

impl Cargo {
    /// Makes the tensors contiguous, and says how they will travel.
    pub fn pack(backend: Backend, tensors: &mut [Tensor]) -> Result<Self> {
        for tensor in tensors.iter_mut() {
            tensor.check_valid()?;
            // A group's library takes only the current device's tensors.
            let is_elsewhere = backend == Backend::Group && !tensor.device().is_cpu();
            let device = if is_elsewhere { Device::current() } else { tensor.device() };
            *tensor = tensor.to_device(device)?.contiguous()?;
        }
        let on_host: Vec<_> = tensors.iter().map(|tensor| tensor.device().is_cpu()).collect();
        let len_bytes: usize = tensors.iter().map(Tensor::len_bytes).sum();
        if len_bytes <= INLINE_LIMIT_BYTES && !on_host.contains(&false) {
            let copy = |tensor: &Tensor| tensor.as_bytes().map(Bytes::copy_from_slice);
            return Ok(Self::Inline(tensors.iter().map(copy).collect::<Result<_, _>>()?));
        }
        Ok(match backend {
            Backend::Calls => Self::Ref(put(tensors.to_vec())?, on_host),
            Backend::Group => Self::Sends(on_host),
        })
    }

    /// Issues the sends, if it has any. They run in the background.
    pub fn ship(
        &self,
        pipeline: &Pipeline,
        to: usize,
        number: u64,
        tensors: &[Tensor],
    ) -> Result<()> {
        if let Self::Sends(_) = self {
            let sends = tensors.iter().map(|tensor| P2pOp::send(tensor, to)).collect();
            drop(member_of(&pipeline.0.group)?.tagged(sends, number)?);
        }
        Ok(())
    }
}

/// One message's tensors, on their way in.
pub(super) struct Delivery<'a> {
    pub pipeline: &'a Pipeline,
    pub header: &'a Header,
    pub number: u64,
}

fn allocate(
    layouts: &Layouts,
    device: impl Fn(usize) -> Device,
) -> Result<Vec<Tensor>, TensorError> {
    let each = |(i, (dtype, shape)): (usize, &(DType, Vec<usize>))| {
        Tensor::allocate(device(i), *dtype, shape)
    };
    layouts.iter().enumerate().map(each).collect()
}

/// Where a tensor lands with no further copy.
fn arrival(is_on_host: bool) -> Device {
    if is_on_host { Device::CPU } else { Device::current() }
}

impl Delivery<'_> {
    /// The tensors, wherever they arrive. If this is dropped, `cargo` can be taken again.
    pub async fn take(&self, cargo: &mut Cargo) -> Result<Vec<Tensor>> {
        let layouts = &self.header.layouts;
        match cargo {
            Cargo::Inline(all) => {
                let each = layouts.iter().zip(all);
                let each =
                    each.map(|((dtype, shape), bytes)| Tensor::from_bytes(*dtype, shape, bytes));
                Ok(each.collect::<Result<_, _>>()?)
            }
            Cargo::Ref(object, _) => object.fetch().await.map_err(|error| self.blame(error)),
            Cargo::Sends(on_host) => {
                let buffers = allocate(layouts, |i| arrival(on_host[i]))?;
                self.start(cargo, buffers)?.await
            }
            Cargo::Arriving(arriving) => arriving.clone().await,
        }
    }

    /// Fills buffers that have the message's layouts, with no stop on the way where that can be.
    pub async fn fill(&self, cargo: &mut Cargo, buffers: &mut [Tensor]) -> Result<()> {
        let are_direct = |on_host: &[bool]| {
            let is_direct = |(buffer, &is_on_host): (&Tensor, &bool)| {
                buffer.is_unique() && buffer.device() == arrival(is_on_host)
            };
            buffers.iter().zip(on_host).all(is_direct)
        };
        let filled = match cargo {
            Cargo::Ref(object, on_host) if are_direct(on_host) => {
                let fetch = object.fetch().into_buffers(lend(buffers)?);
                fetch.await.map_err(|error| self.blame(error.into()))?
            }
            Cargo::Sends(on_host) if are_direct(on_host) => {
                self.start(cargo, lend(buffers)?)?.await?
            }
            cargo => {
                for (buffer, tensor) in buffers.iter_mut().zip(self.take(cargo).await?) {
                    buffer.copy_from(&tensor)?;
                }
                return Ok(());
            }
        };
        buffers.iter_mut().zip(filled).for_each(|(buffer, tensor)| *buffer = tensor);
        Ok(())
    }

    /// Lets the sender free the tensors. A send ends only by being received.
    pub fn discard(&self, cargo: Cargo) {
        if let Cargo::Sends(on_host) = cargo
            && let Ok(buffers) = allocate(&self.header.layouts, |i| arrival(on_host[i]))
        {
            drop(self.receive(buffers));
        }
    }

    fn start(&self, cargo: &mut Cargo, buffers: Vec<Tensor>) -> Result<Arriving> {
        let receives = try_join_all(self.receive(buffers)?);
        let arriving = async { Ok(receives.await?) }.boxed().shared();
        *cargo = Cargo::Arriving(arriving.clone());
        Ok(arriving)
    }

    fn receive(&self, buffers: Vec<Tensor>) -> Result<Vec<Task<Tensor>>> {
        let receives = buffers.into_iter().map(|buffer| P2pOp::recv(buffer, self.header.source));
        Ok(member_of(&self.pipeline.0.group)?.tagged(receives.collect(), self.number)?)
    }

    /// The sender's death reads the same on both backends.
    fn blame(&self, error: Error) -> PipelineError {
        match error {
            Error::Died { actor, cause, .. } => {
                PipelineError::Died { rank: self.header.source, actor, cause: cause.to_string() }
            }
            other => other.into(),
        }
    }
}

/// Takes the buffers, and leaves tensors with no elements.
fn lend(buffers: &mut [Tensor]) -> Result<Vec<Tensor>> {
    let empty = Tensor::zeros(DType::U8, &[0])?;
    Ok(buffers.iter_mut().map(|buffer| std::mem::replace(buffer, empty.clone())).collect())
}
