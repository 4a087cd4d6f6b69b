//! One open GPU: its primary context, its stream and its pool.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaContext, CudaEvent, CudaFunction, CudaStream};
use parking_lot::Mutex;

use super::copy::{Copiers, is_idle};
use super::memory::CudaMemory;
use super::pool::Pool;
use super::{discovery, failed};
use crate::{BoxError, DeviceContext, DeviceMemory, Fence};

/// The errors after which a context runs nothing more: an uncorrectable memory or link error, a
/// destroyed context, and each way in which a kernel can fault or time out. After any other, queued
/// work may still be running.
const STICKY: [u32; 13] = [214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719];

/// A handle to what lasts as long as the process.
#[derive(Clone, Copy)]
pub(super) struct Gpu(&'static Shared);

pub(super) struct Shared {
    pub context: Arc<CudaContext>,
    pub uuid: [u8; 16],
    pub stream: Arc<CudaStream>,
    pub copiers: Copiers,
    pub pool: Pool,
    /// Loaded when it is first needed.
    pub gather: Mutex<Option<CudaFunction>>,
    spare_events: Mutex<Vec<CudaEvent>>,
}

impl std::ops::Deref for Gpu {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        self.0
    }
}

impl Gpu {
    pub fn open(index: u32) -> Result<Self, BoxError> {
        let context =
            CudaContext::new(index as usize).map_err(failed("cuDevicePrimaryCtxRetain"))?;
        Ok(Self(Box::leak(Box::new(Shared {
            uuid: discovery::uuid(context.cu_device()).map_err(failed("cuDeviceGetUuid"))?,
            stream: context.new_stream().map_err(failed("cuStreamCreate"))?,
            copiers: Copiers::new(context.clone())?,
            pool: Pool::default(),
            gather: Mutex::default(),
            spare_events: Mutex::default(),
            context,
        }))))
    }

    fn is_idle(self) -> Result<bool, BoxError> {
        self.bind()?;
        is_idle(&self.stream).map_err(failed("its queued work"))
    }

    /// Makes this GPU's context the calling thread's.
    pub fn bind(self) -> Result<(), BoxError> {
        self.context.bind_to_thread().map_err(failed("cuCtxSetCurrent"))
    }
}

impl DeviceContext for Gpu {
    fn allocate(&self, len_bytes: usize) -> Result<Option<Box<dyn DeviceMemory>>, BoxError> {
        let block = self.pool.allocate(*self, len_bytes)?;
        Ok(block.map(|block| Box::new(CudaMemory::from_block(block)) as _))
    }

    fn record(&self) -> Result<Box<dyn Fence>, BoxError> {
        if self.is_idle()? {
            return Ok(Box::new(Recorded { gpu: *self, event: None }));
        }
        // A thread that waits for such an event sleeps instead of spinning.
        let create = || self.context.new_event(Some(CUevent_flags::CU_EVENT_BLOCKING_SYNC));
        let spare = self.spare_events.lock().pop();
        let event = spare.map_or_else(create, Ok).map_err(failed("cuEventCreate"))?;
        event.record(&self.stream).map_err(failed("cuEventRecord"))?;
        Ok(Box::new(Recorded { gpu: *self, event: Some(event) }))
    }

    fn check(&self) -> Result<(), BoxError> {
        match self.context.bind_to_thread().and_then(|()| is_idle(&self.stream)) {
            Err(error) if STICKY.contains(&(error.0 as u32)) => {
                Err(failed("its queued work")(error))
            }
            _ => Ok(()),
        }
    }

    fn reserved_bytes(&self) -> Option<u64> {
        Some(self.pool.reserved_bytes())
    }

    fn trim(&self, idle: Duration) -> bool {
        self.pool.trim(idle)
    }
}

struct Recorded {
    gpu: Gpu,
    /// `None` if there was no work to wait for.
    event: Option<CudaEvent>,
}

impl Fence for Recorded {
    fn is_done(&self) -> Result<bool, BoxError> {
        self.event
            .as_ref()
            .map_or(Ok(true), CudaEvent::try_is_complete)
            .map_err(failed("its queued work"))
    }

    fn wait(&self) -> Result<(), BoxError> {
        self.event
            .as_ref()
            .map_or(Ok(()), CudaEvent::synchronize)
            .map_err(failed("its queued work"))
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        self.gpu.spare_events.lock().extend(self.event.take());
    }
}
