//! One open GPU: its primary context, its stream and its pool.

use std::time::Duration;

use parking_lot::Mutex;

use super::copy::Copiers;
use super::driver::DriverError;
use super::handles::{self, Context, Event, OwnedStream, RawStream};
use super::kernels::Kernels;
use super::loans::Loans;
use super::memory::CudaMemory;
use super::pool::DevicePool;
use crate::{BoxError, DeviceContext, DeviceMemory, Fence};

/// The errors after which a context runs nothing more: an uncorrectable memory or link error, a
/// destroyed context, each way in which a kernel can fault or time out, an ended MPS client and a
/// fault of an external device. After any other, queued work may still be running.
const STICKY: [u32; 16] =
    [214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

/// The call that reports such an error is not the one that caused it.
fn in_queued_work(error: DriverError) -> BoxError {
    DriverError { call: "its queued work", ..error }.into()
}

/// A handle to what lasts as long as the process.
#[derive(Clone, Copy)]
pub(super) struct Gpu(&'static Shared);

pub(super) struct Shared {
    pub context: Context,
    pub uuid: [u8; 16],
    pub stream: OwnedStream,
    pub copiers: Copiers,
    pub pool: DevicePool,
    pub kernels: Kernels,
    pub loans: Loans,
    #[cfg(feature = "cudarc")]
    pub in_cudarc: std::sync::OnceLock<std::sync::Arc<cudarc::driver::CudaStream>>,
    spare_events: Mutex<Vec<Event>>,
}

impl std::ops::Deref for Gpu {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        self.0
    }
}

impl Gpu {
    pub fn open(index: u32) -> Result<Self, BoxError> {
        let (context, kernels) = (Context::retain(index as i32)?, Kernels::default());
        Ok(Self(Box::leak(Box::new(Shared {
            context,
            uuid: handles::uuid(context.device)?,
            stream: context.new_stream()?,
            copiers: Copiers::new(context, &kernels)?,
            pool: DevicePool::default(),
            kernels,
            loans: Loans::default(),
            #[cfg(feature = "cudarc")]
            in_cudarc: Default::default(),
            spare_events: Mutex::default(),
        }))))
    }

    /// Marks the work that is on one of its streams now.
    pub fn mark(self, stream: &RawStream) -> Result<Recorded, BoxError> {
        // That the default stream is idle says nothing of those that take turns with it.
        if stream.raw() == self.stream.raw() && stream.is_idle().map_err(in_queued_work)? {
            return Ok(Recorded { gpu: self, event: None });
        }
        let spare = self.spare_events.lock().pop();
        let event = spare.map_or_else(|| self.context.new_sleeping_event(), Ok)?;
        stream.record(&event)?;
        Ok(Recorded { gpu: self, event: Some(event) })
    }

    /// Makes later work on `second` wait for the work that is on `first` now.
    pub fn order(self, first: &RawStream, second: &RawStream) -> Result<(), BoxError> {
        let mark = self.mark(first)?;
        Ok(mark.event.iter().try_for_each(|event| second.wait_for(event))?)
    }

    /// Makes this GPU's context the calling thread's.
    pub fn bind(self) -> Result<(), BoxError> {
        Ok(self.context.bind()?)
    }
}

impl DeviceContext for Gpu {
    fn allocate(&self, len_bytes: usize) -> Result<Option<Box<dyn DeviceMemory>>, BoxError> {
        let block = self.pool.allocate(*self, len_bytes)?;
        Ok(block.map(|block| Box::new(CudaMemory::from_block(block)) as _))
    }

    fn record(&self) -> Result<Box<dyn Fence>, BoxError> {
        Ok(Box::new(self.mark(&self.stream)?))
    }

    fn check(&self) -> Result<(), BoxError> {
        match self.stream.is_idle() {
            Err(error) if STICKY.contains(&error.code) => Err(in_queued_work(error)),
            _ => Ok(()),
        }
    }

    fn reserved_bytes(&self) -> Option<u64> {
        Some(self.pool.reserved_bytes())
    }

    fn reclaim(&self) {
        self.loans.settle(*self);
    }

    fn trim(&self, idle: Duration) -> bool {
        self.pool.trim(idle)
    }
}

pub(super) struct Recorded {
    gpu: Gpu,
    /// `None` if there was no work to wait for.
    event: Option<Event>,
}

impl Fence for Recorded {
    fn is_done(&self) -> Result<bool, BoxError> {
        self.event.as_ref().map_or(Ok(true), Event::is_done).map_err(in_queued_work)
    }

    fn wait(&self) -> Result<(), BoxError> {
        self.event.as_ref().map_or(Ok(()), Event::synchronize).map_err(in_queued_work)
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        self.gpu.spare_events.lock().extend(self.event.take());
    }
}
