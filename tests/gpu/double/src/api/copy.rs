//! Copies and memsets (rules 4 and 7).
//!
//! The forms without `Async` use the legacy stream. They wait for the copy only where the driver
//! promises to: from pinned memory, and to the host.

use crate::context::Stream;
use crate::devices::Device;
use crate::driver::driver;
use crate::error::{INVALID_VALUE, Result, ensure};
use crate::ffi::{HostBuffer, entry_points};
use crate::region::Region;
use crate::space::{Access, Engine, Span};

entry_points! {
    fn cuMemcpyHtoD_v2(to: usize, from: HostBuffer, len: usize) {
        let stream = driver()?.current_stream(0)?;
        let pinned = is_pinned(&from, len)?;
        stream.synchronize()?;
        upload(&stream, to, from, len)?;
        if pinned { stream.synchronize() } else { Ok(()) }
    }

    fn cuMemcpyHtoDAsync_v2(to: usize, from: HostBuffer, len: usize, stream: usize) {
        upload(&driver()?.current_stream(stream)?, to, from, len)
    }

    fn cuMemcpyDtoH_v2(to: HostBuffer, from: usize, len: usize) {
        let stream = driver()?.current_stream(0)?;
        download(&stream, to, from, len)?;
        stream.synchronize()
    }

    fn cuMemcpyDtoHAsync_v2(to: HostBuffer, from: usize, len: usize, stream: usize) {
        download(&driver()?.current_stream(stream)?, to, from, len)
    }

    fn cuMemcpyDtoD_v2(to: usize, from: usize, len: usize) {
        copy_within(&driver()?.current_stream(0)?, to, from, len)
    }

    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        copy_within(&driver()?.current_stream(stream)?, to, from, len)
    }

    fn cuMemcpyAsync(to: HostBuffer, from: HostBuffer, len: usize, stream: usize) {
        let driver = driver()?;
        let stream = driver.current_stream(stream)?;
        let is_pageable = |end: &HostBuffer| !driver.space.lock().addresses.contains(end.address());
        match (is_pageable(&to), is_pageable(&from)) {
            (false, false) => copy_within(&stream, to.address(), from.address(), len),
            (false, true) => upload(&stream, to.address(), from, len),
            (true, false) => download(&stream, to, from.address(), len),
            (true, true) => {
                stream.synchronize()?;
                to.lend(len, |to| from.lend(len, |from| {
                    to.copy_from(0, &from, 0, len);
                    Ok(())
                }))
            }
        }
    }

    fn cuMemcpyPeerAsync(
        to: usize,
        to_context: usize,
        from: usize,
        from_context: usize,
        len: usize,
        stream: usize,
    ) {
        let driver = driver()?;
        let side = |start, context| {
            let context = driver.context(context)?;
            context.check()?;
            Side::new(context.device, start, len)
        };
        copy(&driver.stream(stream)?, side(to, to_context)?, side(from, from_context)?)
    }

    fn cuMemsetD8_v2(to: usize, byte: u8, len: usize) {
        let stream = driver()?.current_stream(0)?;
        memset(&stream, to, byte, len)?;
        let pinned = driver()?.space.lock().is_pinned(to, len).unwrap_or(false);
        if pinned { stream.synchronize() } else { Ok(()) }
    }

    fn cuMemsetD8Async(to: usize, byte: u8, len: usize, stream: usize) {
        memset(&driver()?.current_stream(stream)?, to, byte, len)
    }
}

/// One side of a copy: a range that was mapped at the call, and the device that will touch it.
struct Side {
    device: Device,
    start: usize,
    len: usize,
}

impl Side {
    fn new(device: Device, start: usize, len: usize) -> Result<Self> {
        driver()?.space.lock().cover(start, len, INVALID_VALUE)?;
        Ok(Self { device, start, len })
    }

    fn resolve(&self, access: Access) -> Result<Span> {
        driver()?.resolve(self.start, self.len, Engine::Copy(self.device), access)
    }
}

fn is_pinned(host: &HostBuffer, len: usize) -> Result<bool> {
    driver()?.space.lock().is_pinned(host.address(), len)
}

fn copy(stream: &Stream, to: Side, from: Side) -> Result {
    ensure!(to.start.abs_diff(from.start) >= to.len, INVALID_VALUE, "the ranges overlap");
    let work = move || {
        to.resolve(Access::Write)?.copy_from(&from.resolve(Access::Read)?);
        Ok(())
    };
    stream.submit("a queued copy", None, work).map(drop)
}

fn copy_within(stream: &Stream, to: usize, from: usize, len: usize) -> Result {
    let device = stream.context.device;
    copy(stream, Side::new(device, to, len)?, Side::new(device, from, len)?)
}

fn upload(stream: &Stream, to: usize, from: HostBuffer, len: usize) -> Result {
    if len == 0 || is_pinned(&from, len)? {
        return copy_within(stream, to, from.address(), len);
    }
    let to = Side::new(stream.context.device, to, len)?;
    let staged = Region::private(len)?;
    from.lend(len, |host| {
        staged.copy_from(0, &host, 0, len);
        Ok(())
    })?;
    let work = move || {
        to.resolve(Access::Write)?.visit(0, len, |region, offset, part| {
            region.copy_from(offset, &staged, part.start, part.len());
        });
        Ok(())
    };
    stream.submit("a queued copy from the host", None, work).map(drop)
}

fn download(stream: &Stream, to: HostBuffer, from: usize, len: usize) -> Result {
    if len == 0 || is_pinned(&to, len)? {
        return copy_within(stream, to.address(), from, len);
    }
    let from = Side::new(stream.context.device, from, len)?;
    to.lend(len, |host| {
        let work = move || {
            from.resolve(Access::Read)?.visit(0, len, |region, offset, part| {
                host.copy_from(part.start, region, offset, part.len());
            });
            Ok(())
        };
        stream.context.wait(&[stream.submit("a queued copy to the host", None, work)?])
    })
}

fn memset(stream: &Stream, to: usize, byte: u8, len: usize) -> Result {
    let to = Side::new(stream.context.device, to, len)?;
    let work = move || {
        let to = to.resolve(Access::Write)?;
        to.visit(0, len, |region, offset, part| region.fill(offset, part.len(), byte));
        Ok(())
    };
    stream.submit("a queued memset", None, work).map(drop)
}
