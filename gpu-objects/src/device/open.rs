//! An open device, and the memory that tensors have on it.
//!
//! Invariant: memory is given back, and a view's hold is released, only after the work that was on
//! the stream when it was dropped has ended, and that on any other stream that was tracked for it.
//! So fresh memory has no work pending. One thread for each device does that waiting; dropping
//! a tensor never blocks and calls no driver.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::{BoxError, Device, DeviceContext, DeviceMemory, OtherStreams};
use crate::fork::Moment;
use crate::{Hold, TensorError, budget, host};

const RETRY_DELAY: Duration = Duration::from_millis(10);

pub(crate) struct Opened {
    pub device: Device,
    pub context: Box<dyn DeviceContext>,
    made: Moment,
    used_bytes: AtomicU64,
    dropped: Mutex<Dropped>,
    changed: Condvar,
}

#[derive(Default)]
struct Dropped {
    waiting: Vec<Contents>,
    /// How many buffers have been dropped, and how many of those have been given back.
    count: u64,
    freed: u64,
}

struct Contents {
    memory: Box<dyn DeviceMemory>,
    /// Zero for a view of another process's memory, and for a page, whose pool is counted whole.
    owned_bytes: u64,
    is_view: bool,
    hold: Option<Hold>,
    other_streams: Mutex<OtherStreams>,
}

impl Contents {
    fn new(memory: Box<dyn DeviceMemory>) -> Self {
        Self { memory, owned_bytes: 0, is_view: false, hold: None, other_streams: Mutex::default() }
    }
}

impl Opened {
    pub fn start(
        device: Device,
        context: Box<dyn DeviceContext>,
    ) -> Result<&'static Self, BoxError> {
        let (used_bytes, dropped, changed) = Default::default();
        let opened: &'static Self = Box::leak(Box::new(Self {
            device,
            context,
            made: Moment::now(),
            used_bytes,
            dropped,
            changed,
        }));
        thread::Builder::new().name("stayput-device".into()).spawn(|| opened.free_dropped())?;
        Ok(opened)
    }

    pub fn check_not_inherited(&self) -> Result<(), TensorError> {
        const FORKED: &str = "a forked child cannot use a device that its parent has opened; copy \
                              tensors to the host before the fork, or use an actor";
        if self.made.is_inherited() { Err(self.device.error(FORKED.into())) } else { Ok(()) }
    }

    pub fn used_bytes(&self) -> u64 {
        self.used_bytes.load(Ordering::Relaxed)
    }

    pub fn allocate(&'static self, len_bytes: usize) -> Result<DeviceBuffer, TensorError> {
        let limit = budget::limit_bytes(self.device).unwrap_or(u64::MAX);
        let add = |used: u64| used.checked_add(len_bytes as u64).filter(|&used| used <= limit);
        let allocate = || {
            if self.used_bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_err() {
                return Ok(None);
            }
            let memory = self.context.allocate(len_bytes);
            if !matches!(memory, Ok(Some(_))) {
                self.used_bytes.fetch_sub(len_bytes as u64, Ordering::Relaxed);
            }
            memory.map_err(|cause| self.device.error(cause))
        };
        let memory = match allocate()? {
            Some(memory) => Some(memory),
            None => {
                self.wait_for_dropped();
                allocate()?
            }
        };
        let full = || {
            let cause = match add(self.used_bytes()) {
                Some(_) => "the device is full, and other processes may share it".to_owned(),
                None => format!(
                    "the limit is {limit} bytes; drop tensors and refs, or raise \
                     device_memory_limit_bytes"
                ),
            };
            TensorError::out_of_memory(self.device, len_bytes, self.used_bytes(), cause)
        };
        let contents =
            Contents { owned_bytes: len_bytes as u64, ..Contents::new(memory.ok_or_else(full)?) };
        Ok(DeviceBuffer { opened: self, contents: Some(contents) })
    }

    /// Blocks until the memory that has been dropped by now is back in the pool.
    pub fn wait_for_dropped(&self) {
        self.context.reclaim();
        let mut dropped = self.dropped.lock();
        let count = dropped.count;
        self.changed.wait_while(&mut dropped, |dropped| dropped.freed < count);
    }

    /// Wraps another process's memory, which `hold` keeps as it is.
    pub fn view(&'static self, memory: Box<dyn DeviceMemory>, hold: Option<Hold>) -> DeviceBuffer {
        let contents = Contents { is_view: true, hold, ..Contents::new(memory) };
        DeviceBuffer { opened: self, contents: Some(contents) }
    }

    /// Wraps a part of another buffer, which is not used as a whole.
    pub fn page(&'static self, memory: Box<dyn DeviceMemory>) -> DeviceBuffer {
        DeviceBuffer { opened: self, contents: Some(Contents::new(memory)) }
    }

    /// Blocks until the work that is on the stream now has ended.
    pub fn wait_for_stream(&self) -> Result<(), TensorError> {
        self.check_not_inherited()?;
        self.context
            .record()
            .and_then(|fence| fence.wait())
            .map_err(|cause| self.device.error(cause))
    }

    fn free_dropped(&self) {
        loop {
            let idle = host::idle();
            let may_trim = self.context.trim(idle);
            let mut dropped = self.dropped.lock();
            if dropped.waiting.is_empty() {
                if may_trim {
                    self.changed.wait_for(&mut dropped, idle / 2);
                } else {
                    self.changed.wait(&mut dropped);
                }
                continue;
            }
            let (batch, count) = (std::mem::take(&mut dropped.waiting), dropped.count);
            drop(dropped);
            let mut others = OtherStreams::default();
            batch.iter().for_each(|contents| others.add(&contents.other_streams.lock()));
            // A device that has failed for good runs no more work.
            while others.wait().and_then(|()| self.wait_for_stream()).is_err()
                && self.context.check().is_ok()
            {
                thread::sleep(RETRY_DELAY);
            }
            let owned_bytes = batch.iter().map(|contents| contents.owned_bytes).sum();
            drop(batch);
            self.used_bytes.fetch_sub(owned_bytes, Ordering::Relaxed);
            self.dropped.lock().freed = count;
            self.changed.notify_all();
        }
    }
}

/// The device memory behind one storage.
pub(crate) struct DeviceBuffer {
    opened: &'static Opened,
    /// Taken on drop.
    contents: Option<Contents>,
}

impl DeviceBuffer {
    fn contents(&self) -> &Contents {
        self.contents.as_ref().expect("it has not been dropped")
    }

    pub fn opened(&self) -> &'static Opened {
        self.opened
    }

    pub fn memory(&self) -> &dyn DeviceMemory {
        &*self.contents().memory
    }

    pub fn memory_mut(&mut self) -> &mut dyn DeviceMemory {
        &mut *self.contents.as_mut().expect("it has not been dropped").memory
    }

    pub fn other_streams(&self) -> &Mutex<OtherStreams> {
        &self.contents().other_streams
    }

    pub fn is_view(&self) -> bool {
        self.contents().is_view
    }

    pub fn is_counted(&self) -> bool {
        self.contents().owned_bytes > 0
    }

    pub fn hold(&self) -> Option<&Hold> {
        self.contents().hold.as_ref()
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        if self.opened.made.is_inherited() {
            return std::mem::forget(self.contents.take());
        }
        let mut dropped = self.opened.dropped.lock();
        // The thread sleeps only while nothing waits.
        let is_first = dropped.waiting.is_empty();
        dropped.waiting.extend(self.contents.take());
        dropped.count += 1;
        drop(dropped);
        if is_first {
            self.opened.changed.notify_all();
        }
    }
}
