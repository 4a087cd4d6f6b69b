//! Safe owners of the driver's contexts, streams and events.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};

use super::driver::{DriverError, Handle, NOT_READY, call};

type Result<T = ()> = std::result::Result<T, DriverError>;

/// The values of `CUdevice_attribute` that the runtime asks for.
#[derive(Clone, Copy)]
pub(super) enum Attribute {
    ExportsDescriptors = 103,
    RdmaWithVirtualMemory = 110,
    RegistersReadOnly = 113,
}

/// The `CUdevice` with an index.
pub(super) fn device(index: c_int) -> Result<c_int> {
    let mut device = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { call!(cuDeviceGet(&mut device, index)) }.map(|()| device)
}

/// The older function gives every slice of a partitioned GPU the same answer.
pub(super) fn uuid(device: c_int) -> Result<[u8; 16]> {
    let mut uuid = [0; 16];
    // SAFETY: the pointer is to as many bytes as a UUID has.
    unsafe { call!(cuDeviceGetUuid_v2(&mut uuid, device)) }.map(|()| uuid)
}

fn has_ended(query: Result) -> Result<bool> {
    match query {
        Err(DriverError { code: NOT_READY, .. }) => Ok(false),
        other => other.map(|()| true),
    }
}

/// A GPU's primary context, which other libraries share. It is never released.
#[derive(Clone, Copy)]
pub(super) struct Context {
    raw: Handle,
    pub device: c_int,
}

impl Context {
    pub fn retain(index: c_int) -> Result<Self> {
        let (device, mut raw) = (device(index)?, 0);
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut raw, device)) }.map(|()| Self { raw, device })
    }

    /// Makes it the calling thread's.
    pub fn bind(self) -> Result {
        // SAFETY: the context is live.
        unsafe { call!(cuCtxSetCurrent(self.raw)) }
    }

    /// Blocks until the work that is on any of its streams now has ended.
    pub fn synchronize(self) -> Result {
        self.bind()?;
        // SAFETY: it takes no arguments.
        unsafe { call!(cuCtxSynchronize()) }
    }

    pub fn has(self, attribute: Attribute) -> Result<bool> {
        let mut value = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { call!(cuDeviceGetAttribute(&mut value, attribute as c_uint, self.device)) }?;
        Ok(value != 0)
    }

    /// A stream that does not take turns with the default ones.
    pub fn new_stream(self) -> Result<OwnedStream> {
        const NON_BLOCKING: c_uint = 1;
        self.bind()?;
        let mut raw = 0;
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(cuStreamCreate(&mut raw, NON_BLOCKING)) }?;
        Ok(OwnedStream(RawStream { context: self, raw }))
    }

    /// An event on which a waiting thread spins, which suits short waits.
    pub fn new_event(self) -> Result<Event> {
        self.event_with(0)
    }

    /// An event on which a waiting thread sleeps.
    pub fn new_sleeping_event(self) -> Result<Event> {
        const BLOCKING_SYNC: c_uint = 1;
        self.event_with(BLOCKING_SYNC)
    }

    fn event_with(self, flags: c_uint) -> Result<Event> {
        const DISABLE_TIMING: c_uint = 2;
        self.bind()?;
        let mut raw = 0;
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(cuEventCreate(&mut raw, flags | DISABLE_TIMING)) }?;
        Ok(Event { context: self, raw })
    }
}

/// A stream that is live for as long as this is.
pub(super) struct RawStream {
    context: Context,
    raw: Handle,
}

impl RawStream {
    /// # Safety
    ///
    /// The stream must be the context's, and outlive the result.
    pub unsafe fn borrowed(context: Context, raw: Handle) -> Self {
        Self { context, raw }
    }

    pub fn raw(&self) -> Handle {
        self.raw
    }

    /// Whether it has no work left. It does not wait, and fails if the context has faulted.
    pub fn is_idle(&self) -> Result<bool> {
        self.context.bind()?;
        // SAFETY: the stream is live.
        has_ended(unsafe { call!(cuStreamQuery(self.raw)) })
    }

    pub fn synchronize(&self) -> Result {
        self.context.bind()?;
        // SAFETY: the stream is live.
        unsafe { call!(cuStreamSynchronize(self.raw)) }
    }

    /// Makes later work wait for the event, as it was last recorded.
    pub fn wait_for(&self, event: &Event) -> Result {
        self.context.bind()?;
        // SAFETY: both are live.
        unsafe { call!(cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }

    /// Moves the event to the end of the work that is queued now.
    pub fn record(&self, event: &Event) -> Result {
        self.context.bind()?;
        // SAFETY: both are live.
        unsafe { call!(cuEventRecord(event.raw, self.raw)) }
    }
}

/// A stream of the runtime's own.
pub(super) struct OwnedStream(RawStream);

impl std::ops::Deref for OwnedStream {
    type Target = RawStream;

    fn deref(&self) -> &RawStream {
        &self.0
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: the stream is live, and this is its last use. Its queued work still runs.
        let _ = unsafe { call!(cuStreamDestroy_v2(self.raw)) };
    }
}

pub(super) struct Event {
    context: Context,
    raw: Handle,
}

impl Event {
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is live.
        has_ended(unsafe { call!(cuEventQuery(self.raw)) })
    }

    pub fn synchronize(&self) -> Result {
        self.context.bind()?;
        // SAFETY: the event is live.
        unsafe { call!(cuEventSynchronize(self.raw)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is live, and this is its last use. Streams that wait for it still do.
        let _ = unsafe { call!(cuEventDestroy_v2(self.raw)) };
    }
}
