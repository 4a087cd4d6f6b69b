//! The queued work that must end before some tensors may be touched from outside their streams.

use std::fmt;
use std::sync::Arc;

use super::{Device, Fence, OtherStreams, open};
use crate::storage::Storage;
use crate::{Tensor, TensorError};

/// One fence for each of some devices. It is empty for host memory.
#[derive(Clone, Default)]
pub struct Fences(Vec<(Device, Arc<dyn Fence>)>);

impl Fences {
    /// Marks the work that is queued now and may use the tensors, without waiting for it.
    pub fn record<'a>(
        tensors: impl IntoIterator<Item = &'a Tensor, IntoIter: Clone>,
    ) -> Result<Self, TensorError> {
        Self::for_storages(tensors.into_iter().map(Tensor::storage))
    }

    pub(crate) fn for_storages<'a>(
        storages: impl Iterator<Item = &'a Storage> + Clone,
    ) -> Result<Self, TensorError> {
        OtherStreams::of(storages.clone()).go_first()?;
        let mut fences: Vec<(Device, Arc<dyn Fence>)> = Vec::new();
        for device in storages.map(Storage::device) {
            if !device.is_cpu() && fences.iter().all(|(other, _)| *other != device) {
                let fence = open(device)?.context.record().map_err(|cause| device.error(cause))?;
                fences.push((device, fence.into()));
            }
        }
        Ok(Self(fences))
    }

    /// Whether the work is known to have ended well. It does not wait.
    #[inline]
    pub fn are_done(&self) -> bool {
        self.0.iter().all(|(_, fence)| fence.is_done().unwrap_or(false))
    }

    /// Blocks until the work has ended.
    pub fn wait(&self) -> Result<(), TensorError> {
        self.0
            .iter()
            .try_for_each(|(device, fence)| fence.wait().map_err(|cause| device.error(cause)))
    }
}

impl fmt::Debug for Fences {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|(device, _)| device)).finish()
    }
}
