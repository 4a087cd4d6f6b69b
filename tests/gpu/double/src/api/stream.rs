//! Streams and events.

use std::sync::Arc;
use std::time::Instant;

use crate::context::Blocking;
use crate::driver::{Event, driver};
use crate::error::{Error, INVALID_HANDLE, Result, ensure};
use crate::ffi::indirect::Callback;
use crate::ffi::{Out, entry_points};

const EVENT_BLOCKING_SYNC: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const EVENT_INTERPROCESS: u32 = 4;

entry_points! {
    fn cuStreamCreate(stream: Out<usize>, flags: u32) {
        stream.set(create_stream(flags)?)
    }

    fn cuStreamCreateWithPriority(stream: Out<usize>, flags: u32, _priority: i32) {
        stream.set(create_stream(flags)?)
    }

    fn cuStreamDestroy_v2(stream: usize) {
        let stream = driver()?.streams.remove(stream)?;
        stream.destroy();
        stream.context.check()
    }

    fn cuStreamQuery(stream: usize) {
        driver()?.stream(stream)?.query()
    }

    fn cuStreamSynchronize(stream: usize) {
        driver()?.stream(stream)?.synchronize()
    }

    fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32) {
        let stream = driver()?.current_stream(stream)?;
        ensure!(flags == 0, INVALID_VALUE, "the flags must be zero");
        let record = driver()?.event(event)?.record.lock().clone();
        stream.submit("cuStreamWaitEvent", record, || Ok(())).map(drop)
    }

    fn cuStreamAddCallback(handle: usize, callback: Callback, data: usize, flags: u32) {
        let stream = driver()?.stream(handle)?;
        ensure!(flags == 0, INVALID_VALUE, "the flags must be zero");
        let call = callback.bind(handle, data)?;
        let work = move || {
            call();
            Ok(())
        };
        stream.submit("cuStreamAddCallback", None, work).map(drop)
    }

    fn cuEventCreate(event: Out<usize>, flags: u32) {
        let context = driver()?.current()?;
        ensure!(flags & EVENT_INTERPROCESS == 0, NOT_SUPPORTED, "IPC events are not modelled");
        let known = EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING;
        ensure!(flags & !known == 0, INVALID_VALUE, "unknown flags {flags:#x}");
        let timed = flags & EVENT_DISABLE_TIMING == 0;
        let made = Arc::new(Event { context, timed, record: None.into() });
        event.set(driver()?.events.insert(|_| Ok(made))?)
    }

    fn cuEventRecord(event: usize, stream: usize) {
        let (event, stream) = (driver()?.event(event)?, driver()?.current_stream(stream)?);
        stream.accepts(&event.context)?;
        *event.record.lock() = Some(stream.submit("cuEventRecord", None, || Ok(()))?);
        Ok(())
    }

    fn cuEventQuery(event: usize) {
        let event = driver()?.event(event)?;
        event.context.query(event.record.lock().as_slice())
    }

    fn cuEventSynchronize(event: usize) {
        let event = driver()?.event(event)?;
        let record = event.record.lock().clone();
        event.context.wait(record.as_slice())
    }

    fn cuEventElapsedTime(milliseconds: Out<f32>, start: usize, end: usize) {
        let (start, end) = (time_of(start)?, time_of(end)?);
        // A difference of instants stops at zero, so one of these two is zero.
        milliseconds.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
    }

    fn cuEventDestroy_v2(event: usize) {
        driver()?.events.remove(event)?.context.check()
    }
}

fn create_stream(flags: u32) -> Result<usize> {
    let context = driver()?.current()?;
    ensure!(flags <= 1, INVALID_VALUE, "unknown flags {flags:#x}");
    let blocking = if flags == 0 { Blocking::Yes } else { Blocking::No };
    driver()?.streams.insert(|handle| context.start_stream(handle, blocking))
}

fn time_of(event: usize) -> Result<Instant> {
    let event = driver()?.event(event)?;
    let record = event.record.lock().clone().filter(|_| event.timed);
    let record = record.ok_or_else(|| Error::new(INVALID_HANDLE, "the event has no time"))?;
    event.context.query(std::slice::from_ref(&record))?;
    Ok(*record.wait())
}
